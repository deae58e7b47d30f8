"""Reading, editing, attributing and patching at named regions equal plain hooks."""

import json
from pathlib import Path

import numpy as np
import pytest
from hook_reference import make_replacement_hooks, read_activations, score_with_edits, score_with_patch
from numpy.testing import assert_allclose
from samples import CLOSE, MIXED

import tlloc
from tlloc import CachedRun, InputError, Pairs

NAMES = ("det", "subject", "modifier", "end")
# The subjects' lengths differ; a modifier is empty on one side, and on both; the token " was" spans two regions.
GOOD = [
    ("The", " pilot", " is ^", " ~"),
    ("The", " ~~", "", " is"),
    ("The", " are", " w", "as ^"),
    ("A", " is", " ^", " a"),
]
BAD = [
    ("The", " ~~", " is ^", " ~"),
    ("The", " pilot", " ^", " is"),
    ("The", " is", " w", "as ^"),
    ("A", " ^", " ~ ~", " a"),
]
ANSWERS = (" are", " is")
PROMPTS = Pairs.from_regions(
    *([dict(zip(NAMES, row, strict=True)) for row in side] for side in (GOOD, BAD)), [ANSWERS] * 4
)


def find_region_positions(model, row, name):
    """Return the positions, counting BOS, of the tokens whose last character lies in region `name`."""
    index = NAMES.index(name)
    start, stop = (len("".join(row[:n])) for n in (index, index + 1))
    offsets = model.tokenizer("".join(row), add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return [1 + token_index for token_index, (_, end) in enumerate(offsets) if start < end <= stop]


def list_pairs_with_region(model, name):
    return [
        pair
        for pair in range(4)
        if find_region_positions(model, GOOD[pair], name) and find_region_positions(model, BAD[pair], name)
    ]


def compute_margin(score):
    return score(ANSWERS[0]) - score(ANSWERS[1])


def test_sample_regions_have_unequal_and_zero_lengths(model):
    assert list_pairs_with_region(model, "modifier") == [0, 3]
    assert len(find_region_positions(model, GOOD[0], "subject")) < len(find_region_positions(model, BAD[0], "subject"))


@pytest.mark.parametrize("name", ["subject", "modifier"])
def test_reading_and_editing(any_model, name):
    model = any_model
    pair_indices = list_pairs_with_region(any_model, name)
    activations = tlloc.capture(model, PROMPTS, "neuron", pooling=name)
    expected_activations = [
        read_activations(model, PROMPTS.bad[i], "neuron", 1)[0, find_region_positions(model, BAD[i], name)[-1]]
        for i in pair_indices
    ]
    assert_allclose(activations.bad[:, 1], np.stack(expected_activations), **CLOSE)
    assert activations.provenance.left_out == 4 - len(pair_indices)

    run = CachedRun(model, PROMPTS)
    raw = run.activations("neuron", positions=name).sel(side="bad", layer=1)
    assert_allclose(raw[pair_indices], np.stack(expected_activations), **CLOSE)
    hooks = [
        make_replacement_hooks(MIXED, lambda unit, old: 0, find_region_positions(model, BAD[i], name)) for i in range(4)
    ]
    expected = [
        compute_margin(lambda answer, i=i: score_with_edits(model, PROMPTS.bad[i] + answer, hooks[i]))
        for i in pair_indices
    ]
    for effect in (run.ablate(MIXED, positions=name), tlloc.ablate(model, PROMPTS, MIXED, positions=name)):
        assert_allclose(effect.ablated.bad, expected, **CLOSE)


@pytest.mark.parametrize("by_region", [True, "last"])
def test_patching(any_model, by_region):
    model = any_model
    units = tlloc.Units("L0.H1 L0.R4 L1.N3")
    result = CachedRun(model, PROMPTS).patch(units, by_region=by_region)
    assert result.columns == NAMES
    for column, name in enumerate(NAMES):
        changes = []
        pair_indices = list_pairs_with_region(model, name)
        for i in pair_indices:
            target, source = find_region_positions(model, BAD[i], name), find_region_positions(model, GOOD[i], name)
            n = 1 if by_region == "last" else min(len(target), len(source))

            def compute_change(answer, good=PROMPTS.good[i], bad=PROMPTS.bad[i], positions=(target[-n:], source[-n:])):
                return score_with_patch(model, bad + answer, good + answer, units, *positions) - score_with_edits(
                    model, bad + answer
                )

            changes.append(compute_margin(compute_change))
        assert_allclose(result.changes[column, pair_indices], changes, rtol=1e-3, atol=3e-4)
        assert result.values[column] == pytest.approx(
            sum(changes) / result.intact.difference[pair_indices].sum(), abs=2e-3
        )


def test_attributions_sum_over_regions(model):
    whole = tlloc.attribute(model, PROMPTS[[0, 3]], "neuron").values
    parts = [tlloc.attribute(model, PROMPTS[[0, 3]], "neuron", positions=name).values for name in NAMES]
    assert_allclose(sum(parts), whole, atol=1e-5)
    assert all(part.any() for part in parts[1:])


def test_mean_fill_is_computed_at_the_edited_positions(model):
    unit = tlloc.Unit.parse("L1.H2")
    mean = sum(read_activations(model, text, "head", 1)[0, -1, 2] for text in PROMPTS.good + PROMPTS.bad) / 8
    effect = tlloc.ablate(model, PROMPTS, unit, fill="mean", reference=PROMPTS, positions=-1, controls=0)
    hooks = make_replacement_hooks([unit], lambda unit, old: mean, -2)  # before the answer
    assert_allclose(
        effect.ablated.good,
        [compute_margin(lambda a, t=t: score_with_edits(model, t + a, hooks)) for t in PROMPTS.good],
        **CLOSE,
    )


def test_bos_is_edited_only_when_selected(model, pairs):
    def compute_scores(**options):
        return tlloc.ablate(model, pairs, MIXED, controls=0, **options).ablated.good

    assert_allclose(compute_scores(), compute_scores(positions=slice(1, None)), atol=1e-5)
    assert_allclose(
        compute_scores(protocol=tlloc.Protocol(edited="everywhere")), compute_scores(positions=slice(None)), atol=1e-5
    )
    assert not np.allclose(compute_scores(), compute_scores(positions=slice(None)), atol=1e-3)


def test_regions_are_saved(model, tmp_path):
    CachedRun(model, PROMPTS).patch(site="resid", by_region=True).save(tmp_path / "p.safetensors")
    loaded = tlloc.load(tmp_path / "p.safetensors")
    assert loaded.pairs.layouts == PROMPTS.layouts
    assert list(loaded.to_xarray().region) == list(NAMES)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda m: tlloc.localize(m, PROMPTS, pooling="subjet"), "Did you mean 'subject'"),
        (lambda m: tlloc.ablate(m, PROMPTS, "L0.R0", positions="modifer"), "Did you mean 'modifier'"),
        (lambda m: tlloc.ablate(m, PROMPTS[[1, 2]], "L0.R0", positions="modifier"), "empty in every pair"),
        (lambda m: Pairs.from_regions([{"a": "x"}], [{"b": "y"}]), "different regions"),
        (lambda m: tlloc.ablating(m, "L0.R0", positions="subject").__enter__(), "see raw text"),
    ],
)
def test_invalid_input_is_refused(model, invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call(model)


def test_benchmarks_have_regions(data):
    gym = tlloc.load_benchmark("causalgym")
    assert (len(gym), len(gym.categories)) == (29, 5)
    assert all(len(pairs) == 600 and not pairs.regions[0].startswith("region") for pairs in gym.values())
    assert (
        gym["agr_sv_num_pp"].where(split="dev").good
        == tlloc.load_benchmark("causalgym", split="dev")["agr_sv_num_pp"].good
    )
    suite = tlloc.load_benchmark("syntaxgym")["subject_verb_agreement_pp"]
    ends = dict(suite.layouts[0])
    assert suite.good[0][ends["prep_np"] : ends["matrix_v"]] == " is"


@pytest.mark.real
def test_full_vector_patching_reproduces_causalgym_reference_values(data):
    model = tlloc.load_model("EleutherAI/pythia-70m")
    gym = tlloc.load_benchmark("causalgym", split="test")
    reference = json.loads((Path(__file__).parents[1] / "reference/pythia-causalgym.json").read_text())
    for task, expected in reference.items():
        result = CachedRun(model, gym[task]).patch(site="resid", by_region="last")
        assert result.intact.accuracy == pytest.approx(expected["accuracy"], abs=0.01)
        assert_allclose(result.values * result.intact.mean_difference, expected["whole"], atol=0.02)


@pytest.mark.real
def test_chat_is_scored_with_the_chat_template():
    model = tlloc.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [[{"role": "user", "content": f"Is {noun} an animal? Answer Yes or No."}] for noun in ("a dog", "a cup")]
    texts = [model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats]
    actual, expected = (tlloc.score(model, Pairs(p[:1], p[1:], [("Yes", "No")])) for p in (chats, texts))
    assert_allclose([actual.good, actual.bad], [expected.good, expected.bad], atol=1e-4)
