"""The published benchmarks, read from $TLLOC_DATA."""

import json
from collections import Counter

import pytest

import tlloc
from tlloc import load_benchmark, read_pairs
from tlloc.stimuli.benchmarks import CATALOG

pytestmark = pytest.mark.usefixtures("data")


@pytest.mark.parametrize(
    ("name", "options", "n_phenomena", "n_pairs", "n_identical"),
    [
        ("blimp", {}, 67, 67_000, 7),
        ("rublimp", {}, 45, 45_000, 0),
        ("sling", {}, 32, 32_000, 24),
        ("sling", {"everything": True}, 54, 40_560, 24),
        ("multiblimp", {}, 10, 1096 + 770 + 2331 + 1742, 0),
        ("multiblimp", {"language": "tur"}, 4, 1742, 0),
        ("multiblimp-converted-from-paper", {}, 90, 32_733, 0),
        ("syntaxgym", {}, 13, 3 * 38 + 6 * 24 + 4 * 21, 0),
        ("gulordava", {}, 4, 410 + 1190, 1),
        ("linzen", {}, 1, 7489, 4),
        ("linzen-converted-to-lgd", {}, 1, 5515, 2),
        ("lexical-control", {}, 2, 2 * 1005, 0),
        ("paper-stimuli", {}, 22, 3000 + 1500 + 2010 + 41 + 342, None),
    ],
)
def test_phenomenon_and_pair_counts(name, options, n_phenomena, n_pairs, n_identical):
    benchmark = load_benchmark(name, **options)
    assert (len(benchmark), sum(map(len, benchmark.values()))) == (n_phenomena, n_pairs)
    assert n_identical in (None, sum(good == bad for pairs in benchmark.values() for good, bad in pairs))


@pytest.mark.parametrize(("name", "n_agreement"), [("blimp", 3), ("rublimp", 4), ("sling", 3)])
def test_categories_equal_those_of_the_paper(data, name, n_agreement):
    expected = json.loads((data / "paper-results/categories.json").read_bytes())["categories"][name]
    benchmark = load_benchmark(name)
    assert {c: sorted(names) for c, names in benchmark.categories.items()} == {
        c: sorted(n) for c, n in expected.items()
    }
    assert len(benchmark.agreement) == n_agreement


@pytest.mark.parametrize("name", CATALOG)
def test_benchmarks_have_citations_licences_and_languages(name):
    benchmark = load_benchmark(name)
    assert benchmark.citation and benchmark.licence
    assert all(benchmark.category_of(key) and benchmark.get_language(key) not in (None, "mul") for key in benchmark)


def test_pairs_equal_the_papers_copies():
    for name in ("blimp", "syntaxgym"):
        actual = load_benchmark(name)
        for phenomenon, pairs in load_benchmark(f"paper-stimuli/{name}").items():
            assert actual[phenomenon] == pairs


def test_gulordava_differs_from_the_papers_copy_as_documented():
    (expected,) = load_benchmark("paper-stimuli/gulordava").values()
    actual = load_benchmark("gulordava")["english_original"]
    for actual_side, expected_side in ((actual.good, expected.good), (actual.bad, expected.bad)):
        corrected = [s.replace("ca n't", "can't").replace("you 're", "you're") for s in expected_side]
        assert [s.replace("Whie ", "While ") for s in actual_side] == corrected


def test_gulordava_nonce_sentences_have_the_correct_form():
    good, bad = next(iter(load_benchmark("gulordava")["english_nonce"]))
    assert good.startswith("An agreeable insight executed in fifty represents there")
    assert bad == good.replace("represents", "represent")


def test_both_linzen_layouts_give_the_same_pairs():
    (gold,), (lgd,) = (load_benchmark(name).values() for name in ("linzen", "linzen-converted-to-lgd"))
    assert set(lgd) <= set(gold.where(attractors=range(1, 5)))


def test_multiblimp_equals_the_papers_copies():
    expected = load_benchmark("multiblimp-converted-from-paper", language=["ell", "eng", "nld", "tur"])
    for name, pairs in load_benchmark("multiblimp", phenomenon="SV-#").items():
        assert [tuple(" ".join(text.split()) for text in pair) for pair in pairs] == list(expected[name])


def test_any_two_conditions_of_any_syntaxgym_suite(data):
    sizes = []
    for path in (data / "syntaxgym").glob("*.json"):
        good, bad, *_ = (c["condition_name"] for c in json.loads(path.read_bytes())["items"][0]["conditions"])
        sizes.append(len(load_benchmark("syntaxgym", suite=path.stem, good=good, bad=bad)[path.stem]))
    assert (len(sizes), sum(sizes)) == (34, 842)
    (pairs,) = load_benchmark("syntaxgym", suite="npz_ambig", good="ambig_comma", bad="ambig_nocomma").values()
    assert pairs.good[0] == "As the criminal shot, the woman yelled at the top of her lungs."
    with pytest.raises(tlloc.InputError, match="Did you mean 'what_no-gap'"):
        load_benchmark("syntaxgym", suite="fgd-embed3", good="what_gap", bad="what_nogap")["fgd-embed3"]


def test_language_localizer(data):
    (stimuli,) = load_benchmark("langloc").values()
    assert (stimuli.paired, len(stimuli.good), len(stimuli.bad)) == (False, 240, 240)
    assert Counter(len(text.split()) for text in stimuli.good + stimuli.bad) == {12: 480}
    assert any("NONE" in text.split() for text in stimuli.good + stimuli.bad)
    assert load_benchmark("langloc", lowercase=True)["sentences_vs_nonwords"].good[0] == stimuli.good[0].lower()
    assert len(read_pairs(data / "langloc/langloc_fmri_run1_stim_set1.csv").bad) == 24


def test_local_directory_defines_the_contents(data, tmp_path, monkeypatch):
    (tmp_path / "blimp").mkdir()
    (tmp_path / "blimp/causative.jsonl").write_bytes((data / "blimp/data/causative.jsonl").read_bytes())
    (tmp_path / "blimp/mine.csv").write_text("good,bad\na,b")
    monkeypatch.setenv("TLLOC_DATA", str(tmp_path))
    assert load_benchmark("blimp").categories == {"argument_structure": ("causative",), "other": ("mine",)}
