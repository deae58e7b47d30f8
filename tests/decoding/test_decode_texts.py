"""The logit lens's top tokens, and the lens and direct effects of `Texts`, equal plain Hugging Face."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from samples import CLOSE, FAMILY_ARGUMENTS
from transformers import AutoModelForMaskedLM, AutoTokenizer

import tlloc
from tlloc import CachedRun, NotApplicableError, Pairs, Texts
from tlloc.core.errors import ModelUnavailableError

STRINGS = ["The teachers near the old gate", "The pilots", "The pilots are late.", "The pilots"]
ANSWER_IDS = [40, 41, 42, 43]


def compute_lens_log_probabilities(reference_model, text):
    """Return layer by position by vocabulary, and the text's tokens."""
    streams = torch.from_numpy(reference_model.read_features(text, "resid")).unbind(1)
    runs = [reference_model._run(text, False, {("resid", len(streams) - 1): lambda _, x=x: x[None]}) for x in streams]
    return torch.cat([logits for _, logits in runs]).log_softmax(-1), runs[0][0][0]


def assert_top_tokens_equal(frame, log_probabilities):
    expected = log_probabilities.topk(frame["rank"].max())
    assert_array_equal(frame["token_id"], expected.indices.flatten())
    assert_allclose(frame["probability"], expected.values.exp().flatten(), rtol=1e-3)


@pytest.mark.parametrize(("family", "is_hooked"), FAMILY_ARGUMENTS)
def test_lens_and_direct_effects_equal_hugging_face(load, get_reference_model, family, is_hooked):
    model = load(family, is_hooked)
    lens = CachedRun(model, STRINGS).logit_lens(top_k=3)
    run = CachedRun(model, Texts(STRINGS, ANSWER_IDS, exact_answers=True))
    answer_lens = run.logit_lens()
    effects = run.direct_effects("head")
    for index, (text, answer) in enumerate(zip(STRINGS, ANSWER_IDS, strict=True)):
        expected, tokens = compute_lens_log_probabilities(get_reference_model(family), text)
        assert_allclose(lens.scores[index], expected[:, range(len(tokens) - 1), tokens[1:]].sum(1), **CLOSE)
        assert_allclose(answer_lens.scores[index], expected[:, -1, answer], **CLOSE)
        assert_top_tokens_equal(lens.get_top_tokens().query("text == @index"), expected[:, -1])
        total = np.nansum(effects.scores[index]) + sum(part[index] for part in effects.other_parts.values())
        assert_allclose(total, expected[-1, -1, answer] - expected[-1, -1].mean(), **CLOSE)


def test_single_answer_effects_subtract_to_those_of_a_logit_difference(model):
    expected = CachedRun(model, Texts("The pilots", (40, 41), exact_answers=True)).direct_effects("neuron").values
    effects = CachedRun(model, Texts(["The pilots"] * 2, [40, 41], exact_answers=True)).direct_effects("neuron")
    assert_allclose(effects.scores[0] - effects.scores[1], expected, **CLOSE)
    assert "logit minus the mean logit" in repr(effects)


def test_texts_with_two_answers_equal_pairs(model):
    answers = [(" are", " is")] * 2
    paired = CachedRun(model, Pairs(STRINGS[:2], ["The teacher", "The pilot"], answers))
    alone = CachedRun(model, Texts(STRINGS[:2], answers))
    assert_allclose(alone.direct_effects().scores, paired.direct_effects().scores[0], **CLOSE)
    assert_allclose(alone.logit_lens().scores, paired.logit_lens().scores[0], **CLOSE)
    good_tokens = paired.logit_lens().get_top_tokens().query("side == 'good'")
    assert_array_equal(alone.logit_lens().get_top_tokens()["token"], good_tokens["token"])


def test_sentence_pairs_decode_the_first_differing_token(model, get_reference_model):
    lens = CachedRun(model, Pairs(["The pilots are late."], ["The pilots is late."])).logit_lens()
    expected, _ = compute_lens_log_probabilities(get_reference_model("gpt2"), "The pilots")
    assert_top_tokens_equal(lens.get_top_tokens().query("side == 'bad'"), expected[:, -1])


def test_top_tokens_of_pairs_are_refused_after_the_model_changes(model, pairs):
    with tlloc.ablating(model, "L0.H1"):
        lens = CachedRun(model, pairs[:2]).logit_lens()
    assert "top tokens" not in repr(lens)
    with pytest.raises(ModelUnavailableError):
        lens.get_top_tokens()


@pytest.mark.parametrize(
    ("answer", "message"), [(None, "answer of one token"), (" complain loudly", r"has \d+ tokens")]
)
def test_direct_effects_refuse_texts_without_a_one_token_answer(model, answer, message):
    with pytest.raises(NotApplicableError, match=message):
        CachedRun(model, Texts("The pilots", answer)).direct_effects()


@pytest.mark.parametrize("method", ["logit_lens", "direct_effects"])
@pytest.mark.parametrize("stimuli", [Texts("The pilots", " are"), Pairs(["The pilots"], ["It"], [(" are", " is")])])
def test_results_round_trip_and_display(model, method, stimuli, tmp_path):
    result = getattr(CachedRun(model, stimuli), method)()
    result.save(tmp_path / "result.safetensors")
    loaded = tlloc.load(tmp_path / "result.safetensors")
    assert loaded.to_frame().equals(result.to_frame())
    assert repr(loaded) == repr(result)
    assert ("top tokens" in repr(loaded)) == (method == "logit_lens")
    assert loaded.plot().to_json() == result.plot().to_json()


def test_masked_model_decodes_a_mask_after_the_text(load, get_model_directory):
    plain = AutoModelForMaskedLM.from_pretrained(get_model_directory("bert")).eval()
    tokenizer = AutoTokenizer.from_pretrained(get_model_directory("bert"))
    frame = CachedRun(load("bert"), "The pilots").logit_lens().get_top_tokens()
    with torch.no_grad():
        *prompt_ids, separator_id = tokenizer("The pilots").input_ids
        ids = torch.tensor([[*prompt_ids, tokenizer.mask_token_id, separator_id]])
        states = torch.cat(plain(ids, output_hidden_states=True).hidden_states[1:])
        assert_top_tokens_equal(frame, plain.cls(states)[:, -2].log_softmax(-1))
