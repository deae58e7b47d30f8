"""Directions from unpaired lists, labelled texts and given vectors, against plain Hugging Face."""

import numpy as np
import pytest
import torch

import tlloc

SENTENCES = tlloc.load_benchmark("sample")["subject_verb_simple"][:24].good
FIRST = [f"{sentence} It" for sentence in SENTENCES[:10]]
SECOND = list(SENTENCES[10:])
LISTS = tlloc.Pairs(FIRST, SECOND, paired=False)
PROMPTS = tlloc.load_benchmark("sample")["subject_verb_prompts"][:8]
VECTOR = np.random.default_rng(0).standard_normal(32)


@pytest.mark.parametrize("site", ["resid", "head", "neuron"])
def test_unpaired_mean_difference_equals_plain_activations(model, get_reference_model, site):
    reference_model = get_reference_model("gpt2")
    first, second = (
        np.mean([reference_model.read_features(text, site)[-1] for text in side], 0) for side in (FIRST, SECOND)
    )
    directions = tlloc.find_directions(model, LISTS, site)
    for layer, expected in enumerate(first - second):
        assert directions[layer].region is None
        np.testing.assert_allclose(directions[layer].magnitude * directions[layer].vector, expected, atol=1e-4)


@pytest.mark.parametrize("method", ["mean_difference", "probe"])
def test_labelled_texts_equal_two_lists(model, method, tmp_path):
    texts = tlloc.Texts(FIRST + SECOND, metadata={"kind": ["b"] * len(FIRST) + ["a"] * len(SECOND)})
    tlloc.find_directions(model, texts, label="kind", method=method).save(tmp_path / "directions")
    loaded = tlloc.load(tmp_path / "directions")
    expected = tlloc.find_directions(model, LISTS, method=method)
    np.testing.assert_allclose(loaded.vectors, expected.vectors, atol=1e-5)
    np.testing.assert_allclose(loaded.to_frame()["magnitude"], expected.magnitudes[:, 0], rtol=1e-5)
    assert "sweep_steering" in repr(loaded)
    loaded[1].save(tmp_path / "direction")
    assert "kind='b'" in repr(loaded)
    assert "kind='b'" in repr(tlloc.load(tmp_path / "direction"))
    assert "the first list" in repr(expected[1])
    assert loaded.plot().data


def test_region_is_fitted_on_the_texts_that_have_it(model):
    rows = [{"start": text, "end": " here" if index % 5 else ""} for index, text in enumerate(FIRST + SECOND)]
    directions = tlloc.find_directions(model, tlloc.Pairs.from_regions(rows[:10], rows[10:], paired=False))
    full_texts = ([row["start"] + row["end"] for row in side if row["end"]] for side in (rows[:10], rows[10:]))
    expected = tlloc.find_directions(model, tlloc.Pairs(*full_texts, paired=False))
    assert directions[1, "end"].region == "end"
    np.testing.assert_allclose(directions[1, "end"].vector, expected[1].vector, atol=1e-4)


def test_directions_without_a_region_are_patched_at_every_position(model):
    directions = tlloc.find_directions(model, LISTS)
    run = tlloc.CachedRun(model, PROMPTS)
    patching = run.patch(directions)
    np.testing.assert_allclose(patching.values, run.patch(directions, positions=slice(1, None)).values, atol=1e-5)
    assert "last" in repr(patching)
    assert patching.plot().data


