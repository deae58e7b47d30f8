"""Tokens and activations of `Texts` equal those of plain Hugging Face."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from samples import CLOSE, FAMILY_ARGUMENTS

import tlloc
from tlloc import NotApplicableError, Texts

STRINGS = ["The pilots are late.", "The pilots", "The teachers near the old gate", "It"]


@pytest.mark.parametrize(("family", "is_hooked"), FAMILY_ARGUMENTS)
def test_tokens_and_activations_equal_hugging_face(load, get_reference_model, family, is_hooked):
    model = load(family, is_hooked)
    reference_model = get_reference_model(family)
    ids = [list(reference_model.encode_text(text)) for text in STRINGS]
    assert list(map(list, tlloc.tokenize(model, STRINGS).ids)) == ids

    captured = tlloc.capture(model, STRINGS).values
    activations = tlloc.CachedRun(model, STRINGS).activations()
    assert activations.dims == ("text", "position", "layer", "unit")
    for index, tokens in enumerate(ids):
        with torch.no_grad():
            states = reference_model.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        expected = torch.stack(states[1:-1], dim=2)[0].numpy()  # the last state is after the final norm
        assert_allclose(captured[index, :-1], expected[-1], **CLOSE)
        assert_allclose(activations[index, : len(tokens), :-1], expected, **CLOSE)
        assert np.isnan(activations[index, len(tokens) :]).all()


def test_capture_selects_sites_texts_and_units(model):
    texts = Texts(STRINGS, metadata={"number": range(4)})
    captured = tlloc.capture(model, texts, ["head", "neuron"], pooling="mean")
    paired = tlloc.capture(model, tlloc.Pairs(STRINGS, STRINGS[::-1]), ["head", "neuron"], pooling="mean")
    assert_allclose(captured.at("neuron")[[2, 0]].values, paired.at("neuron").good[[2, 0]], **CLOSE)
    assert_allclose(captured[1].head_vectors, paired.head_vectors[1:2], **CLOSE)
    frame = captured.to_frame("L1.N4")
    assert list(frame) == ["text", "number", "L1.N4"]
    assert_array_equal(frame["L1.N4"], captured.at("neuron").values[:, 1, 4])


def test_capture_leaves_out_texts_whose_region_is_empty(model):
    texts = Texts.from_regions([{"subject": "", "rest": "It is"}, {"subject": "The pilots", "rest": " are"}])
    captured = tlloc.capture(model, texts, pooling="subject")
    assert captured.provenance.left_out == 1
    assert_allclose(captured.values, tlloc.capture(model, "The pilots").values, **CLOSE)


@pytest.mark.parametrize("function", [lambda captured: captured.contrast(), tlloc.stability, tlloc.cross_validate])
def test_contrasts_explain_how_to_make_pairs(model, function):
    with pytest.raises(NotApplicableError, match=r"needs minimal pairs.*tlloc\.Pairs"):
        function(tlloc.capture(model, STRINGS))


@pytest.mark.parametrize("function", [tlloc.capture, tlloc.tokenize])
@pytest.mark.parametrize("texts", [STRINGS[0], Texts(STRINGS, [(" are", " is")] * 4), [5, 6, 7]])
def test_results_round_trip_and_display(model, function, texts, tmp_path):
    result = function(model, texts)
    result.save(tmp_path / "result.safetensors")
    loaded = tlloc.load(tmp_path / "result.safetensors")
    assert loaded.to_frame().equals(result.to_frame())
    assert repr(loaded) == repr(result)
    assert loaded.plot().data


def test_tokenize_reports_single_answers(model):
    report = tlloc.tokenize(model, Texts(STRINGS[1:3], ["are", "complain loudly"]))
    assert list(map("".join, report.right)) == [" are", " complain loudly"]
    assert report.wrong == ()
