"""An ungated MLP's neurons are contrasted by their positive part, in every function that contrasts."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import ttest_ind

import tlloc
from tlloc.localization import capture, on_device

FORMATS = Path(__file__).parents[1] / "formats"
SITES = ["attn_out", "neuron", "resid"]


def take_positive_part(values):
    return values.clip(min=0)


def rectify(activations, neuron_function):
    """Return activations whose signed values are what the contrast is expected to compare."""
    columns = activations.grid.columns["neuron"]
    sides = {}
    for name in ("good", "bad"):
        values = getattr(activations, name)
        sides[name] = np.abs(values)
        sides[name][..., columns] = neuron_function(values[..., columns])
    return replace(activations, **sides)


@pytest.fixture(scope="module", params=[["neuron"], SITES], ids=["alone", "joint"])
def activations(load, pairs, request):
    return tlloc.capture(load("gpt2"), pairs, request.param)


@pytest.mark.parametrize(
    ("family", "gated"),
    [(family, False) for family in ("gpt2", "pythia", "bloom", "bert")]
    + [(family, True) for family in ("llama", "phi3", "gemma3_multimodal")],
)
def test_results_record_whether_the_mlp_is_gated(load, pairs, family, gated):
    assert tlloc.score(load(family), pairs[:1]).model.gated is gated


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # scipy, on constant units
@pytest.mark.parametrize("sites", [["neuron"], SITES], ids=["alone", "joint"])
@pytest.mark.parametrize(
    ("family", "options", "neuron_function"),
    [
        ("gpt2", {}, take_positive_part),
        ("gpt2", {"protocol": tlloc.PAPER}, np.abs),
        ("gpt2", {"absolute": True}, np.abs),
        ("llama", {}, np.abs),
    ],
)
def test_localize_equals_scipy_on_the_expected_values(load, hooked, pairs, sites, family, options, neuron_function):
    model = load(family, hooked)
    signed = tlloc.capture(model, pairs, sites, protocol=options.get("protocol", tlloc.DEFAULT))
    rectified = rectify(signed, neuron_function)
    expected = np.nan_to_num(ttest_ind(rectified.good, rectified.bad, equal_var=False).statistic)
    for ranking in (tlloc.localize(model, pairs, sites, **options), signed.contrast(absolute=options.get("absolute"))):
        assert_allclose(ranking.values, expected, atol=1e-3)
        assert_allclose(ranking.means, [signed.good.mean(0), signed.bad.mean(0)], atol=1e-5)
        assert ("positive part" in repr(ranking)) == (neuron_function is take_positive_part)


@pytest.mark.parametrize(
    "compute",
    [
        lambda activations, **options: activations.contrast("auroc", **options).values,
        lambda activations, **options: (
            activations.contrast(lambda good, bad: good.max(0) - bad.min(0), **options).values
        ),
        lambda activations, **options: activations.contrast(**options).swaps.compute_null_maxima(20, 0),
        lambda activations, **options: tlloc.rank_folds(activations, **options).folds[1].values,
        lambda activations, **options: tlloc.rank_folds(activations, **options).controls[1].values,
        lambda activations, **options: tlloc.stability(activations, n=5, resamples=10, **options).high,
        lambda activations, **options: (
            tlloc.control_for(activations, "x", values={"x": np.arange(80) % 3}, **options).values
        ),
        lambda activations, **options: tlloc.consistency_curve(activations, [5, 10, 20], n=40, **options).to_frame()[
            "consistency"
        ],
    ],
    ids=["auroc", "custom", "permutation", "folds", "fold controls", "stability", "control_for", "curve"],
)
def test_every_analysis_uses_the_positive_part(activations, compute):
    actual = compute(activations)
    assert_allclose(actual, compute(rectify(activations, take_positive_part), absolute=False), atol=1e-5)
    assert not np.allclose(actual, compute(activations, absolute=True), atol=1e-5)


def test_moments_on_the_device_use_the_positive_part(load, pairs, activations, monkeypatch):
    monkeypatch.setattr(on_device, "_HOST_DEVICES", ())
    tensors = capture.capture_on_device(load("gpt2"), pairs, activations.sites, pooling=None, protocol=tlloc.DEFAULT)
    assert_allclose(tensors.contrast().values, activations.contrast().values, atol=1e-4)
    assert_allclose(tensors.contrast().means, activations.means, atol=1e-5)


def test_inspect_reports_the_effect_size_of_the_ranking(load, pairs):
    ranking = tlloc.localize(load("gpt2"), pairs[:32], "neuron", statistic="cohens_d")
    page = tlloc.inspect(load("gpt2"), pairs[:32], ranking.top(n=1), pooling="last", benchmark={"same": pairs[:32]})
    assert page.good.min() < 0
    assert_allclose([page.effect_size, page.phenomena["same"]], ranking.values.max(), atol=1e-3)
    text = re.sub("<[^>]+>", "", page._repr_html_())
    assert f"{page.good.mean():.3g} on good texts, and {page.bad.mean():.3g} on bad" in text


def test_displays_and_tables_give_both_means(activations):
    ranking = activations.contrast()
    best = ranking.to_frame().iloc[0]
    expected = activations.to_frame(best["unit"]).groupby("label")[best["unit"]].mean()
    assert_allclose([best["mean_good"], best["mean_bad"]], expected[["good", "bad"]], atol=1e-5)
    for result in (ranking, tlloc.stability(activations, n=5, resamples=5)):
        assert all(f"{best[column]:.3g}" in repr(result) for column in ("mean_good", "mean_bad"))
    assert_allclose(ranking["neuron"].means, activations.at("neuron").means, atol=1e-6)


def test_saved_activations_record_that_the_mlp_is_ungated(activations, tmp_path):
    activations.save(tmp_path / "activations.safetensors")
    assert_allclose(tlloc.load(tmp_path / "activations.safetensors").contrast().values, activations.contrast().values)


def test_files_of_earlier_formats_keep_absolute_values(activations):
    old = tlloc.load(FORMATS / "2/activations.safetensors")
    assert old.model.gated is None
    unknown = replace(activations.provenance, model=replace(activations.model, gated=None))
    assert_allclose(
        replace(activations, provenance=unknown).contrast().values, activations.contrast(absolute=True).values
    )
    for version in "123":
        assert "positive part" not in repr(tlloc.load(FORMATS / version / "ranking.safetensors"))


@pytest.mark.real
def test_gpt2_neurons_for_closing_quotes_are_active():
    speakers = ["The pilot", "My sister", "The old judge", "A nurse", "Our neighbour", "The coach", "His friend", "She"]
    remarks = ["we are late", "it will rain", "the door is open", "nobody came", "this is enough"]
    texts = [(speaker, remark) for speaker in speakers for remark in remarks]
    pairs = tlloc.Pairs(*([f'{speaker} said, "{remark}.{quote}' for speaker, remark in texts] for quote in ('"', "")))
    activations = tlloc.capture(tlloc.load_model("gpt2"), pairs, "neuron")
    assert (activations.contrast(absolute=True).to_frame()["mean_good"][:50] < 0).sum() > 25
    assert (activations.contrast().to_frame()["mean_good"][:50] > 0).all()
