"""Attribution by position equals autograd on plain hooks, one text at a time."""

import numpy as np
import pytest
import torch
from hook_reference import HOOKS, encode_text
from numpy.testing import assert_allclose, assert_array_equal
from samples import CLOSE, PROMPTS

import tlloc
from tlloc import InputError, Texts

TEXTS = Texts(["The pilot is ~", "The pilot was ^", "The are is ~"], [" are", " is", " was"])


def compute_expected(model, text, answer, site):
    """Return activation times gradient of the answer's log-probability, as position by layer by unit."""
    activations = []

    def record(activation, hook):
        activations.append(activation if activation.requires_grad else activation.clone().requires_grad_())
        return activations[-1].clone()

    hooks = [(f"blocks.{layer}.{HOOKS[site]}", record) for layer in range(model.cfg.n_layers)]
    with torch.enable_grad():
        logits = model.run_with_hooks(encode_text(model, text), fwd_hooks=hooks)
        gradients = torch.autograd.grad(logits[0, -1].log_softmax(-1)[encode_text(model, answer)[0, 1]], activations)
    products = (
        torch.stack([a * g for a, g in zip(activations, gradients, strict=True)], dim=2)[0].detach().cpu().numpy()
    )
    return products.sum(-1) if site == "head" else products


@pytest.mark.parametrize("site", ["head", "neuron"])
def test_equals_autograd(any_model, site):
    ranking = tlloc.attribute(any_model, TEXTS, site=site, by_position=True)
    expected = np.mean(
        [compute_expected(any_model, *row, site) for row in zip(TEXTS.strings, [" are", " is", " was"], strict=True)],
        axis=0,
    )
    assert ranking.positions == tuple(range(1, len(expected)))
    assert_allclose(ranking.values, expected[1:], **CLOSE)
    position, layer, index = np.unravel_index(expected[1:].argmax(), ranking.values.shape)
    assert ranking.top(n=1)[0] == tlloc.Unit(site, layer, index, position + 1)


@pytest.mark.parametrize("method", ["gradient", "integrated_gradients", "patching"])
def test_positions_sum_to_the_ranking_without_them(model, method):
    options = {"site": "head", "method": method, "steps": 2}
    by_position = tlloc.attribute(model, PROMPTS, by_position=True, **options)
    assert_allclose(by_position.values.sum(0), tlloc.attribute(model, PROMPTS, **options).values, **CLOSE)


def test_texts_of_different_lengths_are_ranked_by_region_or_listed_position(model):
    regions = [{"subject": "The pilots", "verb": " are"}, {"subject": "Then the old pilot", "verb": " is"}]
    texts = Texts.from_regions(regions, [" late", " calm"])
    for options, positions in (({}, ("subject", "verb")), ({"positions": [-2, -1]}, (-2, -1))):
        ranking = tlloc.attribute(model, texts, site="neuron", by_position=True, **options)
        assert ranking.positions == positions
        for values, position in zip(ranking.values, positions, strict=True):
            assert_allclose(values, tlloc.attribute(model, texts, site="neuron", positions=position).values, **CLOSE)
    with pytest.raises(tlloc.NotApplicableError, match=r"positions=\[-3, -2, -1\]"):
        tlloc.attribute(model, Texts(texts.strings, [" late", " calm"]), by_position=True)
    with pytest.raises(InputError, match="name the same token"):
        tlloc.attribute(model, texts, by_position=True, positions=[-1, 2, "verb"])


@pytest.mark.parametrize("fill", ["zero", "mean"])
def test_checked_effects_are_those_of_ablate(model, fill):
    ranking = tlloc.attribute(model, TEXTS, site="neuron", fill=fill, by_position=True)
    check = tlloc.check_estimates(model, TEXTS, ranking, n=4)
    effects = [tlloc.ablate(model, TEXTS, check.units[rank : rank + 1], fill=fill, controls=0) for rank in range(4)]
    assert_allclose(
        check.actual, [(effect.intact.values - effect.ablated.values).mean() for effect in effects], **CLOSE
    )


def test_ranking_is_shown_and_saved(model, tmp_path):
    ranking = tlloc.attribute(model, TEXTS, site=["head", "neuron"], by_position=True)
    best = ranking.top(n=3)
    assert ranking.to_frame()["unit"][:3].tolist() == list(map(str, best))
    assert str(best[0]) in repr(ranking)
    assert str(best[0]) in best._repr_html_()
    assert ranking["head"].values.shape == (len(ranking.positions), 3, 4)
    assert ranking.plot().data and best.plot().data
    ranking.save(tmp_path / "ranking")
    loaded = tlloc.load(tmp_path / "ranking")
    assert_array_equal(loaded.values, ranking.values)
    assert loaded.top(n=3).members == best.members
    effect = tlloc.ablate(model, TEXTS, best)
    effect.save(tmp_path / "effect")
    assert tlloc.load(tmp_path / "effect").units == best
