"""Analyses over phenomena, against the paper's tables, planted structure and reference implementations."""

import itertools
import json
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from paper_tables import PaperTables
from planted import make_activations, make_model_info, make_noise, make_units
from scipy import stats

import tlloc
from tlloc import aggregate
from tlloc.stats.mantel import run_mantel_test


@pytest.fixture(scope="module")
def paper(data):
    return PaperTables(data)


def test_released_tables_reproduce_the_published_values(paper, data):
    results = paper.compute_english_results()

    def assert_close(values, expected):
        assert_allclose(np.asarray(values, dtype=float), expected, atol=0.01)

    assert_close([results["consistency"].means[c] for c in ("consistency", "control")], [81.60, 1.03])
    assert_close(results["consistency_5_folds"].means["consistency"], 52.41)
    assert_close([results["zero_ablation"].means[c] for c in ("intact", "ablated", "random")], [79.24, 71.63, 77.56])
    assert_close([results["mean_ablation"].means[c] for c in ("ablated", "random")], [71.36, 73.42])
    averages = results["agreement_overlap"].averages()
    assert_close(averages.loc["determiner_noun_agreement"], [68.91, 22.05, 8.23])
    assert_close(averages.loc["subject_verb_agreement"], [40.29, 23.17, 6.78])
    assert_close(averages.loc["anaphor_agreement"], [23.10, 15.26, 5.72])

    published = pd.read_csv(data / "paper-results/t-test/cross_overlap.csv")["perc_overlap"].to_numpy().reshape(-1, 2)
    assert_close(sorted(results["category_overlap"].averages().to_numpy().tolist()), sorted(published.tolist()))
    published = pd.read_csv(data / "paper-results/t-test/generalization.csv").groupby("pair_type")["perc_overlap"]
    actual = results["generalization"].averages()
    assert_allclose(sorted(actual["across"]), sorted(published.get_group("across")), atol=0.051)
    assert set(actual["within_second"].dropna().round(1)) == {58.5, 2.4} <= set(published.get_group("within"))


def test_released_tables_reproduce_the_published_correlation(paper):
    result = paper.compute_language_overlap()
    assert (round(result.correlation, 3), result.tests[0].n, len(result.to_frame())) == (0.460, 57, 1586)
    assert result.correlation == pytest.approx(
        stats.spearmanr(*result.to_frame()[["similarity", "overlap"]].T.values)[0]
    )


def test_bundled_published_values_equal_the_released_tables(paper):
    assert json.loads(files("tlloc.study").joinpath("published.json").read_bytes()) == paper.compute_published_values()


def test_uriel_is_close_to_the_papers_distances(paper):
    pytest.importorskip("urielplus")
    expected = paper.compute_language_overlap().to_frame().set_index("languages")["similarity"]
    table = aggregate.language_similarity(
        {code for pair in expected.index for code in pair.split(", ")} | {"aln", "zzz"}
    )
    actual = table.set_index(table["language"] + ", " + table["other"])
    assert actual.loc["deu, eng", "similarity"] == pytest.approx(1 - 0.431, abs=1e-3)
    assert actual.loc["deu, eng", "relatedness"] > actual.loc["eng, tur", "relatedness"] == 0
    assert len(actual) == 57 * 56 / 2
    assert (actual["similarity"] - expected).abs().mean() < 0.025


def sample_symmetric_matrix(rng, n):
    values = rng.normal(size=(n, n))
    return values + values.T


