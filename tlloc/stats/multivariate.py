"""A contrast of whole vectors, for heads.

1. Take good minus bad for each pair, and whiten these differences.
2. Project each on the sum of all the *other* pairs' differences. No pair is tested on a direction
   estimated from itself, so the total has mean zero under the null hypothesis.
3. Divide by the total's standard deviation under random swaps of good and bad, which is known exactly.
"""

import numpy as np
from jaxtyping import Bool, Float
lazy from scipy.special import chdtrc, ndtri

from tlloc.stats.contrast import ROUNDING

Vectors = Float[np.ndarray, "pair head d"]


def compute_multivariate_z(
    good: Vectors, bad: Vectors
) -> tuple[Float[np.ndarray, "head"], Float[np.ndarray, "head"], Bool[np.ndarray, "head"]]:
    """Return the z of one layer's heads, the normal deviate with the same p-value, and a mask of constant heads."""
    differences, is_constant = _whiten_differences(good, bad)
    z, skew = _compute_z_and_skew(differences, np.ones((1, len(good))))
    # The null distribution is a skewed sum of squares. Approximate it by a chi-squared with the same three moments.
    degrees = 8 / np.maximum(skew, 1e-2) ** 2
    p = chdtrc(degrees, np.maximum(degrees + z[0] * np.sqrt(2 * degrees), 0))
    return z[0], -ndtri(p.clip(1e-300, 1 - 1e-16)), is_constant


def compute_swapped_z(
    good: Vectors, bad: Vectors, signs: Float[np.ndarray, "swap pair"]
) -> Float[np.ndarray, "swap head"]:
    return _compute_z_and_skew(_whiten_differences(good, bad)[0], signs)[0]


def _whiten_differences(
    good: Vectors, bad: Vectors
) -> tuple[Float[np.ndarray, "head pair d"], Bool[np.ndarray, "head"]]:
    """Whiten `good - bad` by its second moment about zero, which is invariant to swapping the sides."""
    differences = (good.astype(np.float64) - bad).transpose(1, 0, 2)
    n_pairs, d = differences.shape[1:]
    second_moment = differences.mT @ differences / n_pairs
    mean_eigenvalue = np.einsum("hdd->h", second_moment) / d
    is_constant = mean_eigenvalue <= ROUNDING**2 * np.mean(np.square(good), dtype=np.float64)
    shrinkage = d / (d + n_pairs)  # towards the identity, stronger with fewer pairs
    eigenvalues, eigenvectors = np.linalg.eigh(second_moment)
    scale = (1 - shrinkage) * eigenvalues + shrinkage * np.where(is_constant, 1, mean_eigenvalue)[:, None]
    return differences @ eigenvectors / np.sqrt(scale)[:, None] * ~is_constant[:, None, None], is_constant


def _compute_z_and_skew(
    differences: Float[np.ndarray, "head pair d"], signs: Float[np.ndarray, "swap pair"]
) -> tuple[Float[np.ndarray, "swap head"], Float[np.ndarray, "head"]]:
    """Return z for each row of `signs`, and the null distribution's skewness.

    The moments are traces of the pairs' Gram matrix without its diagonal, computed from the d x d scatter matrix.
    """
    squared_norms = np.square(differences).sum(-1)
    scatter = differences.mT @ differences
    total = np.square(signs @ differences).sum(-1).T - squared_norms.sum(-1)
    variance = 2 * (np.square(scatter).sum((1, 2)) - np.square(squared_norms).sum(-1))
    third_moment = np.einsum("hde,hde->h", scatter @ scatter, scatter)
    third_moment += (squared_norms * (2 * squared_norms**2 - 3 * (differences @ scatter * differences).sum(-1))).sum(-1)
    null_std = np.sqrt(np.where(variance > 1e-9, variance, np.inf))
    return total / null_std, 8 * third_moment / null_std**3
