"""95% confidence intervals that treat pairs as independent draws."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
lazy from scipy.special import stdtrit
lazy from scipy.stats import binomtest

_CRITICAL_Z = NormalDist().inv_cdf(0.975)


class Interval(NamedTuple):
    low: float
    high: float


def compute_proportion_interval(successes: Bool[np.ndarray, "pair"]) -> Interval:
    """Return Wilson's interval, which has a nonzero width at an accuracy of 0 or 1."""
    return Interval(*map(float, binomtest(int(successes.sum()), len(successes)).proportion_ci(method="wilson")))


def compute_paired_difference_interval(differences: Float[np.ndarray, "pair"]) -> Interval:
    """Return Bonett and Price's interval for a difference of two accuracies on the same pairs.

    It adds one pseudo-observation in each direction, so the width is nonzero when all `differences` are 0.
    """
    padded = np.append(differences, [-1.0, 1.0])
    centre = float(padded.mean())
    margin = _CRITICAL_Z * float(padded.std()) / math.sqrt(len(padded))
    return Interval(max(centre - margin, -1.0), min(centre + margin, 1.0))


def compute_mean_interval(values: Float[np.ndarray, "pair"]) -> Interval:
    mean = float(values.mean())
    margin = float(compute_margin_of_error(values))
    return Interval(mean - margin, mean + margin)


def compute_ratio_interval(
    numerators: Float[np.ndarray, "*cell pair"], denominators: Float[np.ndarray, "pair"]
) -> Float[np.ndarray, "2 *cell"]:
    """Return the delta-method interval of a ratio of sums: Student's interval of the numerators' residuals."""
    ratio = numerators.sum(axis=-1) / denominators.sum()
    margin = compute_margin_of_error(numerators - ratio[..., None] * denominators) / abs(denominators.mean())
    return np.stack([ratio - margin, ratio + margin])


def compute_margin_of_error(values: Float[np.ndarray, "*cell pair"]) -> Float[np.ndarray, "*cell"]:
    """Return the half-width of Student's interval for the mean of `values`, which is infinite for one pair."""
    n_pairs = values.shape[-1]
    if n_pairs < 2:
        return np.full(values.shape[:-1], np.inf)
    return np.asarray(stdtrit(n_pairs - 1, 0.975) * values.std(axis=-1, ddof=1) / math.sqrt(n_pairs))