def test_mantel_equals_exhaustive_permutation():
    rng = np.random.default_rng(0)
    cells = np.triu_indices(6, 1)
    x, control = sample_symmetric_matrix(rng, 6), sample_symmetric_matrix(rng, 6)
    y = 0.5 * x + sample_symmetric_matrix(rng, 6)
    correlations = [stats.spearmanr(x[np.ix_(p, p)][cells], y[cells])[0] for p in itertools.permutations(range(6))]
    rho, p = run_mantel_test(y, x, ranks=True, permutations=9999, seed=0)
    assert rho == pytest.approx(correlations[0])
    assert p == pytest.approx(np.mean(np.array(correlations) >= correlations[0] - 1e-9), abs=0.01)
    residuals = [m[cells] - np.polyval(np.polyfit(control[cells], m[cells], 1), control[cells]) for m in (x, y)]
    assert run_mantel_test(y, x, [control], ranks=False, permutations=9, seed=0)[0] == pytest.approx(
        stats.pearsonr(*residuals)[0]
    )
    assert run_mantel_test(y, x, [x], ranks=False, permutations=9, seed=0) == (None, None)


def test_mantel_is_calibrated_where_a_cellwise_test_is_not():
    rng = np.random.default_rng(0)
    cells = np.triu_indices(20, 1)
    naive = []
    mantel = []
    partial = []
    for seed in range(300):
        x, y, shared = (np.add.outer(*[rng.normal(size=20)] * 2) for _ in range(3))
        naive.append(stats.pearsonr(x[cells], y[cells], alternative="greater").pvalue)
        mantel.append(run_mantel_test(y, x, ranks=False, permutations=99, seed=seed)[1])
        partial.append(run_mantel_test(y + shared, x + shared, [shared], ranks=False, permutations=99, seed=seed)[1])
    assert np.mean(np.array(naive) <= 0.05) > 0.2
    assert_allclose(np.mean(np.array([mantel, partial]) <= 0.05, axis=1), 0.05, atol=0.035)


CATEGORIES = {
    name: [f"{name}{i}" for i in range(3)] for name in ("a_agreement", "b_agreement", "c_agreement", *"defghi")
}
NAMES = [name for names in CATEGORIES.values() for name in names]


def make_planted_overlap(within=30, agreement=10, seed=0):
    kind = np.array([name[:-1] for name in NAMES])
    agrees = np.char.endswith(kind, "agreement")
    values = 5 + within * (kind[:, None] == kind) + agreement * np.outer(agrees, agrees)
    return pd.DataFrame(values + 0.1 * sample_symmetric_matrix(np.random.default_rng(seed), len(NAMES)), NAMES, NAMES)


def test_planted_category_structure_is_significant():
    result = aggregate.agreement_overlap(make_planted_overlap(), CATEGORIES)
    assert_allclose(result.averages(), [[45, 15, 5]] * 3, atol=0.3)
    assert (
        result.tests[0].p
        < 0.05
        < aggregate.agreement_overlap(make_planted_overlap(agreement=-1), CATEGORIES).tests[0].p
    )
    assert aggregate.category_overlap(make_planted_overlap(), CATEGORIES).tests[0].p == 1 / 2000
    assert aggregate.category_overlap(make_planted_overlap(0, 0), CATEGORIES).tests[0].p > 0.05


def test_partial_test_removes_structure_explained_by_stimuli():
    vocabulary = make_planted_overlap(agreement=0) + 3 * sample_symmetric_matrix(np.random.default_rng(1), len(NAMES))
    overlap = vocabulary + sample_symmetric_matrix(np.random.default_rng(2), len(NAMES))
    unadjusted, adjusted = aggregate.category_overlap(overlap, CATEGORIES, partial_on={"vocabulary": vocabulary}).tests
    assert unadjusted.p < 0.001 < 0.05 < adjusted.p


def test_stimulus_similarity():
    short, long = tlloc.Pairs(["a b"], ["a c"]), tlloc.Pairs(["a b d e"], ["f b d e"])
    tables = aggregate.stimulus_similarity({"short": short, "long": long}, {"short": 1.0, "long": 3.5})
    expected = {"vocabulary": 2 / 6, "length": -2, "position of the edit": -3, "surprisal": -2.5}
    assert {name: table.loc["short", "long"] for name, table in tables.items()} == expected


