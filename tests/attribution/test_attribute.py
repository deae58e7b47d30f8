"""Attribution against finite differences and real interventions."""

import numpy as np
import pytest
import torch
from hook_reference import read_activations, score_with_edits
from numpy.testing import assert_allclose
from reference_model import SITES
from samples import AWKWARD, MODELS, PROMPTS, UNEQUAL
from scipy import stats

import tlloc
from tlloc.attribution.damage_penalty import estimate_damage
from tlloc.scoring.model_context import ModelContext

PAIRS = AWKWARD[[0, 1, 2, 4, 5]]
TEXT = ["It rained all day.", "Nobody came, so we left."]
STEP = 0.01


def estimate_derivative(compute_objective):
    """Return the central finite difference of `objective` at 0."""
    return (compute_objective(STEP) - compute_objective(-STEP)) / (2 * STEP)


def make_scaling_edits(unit, step):
    return [(unit.site, unit.layer, lambda x: x[0, 1:, unit.index].mul_(1 + step))]


@pytest.mark.parametrize(("family", "hooked"), [pytest.param(*p.values[0], id=p.id, marks=p.marks) for p in MODELS])
def test_gradient_attribution_equals_finite_differences(load, family, hooked):
    model = load(family, hooked)
    ranking = tlloc.attribute(model, PAIRS, SITES)
    for site in SITES:
        unit = ranking[site].top(n=1)[0]

        def compute_objective(step, unit=unit):
            return np.mean(
                [
                    np.subtract(*(score_with_edits(model, text, make_scaling_edits(unit, step)) for text in pair))
                    for pair in PAIRS
                ]
            )

        assert ranking[site].values[unit.layer, unit.index] == pytest.approx(
            estimate_derivative(compute_objective), rel=0.02, abs=1e-3
        )
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("protocol", [tlloc.DEFAULT, tlloc.PAPER], ids=str)
@pytest.mark.parametrize("stimuli", [PAIRS, PROMPTS, UNEQUAL], ids=["sentences", "prompts", "long answers"])
def test_attribution_equals_finite_differences_for_each_score_type(get_model_directory, stimuli, protocol):
    model = tlloc.load_model(get_model_directory("gpt2"), dtype="float64", device="cpu")
    ranking = tlloc.attribute(model, stimuli, "neuron", protocol=protocol)
    for unit in ranking.top(n=3):

        def compute_objective(step, unit=unit):
            return tlloc.steer(
                model, stimuli, unit, scale=1 + step, controls=0, protocol=protocol
            ).ablated.mean_difference

        assert ranking.values[unit.layer, unit.index] == pytest.approx(estimate_derivative(compute_objective), rel=1e-3)


def test_attribution_patching_equals_finite_differences(model):
    ranking = tlloc.attribute(model, PROMPTS, "head", method="patching")
    head = ranking.top(n=1)[0]

    def compute_objective(step):
        total = 0
        for (good, bad), answers in zip(PROMPTS, PROMPTS.answers, strict=True):
            for sign, answer in zip((1, -1), answers, strict=True):
                source_values = read_activations(model, good + answer, "head", head.layer)[0, :, head.index]
                total += sign * score_with_edits(
                    model,
                    bad + answer,
                    [
                        (
                            "head",
                            head.layer,
                            lambda z, source_values=source_values: z[0, :, head.index].lerp_(source_values, step),
                        )
                    ],
                )
        return total / len(PROMPTS)

    assert ranking.values[head.layer, head.index] == pytest.approx(estimate_derivative(compute_objective), rel=0.02)


@pytest.mark.parametrize("site", SITES)
def test_integrated_gradients_sum_to_the_layer_ablation_effect(model, site):
    ranking = tlloc.attribute(model, PAIRS, site, method="integrated_gradients", steps=24)
    layer = ranking.top(n=len(ranking.order)).where(lambda unit: unit.layer == 1)
    effect = tlloc.ablate(model, PAIRS, layer, fill="mean", positions=slice(1, None), controls=0)
    assert ranking.values[1].sum() == pytest.approx(effect.difference_drop, rel=0.02, abs=5e-3)


