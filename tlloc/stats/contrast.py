"""The statistics that rank units by a difference of means."""

from collections.abc import Callable, Iterable

import numpy as np
from jaxtyping import Bool, Float

from tlloc.stats.moments import ContrastMoments, Moments

Noise = Float[np.ndarray, "..."]
# A statistic of good against bad, and a mask of the constant units, whose statistic is 0.
Standardized = tuple[Float[np.ndarray, "..."], Bool[np.ndarray, "..."]]
Test = Float[np.ndarray, "2 layer unit"]  # t, and its degrees of freedom

MIN_SENTENCES = 2  # per side, the minimum for a variance

# In float32, a theoretically constant unit varies with its row in the batch, and the scale-free t would turn that into
# a score. Variation below this fraction of the unit's magnitude, or of its layer's mean magnitude, is treated as zero.
ROUNDING = 1e-5


def estimate_rounding_noise(
    sides: ContrastMoments, sites: Iterable[slice] = (slice(None),)
) -> Float[np.ndarray, "layer unit"]:
    """Return each unit's variance floor. `sites` are the column ranges whose units have comparable magnitudes."""
    magnitude = np.maximum(np.abs(sides.good.mean), np.abs(sides.bad.mean))
    for columns in sites:
        magnitude[..., columns] = np.maximum(
            magnitude[..., columns], magnitude[..., columns].mean(axis=-1, keepdims=True)
        )
    return np.asarray((ROUNDING * magnitude) ** 2)


def compute_welch_t(sides: ContrastMoments, noise: Noise) -> Standardized:
    return _standardize_unpaired(sides, noise, lambda good, bad: good / sides.good.count + bad / sides.bad.count)


def compute_cohens_d(sides: ContrastMoments, noise: Noise) -> Standardized:
    good_df, bad_df = sides.good.count - 1, sides.bad.count - 1
    return _standardize_unpaired(sides, noise, lambda good, bad: (good * good_df + bad * bad_df) / (good_df + bad_df))


def compute_paired_t(sides: ContrastMoments, noise: Noise) -> Standardized:
    difference = sides.difference
    return _standardize(
        difference.mean, np.maximum(difference.variance, noise) / difference.count, difference.variance <= noise, noise
    )


def run_welch_test(sides: ContrastMoments, noise: Noise) -> Test:
    t, _ = compute_welch_t(sides, noise)
    good_error, bad_error = (side.variance / side.count for side in (sides.good, sides.bad))
    good_fraction = np.divide(
        good_error, good_error + bad_error, out=np.full_like(t, 0.5), where=good_error + bad_error > 0
    )
    return np.stack(
        [t, 1 / (good_fraction**2 / (sides.good.count - 1) + (1 - good_fraction) ** 2 / (sides.bad.count - 1))]
    )


def run_paired_test(sides: ContrastMoments, noise: Noise) -> Test:
    t, _ = compute_paired_t(sides, noise)
    return np.stack([t, np.full_like(t, sides.difference.count - 1)])


def compute_effect_size(good: Float[np.ndarray, "good"], bad: Float[np.ndarray, "bad"]) -> float:
    """Return one unit's Cohen's d between `good` and `bad`, or 0 if the unit is constant."""
    sides = ContrastMoments(*(Moments.from_sample(side.astype(np.float64)[:, None]) for side in (good, bad)))
    return float(compute_cohens_d(sides, estimate_rounding_noise(sides))[0][0])


def _standardize_unpaired(
    sides: ContrastMoments, noise: Noise, squared_scale: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Standardized:
    good, bad = sides.good, sides.bad
    is_invariant = (good.variance <= noise) & (bad.variance <= noise)
    # Zero variance on both sides with different means is perfect separation. `noise` keeps the statistic finite.
    variances = (np.where(is_invariant, noise, side.variance) for side in (good, bad))
    return _standardize(good.mean - bad.mean, squared_scale(*variances), is_invariant, noise)


def _standardize(
    difference: np.ndarray, squared_scale: np.ndarray, is_invariant: np.ndarray, noise: Noise
) -> Standardized:
    is_constant = is_invariant & (difference**2 <= noise)
    return np.divide(difference, np.sqrt(squared_scale), out=np.zeros_like(difference), where=~is_constant), is_constant
