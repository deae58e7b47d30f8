"""Pooled moments, and Welch's t computed from them."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tlloc.stats.contrast import compute_welch_t, estimate_rounding_noise
from tlloc.stats.moments import ContrastMoments, Moments


@given(st.lists(st.integers(1, 9), min_size=2, max_size=6), st.sampled_from([0, 1e6]))
def test_pooled_moments_do_not_depend_on_chunking(sizes, offset):
    sample = np.random.default_rng(0).normal(offset, 1, (sum(sizes), 3))
    pooled = sum(map(Moments.from_sample, np.split(sample, np.cumsum(sizes)[:-1])), Moments())
    assert_allclose(pooled.mean, sample.mean(0), atol=1e-12)
    assert_allclose(pooled.variance, sample.var(0, ddof=1), rtol=1e-7)


def test_rounding_noise_is_constant_and_perfect_separation_is_finite():
    rng = np.random.default_rng(0)
    good, bad = rng.normal(1, 0.3, (2, 50, 1, 4))
    good[:, 0, :3] = (0, 1e-3 + 1e-7, 2)
    bad[:, 0, :3] = (0, 1e-3, 1)
    good[:, 0, 1] += rng.normal(0, 1e-8, 50)
    sides = ContrastMoments(Moments.from_sample(good), Moments.from_sample(bad))
    t, constant = compute_welch_t(sides, estimate_rounding_noise(sides))
    assert constant.tolist() == [[True, True, False, False]]
    assert t[0, :2].tolist() == [0, 0]
    assert 1e3 < t[0, 2] < np.inf