def test_attribution_with_frozen_weights_and_disabled_gradients(fresh, pairs):
    expected = tlloc.attribute(fresh, pairs, ["head", "neuron"]).values
    fresh.requires_grad_(False)
    with torch.no_grad():
        assert_allclose(tlloc.attribute(fresh, pairs[::-1], ["head", "neuron"]).values, expected, atol=1e-6)
        assert not torch.is_grad_enabled()
    with torch.inference_mode(), pytest.raises(tlloc.InputError, match="inference_mode"):
        tlloc.attribute(fresh, pairs)


def test_estimated_damage_is_half_the_squared_effect_at_each_token(model):
    ranking = tlloc.attribute(model, PAIRS, "neuron")
    text = "The pilot is"
    damage = estimate_damage(ModelContext(model, tlloc.DEFAULT), ranking.grid, (text,), None)
    layer, index = np.unravel_index(damage.argmax(), damage.shape)

    def estimate_effect(position):
        return estimate_derivative(
            lambda step: score_with_edits(
                model, text, [("neuron", layer, lambda x: x[0, position, index].mul_(1 + step))]
            )
        )

    assert damage.max() == pytest.approx(sum(estimate_effect(p) ** 2 for p in (1, 2)) / 2 / 3, rel=0.02)


def test_net_of_damage_reduces_damage_and_refuses_evaluation_on_its_text(model, pairs):
    unpenalized = tlloc.attribute(model, pairs, "neuron")
    penalized = tlloc.attribute(model, pairs, "neuron", net_of_damage=5, text=TEXT)
    damage = estimate_damage(ModelContext(model, tlloc.DEFAULT), penalized.grid, tuple(TEXT), None)
    assert damage.flat[penalized.order[:20]].sum() < damage.flat[unpenalized.order[:20]].sum() / 2
    with pytest.raises(tlloc.InputError, match="chosen to spare"):
        tlloc.ablate(model, pairs, penalized.top(n=5), text=TEXT[:1])


@pytest.mark.parametrize("method", ["gradient", "patching"])
def test_cross_validation(model, pairs, method, tmp_path):
    ranking = tlloc.attribute(model, pairs, "neuron", method=method)
    check = tlloc.cross_validate(ranking, n=20)
    assert list(check.folds) == [
        tlloc.attribute(model, half, "neuron", method=method).top(n=20) for half in pairs.split()
    ]
    assert check.control_folds != check.folds
    ranking.save(tmp_path / "ranking")
    with pytest.raises(tlloc.InputError, match="needs the model"):
        tlloc.cross_validate(tlloc.load(tmp_path / "ranking"), n=20)


def test_check_estimates_equals_real_interventions(model, pairs):
    check = tlloc.check_estimates(model, pairs[:20], ranking := tlloc.attribute(model, pairs[:20], "neuron"), n=4)
    expected = [
        tlloc.ablate(model, pairs[:20], u, positions=slice(1, None), controls=0).difference_drop for u in check.units
    ]
    assert_allclose(check.actual, expected, atol=1e-5)
    assert_allclose(check.estimated, ranking.values.flat[ranking.order[:4]])
    assert check.correlation == pytest.approx(stats.pearsonr(check.estimated, expected).statistic, abs=1e-3)

    check = tlloc.check_estimates(model, PROMPTS, tlloc.attribute(model, PROMPTS, "head", method="patching"), n=3)
    run = tlloc.CachedRun(model, PROMPTS)
    assert_allclose(check.actual, [run.patch(unit).changes.mean() for unit in check.units], atol=1e-5)


def test_compare_contrast_and_attribution_rankings(model, pairs):
    contrast, causal = tlloc.localize(model, pairs), tlloc.attribute(model, pairs)
    comparison = tlloc.compare(contrast, causal, n=30)
    assert comparison.correlation == pytest.approx(stats.spearmanr(contrast.values.flat, causal.values.flat).statistic)
    assert len(comparison.shared) == tlloc.overlap({"a": contrast.top(n=30), "b": causal.top(n=30)}).counts[0, 1]
    assert sum(len(trace.x) for trace in comparison.plot().data) == 96
