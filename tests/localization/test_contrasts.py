"""The statistics of a capture, and their significance: against scipy, planted effects and simulations."""

import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from planted import make_activations, make_noise, make_numbered_pairs
from reference_model import SITES
from scipy import stats

import tlloc
from tlloc.localization.contrast import Contrast
from tlloc.stats import multivariate
from tlloc.stats.resampling import sample_signs


def compute_cohens_d(good, bad):
    pooled = ((len(good) - 1) * good.var(0, ddof=1) + (len(bad) - 1) * bad.var(0, ddof=1)) / (len(good) + len(bad) - 2)
    return (good.mean(0) - bad.mean(0)) / np.sqrt(pooled)


REFERENCE_STATISTICS = {
    "welch_t": lambda good, bad: stats.ttest_ind(good, bad, equal_var=False).statistic,
    "paired_t": lambda good, bad: stats.ttest_rel(good, bad).statistic,
    "cohens_d": compute_cohens_d,
    "auroc": lambda good, bad: stats.mannwhitneyu(good, bad).statistic / (len(good) * len(bad)),
}


@pytest.fixture(scope="module")
def activations():
    """Wide enough for several blocks, with both signs, ties, and 30 units that prefer good sentences."""
    good, bad = make_noise(150, shape=(2, 1000)) - 10
    good[:, 1, :30] *= 3
    good[:, 0, :20], bad[:, 0, :20] = good[:, 0, :20].round(), bad[:, 0, :20].round()
    return make_activations(good, bad)


@pytest.mark.parametrize("absolute", [True, False])
@pytest.mark.parametrize("statistic", REFERENCE_STATISTICS)
def test_each_statistic_equals_scipy(activations, statistic, absolute):
    expected = REFERENCE_STATISTICS[statistic](
        *((np.abs if absolute else np.array)(side).astype(float) for side in (activations.good, activations.bad))
    )
    neutral = 0.5 if statistic == "auroc" else 0
    for tail, sign in (("good", np.array), ("bad", np.negative), ("both", np.abs)):
        ranking = activations.contrast(statistic, absolute=absolute, tail=tail)
        assert_allclose(ranking.values, neutral + sign(expected - neutral), atol=2e-5)
        assert ranking.statistic == statistic
        assert ranking.plot().data


@given(st.integers(2, 140), st.integers(2, 140), st.sampled_from([0, 1e3]))
def test_unpaired_samples_of_any_size(n_good, n_bad, offset):
    rng = np.random.default_rng(0)
    good, bad = (np.float32(offset + 30 * rng.normal(size=(n, 1, 5))) for n in (n_good, n_bad))
    sentences = tlloc.Pairs(["a"] * n_good, ["b"] * n_bad, paired=False)
    for statistic in ("welch_t", "cohens_d", "auroc"):
        actual = make_activations(good, bad, sentences).contrast(statistic, absolute=False).values
        assert_allclose(
            actual, REFERENCE_STATISTICS[statistic](good.astype(float), bad.astype(float)), atol=2e-5, rtol=1e-5
        )


def test_custom_statistic(activations):
    ranking = activations.contrast(lambda good, bad: np.median(good, axis=0) - np.median(bad, axis=0))
    assert_allclose(
        ranking.values, np.median(np.abs(activations.good), axis=0) - np.median(np.abs(activations.bad), axis=0)
    )
    assert_allclose(activations.contrast(stats.ttest_rel).values, activations.contrast("paired_t").values, atol=1e-4)
    with pytest.raises(tlloc.InputError, match="reduce over axis 0"):
        activations.contrast(lambda good, bad: good - bad)
    with pytest.raises(tlloc.InputError, match="no p-values"):
        ranking.significant()


@pytest.mark.parametrize("statistic", ["welch_t", "paired_t", "cohens_d"])
def test_localize_streams_the_same_statistics(model, pairs, statistic, monkeypatch):
    monkeypatch.setattr("tlloc.localization.localize._PART_ELEMENTS", 0)
    monkeypatch.setattr("tlloc.localization.localize._MIN_PART_PAIRS", 7)
    options = {"statistic": statistic, "absolute": False, "tail": "both"}
    streamed = tlloc.localize(model, pairs, **options)
    captured = tlloc.capture(model, pairs).contrast(**options)
    assert_allclose(streamed.values, captured.values, atol=2e-4)
    assert_allclose(streamed.p_values, captured.p_values, atol=2e-4)


def test_unit_that_is_equal_within_pairs_has_no_paired_t():
    good, bad = make_noise(50)
    bad[:, 0, 0] = good[:, 0, 0] * (1 - 2e-7)
    assert make_activations(good, bad).contrast("paired_t").constant.nonzero() == ([0], [0])


