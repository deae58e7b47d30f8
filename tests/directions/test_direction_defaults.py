"""What `mean_difference` computes and refuses, and empty cells."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tlloc
from tlloc.core import storage

WORDS = [" a", " is", " was", " pilot"]


def make_prompts(forms):
    rows = [(first, second, form_pair) for first in WORDS for second in WORDS for form_pair in forms]
    good, bad = (
        [{"start": f"The{a}{b}", "noun": form_pair[side], "end": " was"} for a, b, form_pair in rows] for side in (0, 1)
    )
    answers = [(" a", " was") if form_pair == forms[0] else (" was", " a") for *_, form_pair in rows]
    return tlloc.Pairs.from_regions(good, bad, answers, metadata={"form": [form_pair[0] for *_, form_pair in rows]})


ONE_SIDED = make_prompts([(" is", " are")])
BALANCED = make_prompts([(" is", " are"), (" are", " is")])


def test_mean_difference_is_the_normalized_mean_of_good_minus_bad(model):
    direction = tlloc.find_directions(model, ONE_SIDED)[1, "end"]
    good, bad = tlloc.CachedRun(model, ONE_SIDED).activations("resid", positions="end").values[:, :, 1]
    expected = (good - bad).mean(axis=0)
    assert_allclose(direction.vector, expected / np.linalg.norm(expected), atol=1e-4)


def test_probe_without_a_label_refuses_a_balanced_set(load):
    with pytest.raises(tlloc.NotApplicableError, match="label="):
        tlloc.find_directions(load("gpt2"), BALANCED, method="probe")


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, 3)], ids=["mirrored", "alternating"])
def test_mean_difference_refuses_a_balanced_set_and_its_advice_works(model, rows):
    with pytest.raises(tlloc.NotApplicableError, match=r'label=.*method="svd"'):
        tlloc.find_directions(model, BALANCED[rows])
    by_label = tlloc.find_directions(model, BALANCED[rows], label="form")[0, "noun"]
    assert by_label.angle(tlloc.find_directions(model, BALANCED[rows], method="svd")[0, "noun"]) < 40


def test_mean_difference_refuses_a_rank_above_one(model):
    with pytest.raises(tlloc.InputError, match='method="svd"'):
        tlloc.find_directions(model, ONE_SIDED, rank=2)


@pytest.mark.parametrize(
    ("version", "label", "expected"), [(3, None, "svd"), (3, "form", "mean_difference"), (4, None, "mean_difference")]
)
def test_saved_directions_name_the_method_that_computed_them(load, tmp_path, monkeypatch, version, label, expected):
    directions = replace(tlloc.find_directions(load("gpt2"), ONE_SIDED), label=label)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", version)
        directions.save(tmp_path / "directions.safetensors")
    assert tlloc.load(tmp_path / "directions.safetensors").method == expected


@pytest.mark.parametrize("method", ["mean_difference", "svd", "probe", "das"])
def test_only_the_cell_without_a_difference_is_empty(load, tmp_path, method):
    model = load("pythia")  # block 0's MLP runs in parallel with attention, so it sees only its own token
    directions = tlloc.find_directions(model, ONE_SIDED, "neuron", method=method, steps=2)
    assert directions.regions == ("noun", "end")
    assert_array_equal(directions.is_fitted, [[True, False], [True, True], [True, True]])
    with pytest.raises(tlloc.NotApplicableError, match="Layer 0 has no direction at 'end'"):
        directions[0, "end"]
    assert len(directions.to_frame()) == len(directions.plot().data[0].x) == 5

    run = tlloc.CachedRun(model, ONE_SIDED)
    result = run.patch(directions)
    arrays = [result.values, result.selectivity, result.accuracy, *result.interval, *result.accuracy_interval]
    for values in (*arrays, result.plot().data[0].z):
        assert_array_equal(~np.isnan(values), directions.is_fitted)
    assert_allclose(result.changes[2, 1], run.patch(directions[2, "end"]).changes[0], atol=1e-4)
    for saved in (directions, result):
        saved.save(tmp_path / "saved.safetensors")
        assert repr(tlloc.load(tmp_path / "saved.safetensors")) == repr(saved)
        assert "nan" not in repr(saved)
