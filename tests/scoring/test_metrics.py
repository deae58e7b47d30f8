"""Metrics and exported values, against plain TransformerLens."""

import numpy as np
import pandas as pd
import pytest
import torch
from hook_reference import encode_text, read_activations, score_with_edits
from numpy.testing import assert_allclose
from samples import CLOSE, PROMPTS

import tlloc
from tlloc import CachedRun, InputError, Pairs


@torch.no_grad()
def compute_next_log_probs(model, text, hooks=()):
    return model.run_with_hooks(encode_text(model, text), fwd_hooks=list(hooks))[0, -1].log_softmax(-1)


def make_head_scaling_hooks(scale):
    def hook(z, hook):
        z[:, 1:, 2] *= scale

    return [("blocks.1.attn.hook_z", hook)]


def compute_entropy(log_probabilities):
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


@pytest.mark.parametrize("sets", [([" are", " was"], [" is", " a"]), ([" are", " late now"], [" calm"])], ids=str)
@pytest.mark.parametrize("metric", [None, "probability_difference"])
def test_answer_set_probability_is_the_sum_over_its_members(any_model, sets, metric):
    model = any_model
    prompts = Pairs(PROMPTS.good, PROMPTS.bad, [sets] * 3)

    def compute_expected(text, scale=1.0):
        hooks = [("head", 1, lambda z: z[0, 1:, 2].mul_(scale))]
        right, wrong = (
            sum(
                np.exp(score_with_edits(model, text + a, hooks) - score_with_edits(model, text, hooks))
                for a in answer_set
            )
            for answer_set in sets
        )
        return right - wrong if metric else np.log(right / wrong)

    effect = CachedRun(model, prompts).ablate("L1.H2", metric=metric, controls=0)
    assert_allclose(
        effect.intact.good, [compute_expected(text) for text in prompts.good], rtol=1e-3, atol=1e-7 if metric else 1e-4
    )
    assert_allclose(
        effect.ablated.bad,
        [compute_expected(text, 0) for text in prompts.bad],
        rtol=1e-3,
        atol=1e-7 if metric else 1e-4,
    )
    slope = (
        np.mean(
            [
                compute_expected(g, 1.02)
                - compute_expected(b, 1.02)
                - compute_expected(g, 0.98)
                + compute_expected(b, 0.98)
                for g, b in prompts
            ]
        )
        / 0.04
    )
    estimate = tlloc.attribute(model, prompts, "head", metric=metric).values[1, 2]
    assert estimate == pytest.approx(slope, rel=0.03, abs=5e-6 if metric else 1e-3)


def test_kl_and_custom_metrics(any_model):
    model = any_model
    run = CachedRun(any_model, PROMPTS)
    intact, edited = (
        torch.stack([compute_next_log_probs(model, t, make_head_scaling_hooks(s)) for t in PROMPTS.good])
        for s in (1, 0)
    )
    for ablate in (run.ablate, lambda *args, **options: tlloc.ablate(model, PROMPTS, *args, **options)):
        assert_allclose(ablate("L1.H2", metric="kl").ablated.good, (intact.exp() * (intact - edited)).sum(-1), **CLOSE)
        assert_allclose(ablate("L1.H2", metric=compute_entropy).ablated.good, compute_entropy(edited), **CLOSE)
    assert run.patch(site="resid", metric=lambda p: p[:, 5] - p[:, 9]).values[-1, -1] == pytest.approx(1, abs=1e-2)
    assert "KL divergence" in repr(run.ablate("L1.H2", metric="kl"))


