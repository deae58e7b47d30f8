"""The two-sample test, on simulated null data and on a planted effect."""

import numpy as np
import pytest
from scipy.stats import binomtest

from tlloc.stats.sign_flip import compute_two_sample_test


def simulate_p_value(seed, sizes, width, shift=0.0, spread=1.0):
    rng = np.random.default_rng(seed)
    labels = np.arange(sum(sizes)) < sizes[0]
    cells = rng.standard_normal((3, len(labels), width)).cumsum(axis=0)
    cells[:, labels] *= spread
    cells[..., 0] *= 100  # a large axis that both groups share
    cells[0, labels, 1] += shift
    cells[2, ::5] = np.nan
    return compute_two_sample_test(cells + 50, labels, seed).p_value


@pytest.mark.parametrize(("sizes", "width", "spread"), [((10, 30), 40, 0.5), ((20, 20), 8, 1), ((15, 15), 40, 2)])
def test_false_positive_rate_is_five_percent(sizes, width, spread):
    count = sum(simulate_p_value(seed, sizes, width, spread=spread) <= 0.05 for seed in range(300))
    assert binomtest(count, 300, 0.05).pvalue > 0.01, count


def test_small_shift_beside_a_large_axis_is_detected():
    assert sum(simulate_p_value(seed, (20, 20), 10, shift=2.5) <= 0.05 for seed in range(20)) >= 18
