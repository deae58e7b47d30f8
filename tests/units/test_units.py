import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference_model import SITES

import tlloc
from tlloc import Unit, Units
from tlloc.units.grid import Grid

units = st.builds(Unit, st.sampled_from(SITES), st.integers(0, 2), st.integers(0, 2))


@given(units)
def test_name_round_trip(unit):
    assert Unit.parse(str(unit)) == Unit.parse(f" {str(unit).lower()} ") == unit


def test_names_are_parsed():
    assert Units("L5.H1, L5.N1234 L0.R7").members == (Unit("head", 5, 1), Unit("neuron", 5, 1234), Unit("resid", 0, 7))
    assert "L5.H1" in Units([Unit("head", 5, 1)])
    with pytest.raises(tlloc.InputError, match=r"like L5\.H1"):
        Units("5.1")


@given(st.lists(units), st.lists(units))
def test_operators_are_those_of_sets_and_keep_order(first, second):
    a, b = Units(first), Units(second)
    assert (set(a & b), set(a | b), set(a - b)) == (set(a) & set(b), set(a) | set(b), set(a) - set(b))
    assert list(a - b) == [unit for unit in dict.fromkeys(first) if unit not in second]
    assert len({a, Units(reversed(first))}) == 1


def test_values_are_immutable(model, pairs):
    ranking = tlloc.localize(model, pairs)
    with pytest.raises(dataclasses.FrozenInstanceError):
        ranking.top(n=2).members = ()
    with pytest.raises(ValueError, match="read-only"):
        ranking.values[0, 0] = 1


def test_top_is_sorted_by_signed_t_over_all_layers(model, pairs):
    ranking = tlloc.localize(model, pairs)
    top = ranking.top(percent=10)
    assert [ranking.values[unit.layer, unit.index] for unit in top] == sorted(ranking.values.flat, reverse=True)[:9]
    assert top[:3] == ranking.top(n=3)
    assert top[0] == Unit("resid", *np.unravel_index(ranking.values.argmax(), (3, 32)))
    assert ranking.to_frame()["unit"].head(9).tolist() == top.names
    assert top.where(lambda unit: unit.layer == 1).names == [name for name in top.names if name.startswith("L1.")]


def test_ties_do_not_exceed_k(model, pairs):
    tied = dataclasses.replace(tlloc.localize(model, pairs), values=np.ones((3, 32)))
    assert tied.top(n=2).names == ["L0.R0", "L0.R1"]


def test_percentages_round_down_exactly(model, pairs):
    info = dataclasses.replace(tlloc.localize(model, pairs).model, n_layers=10, d_model=1000)
    assert [Grid(info, ("resid",)).count_from_percent(percent) for percent in (0.57, 1, 1.009, 100)] == [
        57,
        100,
        100,
        10_000,
    ]


def test_several_sites_make_one_ranking(model, pairs):
    joint = tlloc.localize(model, pairs, ["mlp_out", "head"])
    assert joint.values.shape == (3, 4 + 32)
    for site in joint.sites:
        assert_allclose(joint[site].values, tlloc.localize(model, pairs, site).values, atol=1e-4)
    values = [joint[unit.site].values[unit.layer, unit.index] for unit in joint.top(percent=100)]
    assert values == sorted(joint.values.flat, reverse=True)


def test_overlap():
    overlap = tlloc.overlap({"b": "L0.N1 L0.N2 L0.N3 L0.N4", "a": "L0.N4 L1.N4"})
    assert_array_equal(overlap.values, [[100, 25], [50, 100]])
    assert overlap["a", "b"] == 50
    assert overlap.to_frame().iloc[1].tolist() == ["b", "a", 1, 25]
    assert overlap.chance is None


def test_overlap_by_chance(model, pairs):
    ranking = tlloc.localize(model, pairs)
    assert_array_equal(tlloc.overlap({"a": ranking.top(n=12), "b": ranking.top(n=24)}).chance, [12.5, 25])


def test_hook_indices(load):
    units = tlloc.Units("L1.N5 L0.H2 L1.N3")
    model = load("gpt2")
    assert units.hook_indices() == {"blocks.1.mlp.hook_post": [5, 3], "blocks.0.attn.hook_z": [2]}
    hooks = [
        (name, lambda x, hook, indices=indices: x.index_fill(2, torch.tensor(indices), 0))
        for name, indices in units.hook_indices().items()
    ]
    expected = model.run_with_hooks("It is", fwd_hooks=hooks)
    with tlloc.ablating(model, units, protocol=tlloc.PAPER):
        assert torch.equal(model("It is"), expected)