def test_custom_metric_equals_the_named_metric(model):
    def compute_margin(log_probabilities, pairs):
        ids = torch.stack([torch.stack([encode_text(model, a)[0, 1] for a in answers]) for answers in pairs.answers])
        return -log_probabilities.gather(1, ids).diff()[:, 0]

    for method in ("gradient", "patching", "integrated_gradients"):
        actual, expected = (
            tlloc.attribute(model, PROMPTS, "head", method=method, metric=m) for m in (compute_margin, None)
        )
        assert_allclose(actual.values, expected.values, atol=1e-5)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda m: tlloc.score(m, PROMPTS, metric=lambda p: p), "one number for each text"),
        (lambda m: tlloc.score(m, PROMPTS, metric=lambda p: p[:, 0].log()), "not finite"),
        (lambda m: tlloc.attribute(m, PROMPTS, metric="kl"), "gradient there is zero"),
        (lambda m: tlloc.attribute(m, PROMPTS, metric=lambda p: p[:, 0].detach()), "no gradient"),
        (lambda m: Pairs(["a"], ["b"], [([" is", " are"], [" are"])]), "overlap|both"),
        (lambda m: tlloc.score(m, PROMPTS, metric="probability"), "Did you mean"),
    ],
)
def test_invalid_input_is_refused(model, invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call(model)


@torch.no_grad()
def test_logit_lens_and_direct_effects(any_model):
    model = any_model
    run = CachedRun(any_model, PROMPTS)
    lens = run.logit_lens()
    last = model.cfg.n_layers - 1
    for layer in range(last + 1):
        expected = []
        for text, answers in zip(PROMPTS.good, PROMPTS.answers, strict=True):
            residual = read_activations(model, text, "resid", layer)
            log_probs = compute_next_log_probs(
                model, text, [(f"blocks.{last}.hook_resid_post", lambda x, hook, residual=residual: residual)]
            )
            expected.append(np.subtract(*(log_probs[encode_text(model, answer)[0, 1]].item() for answer in answers)))
        assert lens.to_frame()["value"][layer] == pytest.approx(np.mean(expected), abs=1e-4)

    def sum_by_layer(site):
        return run.direct_effects(site).to_frame().groupby("layer")["value"].sum().to_numpy()

    # What a block adds to the residual stream is what its attention and its MLP write.
    assert_allclose(np.diff(sum_by_layer("resid")), (sum_by_layer("attn_out") + sum_by_layer("mlp_out"))[1:], atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_without_biases_direct_effects_sum_to_the_score(load, family):
    run = CachedRun(load(family), PROMPTS)
    totals = {s: run.direct_effects(s).to_frame().groupby("layer")["value"].sum() for s in tlloc.units.sites.SITES}
    assert totals["resid"].iloc[-1] == pytest.approx(run.score().good.mean(), abs=1e-4)
    assert_allclose([totals["head"], totals["neuron"]], [totals["attn_out"], totals["mlp_out"]], atol=1e-4)


def test_token_log_probabilities(model, get_reference_model, pairs):
    frame = tlloc.score(model, pairs).token_log_probabilities().query("side == 'bad' and pair == 3")
    assert_allclose(frame["log_probability"], get_reference_model("gpt2").compute_log_probs(pairs.bad[3]), **CLOSE)
    assert "".join(frame["token"]) == pairs.bad[3]
    assert frame["region"].iloc[1] == "person"


def test_keep_only_with_no_units_ablates_the_whole_site(model):
    run = CachedRun(model, PROMPTS)
    heads = [f"L{layer}.H{head}" for layer in range(3) for head in range(4)]
    expected = run.ablate(heads, controls=0).ablated.good
    assert_allclose(run.ablate([], keep_only="head").ablated.good, expected, **CLOSE)
    assert_allclose(run.ablate(run.patch().top(n=2)[:0], keep_only=True).ablated.good, expected, **CLOSE)


def test_whole_layer_is_steered_against_random_directions(model):
    effect = tlloc.steer(model, PROMPTS, [f"L1.R{index}" for index in range(32)], add=np.linspace(-1, 1, 32))
    assert len({tuple(control.good) for control in effect.controls}) == 4
    assert "random directions" in repr(effect)


def test_resetting_hooks_does_not_end_an_ablation(model):
    with tlloc.ablating(model, "L1.H2"):
        model.reset_hooks()
        assert not read_activations(model, "The pilot", "head", 1)[0, 1:, 2].any()
    assert read_activations(model, "The pilot", "head", 1)[0, 1:, 2].all()


@pytest.mark.real
def test_greater_than(data):
    rows = pd.read_csv(data / "eap-ig/greater_than_data.csv")[:50]
    years = [f"{year:02}" for year in range(100)]
    prompts = Pairs(rows.clean, rows.corrupted, [(years[year + 1 :], years[: year + 1]) for year in rows.label])
    scores = tlloc.score(tlloc.load_model("gpt2"), prompts, metric="probability_difference")
    assert scores.good.mean() == pytest.approx(0.82, abs=0.06)  # Hanna, Liu and Variengien (2023)
