"""Models whose layers differ: some have no heads (Qwen3.5), or wider heads and more neurons (Gemma 4)."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import CLOSE

import tlloc
from tlloc.core.errors import InputError
from tlloc.engine.fast_paths.fast_path_validation import make_validated_adapter
from tlloc.models.model_adapter import FAST_PATHS

ANSWERS = (" is", " are")
NOUNS = ("pilot", "farmer", "teacher", "author", "doctor", "student", "manager", "singer", "dancer", "writer")
PROMPTS = tlloc.Pairs(
    good=[f"The {noun}| here| near" for noun in NOUNS],
    bad=[f"The {noun}| were| near" for noun in NOUNS],
    answers=[ANSWERS] * len(NOUNS),
)
UNIT_COUNTS = {
    "qwen3_5": {"head": [0, 4, 0, 4], "attn_out": [0, 32, 0, 32], "neuron": [48] * 4},
    "gemma4": {"head": [4] * 4, "attn_out": [32] * 4, "neuron": [48, 48, 96, 96]},
}
for_each_family = pytest.mark.parametrize("family", UNIT_COUNTS)


def count_by_layer(frame):
    return np.bincount(frame["layer"], minlength=4).tolist()


@pytest.mark.parametrize("family", ["gemma4", "gemma4_multimodal", "gemma4_moe"])
def test_gemma4_gets_every_fast_path(load, family):
    adapter = make_validated_adapter(load(family))
    assert adapter.enabled_fast_paths == FAST_PATHS
    assert adapter.allows_packing


@for_each_family
def test_rankings_contain_exactly_the_existing_units(load, family, pairs, tmp_path):
    counts = UNIT_COUNTS[family]
    for ranking in (
        tlloc.localize(load(family), pairs, list(counts)),
        tlloc.attribute(load(family), pairs[:4], list(counts)),
    ):
        ranking.save(tmp_path / f"{ranking.statistic}.safetensors")
        ranking = tlloc.load(tmp_path / f"{ranking.statistic}.safetensors")
        for site, expected in counts.items():
            assert count_by_layer(ranking[site].to_frame()) == expected
            assert len(ranking[site].top(50)) == sum(expected) // 2
        assert f"Ranking of {np.sum(list(counts.values()))} " in repr(ranking)


@for_each_family
@pytest.mark.parametrize("site", ["head", "neuron"])
def test_attribution_equals_a_finite_difference(load, get_reference_model, family, site):
    reference_model = get_reference_model(family)
    prompts = PROMPTS[:1]
    size = reference_model.read(prompts.good[0], site)[3].shape[-1] // UNIT_COUNTS[family][site][3]

    def compute_difference(scale):
        def edit(x):
            x[:, 1:, -size:] *= scale
            return x

        good, bad = (
            reference_model.compute_margin(texts[0], ANSWERS, {(site, 3): edit})
            for texts in (prompts.good, prompts.bad)
        )
        return good - bad

    expected = (compute_difference(1.02) - compute_difference(0.98)) / 0.04
    assert tlloc.attribute(load(family), prompts, site).values[3, -1] == pytest.approx(expected, rel=0.02, abs=1e-4)


@for_each_family
def test_sweeps_skip_the_layers_without_the_site(load, family):
    run = tlloc.CachedRun(load(family), PROMPTS)
    counts = UNIT_COUNTS[family]
    sweep = run.patch(site="head")
    assert count_by_layer(sweep.to_frame()) == count_by_layer(run.direct_effects().to_frame()) == counts["head"]
    assert sweep.values[3, 2] == pytest.approx(run.patch("L3.H2").values, abs=1e-4)
    assert len(sweep.top(100)) == len(run.direct_effects().top(100)) == sum(counts["head"])
    by_layer = run.patch(site="attn_out", by_region=True)
    assert np.isnan(by_layer.values).all(axis=1).tolist() == [count == 0 for count in counts["attn_out"]]
    for result in (sweep, by_layer, run.direct_effects()):
        assert "nan" not in repr(result).split("/")[-1]
        assert result.plot().data


@for_each_family
@pytest.mark.parametrize("site", ["head", "neuron"])
def test_mean_ablation_controls_and_keep_only(load, get_reference_model, family, site):
    model = load(family)
    reference_model = get_reference_model(family)
    counts = UNIT_COUNTS[family][site]
    kept = tlloc.Unit(site, 3, counts[3] - 1)
    effect = tlloc.ablate(model, PROMPTS, [kept], fill="mean", reference=PROMPTS, keep_only=True)
    assert all(unit.index < counts[unit.layer] for units in effect.control_units for unit in units)
    activations = [reference_model.read(text, site) for text in PROMPTS.good + PROMPTS.bad]

    def fill_with_mean(layer, x):
        stop = x.shape[-1] - (x.shape[-1] // counts[layer] if layer == kept.layer else 0)
        x[:, 1:, :stop] = x.new_tensor(np.concatenate([by_layer[layer][1:] for by_layer in activations]).mean(0)[:stop])
        return x

    hooks = {(site, layer): partial(fill_with_mean, layer) for layer in reference_model.get_layers(site)}
    assert_allclose(
        effect.ablated.good, [reference_model.compute_margin(text, ANSWERS, hooks) for text in PROMPTS.good], **CLOSE
    )


@for_each_family
@pytest.mark.parametrize("site", ["head", "neuron"])
def test_directions_have_their_layers_width(load, get_reference_model, family, site):
    model, reference_model = load(family), get_reference_model(family)
    directions = tlloc.find_directions(model, PROMPTS, site=site, method="mean_difference")
    region = directions.regions[-1]
    assert np.flatnonzero(directions.is_fitted[:, -1]).tolist() == reference_model.get_layers(site)
    differences = [(reference_model.read(good, site), reference_model.read(bad, site)) for good, bad in PROMPTS]
    for layer in reference_model.get_layers(site):
        expected = np.mean([good[layer][-1] - bad[layer][-1] for good, bad in differences], axis=0)
        assert_allclose(directions[layer, region].vectors[0], expected / np.linalg.norm(expected), atol=1e-3)
    das = tlloc.find_directions(model, PROMPTS, site=site, method="das", steps=2)
    assert_allclose(
        [np.linalg.norm(das[layer, region].vectors) for layer in reference_model.get_layers(site)], 1, atol=1e-5
    )
    assert np.isfinite(tlloc.CachedRun(model, PROMPTS).patch(das).values[das.is_fitted]).all()


@for_each_family
def test_inspect_shows_a_head_of_a_later_layer(load, family):
    page = tlloc.inspect(load(family), PROMPTS, "L3.H1", benchmark={})
    assert page.promoted
    assert_allclose(page.attention[0].sum(axis=-1), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "unit", "message"),
    [
        ("qwen3_5", "L2.H1", "no unit L2.H1: layer 2 has no attention heads. The layers that do are 1, 3"),
        ("qwen3_5", "L0.A1", "layer 0 has no attention outputs"),
        ("gemma4", "L1.N48", "no unit L1.N48: layer 1 has 48 MLP neurons"),
    ],
)
def test_unit_that_its_layer_lacks_is_refused_by_name(load, family, unit, message):
    with pytest.raises(InputError, match=message):
        tlloc.ablate(load(family), PROMPTS, unit)
