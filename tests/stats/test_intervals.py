"""Confidence intervals against statsmodels and simulations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.stats.proportion import proportion_confint

from tlloc.stats.intervals import compute_paired_difference_interval, compute_proportion_interval


@pytest.mark.parametrize(("successes", "n"), [(0, 5), (5, 5), (3, 10), (483, 500)])
def test_proportion_interval_equals_wilson(successes, n):
    expected = proportion_confint(successes, n, method="wilson")
    assert_allclose(compute_proportion_interval(np.arange(n) < successes), expected, atol=1e-12)


@pytest.mark.parametrize(("lost", "gained", "n"), [(0.1, 0.05, 200), (0.01, 0.002, 200), (0.4, 0.1, 30)])
def test_paired_difference_interval_has_nominal_coverage(lost, gained, n):
    draws = np.random.default_rng(0).choice([1, -1, 0], (4000, n), p=[lost, gained, 1 - lost - gained])
    low, high = np.array([compute_paired_difference_interval(draw) for draw in draws]).T
    assert np.mean((low <= lost - gained) & (lost - gained <= high)) >= 0.94
    assert np.mean(high - low) < 1.5 * 2 * 1.96 * np.sqrt((lost + gained - (lost - gained) ** 2) / n)
