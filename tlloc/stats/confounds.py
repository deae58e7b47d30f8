"""Removes covariates from a contrast, by regression or by matching."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float, Int
lazy from scipy.linalg import orth

from tlloc.stats.sample import Block

Covariate = Sequence[Any]  # a value for each good sentence, then for each bad one

_MAX_CATEGORICAL_LEVELS = 24
_SENTENCES_PER_LEVEL = 8
_SENTENCES_PER_BIN = 40
_MAX_KNOTS = 3


def is_continuous(values: Covariate) -> bool:
    """Return whether `values` is continuous. Non-numeric values, and few distinct numbers, are categorical."""
    is_numeric = all(isinstance(value, Real) for value in values)
    return is_numeric and len(set(values)) > max(min(_MAX_CATEGORICAL_LEVELS, len(values) // _SENTENCES_PER_LEVEL), 2)


@dataclass(frozen=True)
class Regression:
    """A regression of activation on the good/bad label and the covariates, for all units at once.

    Attributes:
        basis: An orthonormal basis of the intercept and the covariates.
        label: The residual of the good/bad label after projecting out `basis`.
    """

    basis: Float[np.ndarray, "sentence term"]
    label: Float[np.ndarray, "sentence"]
    n_good: int

    @classmethod
    def from_covariates(cls, covariates: Sequence[Covariate], n_good: int) -> Regression:
        n_sentences = len(covariates[0])
        basis = orth(np.column_stack([np.ones(n_sentences), *map(_build_design_columns, covariates)]), rcond=1e-9)
        label = (np.arange(n_sentences) < n_good).astype(float)
        return cls(basis, label - basis @ (basis.T @ label), n_good)

    @property
    def information(self) -> float:
        """The fraction of the label's variance that the covariates do not explain."""
        n_sentences = len(self.label)
        return float(self.label @ self.label / (self.n_good * (n_sentences - self.n_good) / n_sentences))

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom, reduced when the residual label is concentrated in a few sentences."""
        effective_size = (self.label @ self.label) ** 2 / np.sum(self.label**4)
        return float(min(len(self.label) - self.basis.shape[1], effective_size) - 1)

    def compute_t(self, good: Block, bad: Block, noise: Float[np.ndarray, "few_units"], paired: bool) -> np.ndarray:
        """Return three rows: the label's t, its t with errors clustered by pair, and a mask of constant units.

        Standard errors are robust (HC2), so without covariates the first two are Welch's t and the paired t.
        """
        label_squares = self.label @ self.label
        values = np.concatenate([good, bad], dtype=np.float64)
        effect = self.label @ values / label_squares
        values -= self.basis @ (self.basis.T @ values) + np.outer(self.label, effect)
        is_constant = (np.square(values).mean(0) <= noise) & (effect**2 <= noise)

        leverage_complement = 1 - np.square(self.basis).sum(1) - self.label**2 / label_squares
        values *= (self.label / np.sqrt(np.where(leverage_complement > 1e-9, leverage_complement, np.inf)))[:, None]
        pair_terms = values[: self.n_good] + values[self.n_good :] if paired else values
        variances = np.maximum([np.square(part).sum(0) for part in (values, pair_terms)], noise * label_squares)
        errors = np.sqrt(variances) / label_squares
        return np.vstack([np.divide(effect, errors, out=np.zeros_like(errors), where=~is_constant), is_constant])


def select_matched_rows(
    covariates: Sequence[Covariate], n_good: int, rng: np.random.Generator
) -> tuple[Int[np.ndarray, "matched"], Int[np.ndarray, "matched"]]:
    """Select equally many good and bad rows in each stratum of `covariates`. Continuous covariates are binned."""
    n_sentences = len(covariates[0])
    n_bins = max(round((n_sentences / _SENTENCES_PER_BIN) ** (1 / max(sum(map(is_continuous, covariates)), 1))), 5)
    codes = [_assign_bins(values, n_bins) if is_continuous(values) else _encode_levels(values) for values in covariates]
    good, bad = np.split(np.unique(np.column_stack(codes), axis=0, return_inverse=True)[1].ravel(), [n_good])
    # Pairs whose two sentences share a stratum have priority, since they also match in other respects.
    priority = rng.random(max(len(good), len(bad))) - (good == bad if len(good) == len(bad) else 0)

    selected_rows: tuple[list[int], list[int]] = ([], [])
    for stratum in np.intersect1d(good, bad):
        rows = [np.flatnonzero(side == stratum) for side in (good, bad)]
        for side, candidates in zip(selected_rows, rows, strict=True):
            side.extend(candidates[np.argsort(priority[candidates])][: min(map(len, rows))])
    return np.sort(selected_rows[0]).astype(np.int64), np.sort(selected_rows[1]).astype(np.int64)


def _build_design_columns(values: Covariate) -> Float[np.ndarray, "sentence term"]:
    """Build design columns: one-hot if `values` is categorical, otherwise a linear spline.

    The spline has knots at quantiles, because an absolute activation is not linear in the covariate.
    """
    if not is_continuous(values):
        codes = _encode_levels(values)
        return np.asarray(codes[:, None] == np.arange(codes.max() + 1), dtype=float)
    z = np.asarray(values, dtype=float)
    z = (z - z.mean()) / z.std()
    knots = np.quantile(z, np.linspace(0, 1, min(_MAX_KNOTS, len(z) // _SENTENCES_PER_BIN) + 2)[1:-1])
    return np.column_stack([z, np.maximum(z[:, None] - knots, 0)])


def _encode_levels(values: Covariate) -> Int[np.ndarray, "sentence"]:
    code_by_value: dict[Any, int] = {}
    return np.array([code_by_value.setdefault(value, len(code_by_value)) for value in values])


def _assign_bins(values: Covariate, n_bins: int) -> Int[np.ndarray, "sentence"]:
    return np.digitize(values, np.quantile(values, np.linspace(0, 1, n_bins + 1)[1:-1]))