@pytest.mark.parametrize(
    ("options", "reduce"),
    [
        ({"label": "number"}, lambda good, bad, is_last: good[is_last].mean() - good[~is_last].mean()),
        ({"method": "svd"}, lambda good, bad, is_last: np.abs(good - bad).mean()),
    ],
)
def test_paired_directions_record_their_magnitude(model, options, reduce):
    direction = tlloc.find_directions(model, PROMPTS, **options)[1, "subject"]
    good, bad = tlloc.CachedRun(model, PROMPTS).activations(direction, positions="subject").values
    expected = reduce(good, bad, np.array(PROMPTS.metadata["number"]) == "singular")
    assert direction.magnitude == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("stimuli", "options", "message"),
    [
        (tlloc.Pairs((FIRST + SECOND)[::2], (FIRST + SECOND)[1::2], paired=False), {}, "indistinguishable"),
        (tlloc.Pairs(FIRST, FIRST, paired=False), {"method": "probe"}, "indistinguishable"),
        (tlloc.Pairs(FIRST[:2] * 5, SECOND, paired=False), {}, "one has 2"),
        (LISTS, {"method": "svd"}, "method='svd' needs minimal pairs"),
        (tlloc.Texts(FIRST), {}, "label is None"),
    ],
)
def test_unfit_unpaired_input_is_refused(model, stimuli, options, message):
    with pytest.raises(tlloc.InputError, match=message):
        tlloc.find_directions(model, stimuli, **options)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_given_vector_edits_every_position_but_bos(load, get_reference_model, hooked, family, tmp_path):
    model = load(family, hooked)
    reference_model = get_reference_model(family)
    tlloc.Direction.from_vector(torch.tensor(VECTOR, requires_grad=True), layer=1).save(tmp_path / "direction")
    direction = tlloc.load(tmp_path / "direction")
    unit_vector = torch.tensor(VECTOR / np.linalg.norm(VECTOR), dtype=torch.float32)

    def compute_plain_scores(scale, add):
        def edit(module, inputs, output):
            hidden = (output[0] if isinstance(output, tuple) else output)[:, 1:]
            hidden += ((scale - 1) * (hidden @ unit_vector) + add)[..., None] * unit_vector

        with reference_model.blocks[1].register_forward_hook(edit):
            return [float(reference_model.compute_log_probs(text).sum()) for text in FIRST[:3]]

    steered = tlloc.steer(model, FIRST[:3], direction, add=2.0)
    np.testing.assert_allclose(steered.ablated.values, compute_plain_scores(1, 2), atol=1e-3)
    ablated = tlloc.CachedRun(model, FIRST[:3]).ablate(direction)
    np.testing.assert_allclose(ablated.ablated.values, compute_plain_scores(0, 0), atol=1e-3)
    with tlloc.ablating(model, direction):
        np.testing.assert_allclose(tlloc.score(model, FIRST[:3]).values, ablated.ablated.values, atol=1e-3)


def test_results_of_a_given_vector_display_and_save(model, tmp_path):
    direction = tlloc.Direction.from_vector(VECTOR, 1)
    run = tlloc.CachedRun(model, PROMPTS)
    fills = ({}, {"fill": "mean", "reference": FIRST}, {"fill": "resample"})
    results = [direction, tlloc.Units(direction), run.patch(direction), *(run.ablate(direction, **f) for f in fills)]
    for result in [*results, tlloc.inspect(model, PROMPTS, direction)]:
        result.save(tmp_path / "result")
        assert repr(tlloc.load(tmp_path / "result")) == repr(result)
        assert result.plot().data


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(32), 1), "vector has the norm 0"),
        (([1, np.nan], 1), r"vector\[1\] is nan"),
        ((np.ones((2, 32)), 1), r"vector .* shape \(2, 32\)"),
        (("text", 1), "vector must consist of real numbers"),
        ((np.ones(31), 1), "vector has the width 31, .* width 32"),
        ((np.ones(32), 1, "neuron"), "vector has the width 32, .*'neuron'"),
        ((np.ones(32), 9), "layer=9"),
    ],
)
def test_invalid_vectors_are_refused(model, arguments, message):
    with pytest.raises(tlloc.InputError, match=message):
        tlloc.ablate(model, FIRST, tlloc.Direction.from_vector(*arguments))


@pytest.mark.parametrize("site", ["resid", "head"])
def test_default_pooling_of_a_masked_model_is_the_mean(load, site):
    model = load("bert")
    lists = tlloc.Pairs([f"{text}{' it' * 8}" for text in FIRST], SECOND[:10], paired=False)
    direction = tlloc.find_directions(model, lists, site)[1]
    pooled = tlloc.CachedRun(model, tlloc.Pairs(lists.good, lists.bad)).activations(site, positions="mean")
    good, bad = pooled.sel(layer=1).mean("pair").values.reshape(2, -1)
    assert direction.region is None
    np.testing.assert_allclose(direction.magnitude * direction.vector, good - bad, atol=1e-4)