@pytest.mark.parametrize(("tail", "alternative"), [("good", "greater"), ("bad", "less"), ("both", "two-sided")])
def test_significance_is_benjamini_hochberg_on_scipys_p(activations, tail, alternative):
    good, bad = (np.abs(side).astype(float) for side in (activations.good, activations.bad))
    paired = stats.ttest_rel(good, bad, alternative=alternative).pvalue
    welch = stats.ttest_ind(good, bad, equal_var=False, alternative=alternative).pvalue
    for statistic, p in (("paired_t", paired), ("welch_t", np.maximum(welch, paired))):
        ranking = activations.contrast(statistic, tail=tail)
        assert_allclose(ranking.p_values, p, rtol=1e-3)
        passing = np.flatnonzero(stats.false_discovery_control(p.ravel()) <= 0.05)
        assert ranking.significant(0.05) == ranking.units_at(passing)
        assert (len(passing) >= 30) == (tail != "bad")


@pytest.mark.parametrize("statistic", [*REFERENCE_STATISTICS, REFERENCE_STATISTICS["cohens_d"]])
@pytest.mark.parametrize("tail", ["good", "both"])
def test_permuted_maxima_equal_those_of_explicitly_swapped_pairs(activations, statistic, tail):
    signs = sample_signs([[i] for i in range(len(activations.good))], 3, np.random.default_rng(0))
    contrast = Contrast(statistic, tail=tail)
    is_unswapped = signs[:, :, None, None] > 0
    swapped = [
        make_activations(np.where(k, activations.good, activations.bad), np.where(k, activations.bad, activations.good))
        for k in is_unswapped
    ]
    expected = [permuted.contrast(statistic, tail=tail).values.max() for permuted in swapped]
    assert_allclose(
        contrast.compute_swapped_maxima(activations.sample(contrast), activations.grid, signs), expected, rtol=1e-4
    )


def test_permutation_test_finds_planted_units_without_a_reference_to_the_activations(activations):
    assert set(activations.contrast().significant(method="permutation").names) == {f"L1.R{i}" for i in range(30)}
    ranking = activations[:100].contrast()
    gc.collect()
    assert ranking.significant(method="permutation") == activations[:100].contrast().significant(method="permutation")
    with pytest.raises(tlloc.InputError, match="activations"):
        ranking.without_activations().significant(method="permutation")
    with pytest.raises(tlloc.InputError, match="permutations must be a whole number, 99 or more"):
        activations.contrast().significant(0.01, method="permutation", permutations=50)


@pytest.mark.parametrize(
    ("statistic", "method"), [("welch_t", "fdr"), ("paired_t", "fdr"), ("auroc", "fdr"), ("welch_t", "permutation")]
)
def test_false_positives_under_random_label_swaps(statistic, method):
    """Randomly swapped strong effects make a pair's sides anticorrelated, which is the worst case for Welch's test."""
    rng = np.random.default_rng(0)
    false_positives = 0
    n_runs = 300
    good, bad = make_noise(40, shape=(1, 30), shared=0)
    good += 3 * rng.choice([-1, 1], good.shape)
    bad = 20 - good + 0.3 * rng.normal(size=good.shape)
    for _ in range(n_runs):
        is_unswapped = rng.random((40, 1, 1)) < 0.5
        swapped = make_activations(np.where(is_unswapped, good, bad), np.where(is_unswapped, bad, good))
        false_positives += bool(
            swapped.contrast(statistic).significant(0.1, method=method, permutations=99, seed=false_positives)
        )
    assert stats.binom.ppf(0.005, n_runs, 0.1) <= false_positives <= stats.binom.ppf(0.995, n_runs, 0.1)


def make_head_activations(n, seed, shift):
    """Return head vectors whose norms do not differ by label. Head 0 has mean +`shift` if good, -`shift` if bad."""
    vectors = np.random.default_rng(seed).normal(size=(2, n, 1, 20, 8)) * np.linspace(0.5, 2, 8)
    vectors[0, :, 0, 0, 0] += shift
    vectors[1, :, 0, 0, 0] -= shift
    norms = np.linalg.norm(vectors, axis=-1)
    return make_activations(*norms, site="head", vectors=np.concatenate(vectors).astype(np.float32))


def test_multivariate_contrast_detects_a_norm_preserving_change():
    activations = make_head_activations(100, 0, shift=0.5)
    assert not activations.contrast().significant()
    ranking = activations.contrast("multivariate")
    assert ranking.significant().names == ranking.significant(method="permutation").names == ["L0.H0"]
    assert tlloc.cross_validate(activations, n=1, statistic="multivariate").consistency == 100


