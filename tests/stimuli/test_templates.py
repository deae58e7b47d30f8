import pytest

import tlloc
from tlloc import Template
from tlloc.stimuli.benchmarks import sample
from tlloc.stimuli.words import split_words

NOUNS = [(noun, f"{noun}s") for noun in ("key", "cup", "dog", "cat", "hat", "pen")]
NEAR = Template("The {noun.1} near the {noun2.0} [are|is] {adj}.", {"noun": NOUNS, "adj": ["old", "new", "red", "big"]})


def test_pairs_are_distinct_seeded_and_exhaustive():
    assert len(set(NEAR.generate(6 * 5 * 4))) == 120
    assert ("The keys near the cup are old.", "The keys near the cup is old.") in list(NEAR.generate(120))
    assert not any("keys near the key" in good for good in NEAR.generate(120).good)
    assert NEAR.generate(9) == NEAR.generate(9, seed=0) != NEAR.generate(9, seed=1)
    with pytest.raises(tlloc.InputError, match="only 120 distinct pairs"):
        NEAR.generate(121)


def test_prompts_named_forms_and_empty_choices():
    pairs = Template("The [{n.pl}|{n.sg}] [|here] now -> [are|is]", {"n": [{"sg": "key", "pl": "keys"}]}).generate(1)
    assert (pairs.good, pairs.bad, pairs.answers) == (("The keys now",), ("The key here now",), ((" are", " is"),))


def test_patterns_are_used_equally():
    pairs = Template(["{n.0} [is|are]", "{n.1} [are|is]"], {"n": NOUNS}).generate(8)
    assert sorted(pairs.metadata["pattern"]) == [0] * 4 + [1] * 4


@pytest.mark.parametrize("seed", range(5))
def test_halves_share_no_content_word(seed):
    words = {
        "det": ["The", "Our"],
        "noun": NOUNS,
        "place": ["the old cup", "the red barn", "the red gate", "the shed", "the Key", "the well"],
    }
    halves = Template("{det} {noun.1} near {place} [are|is] here.", words).split(4, seed=seed, shared=["det", "the"])
    first, second = ({word.lower() for text in half.good + half.bad for word in split_words(text)} for half in halves)
    assert first & second <= {"the", "our", "near", "are", "is", "here", "."}
    assert [len(half) for half in halves] == [4, 4]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("The {nuon.0} [is|are]", "Did you mean 'noun'"),
        ("The {noun} [is|are]", r"Write \{noun.0\} or \{noun.1\}"),
        ("The {noun.0} is", "Mark what differs"),
        ("The {noun.0} [is|are", "Mark what differs"),
        ("The {noun.0} -> [is|are]", "Mark what differs"),
        (["[a|b] -> [c|d]", "[a|b]"], "in all of them or in none"),
    ],
)
def test_invalid_patterns_are_refused(pattern, message):
    with pytest.raises(tlloc.InputError, match=message):
        Template(pattern, {"noun": NOUNS})


def test_sample_benchmark():
    benchmark = tlloc.load_benchmark("sample")
    assert len(benchmark.agreement) == 3
    assert all(len(benchmark.categories[category]) >= 2 for category in benchmark.agreement)
    assert len(benchmark.filter(agreement=False)) >= 4
    for name, pairs in benchmark.items():
        assert len(set(pairs)) == sample.PAIRS_PER_PHENOMENON >= 400
        assert all(abs(len(half) - 200) <= 4 * (name.endswith("prompts")) for half in pairs.split())
        if benchmark.category_of(name) not in ("lexical_control", "indirect_object", "prompts"):
            assert not set(pairs.good) & set(pairs.bad)


def get_region_texts(pairs, text=0):
    layout = pairs.layouts[text]
    starts = [0, *(end for _, end in layout)]
    return {name: (pairs.good + pairs.bad)[text][start:end] for (name, end), start in zip(layout, starts, strict=False)}


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (
            "The [{noun.1}|{noun.0}] by the last {noun.0} -> [are|is]",
            {"The": "The", "noun": " keys", "by the last": " by the last", "noun_2": " key"},
            {"The": "The", "noun": " key", "by the last": " by the last", "noun_2": " key"},
        ),
        (
            "{noun.0}[s|] [not|] last",
            {"noun": "keys", "choice": "", "choice_2": " not", "last_2": " last"},
            {"noun": "key", "choice": "", "choice_2": "", "last_2": " last"},
        ),
        (
            r"<\|user\|> [un|]{noun.0}",
            {"<|user|>": "<|user|>", "choice": "", "noun": " unkey"},
            {"<|user|>": "<|user|>", "choice": "", "noun": " key"},
        ),
    ],
)
def test_slots_are_regions(pattern, good, bad):
    pairs = Template(pattern, {"noun": [("key", "keys")]}).generate(1)
    assert [get_region_texts(pairs, 0), get_region_texts(pairs, 1)] == [good, bad]
