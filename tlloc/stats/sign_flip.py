"""Tests whether paired differences of vectors have a nonzero mean in any of several cells.

1. Sum the pairs in at most `_MAX_GROUPS` random groups, which keeps their mean and bounds the cost.
2. Whiten each cell, so that a large axis whose sign alternates between pairs does not hide a small, consistent one.
3. A cell's statistic is the sum of the dot products between different groups, over its standard deviation under
   random signs.
4. Compare the maximum over cells with its distribution under random signs, which all cells share. That controls the
   family-wise error rate however the cells are correlated.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

import numpy as np
from jaxtyping import Bool, Float

_ALPHA = 0.05
_MAX_GROUPS = 64
_SIGN_DRAWS = 2048
_MIN_RIDGE = 1e-4  # as a share of the mean eigenvalue
_TIE_TOLERANCE = 1e-9
MIN_CLASS_SIZE = 6  # with fewer rows, no p-value is below 5%


@dataclass(frozen=True)
class SignFlipTest:
    """A p-value, and the smallest one that the number of pairs allows."""

    p_value: float
    min_p_value: float

    @property
    def is_significant(self) -> bool:
        """At 5%. Fewer than 6 pairs cannot reach that, so for them the observed signs must beat all others."""
        return self.min_p_value < 1 and self.p_value <= max(_ALPHA, self.min_p_value)


def compute_sign_flip_test(cells: Iterable[Float[np.ndarray, "pair width"]], seed: int) -> SignFlipTest | None:
    """Test the null hypothesis that each pair's differences are as likely as their negation. None if no cells."""
    grams = [_compute_whitened_gram(differences, seed) for differences in cells]
    if not grams:
        return None
    signs = _draw_signs(len(grams[0]), seed)
    maxima = np.max([(signs @ gram * signs).sum(axis=1) for gram in grams], axis=0)
    return SignFlipTest(float(np.mean(maxima >= maxima[0] - _TIE_TOLERANCE)), 1 / len(signs))


def _compute_whitened_gram(differences: Float[np.ndarray, "pair width"], seed: int) -> Float[np.ndarray, "group group"]:
    """Return the groups' whitened dot products, with a zero diagonal and unit norm. Whitening ignores their signs."""
    groups = np.random.default_rng(seed).permutation(len(differences)) % _MAX_GROUPS
    sums = (np.equal.outer(np.unique(groups), groups).astype(differences.dtype) @ differences).astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(sums @ sums.T)
    ridge = max(np.median(eigenvalues), _MIN_RIDGE * eigenvalues.mean(), np.finfo(float).tiny)
    gram = eigenvectors * (eigenvalues / (eigenvalues + ridge)) @ eigenvectors.T
    np.fill_diagonal(gram, 0)
    return np.asarray(gram / max(np.linalg.norm(gram), _TIE_TOLERANCE))


def _draw_signs(group_count: int, seed: int) -> Float[np.ndarray, "draw group"]:
    """Return every sign pattern up to negation or, if there are too many, random ones. Row 0 is all ones."""
    if 2 ** (group_count - 1) <= _SIGN_DRAWS:
        return np.array([(1.0, *signs) for signs in product((1.0, -1.0), repeat=group_count - 1)])
    signs = np.random.default_rng(seed).choice((1.0, -1.0), (_SIGN_DRAWS, group_count))
    signs[0] = 1
    return signs


def compute_two_sample_test(
    cells: Iterable[Float[np.ndarray, "row width"]], labels: Bool[np.ndarray, "row"], seed: int
) -> SignFlipTest | None:
    """Compare the rows whose label is True with the others. A row that is NaN in a cell is left out of that cell.

    Each sample is divided at random into as many groups as the smaller one has rows. Differences between matching
    groups' means are independent, and centred on zero under the null hypothesis, so the sign-flip test applies. A
    permutation of the labels would also reject samples that differ only in their spread.
    """
    order = np.random.default_rng(seed).permutation(len(labels))
    samples = order[labels[order]], order[~labels[order]]

    def compute_differences(vectors: Float[np.ndarray, "row width"]) -> Float[np.ndarray, "group width"]:
        present = [rows[~np.isnan(vectors[rows, 0])] for rows in samples]
        group_count = min(map(len, present))
        differences = np.zeros((min(*map(len, samples), _MAX_GROUPS), vectors.shape[1]))
        groups = (np.array_split(rows, min(group_count, _MAX_GROUPS)) for rows in present)
        for index, (first, second) in enumerate(zip(*groups, strict=True)):
            differences[index] = vectors[first].mean(axis=0) - vectors[second].mean(axis=0)
        return differences

    return compute_sign_flip_test(map(compute_differences, cells), seed)
