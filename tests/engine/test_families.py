"""Every family equals plain Hugging Face, run one sentence at a time."""

import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from reference_model import SITES
from samples import AWKWARD, CLOSE, LONG, MODELS

import tlloc
from tlloc.models.model_adapter import CHECKED_FAMILIES, ModelAdapter

SCORABLE = AWKWARD[[0, 1, 2, 4, 5, 6]]  # under PAPER, a single token has no score
for_each_protocol = pytest.mark.parametrize("protocol", [tlloc.DEFAULT, tlloc.PAPER], ids=str)


@pytest.fixture(params=MODELS)
def models(request, load, get_reference_model):
    family, hooked = request.param
    return load(family, hooked), get_reference_model(family)


def test_every_checked_family_has_a_tiny_config():
    configs = (tiny.CONFIGS | tiny.MASKED).values()  # the masked ones in test_masked.py
    assert {config().get_text_config().model_type for config in configs} >= CHECKED_FAMILIES


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_packing_is_enabled_for_checked_families(load, family):
    tlloc.score(load(family), AWKWARD)  # the libraries add hooks of their own on first use
    assert ModelAdapter(load(family)).allows_packing == (family != "bloom")


def test_sample_lengths_span_the_sliding_window(get_reference_model):
    lengths = [len(get_reference_model("mistral").encode_text(text)) for text in AWKWARD.good + AWKWARD.bad]
    assert min(lengths) == 2
    assert max(lengths) > 2 * tiny.WINDOW


@for_each_protocol
def test_activations_equal_hugging_face(models, protocol, pairs):
    model, reference_model = models
    mixed = tlloc.Pairs(AWKWARD.good + pairs.good[:8], AWKWARD.bad + pairs.bad[:8])
    for site in SITES:
        activations = tlloc.capture(model, mixed, site, protocol=protocol)
        assert_allclose(
            activations.good, reference_model.read_last_token_units(mixed.good, site, protocol == tlloc.PAPER), **CLOSE
        )
        assert_allclose(
            activations.bad, reference_model.read_last_token_units(mixed.bad, site, protocol == tlloc.PAPER), **CLOSE
        )


@for_each_protocol
def test_scores_equal_hugging_face(models, protocol):
    model, reference_model = models
    paper = protocol == tlloc.PAPER
    pairs = SCORABLE if paper else AWKWARD
    scores = tlloc.score(model, pairs, protocol=protocol)
    assert_allclose(scores.good, reference_model.compute_scores(pairs.good, paper), **CLOSE)
    assert_allclose(scores.bad, reference_model.compute_scores(pairs.bad, paper), **CLOSE)
    assert scores.ties == 1


@pytest.mark.parametrize("units", ["L0.R3 L2.R7", "L1.A5", "L2.M0 L1.M31", "L1.N4 L1.N40", "L1.H3 L2.H0"])
def test_zero_ablation(models, units):
    model, reference_model = models
    effect = tlloc.ablate(model, AWKWARD, units, controls=1)
    assert_allclose(effect.ablated.good, reference_model.compute_scores(AWKWARD.good, units=effect.units), **CLOSE)
    assert_allclose(
        effect.controls[0].bad, reference_model.compute_scores(AWKWARD.bad, units=effect.control_units[0]), **CLOSE
    )
    assert np.abs(effect.ablated.good - effect.intact.good).max() > 10 * CLOSE["atol"]


@for_each_protocol
def test_mean_ablation_of_all_sites_at_once(models, protocol):
    model, reference_model = models
    paper = protocol == tlloc.PAPER
    reference = AWKWARD[1:]
    if paper:
        fill = {
            s: np.mean([reference_model.read_features(text, s, True)[-1] for text in reference.good]) for s in SITES
        }
    else:
        texts = reference.good + reference.bad
        fill = {
            s: np.concatenate([reference_model.read_features(text, s)[1:] for text in texts]).mean(0) for s in SITES
        }
    units = tlloc.Units("L0.H1 L1.A2 L1.N3 L2.M4 L1.R5 L2.R6 L2.H2")
    effect = tlloc.ablate(model, SCORABLE, units, fill="mean", reference=reference, controls=0, protocol=protocol)
    assert_allclose(
        effect.ablated.good, reference_model.compute_scores(SCORABLE.good, paper, units=units, fill=fill), **CLOSE
    )


def test_prompts_with_answers(models):
    model, reference_model = models
    answers = [(" are", " is"), (" complain loudly", " complains"), (" was", " was not")]
    prompts = tlloc.Pairs(["The pilots", LONG, "It"], ["The pilot", f"{LONG} He", "We"], answers)

    def compute_margin(prompt, right, wrong):
        start = len(reference_model.encode_text(prompt)) - 1
        return (
            reference_model.compute_log_probs(prompt + right)[start:].sum()
            - reference_model.compute_log_probs(prompt + wrong)[start:].sum()
        )

    scores = tlloc.score(model, prompts)
    for actual, texts in ((scores.good, prompts.good), (scores.bad, prompts.bad)):
        assert_allclose(
            actual, [compute_margin(text, *answer) for text, answer in zip(texts, answers, strict=True)], **CLOSE
        )
    assert scores.accuracy == np.mean(scores.good > 0)
