"""Contrasts between the activations on good and on bad sentences."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from tlloc.core.errors import InputError, NotApplicableError, check_choice
from tlloc.localization.statistics import (
    STATISTICS,
    Signs,
    Statistic,
    StatisticValues,
    add_paired_test,
    iter_layer_vectors,
    make_custom_statistic,
)
from tlloc.stats.contrast import MIN_SENTENCES, compute_paired_t, estimate_rounding_noise, run_welch_test
from tlloc.stats.moments import ContrastMoments
from tlloc.stats.rectifier import Rectifier
from tlloc.stats.resampling import compute_swapped_moments
from tlloc.stats.sample import Block, Sample
from tlloc.stimuli.pairs import Pairs
from tlloc.units.grid import Grid
from tlloc.units.provenance import Provenance

TAILS = ("good", "bad", "both")

# A name, or a function of the good and the bad activations (sentence by unit) with a value for each unit.
StatisticLike = str | Callable[[Float[np.ndarray, "good unit"], Float[np.ndarray, "bad unit"]], Any]


@dataclass(frozen=True)
class ContrastScores:
    """The arrays from which a `Ranking` is built."""

    values: Float[np.ndarray, "layer unit"]
    constant: Bool[np.ndarray, "layer unit"]
    t_tests: Float[np.ndarray, "test 2 layer unit"] | None

    def replace_tests(self, without_repeats: ContrastScores | None) -> ContrastScores:
        """Keep the values, but take the tests from the distinct pairs. With too few, no unit is significant."""
        no_evidence = np.stack([np.zeros_like(self.values), np.ones_like(self.values)])[None]
        return replace(self, t_tests=no_evidence if without_repeats is None else without_repeats.t_tests)


@dataclass(frozen=True)
class Contrast:
    statistic: StatisticLike = "welch_t"
    absolute: bool | None = None
    tail: str = "good"

    def __post_init__(self) -> None:
        if not callable(self.statistic):
            check_choice("statistic", self.statistic, STATISTICS)
        check_choice("tail", self.tail, TAILS)
        if self.absolute not in (None, True, False):
            raise InputError(f"absolute must be True, False or None, not {self.absolute!r}.")
        if self.kind.uses_head_vectors and (self.tail != "good" or self.is_signed):
            raise InputError("The multivariate contrast has no sign and no tails. Leave out absolute and tail.")

    @property
    def name(self) -> str:
        return self.statistic if isinstance(self.statistic, str) else "custom"

    @property
    def is_signed(self) -> bool:
        return self.absolute is not None and not self.absolute

    def get_rectifier(self, provenance: Provenance, sites: tuple[str, ...]) -> Rectifier:
        """Resolve `absolute` for the units of `sites`."""
        if self.absolute is None and uses_positive_part(provenance, sites):
            return Rectifier(True, Grid(provenance.model, sites).columns["neuron"])
        return Rectifier(not self.is_signed)

    def get_settings(self, provenance: Provenance, sites: tuple[str, ...]) -> dict[str, Any]:
        """Return the settings that a ranking records: those that differ from absolute values in the "good" tail."""
        settings: dict[str, Any] = {"absolute": False} if self.is_signed else {}
        if self.get_rectifier(provenance, sites).positive_columns is not None:
            settings["positive_part"] = True
        return settings if self.tail == "good" else settings | {"tail": self.tail}

    @cached_property
    def kind(self) -> Statistic:
        return STATISTICS[self.statistic] if isinstance(self.statistic, str) else make_custom_statistic(self.statistic)

    def check_pairs(self, pairs: Pairs) -> None:
        check_contrast_sample_size(pairs)
        if self.kind.needs_pairs:
            pairs.check_paired(f"statistic={self.statistic!r}")

    def compute_from_moments(self, sides: ContrastMoments, grid: Grid) -> ContrastScores:
        assert self.kind.compute_from_moments
        noise = estimate_rounding_noise(sides, grid.columns.values())
        tests = [] if self.kind.needs_pairs else [run_welch_test(sides, noise)]
        return self._make_scores(
            StatisticValues(*self.kind.compute_from_moments(sides, noise), add_paired_test(tests, sides, noise))
        )

    def compute_from_sample(self, sample: Sample, grid: Grid) -> ContrastScores:
        if self.kind.compute_from_sample:
            return self._make_scores(self.kind.compute_from_sample(sample, grid.columns.values()))
        return self.compute_from_moments(sample.moments, grid)

    def compute_swapped_maxima(self, sample: Sample, grid: Grid, signs: Signs) -> Float[np.ndarray, "swap"]:
        """Return the maximum over units for each row of `signs`, where -1 swaps the sides of a pair."""
        kind: Any = self.kind
        if kind.uses_head_vectors:
            return np.max(
                [kind.compute_swapped(*layer, signs).max(axis=1) for layer in iter_layer_vectors(sample)], axis=0
            )
        noise = estimate_rounding_noise(sample.moments, grid.columns.values())
        # A unit that is equal within each pair is unchanged by a swap, up to rounding.
        varies = ~compute_paired_t(sample.moments, noise)[1].ravel()
        noise = noise.ravel().astype(np.float32)

        def compute_maxima(good: Block, bad: Block, columns: slice) -> Float[np.ndarray, "swap"]:
            if kind.compute_from_moments:
                values = kind.compute_from_moments(
                    compute_swapped_moments(good, bad, signs, of_differences=kind.needs_pairs), noise[columns]
                )[0]
            else:
                values = kind.compute_swapped(good, bad, signs)
            return np.asarray(np.fmax.reduce(self.apply_tail(values), axis=1, where=varies[columns], initial=-np.inf))

        return np.asarray(np.max(sample.map_blocks(compute_maxima, uses_matmul=True), axis=0) + kind.neutral)

    def apply_tail(self, values: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        return values if self.tail == "good" else -values if self.tail == "bad" else np.abs(values)

    def _make_scores(self, result: StatisticValues) -> ContrastScores:
        tests = None if result.tests is None else np.stack(result.tests)
        return ContrastScores(self.kind.neutral + self.apply_tail(result.values), result.constant, tests)


def uses_positive_part(provenance: Provenance, sites: tuple[str, ...]) -> bool:
    """Whether the default contrast takes the positive part of the neurons among `sites`.

    An ungated neuron is inactive below zero, and its absolute value would rank it by its nearness to GELU's minimum.
    """
    is_ungated = provenance.model.gated is False
    return "neuron" in sites and is_ungated and provenance.protocol.ungated_neurons == "positive_part"


def check_contrast_sample_size(pairs: Pairs) -> None:
    if min(len(pairs.good), len(pairs.bad)) < MIN_SENTENCES:
        raise NotApplicableError(
            f"Too few pairs: Welch's t needs at least {MIN_SENTENCES} good and {MIN_SENTENCES} bad sentences, "
            f"and there are {len(pairs.good)} and {len(pairs.bad)}. Add pairs; a stable ranking takes hundreds."
        )
