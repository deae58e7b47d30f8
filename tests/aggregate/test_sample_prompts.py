"""The prompt sets of `sample` count as neither agreement nor non-agreement."""

import numpy as np
import planted
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import tlloc
from tlloc import aggregate

SAMPLE = tlloc.load_benchmark("sample")
STUDIED = {key: names for key, names in SAMPLE.categories.items() if key not in ("prompts", "lexical_control")}


@pytest.mark.parametrize("categories", [SAMPLE, SAMPLE.categories], ids=["benchmark", "dict"])
@pytest.mark.parametrize(
    "analyze",
    [
        lambda sets, categories: aggregate.agreement_overlap(tlloc.overlap(sets), categories, permutations=0),
        lambda sets, categories: aggregate.category_overlap(tlloc.overlap(sets), categories, permutations=0),
        aggregate.shared_units,
    ],
    ids=["agreement_overlap", "category_overlap", "shared_units"],
)
def test_tables_equal_those_without_the_prompt_sets(analyze, categories):
    rng = np.random.default_rng(0)
    sets = {name: planted.make_units(rng.choice(100, 20, replace=False)) for name in SAMPLE}
    studied_sets = {name: sets[name] for names in STUDIED.values() for name in names}
    assert_frame_equal(analyze(sets, categories).to_frame(), analyze(studied_sets, STUDIED).to_frame())


def test_prompt_sets_that_a_dict_selects_by_name_count():
    sets = {"subject_verb_simple": planted.make_units(range(10)), "indirect_object": planted.make_units(range(5, 15))}
    categories = {"agreement": ["subject_verb_simple"], "prompts": ["indirect_object"]}
    table = aggregate.agreement_overlap(tlloc.overlap(sets), categories, permutations=0)
    assert table.to_frame()["non_agreement"].tolist() == [50]


def test_cross_ablation_shows_a_prompt_set_but_does_not_count_it(load):
    names = ["subject_verb_simple", "anaphor_number", "filler_gap", "transitivity", "subject_verb_prompts"]
    tests = {name: SAMPLE[name][:8] for name in names}
    sets = {name: f"L{index % 3}.H{index % 4}" for index, name in enumerate(names)}
    with_prompts, without_prompts = (
        tlloc.cross_ablate(load("gpt2"), dict(list(tests.items())[:count]), sets, categories=SAMPLE) for count in (5, 4)
    )
    assert with_prompts.phenomena[-1] == "subject_verb_prompts"
    assert_allclose(with_prompts.blocks().iloc[:2], without_prompts.blocks().iloc[:2])
    assert [test.value for test in with_prompts.tests] == pytest.approx([test.value for test in without_prompts.tests])
    assert with_prompts.plot().data
