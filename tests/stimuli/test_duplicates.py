"""Duplicate and overlapping pairs in statistics and splits."""

from itertools import permutations

import pytest
from numpy.testing import assert_allclose

import tlloc
from tlloc import Pairs

CAPITALS = Pairs(*zip(*permutations([f"The capital of land {n} is" for n in range(20)], 2), strict=True))


def test_duplicates_count_in_means_but_not_in_tests_or_intervals(load, pairs):
    model = load("gpt2")
    distinct = pairs[:12]
    rows = [*range(12), *[0, 1, 2] * 19]
    repeated = Pairs([distinct.good[i] + " " * (n > 40) for n, i in enumerate(rows)], distinct[rows].bad)
    assert len(repeated.without_repeats().good) == 12
    repeated = distinct[rows]
    for rank in (
        lambda p: tlloc.localize(model, p),
        lambda p: tlloc.capture(model, p).contrast(),
        lambda p: tlloc.capture(model, p).contrast("auroc"),
        lambda p: tlloc.control_for(tlloc.capture(model, p), "length", model=model),
    ):
        assert_allclose(rank(repeated).p_values, rank(distinct).p_values, atol=1e-3)
    assert_allclose(tlloc.localize(model, repeated).values, tlloc.capture(model, repeated).contrast().values, atol=1e-3)
    repeated_effect, distinct_effect = (tlloc.ablate(model, p, "L0.H1 L1.H2") for p in (repeated, distinct))
    for interval in ("drop_interval", "excess_drop_interval", "difference_drop_interval"):
        assert_allclose(getattr(repeated_effect, interval), getattr(distinct_effect, interval), atol=1e-5)
    assert repeated_effect.intact.interval == distinct_effect.intact.interval
    assert repeated_effect.intact.accuracy == distinct_effect.intact.correct[rows].mean()
    assert len(tlloc.localize(model, distinct[[0] * 30]).significant()) == 0


@pytest.mark.parametrize(
    "transform", [lambda t: f"{t} ", lambda t: f" {t}\n", str.lower, lambda t: t.replace(" ", "\xa0")]
)
def test_leak_detection_ignores_spacing_and_case(load, pairs, transform):
    units = tlloc.localize(load("gpt2"), pairs).top(n=2)
    variant = Pairs(map(transform, pairs.good), map(transform, pairs.bad))
    assert tlloc.ablate(load("gpt2"), variant, units, controls=0).leaked == len(pairs)
    train, test = Pairs(pairs.good + variant.good, pairs.bad + variant.bad).split()
    assert not test.sharing_a_sentence(train.good + train.bad).any()


def test_split_drops_pairs_that_link_both_halves():
    with pytest.warns(UserWarning, match="200 of these 380 pairs are dropped"):
        train, test = CAPITALS.split()
    assert (len(train), len(test)) == (90, 90)
    assert not {*train.good, *train.bad} & {*test.good, *test.bad}
    with pytest.warns(UserWarning, match="dropped"):
        assert sorted(CAPITALS[::-1].split()[0]) == sorted(train) != sorted(CAPITALS.split(seed=1)[0])
        assert len(CAPITALS.split(0.8)[0]) > 3 * len(CAPITALS.split(0.8)[1]) > 0
    assert CAPITALS.split(protocol=tlloc.PAPER) == (CAPITALS[:190], CAPITALS[190:])