def test_averages_and_tests_over_models():
    overlaps = {f"model {i}": make_planted_overlap(20 + i**2, seed=i) for i in range(4)}
    table = aggregate.category_overlap(overlaps, CATEGORIES)
    means = table.to_frame().groupby("model")[["within", "across"]].mean()
    (test,) = table.over_models()
    assert (test.p, test.n) == (pytest.approx(stats.ttest_rel(means["within"], means["across"]).pvalue), 4)
    assert table.means == pytest.approx(dict(means.mean()))
    assert_allclose(aggregate.overlap_matrix(overlaps).average(), sum(overlaps.values()) / 4)


def test_language_effect_confounded_with_sample_size_is_removed():
    rng = np.random.default_rng(0)
    codes = [f"l{i:02}" for i in range(30)]
    sizes = rng.integers(10, 1000, 30)
    size_ranks = stats.rankdata(np.minimum.outer(sizes, sizes)).reshape(30, 30) / 900
    syntax, overlap = (size_ranks + 0.1 * sample_symmetric_matrix(rng, 30) for _ in range(2))
    table = pd.DataFrame([(codes[a], codes[b], syntax[a, b]) for a, b in itertools.combinations(range(30), 2)])
    table.columns = ["language", "other", "similarity"]
    result = aggregate.language_overlap(
        pd.DataFrame(overlap, codes, codes), table, sizes=dict(zip(codes, sizes, strict=True))
    )
    unadjusted, adjusted, size_effect = result.tests
    assert max(unadjusted.p, size_effect.p) < 0.01 < 0.05 < adjusted.p


def test_similarity_table_with_irregular_formatting_equals_a_clean_one(tmp_path):
    (tmp_path / "clean.csv").write_text("language,other,similarity\neng,deu,0.75\neng,tur,0.25\n")
    (tmp_path / "messy.csv").write_text("\ufeffMy table\n\nL1;L2;Distance\nDEU;eng;0,25\n;;\neng;tur;0,75\ntur;deu;\n")
    clean, irregular = (
        aggregate.language_similarity(["eng", "deu", "tur"], tmp_path / f"{n}.csv") for n in ("clean", "messy")
    )
    assert clean.equals(irregular)
    assert clean["similarity"].tolist() == [0.75, 0.25]
    for rows, message in (
        ("eng,deu,high", "row 2: 'similarity' holds 'high'"),
        ("a,b,1\nb,a,0", "row 3: b and a have"),
    ):
        (tmp_path / "bad.csv").write_text(f"language,other,similarity\n{rows}\n")
        with pytest.raises(tlloc.InputError, match=message):
            aggregate.language_similarity(table=tmp_path / "bad.csv")


def test_layer_chance_equals_the_mean_overlap_of_random_sets():
    rng = np.random.default_rng(0)

    def sample_units(*counts):
        first, second = (make_units(rng.choice(100, count, replace=False), layer) for layer, count in enumerate(counts))
        return first | second

    overlaps = [tlloc.overlap({"a": sample_units(18, 2), "b": sample_units(25, 15)}) for _ in range(400)]
    assert_allclose(
        overlaps[0].layer_chance[[0, 1], [1, 0]], np.mean([o.values[[0, 1], [1, 0]] for o in overlaps], 0), rtol=0.05
    )


def test_corrected_overlap_recovers_the_true_overlap():
    """Two phenomena have identical units, one shares half of them, and one has none."""
    rankings, halves = {}, {}
    for seed, (name, unit_indices) in enumerate(
        {"a": range(100), "same": range(100), "half": range(50, 150), "none": []}.items()
    ):
        good, bad = make_noise(60, seed, (1, 2000), shared=0)
        good[:, 0, unit_indices] += 0.5
        activations = make_activations(good, bad)
        rankings[name] = activations.contrast()
        halves[name] = tlloc.rank_folds(activations)
    measures = aggregate.overlap_measures(rankings, halves, percent=5)
    raw, corrected, correlation = (
        measures.average(measure).loc["a"] for measure in ("overlap", "corrected", "correlation")
    )
    assert raw["same"] < 65
    assert corrected[["same", "half"]].tolist() == pytest.approx([100, 50], abs=18)
    assert np.isnan(corrected["none"])
    expected = stats.spearmanr(rankings["a"].values[0], rankings["half"].values[0])[0]
    assert correlation["half"] == pytest.approx(100 * expected)