def test_multivariate_z_is_leave_one_out_and_its_p_is_calibrated():
    good, bad = np.random.default_rng(0).normal(size=(2, 12, 1, 3))
    x = multivariate._whiten_differences(good, bad)[0][0]
    signs = np.array(np.meshgrid(*[[-1, 1]] * 12)).reshape(12, -1).T
    totals = np.array([sum(y[i] @ np.delete(y, i, 0).sum(0) for i in range(12)) for y in signs[:, :, None] * x])
    assert multivariate.compute_multivariate_z(good, bad)[0][0] == pytest.approx(totals[-1] / totals.std())
    p = np.concatenate([make_head_activations(60, seed, 0).contrast("multivariate").p_values[0] for seed in range(150)])
    assert np.mean(p < 0.05) == pytest.approx(0.05, abs=0.012)
    assert np.mean(p < 0.01) == pytest.approx(0.01, abs=0.005)


def test_capture_keeps_the_heads_vectors(model, get_reference_model, pairs):
    activations = tlloc.capture(model, pairs, ["head", "resid"])
    expected = get_reference_model("gpt2").read_features(pairs.bad[3], "head")[-1]
    assert_allclose(activations[2:5].at("head").head_vectors[4].reshape(3, -1), expected, atol=1e-5)
    assert_allclose(activations.at("resid").good, tlloc.capture(model, pairs).good, atol=1e-6)
    assert activations.at("head").contrast("multivariate").values.shape == (3, 4)
    with pytest.raises(tlloc.InputError, match="heads alone"):
        activations.contrast("multivariate")


def test_stability_equals_a_reference_bootstrap_and_has_nominal_coverage():
    good, bad = make_noise(80, shape=(1, 400))
    good += 0.4
    good[:, 0, :5] += 2
    result = tlloc.stability(make_activations(good, bad), n=10, statistic="cohens_d", resamples=400)
    assert result.values.sum() == pytest.approx(10)
    assert result.stable(0.99).names == result.ranking.top(n=5).names
    true_d = 0.4 / np.sqrt(2)
    assert np.mean(((result.low <= true_d) & (true_d <= result.high))[0, 5:]) == pytest.approx(0.95, abs=0.03)

    rng = np.random.default_rng(1)
    resampled = [compute_cohens_d(good[rows], bad[rows]) for rows in rng.integers(80, size=(400, 80))]
    in_top = np.mean([stats.rankdata(-d[0]) <= 10 for d in resampled], axis=0)
    assert np.abs(result.values[0] - in_top).max() < 0.12


def test_consistency_grows_with_the_pairs():
    good, bad = make_noise(400)
    good[:, 1, :10] += 0.8
    curve = tlloc.consistency_curve(make_activations(good, bad), n=10)
    frame = curve.to_frame()
    assert frame["pairs"].tolist() == [6, 12, 25, 50, 100, 200]
    assert frame["consistency"].iloc[0] < 40 < 95 < frame["consistency"].iloc[-1]
    assert curve.pairs_needed(80) == frame["pairs"][frame["consistency"] >= 80].min()
    with pytest.raises(tlloc.InputError, match="Keep sizes to 200"):
        tlloc.consistency_curve(make_activations(good, bad), [300])


def test_sampling_does_not_depend_on_pair_order():
    pairs = make_numbered_pairs(50)
    assert set(pairs.sample(10)) == set(pairs[::-1].sample(10)) != set(pairs.sample(10, seed=1))
    assert pairs.sample(99) == pairs


@pytest.mark.parametrize("site", SITES)
def test_localize_equals_scipy_welch_t_on_absolute_activations(model, get_reference_model, pairs, site):
    unpaired = tlloc.Pairs(pairs.good, pairs.bad[:25], paired=False)
    good, bad = (
        np.abs(get_reference_model("gpt2").read_last_token_units(side, site)) for side in (unpaired.good, unpaired.bad)
    )
    expected = stats.ttest_ind(good, bad, equal_var=False).statistic
    assert_allclose(tlloc.localize(model, unpaired, site, absolute=True).values, expected, atol=2e-4)
    assert_allclose(tlloc.capture(model, unpaired, site).contrast(absolute=True).values, expected, atol=2e-4)


def test_constant_units_are_never_selected(load, pairs):
    # Pythia's first MLP reads the embedding alone, and every sentence ends in a full stop.
    ranking = tlloc.localize(load("pythia"), pairs, "neuron", absolute=True)
    assert ranking.constant.tolist() == [[True] * 48, [False] * 48, [False] * 48]
    assert {unit.layer for unit in ranking.top(n=96)} == {1, 2}
    with pytest.raises(tlloc.InputError, match="constant unit is never selected"):
        ranking.top(n=97)
