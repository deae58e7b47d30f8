"""The sign-flip test is calibrated on null data and detects planted means."""

import numpy as np
import pytest

from tlloc.stats.sign_flip import compute_sign_flip_test


def make_cells(rng, pair_count, effect=0.0, is_balanced=False):
    """Return 4 correlated cells with heavy tails and one large axis whose sign varies. The last has mean `effect`."""
    signs = np.resize([1, -1], pair_count) if is_balanced else rng.choice([1, -1], pair_count)
    cells = rng.standard_t(4, (4, pair_count, 24)) + rng.standard_normal((pair_count, 24))
    cells[..., 0] += 100 * signs
    cells[-1, :, 1:] += effect
    return cells


@pytest.mark.parametrize("pair_count", [8, 20, 100])
def test_false_positive_rate_is_five_percent(pair_count):
    rng = np.random.default_rng(0)
    rate = np.mean([compute_sign_flip_test(make_cells(rng, pair_count), seed).is_significant for seed in range(300)])
    assert 0.02 < rate < 0.085  # the 99% range of a binomial share with p = 0.05


@pytest.mark.parametrize(("pair_count", "effect"), [(12, 2.0), (40, 0.8), (400, 0.25)])
@pytest.mark.parametrize("is_balanced", [False, True])
def test_planted_mean_is_detected_beside_a_large_alternating_axis(pair_count, effect, is_balanced):
    rng = np.random.default_rng(0)
    tests = [compute_sign_flip_test(make_cells(rng, pair_count, effect, is_balanced), 0) for _ in range(20)]
    assert np.mean([test.is_significant for test in tests]) >= 0.9


def test_four_pairs_pass_only_if_their_signs_agree():
    differences = 1 + 0.1 * np.random.default_rng(0).standard_normal((4, 24))
    assert compute_sign_flip_test([differences], 0).is_significant
    assert not compute_sign_flip_test([differences * [[1], [-1], [1], [-1]]], 0).is_significant
    assert not compute_sign_flip_test([differences[:1]], 0).is_significant
