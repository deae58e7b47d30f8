"""Confound controls, on units that are planted to depend only on the controlled covariate."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose
from planted import make_activations, make_noise, make_numbered_pairs

import tlloc
from tlloc.stimuli.words import find_differing_words

N_PAIRS = 400
GOOD_OFFSET = np.array([[1], [0]])
GRAMMAR, CONFOUND = "L0.R0", "L0.R1"


def make_confound(kind):
    """Return a covariate that tends to be higher in good sentences, and the response of a unit that depends on it."""
    rng = np.random.default_rng(1)
    if kind == "count":
        values = rng.integers(5, 9, (2, N_PAIRS)) + GOOD_OFFSET
        return values.ravel().tolist(), values
    if kind == "continuous":
        values = rng.normal(size=(2, N_PAIRS)) + GOOD_OFFSET
        return values.ravel().tolist(), 2 * values
    words = np.where(rng.random((2, N_PAIRS)) < [[0.75], [0.25]], "is", rng.choice(["are", "were", "be"], (2, N_PAIRS)))
    return words.ravel().tolist(), 4.0 * (words == "is")


def make_planted_activations(response, pairs=None):
    good, bad = make_noise(response.shape[1])
    good[:, 0, 0] += 1
    good[:, 0, 1] += response[0]
    bad[:, 0, 1] += response[1]
    return make_activations(good, bad, pairs)


@pytest.mark.parametrize("options", [{}, {"statistic": "paired_t"}, {"matched": True}], ids=str)
@pytest.mark.parametrize("kind", ["count", "continuous", "word"])
def test_control_removes_the_confounded_unit_and_keeps_the_grammar_unit(kind, options):
    values, response = make_confound(kind)
    activations = make_planted_activations(response)
    assert set(activations.contrast().significant(0.01).names) == {GRAMMAR, CONFOUND}
    controlled = tlloc.control_for(activations, "x", values={"x": values}, **options)
    assert controlled.significant(0.01).names == [GRAMMAR]
    assert abs(controlled.values[0, 1]) < 3
    assert "x" in repr(controlled)


@pytest.fixture(scope="module")
def confounded_pairs():
    """Sentences in which length, last token, word and both surprisals correlate imperfectly with the label."""
    rng = np.random.default_rng(0)
    base = tlloc.load_benchmark("sample")["subject_verb_simple"].good
    starts = [" ".join(sentence.split()[:2]) for sentence in base]
    ends = np.array([" is late", " are very very calm today."])
    good, bad = (ends[(rng.random(N_PAIRS) < probability).astype(int)] for probability in (0.75, 0.25))
    adverbs = [
        rng.choice([" often", " extraordinarily"], N_PAIRS, p=[probability, 1 - probability])
        for probability in (0.3, 0.7)
    ]
    return tlloc.Pairs(
        *(
            [s + a + e for s, a, e in zip(starts, side_adverbs, side, strict=True)]
            for side_adverbs, side in zip(adverbs, (good, bad), strict=True)
        )
    )


@pytest.mark.parametrize("name", ["length", "last_token", "word", "surprisal", "word_surprisal"])
def test_each_measured_covariate_removes_its_dependent_unit(load, confounded_pairs, name):
    values = np.array(tlloc.covariates(load("gpt2"), confounded_pairs, name).values[name]).reshape(2, -1)
    if values.dtype.kind == "U":
        values = np.char.startswith(values, "often" if name == "word" else ".").astype(float)
    response = 6 * values / values.std() * np.sign(values[0].mean() - values[1].mean())
    activations = make_planted_activations(response - response.min(), confounded_pairs)
    assert activations.contrast().values[0, 1] > 3
    controlled = tlloc.control_for(activations, name, model=load("gpt2"))
    assert controlled.top(n=1).names == [GRAMMAR]
    assert abs(controlled.values[0, 1]) < 2.5


def test_covariates_equal_hugging_face(model, get_reference_model):
    pairs = tlloc.Pairs(["The doctors are late.", "Those pilots swim"], ["The doctors seems late.", "That pilots swim"])
    reference_model = get_reference_model("gpt2")
    frame = tlloc.covariates(model, pairs).to_frame()
    assert frame["word"].tolist() == ["are", "those", "seems", "that"]
    assert frame["length"].tolist() == [len(reference_model.encode_text(text)) - 1 for text in frame["sentence"]]
    assert_allclose(frame["surprisal"], -reference_model.compute_scores(frame["sentence"]), atol=1e-4)
    prefixes = ["The doctors are", "Those", "The doctors seems", "That"]
    prefix_score = reference_model.compute_scores(["The doctors"])[0]
    assert_allclose(
        frame["word_surprisal"],
        [prefix_score, 0, prefix_score, 0] - reference_model.compute_scores(prefixes),
        atol=1e-4,
    )
    assert frame["last_token"][0].startswith(". ")


def test_regression_equals_statsmodels_with_robust_errors():
    values, response = make_confound("count")
    activations = make_planted_activations(response)
    design = np.column_stack([np.arange(2 * N_PAIRS) < N_PAIRS, np.array(values)[:, None] == np.unique(values)]).astype(
        float
    )
    unit_values = np.concatenate([activations.good, activations.bad])[:, 0, :5].astype(float)
    expected = [sm.OLS(unit, design).fit(cov_type="HC2").tvalues[0] for unit in unit_values.T]
    assert_allclose(tlloc.control_for(activations, "x", values={"x": values}).values[0, :5], expected, atol=1e-6)


@pytest.mark.parametrize("statistic", ["welch_t", "paired_t"])
def test_constant_covariate_changes_nothing(statistic):
    activations = make_activations(*make_noise(30), make_numbered_pairs(30, metadata={"source": ["mine"] * 30}))
    assert_allclose(
        tlloc.control_for(activations, "source", statistic=statistic).values,
        activations.contrast(statistic).values,
        atol=1e-4,
    )


def test_covariate_from_per_side_metadata():
    values, response = make_confound("continuous")
    activations = make_planted_activations(
        response,
        make_numbered_pairs(N_PAIRS, metadata={"good_frequency": values[:N_PAIRS], "bad_frequency": values[N_PAIRS:]}),
    )
    assert_allclose(
        tlloc.control_for(activations, "frequency").values,
        tlloc.control_for(activations, "x", values={"x": values}).values,
    )
    with pytest.raises(tlloc.InputError, match="Unknown covariate 'frequenzy'"):
        tlloc.control_for(activations, "frequenzy")
    with pytest.raises(tlloc.InputError, match="takes the model"):
        tlloc.control_for(activations, "length")
    with pytest.raises(tlloc.InputError, match="is None for 'Good 0 is here'"):
        tlloc.control_for(activations, "x", values={"x": [None, *values[1:]]})


@pytest.mark.parametrize("matched", [False, True])
def test_covariate_collinear_with_the_label_is_refused(matched):
    activations = make_activations(*make_noise(N_PAIRS))  # every good sentence has "is", and every bad one "are"
    with pytest.raises(tlloc.NotApplicableError, match="differing word cannot be separated from grammaticality"):
        tlloc.control_for(activations, "word", matched=matched)
    nearly_collinear = np.random.default_rng(0).normal(size=2 * N_PAIRS) + 10 * (np.arange(2 * N_PAIRS) < N_PAIRS)
    with pytest.raises(tlloc.NotApplicableError, match="cannot be separated"):
        tlloc.control_for(activations, "x", values={"x": nearly_collinear}, matched=matched)


def test_controlled_p_values_are_calibrated():
    values, response = make_confound("continuous")
    good, bad = make_noise(N_PAIRS, shape=(1, 4000), shared=0) + response[:, :, None, None]
    p = tlloc.control_for(make_activations(good, bad), "x", values={"x": values}, statistic="paired_t").p_values
    assert np.mean(p < 0.05) == pytest.approx(0.05, abs=0.012)


def test_word_units_do_not_replicate_across_word_disjoint_folds():
    words = np.arange(N_PAIRS) % 20
    pairs = tlloc.Pairs(*([f"Item {i} verb{w}{end}" for i, w in enumerate(words)] for end in ("s", "ed")))
    good, bad = make_noise(N_PAIRS)
    good[:, 0, :5] += 1  # grammar
    good[np.arange(N_PAIRS), 1, words] += 30  # each unit responds to one word
    activations = make_activations(good, bad, pairs)
    default, strict = (tlloc.cross_validate(activations, n=25, disjoint_words=flag) for flag in (False, True))
    word_units = {f"L1.R{i}" for i in range(20)}
    assert len(word_units.intersection(default.shared.names)) >= 12
    assert len(word_units.intersection(strict.shared.names)) <= 3
    assert {f"L0.R{i}" for i in range(5)} <= set(strict.shared.names)
    first, second = (
        {w for g, b in half for w in find_differing_words(g, b)} for half in pairs.split(disjoint_words=True)
    )
    assert len(first) == len(second) == 10
    assert first.isdisjoint(second)
    with pytest.raises(tlloc.NotApplicableError, match="such as is, are, link"):
        make_numbered_pairs(40).split(disjoint_words=True)


def test_untrained_model_is_seeded_and_has_a_distinct_identity(get_model_directory, load, pairs):
    state = torch.get_rng_state()
    first, repeated, other = (
        tlloc.load_model(get_model_directory("gpt2"), untrained=True, seed=seed) for seed in (5, 5, 6)
    )
    assert torch.equal(torch.get_rng_state(), state)
    scores = [tlloc.score(model, pairs).good for model in (first, repeated, other, load("gpt2"))]
    assert [np.array_equal(scores[0], values) for values in scores] == [True, True, False, False]
    with pytest.raises(tlloc.InputError, match=r"belong to .* \(untrained\)"):
        tlloc.ablate(load("gpt2"), pairs, tlloc.localize(first, pairs).top(n=3))