def test_shared_units_depth_profile_and_site_shares():
    sets = {
        "a": make_units([1, 2, 3]) | make_units([1], 1),
        "b": make_units([2, 3]) | make_units([5, 6], 1),
        "c": make_units([3, 7, 8, 9]),
    }
    shared = aggregate.shared_units(sets, {"x_agreement": ["a", "b"], "y": ["c"]}, n=2).to_frame()
    assert shared[["unit", "phenomena", "of_them_agreement"]].values.tolist() == [["L0.R3", 3, 2], ["L0.R2", 2, 2]]
    assert aggregate.depth_profile(sets).to_frame()[["depth", "resid"]].values.tolist() == [[0.25, 75], [0.75, 25]]
    deeper = {"a": make_units([1], 4, make_model_info(5, name="deeper"))}
    binned = aggregate.depth_profile({"planted": sets, "deeper": deeper}).averages()["resid"]
    assert_allclose(binned, [7.5] * 5 + [2.5] * 3 + [27.5] * 2)
    mixed = {"a": tlloc.Units("L0.A1 L0.M1 L1.M2 L1.M3", make_model_info())}
    assert aggregate.site_shares(mixed).means == {"attn_out": 25, "mlp_out": 75}


def test_overlap_survival_uses_only_phenomena_with_the_control():
    categories = {"x_agreement": ["a"], "y_agreement": ["b", "c"], "z": ["d"]}
    baseline = {"a": make_units([0, 1]), "b": make_units([0, 1]), "c": make_units([8, 9]), "d": make_units([5, 6])}
    controlled = {"length": {"a": make_units([0, 2]), "b": make_units([0, 3]), "d": make_units([5, 6])}}
    row = aggregate.overlap_survival(baseline, controlled, categories).to_frame().iloc[0]
    assert row[["uncontrolled_other_agreement", "other_agreement", "units_kept", "phenomena"]].tolist() == [
        100,
        50,
        50,
        3,
    ]


def test_aggregates_equal_per_phenomenon_results(load):
    model = load("gpt2")
    sample = tlloc.load_benchmark("sample")
    checks = []
    effects = {}
    for name in list(sample)[:4]:
        train, test = sample[name][:40].split()
        checks.append(tlloc.cross_validate(tlloc.capture(model, sample[name][:40]), n=10))
        effects[name] = tlloc.ablate(
            model, test, tlloc.localize(model, train).top(n=20), controls=1, text=["The nurse."]
        )
    consistency = aggregate.consistency(checks, sample)
    ablation = aggregate.ablation(effects)
    assert consistency.means["consistency"] == pytest.approx(np.mean([check.consistency for check in checks]))
    expected = stats.pearsonr([c.consistency for c in checks], [e.drop for e in effects.values()])[0]
    assert aggregate.consistency_vs_ablation(consistency, ablation).correlation == pytest.approx(expected)
    assert ablation.to_frame()["damage"].tolist() == [effect.damage for effect in effects.values()]
    with pytest.raises(tlloc.InputError, match="Check the order"):
        aggregate.consistency_vs_ablation(ablation, consistency)

    phenomena = {name: sample[name][: 30 + 10 * i] for i, name in enumerate(list(sample)[:3])}
    overlap = tlloc.honest_overlap(model, phenomena, percent=10)
    assert_allclose(tlloc.honest_overlap(model, phenomena, n=9).values, overlap.values)
    for measure, size in (("overlap", 99), ("equal_pairs", 30)):
        sets = {name: tlloc.localize(model, pairs.sample(size)).top(10) for name, pairs in phenomena.items()}
        assert_allclose(overlap.average(measure), tlloc.overlap(sets).values)
