"""Tests on matrices of pairs. Their cells are not independent, so whole items are permuted."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float
lazy from scipy.linalg import orth
lazy from scipy.stats import permutation_test, rankdata

Matrix = Float[np.ndarray, "item item"]  # NaN where a pair is missing

_CELLS_PER_CHUNK = 2**21


def run_mantel_test(
    y: Matrix, x: Matrix, controls: Sequence[Matrix] = (), *, ranks: bool, permutations: int, seed: int
) -> tuple[float | None, float | None]:
    """Return the (partial) correlation of the symmetric matrices `x` and `y`, and its one-sided p-value.

    The residual of `x` given `controls` is permuted (Dekker, Krackhardt and Snijders' double semi-partialling). Both
    values are None if `controls` fully explain `x` or `y`.
    """
    rows, columns = np.nonzero(np.triu(np.isfinite(np.stack([y, x, *controls])).all(axis=0), 1))
    if len(rows) < len(controls) + 3:
        return None, None
    cells = np.array([matrix[rows, columns] for matrix in (y, x, *controls)], dtype=float)
    cells = rankdata(cells, axis=1) if ranks else cells
    cells -= cells.mean(axis=1, keepdims=True)
    cells /= np.maximum(np.linalg.norm(cells, axis=1, keepdims=True), 1e-9)
    basis = orth(np.column_stack([np.ones(len(rows)), *cells[2:]]))

    def residualize(values: np.ndarray) -> np.ndarray:
        return np.asarray(values - values @ basis @ basis.T)

    outcome, predictor = residualize(cells[:2])
    if min(outcome @ outcome, predictor @ predictor) < 1e-9:
        return None, None

    def correlate(values: Float[np.ndarray, "draw cell"]) -> Float[np.ndarray, "draw"]:
        residuals = residualize(values)
        return residuals @ outcome / np.maximum(np.linalg.norm(residuals, axis=1) * np.linalg.norm(outcome), 1e-12)

    predictor_matrix = np.zeros_like(y, dtype=float)  # A missing pair that a permutation selects gets the mean, 0.
    predictor_matrix[rows, columns] = predictor_matrix[columns, rows] = predictor
    observed_items = np.union1d(rows, columns)
    item_orders = np.zeros((permutations, len(y)), dtype=np.int64)
    item_orders[:, observed_items] = np.random.default_rng(seed).permuted(
        np.tile(observed_items, (permutations, 1)), axis=1
    )
    chunks = np.array_split(item_orders, 1 + permutations * len(rows) // _CELLS_PER_CHUNK)
    null_distribution = np.concatenate(
        [correlate(predictor_matrix[chunk[:, rows], chunk[:, columns]]) for chunk in chunks]
    )
    (observed,) = correlate(predictor[None])
    return float(observed), float((1 + np.sum(null_distribution >= observed - 1e-9)) / (1 + permutations))


def compute_block_means(matrix: Matrix, inside: Bool[np.ndarray, "item"]) -> Float[np.ndarray, "2 2"]:
    """Return the off-diagonal means of `matrix`: rows `inside` and outside the group, by columns likewise."""
    groups = np.array([inside, ~inside], dtype=float)
    off_diagonal = 1 - np.eye(len(matrix))
    return np.asarray(groups @ (matrix * off_diagonal) @ groups.T / (groups @ off_diagonal @ groups.T))


def run_interaction_test(matrix: Matrix, inside: Bool[np.ndarray, "item"], seed: int = 0) -> tuple[float, float]:
    """Return the row-group by column-group interaction of `matrix`, and its one-sided permutation p-value."""

    def compute_interaction(group: np.ndarray, complement: np.ndarray) -> float:
        (in_in, in_out), (out_in, out_out) = compute_block_means(matrix, np.isin(np.arange(len(matrix)), group))
        return float((in_in - in_out) - (out_in - out_out))

    samples = np.flatnonzero(inside), np.flatnonzero(~inside)
    test = permutation_test(
        samples, compute_interaction, vectorized=False, n_resamples=4999, alternative="greater", rng=seed
    )
    return float(test.statistic), float(test.pvalue)
