from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tlloc


def count_by_layer(units):
    return Counter((unit.site, unit.layer) for unit in units)


def test_controls_are_other_units_matched_per_layer_and_seeded(model, pairs):
    units = tlloc.localize(model, pairs, ["neuron", "resid"]).top(n=15)
    effect = tlloc.ablate(model, pairs, units)
    assert len(set(effect.control_units)) == len(effect.controls) == 4
    assert all(
        count_by_layer(control) == count_by_layer(units) and not control & units for control in effect.control_units
    )
    assert tlloc.ablate(model, pairs, units).control_units == effect.control_units
    assert tlloc.ablate(model, pairs, units, seed=1).control_units != effect.control_units


def test_paper_controls_come_from_any_layer(model, pairs):
    units = tlloc.Units(f"L0.R{index}" for index in range(16))
    for control in tlloc.ablate(model, pairs, units, protocol=tlloc.PAPER).control_units:
        assert len(control) == 16
        assert not control & units
        assert len(count_by_layer(control)) > 1


def test_controls_use_the_next_layer_when_too_few_heads_remain(model, pairs):
    (control,) = tlloc.ablate(model, pairs, "L0.H0 L0.H1 L0.H2", controls=1).control_units
    assert count_by_layer(control) == {("head", 0): 1, ("head", 1): 2}


def test_evaluation_on_the_selection_pairs_is_flagged(model, pairs, tmp_path):
    train, test = pairs.split()
    tlloc.localize(model, train).top(n=5).save(tmp_path / "units")
    units = tlloc.load(tmp_path / "units")
    assert tlloc.ablate(model, test, units, controls=0).held_out
    for test_pairs, tested_units, leaked in [
        (train, units, 20),
        (pairs, units[:2], 20),
        (train[:3], tlloc.Units("L0.R0") | units, 3),
    ]:
        effect = tlloc.ablate(model, test_pairs, tested_units, controls=0)
        assert (effect.held_out, effect.leaked) == (False, leaked)
        assert all(
            "Not held out" in displayed for displayed in (repr(effect), effect._repr_html_(), effect.plot().to_json())
        )
        assert not effect.to_frame()["held_out"].any()


def test_mean_fill_defaults_to_the_selection_pairs(model, pairs):
    first = pairs[:10]
    second = pairs[10:20]
    test = pairs[20:]
    units, other_units = (tlloc.localize(model, part).top(n=5) for part in (first, second))

    def compute_scores(units, **reference):
        return tlloc.ablate(model, test, units, fill="mean", controls=0, **reference).ablated.good

    assert_array_equal(compute_scores(units), compute_scores(units.names, reference=first))
    assert_allclose(compute_scores(units | other_units), compute_scores(units | other_units, reference=pairs[:20]))
    assert not np.allclose(compute_scores(units), compute_scores(units, reference=second))


def test_drops_and_their_intervals(model, pairs):
    effect = tlloc.ablate(model, pairs, tlloc.localize(model, pairs).top(percent=30))
    accuracies = [np.mean(s.good > s.bad) for s in (effect.intact, effect.ablated, *effect.controls)]
    assert effect.to_frame()["accuracy"].tolist() == accuracies
    assert effect.drop == pytest.approx(accuracies[0] - accuracies[1])
    assert effect.excess_drop == pytest.approx(np.mean(accuracies[2:]) - accuracies[1])
    assert effect.drop_interval.low < effect.drop < effect.drop_interval.high
    assert effect.excess_drop_interval.low < effect.excess_drop < effect.excess_drop_interval.high
    assert_array_equal(effect.intact.good, tlloc.score(model, pairs).good)


def test_explicit_bos_is_not_duplicated(model):
    compute_scores = tlloc.score(model, tlloc.Pairs(["<s>The pilot", "The pilot"], ["It is", "It is"]))
    assert compute_scores.good[0] == compute_scores.good[1]
