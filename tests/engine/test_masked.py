"""Masked language models in every function, against plain Hugging Face with one mask at a time."""

from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
import torch
from conftest import HAS_HOOKED
from numpy.testing import assert_allclose
from reference_model import SITES
from transformers import AutoModelForMaskedLM, AutoTokenizer

import tlloc

needs_transformer_lens_4 = pytest.mark.skipif(HAS_HOOKED, reason="needs TransformerLens 4")
PAIRS = tlloc.Pairs(
    ["The doctors are late.", "The nurse sings often.", "A tired pilot was calm on Monday.", "Those farmers swim."],
    ["The doctors is late.", "The nurse sing often.", "A tired pilot were calm on Monday.", "Those farmers swims."],
)
PROMPTS = tlloc.Pairs(
    ["The doctors here", "The pilots here"], ["The nurse here", "The farmer here"], [(" are", " is")] * 2
)


class MaskedReferenceModel:
    def __init__(self, directory):
        self.model = AutoModelForMaskedLM.from_pretrained(directory, attn_implementation="eager").eval()
        self.tokenizer = AutoTokenizer.from_pretrained(directory)
        self.blocks = self.model.base_model.encoder.layer

    def run(self, tokens, hooks=None):
        with ExitStack() as stack, torch.no_grad():
            for (site, layer), hook in (hooks or {}).items():
                block = self.blocks[layer]
                dense = block.attention.output.dense if site in ("head", "attn_out") else block.output.dense
                if site in ("head", "neuron"):
                    stack.enter_context(dense.register_forward_pre_hook(lambda _, x, hook=hook: hook(x[0])))
                else:
                    module = block if site == "resid" else dense
                    stack.enter_context(module.register_forward_hook(lambda _, __, y, hook=hook: hook(y)))
            return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    def read_features(self, tokens, site):
        recorded = []
        self.run(tokens, {(site, layer): lambda x: recorded.append(x[0]) for layer in range(len(self.blocks))})
        return torch.stack(recorded, dim=1)

    def encode_text(self, text):
        return self.tokenizer(text)["input_ids"]

    def mask_tokens(self, text, position, within_word=True):
        """Mask the token at `position` and, following Kauf and Ivanova (2023), the later tokens of its word."""
        encoded = self.tokenizer(text)
        words = encoded.word_ids() if within_word else range(len(encoded["input_ids"]))
        masked = [index >= position and word == words[position] for index, word in enumerate(words)]
        return np.where(masked, self.tokenizer.mask_token_id, encoded["input_ids"]).tolist()

    def compute_log_probs(self, text, hooks=None, within_word=True):
        ids = self.encode_text(text)
        runs = (
            (position, self.run(self.mask_tokens(text, position, within_word), hooks))
            for position in range(1, len(ids) - 1)
        )
        return np.array([float(log_probs[position, ids[position]]) for position, log_probs in runs])


def make_zeroing_hook(columns):
    """Return a hook that zeroes `columns` at every token but the first, which stands for BOS."""
    return lambda x: torch.cat([x[:, :1], x[:, 1:].index_fill(-1, columns, 0)], dim=1)


@pytest.fixture(scope="module")
def get_masked_reference(get_model_directory):
    return cache(lambda family: MaskedReferenceModel(get_model_directory(family)))


@pytest.fixture(
    params=["bert", *(pytest.param(family, marks=needs_transformer_lens_4) for family in ("roberta", "xlm_roberta"))]
)
def models(request, load, get_masked_reference):
    return load(request.param), get_masked_reference(request.param)


@pytest.mark.parametrize("site", SITES)
def test_units_are_mean_pooled_over_non_special_tokens(models, site):
    model, reference_model = models
    by_token = [reference_model.read_features(reference_model.encode_text(text), site)[1:-1] for text in PAIRS.good]
    if site == "head":
        by_token = [features.unflatten(2, (4, -1)).norm(dim=-1) for features in by_token]
    activations = tlloc.capture(model, PAIRS, site)
    assert (activations.pooling, activations.model.masked) == ("mean", True)
    assert "pooling mean" in repr(activations)
    assert_allclose(activations.good, [units.mean(0) for units in by_token], atol=2e-5)
    assert_allclose(tlloc.capture(model, PAIRS, site, pooling="last").good, [u[-1] for u in by_token], atol=2e-5)


@pytest.mark.parametrize(("protocol", "reduce"), [("default", np.sum), ("paper", np.mean)])
def test_score_is_the_pseudo_log_likelihood(models, protocol, reduce):
    model, reference_model = models
    scores = tlloc.score(model, PAIRS, protocol=protocol)
    expected = [
        reduce(reference_model.compute_log_probs(text, within_word=protocol == "default"))
        for text in PAIRS.good + PAIRS.bad
    ]
    assert_allclose([*scores.good, *scores.bad], expected, atol=1e-4)


def test_prompt_is_scored_on_its_masked_answer(models):
    model, reference_model = models
    n_tokens = len(reference_model.encode_text(PROMPTS.good[0])) - 2
    right, wrong = (
        reference_model.compute_log_probs(PROMPTS.good[0] + answer)[n_tokens:].sum() for answer in PROMPTS.answers[0]
    )
    assert tlloc.score(model, PROMPTS).good[0] == pytest.approx(right - wrong, abs=1e-4)


@pytest.mark.parametrize("site", SITES)
def test_ablation_streamed_and_cached(models, site):
    model, reference_model = models
    width = 8 if site == "head" else 1
    hooks = {(site, 1): make_zeroing_hook(torch.arange(2 * width, 3 * width))}
    expected = [reference_model.compute_log_probs(text, hooks).sum() for text in PAIRS.good]
    unit = tlloc.Unit(site, 1, 2)
    assert_allclose(tlloc.ablate(model, PAIRS, unit, controls=1).ablated.good, expected, atol=1e-4)
    assert_allclose(tlloc.CachedRun(model, PAIRS).ablate(unit, controls=0).ablated.good, expected, atol=1e-4)
    with tlloc.ablating(model, unit):
        assert_allclose(tlloc.score(model, PAIRS).good, expected, atol=1e-4)


def test_later_position_affects_earlier_scores(load):
    effect = tlloc.ablate(load("bert"), PAIRS, "L0.R1 L0.R2", positions=-1, controls=0)
    assert np.abs(effect.ablated.good - effect.intact.good).min() > 0


def test_patch_source_has_the_same_token_masked(load, get_masked_reference):
    reference_model = get_masked_reference("bert")
    pair = PAIRS[:1]
    good, bad = reference_model.encode_text(pair.good[0]), reference_model.encode_text(pair.bad[0])
    assert len(good) == len(bad)
    change = 0
    for position in range(1, len(bad) - 1):
        source_values = reference_model.read_features(reference_model.mask_tokens(pair.good[0], position), "head")[
            :, 1, 16:24
        ]
        hooks = {
            ("head", 1): lambda x, source_values=source_values: torch.cat(
                [x[..., :16], source_values[None], x[..., 24:]], dim=-1
            )
        }
        change += float(
            (
                reference_model.run(reference_model.mask_tokens(pair.bad[0], position), hooks)
                - reference_model.run(reference_model.mask_tokens(pair.bad[0], position))
            )[position, bad[position]]
        )
    run = tlloc.CachedRun(load("bert"), pair)
    assert abs(change) > 1e-3
    assert run.patch(site="head").values[1, 2] == pytest.approx(change, abs=1e-4)
    assert run.patch(site="resid").values.shape == (3, len(bad))


def test_patching_everything_restores_a_prompt(load):
    all_units = [f"L2.R{index}" for index in range(32)]
    assert tlloc.CachedRun(load("bert"), PROMPTS).patch(all_units).values == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("pairs", [PAIRS, PROMPTS], ids=["sentences", "prompts"])
def test_attribution_equals_finite_differences(get_model_directory, pairs):
    model = tlloc.load_model(get_model_directory("bert"), dtype="float64", device="cpu")
    ranking = tlloc.attribute(model, pairs, "neuron")
    perturbed = tlloc.steer(model, pairs, ranking.top(n=1), scale=1 - 1e-5, positions=slice(1, None), controls=0)
    if pairs.answers is None:
        assert perturbed.difference_drop / 1e-5 == pytest.approx(ranking.values.max(), rel=1e-3)
    patching = tlloc.attribute(model, pairs, "neuron", method="patching")
    assert tlloc.check_estimates(model, pairs, patching, n=8).correlation > 0.9


def test_inspect_tokenize_fills_and_dose_curve(load, get_masked_reference):
    model, reference_model = load("bert"), get_masked_reference("bert")
    ranking = tlloc.localize(model, PAIRS, "head")
    page = tlloc.inspect(model, PAIRS, "L1.H2", benchmark={})
    with torch.no_grad():
        patterns = reference_model.model(
            torch.tensor([reference_model.encode_text(PAIRS.good[0])]), output_attentions=True
        ).attentions
    assert_allclose(page.attention[0], patterns[1][0, 2], atol=1e-5)
    assert "L1.H2" in page._repr_html_()
    assert tlloc.tokenize(model, PAIRS).good[0][-1] == "</s>"
    for fill in ("mean", "resample"):
        assert tlloc.ablate(model, PAIRS, ranking.top(n=2), fill=fill, text=["The pilot sings."]).damage != 0
    assert tlloc.dose_curve(model, PAIRS, ranking, [1, 2]).ks == [1, 2]


def test_damage_is_measured_on_every_fourth_token(load, get_masked_reference):
    reference_model = get_masked_reference("bert")
    text = "The tired doctors were calm on Monday."
    hooks = {("resid", 0): make_zeroing_hook(torch.tensor([3]))}
    expected = (reference_model.compute_log_probs(text) - reference_model.compute_log_probs(text, hooks))[::4].mean()
    assert tlloc.ablate(load("bert"), PAIRS, "L0.R3", text=[text]).damage == pytest.approx(expected, abs=1e-5)


@pytest.mark.real
def test_multilingual_bert_scores_russian_agreement():
    name = "bert-base-multilingual-cased"
    model = tlloc.load_model(name)
    pairs = tlloc.Pairs(["Она читала книгу."], ["Она читали книгу."])
    scores = tlloc.score(model, pairs)
    assert scores.accuracy == 1
    assert scores.good[0] == pytest.approx(MaskedReferenceModel(name).compute_log_probs(pairs.good[0]).sum(), abs=1e-3)


@pytest.mark.real
def test_within_word_masking_removes_the_multi_token_bias():
    model = tlloc.load_model("bert-base-multilingual-cased")
    pairs = tlloc.Pairs(["The boys swim."], ["The boys swims."])
    assert tlloc.score(model, pairs).margin == pytest.approx([2.75], abs=0.01)
    assert tlloc.score(model, pairs, protocol=tlloc.Protocol(masking="token")).margin == pytest.approx(
        [-0.37], abs=0.01
    )
    amharic = tlloc.Pairs(["ልጁ መጣ።", "ልጆቹ ሄዱ።", "እሷ በላች።"], ["ልጁ መጡ።", "ልጆቹ ሄደ።", "እሷ በላ።"])
    assert tlloc.tokenize(model, amharic).unknown.min() >= 4
    with pytest.raises(tlloc.NotApplicableError, match="unknown"):
        tlloc.score(model, amharic)
