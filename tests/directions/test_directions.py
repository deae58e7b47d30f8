"""Directions against plain hooks, planted effects and CausalGym's reference values."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hook_reference import encode_text, read_activations, score_with_edits
from numpy.testing import assert_allclose
from samples import CLOSE

import tlloc
from tlloc import CachedRun, InputError, Pairs

WORDS = [" a", " is", " was", " pilot", " are"]
FORMS = [(" is", " are"), (" are", " is")]


def make_prompts(words=WORDS):
    rows = [(first, second, forms) for first in words for second in WORDS for forms in FORMS]
    good, bad = (
        [{"start": f"The{a}{b}", "noun": forms[side], "end": " was"} for a, b, forms in rows] for side in (0, 1)
    )
    answers = [(" a", " was") if forms == FORMS[0] else (" was", " a") for *_, forms in rows]
    return Pairs.from_regions(good, bad, answers, metadata={"form": [forms[0] for *_, forms in rows]})


TRAIN, TEST = make_prompts(WORDS[:4]), make_prompts(WORDS[4:])
NOUN_POSITION = 4


def compute_margins(model, texts, make_hooks):
    return [
        np.subtract(*(score_with_edits(model, text + answer, make_hooks(pair)) for answer in TEST.answers[pair]))
        for pair, text in enumerate(texts)
    ]


@pytest.mark.parametrize(("site", "rank"), [("resid", 1), ("head", 2)])
def test_edits_equal_reference_hooks(any_model, site, rank):
    model = any_model
    run = CachedRun(any_model, TEST[:3])
    directions = tlloc.find_directions(model, TRAIN, site, method="svd", rank=rank)
    assert directions.regions == ("noun", "end")
    direction = directions[1, "noun"]
    vectors = torch.tensor(direction.vectors)
    assert_allclose(vectors @ vectors.T, np.eye(rank), atol=1e-5)

    def project(x):
        return x[0, NOUN_POSITION].flatten() @ vectors.T

    def make_setter(compute_values):
        return lambda pair: [
            (
                site,
                1,
                lambda x: x[0, NOUN_POSITION].add_(
                    ((compute_values(pair, project(x)) - project(x)) @ vectors).view(x.shape[2:])
                ),
            )
        ]

    good = torch.stack([project(read_activations(model, text, site, 1)) for text in run.pairs.good])
    assert_allclose(run.activations(direction, positions="noun").sel(side="good"), good.squeeze(), **CLOSE)
    patched = compute_margins(model, run.pairs.bad, make_setter(lambda pair, old: good[pair])) - run.score().bad
    assert_allclose(run.patch(direction).changes[0], patched, **CLOSE)
    assert_allclose(run.patch(directions).changes[1, 0], patched, **CLOSE)
    removed = compute_margins(model, run.pairs.good, make_setter(lambda pair, old: 0 * old))
    assert_allclose(run.ablate(direction).ablated.good, removed, **CLOSE)
    steered = compute_margins(model, run.pairs.good, make_setter(lambda pair, old: old + 4))
    assert_allclose(run.steer(direction, add=4.0).ablated.good, steered, **CLOSE)
    with tlloc.steering(model, direction, add=4.0, positions=NOUN_POSITION):
        assert_allclose(tlloc.score(model, run.pairs).good, steered, **CLOSE)


def plant_direction(model, is_read):
    """Add a signed vector to block 0's output at the noun, and remove it before block 1.

    If `is_read`, its sign determines the answer.
    """
    vector = torch.nn.functional.normalize(torch.arange(32.0).sin(), dim=0)
    state = {}
    right, wrong, form = (encode_text(model, word)[0, 1] for word in (" a", " was", " is"))
    answer_direction = (model.unembed.W_U[:, right] - model.unembed.W_U[:, wrong]).detach()

    def add_vector(x, hook):
        signs = torch.where(state["tokens"] == form, 1, -1) * (torch.arange(x.shape[1]) == NOUN_POSITION)
        return x + (30 * signs - x @ vector)[..., None] * vector

    def remove_vector(x, hook):
        state["read"] = (x @ vector)[:, NOUN_POSITION : NOUN_POSITION + 1].sum(1)
        return x - (x @ vector)[..., None] * vector

    model.embed.register_forward_pre_hook(lambda _, inputs: state.update(tokens=inputs[0]))
    model.add_hook("blocks.0.hook_resid_post", add_vector)
    model.add_hook("blocks.1.hook_resid_pre", remove_vector)
    model.add_hook(
        "blocks.2.hook_resid_post", lambda x, hook: x + is_read * state["read"][:, None, None] * answer_direction
    )
    return vector.numpy()


@pytest.mark.parametrize(
    ("method", "label"), [("mean_difference", "form"), ("svd", None), ("probe", "form"), ("das", None)]
)
def test_planted_direction_is_recovered(fresh, method, label):
    vector = plant_direction(fresh, is_read=True)
    directions = tlloc.find_directions(fresh, TRAIN, method=method, label=label, steps=10)
    cosine = directions[0, "noun"].vector @ vector
    assert (cosine if label else abs(cosine)) > 0.97  # " is" sorts last
    result = CachedRun(fresh, TEST).patch(directions)
    cell = 0, result.columns.index("noun")
    assert result.values[cell] > 0.9 > 0.5 > result.controls["random direction"][cell]
    assert result.controls["whole vector"][cell] == pytest.approx(1, abs=0.1)
    assert result.held_out
    assert "selectivity" in repr(result)


def test_probe_decodes_a_direction_without_causal_effect(fresh):
    vector = plant_direction(fresh, is_read=False)
    direction = tlloc.find_directions(fresh, TRAIN, method="probe", label="form")[0, "noun"]
    assert direction.vector @ vector > 0.97
    exact = tlloc.Direction(vector[None], "resid", 0, "noun", direction.model, direction.selection)
    assert direction.angle(exact) < 15
    assert_allclose(CachedRun(fresh, TEST).patch(exact).changes, 0, atol=1e-4)


def test_das_improves_on_its_initialization_and_is_seeded(model):
    initial, first, second = (tlloc.find_directions(model, TRAIN, method=m) for m in ("svd", "das", "das"))
    run = CachedRun(model, TEST)
    assert run.patch(first).changes[0, 0].mean() > run.patch(initial).changes[0, 0].mean() + 0.05
    assert (first.vectors == second.vectors).all()


def test_saved_directions_record_their_training_pairs(model, tmp_path):
    directions = tlloc.find_directions(model, TRAIN, method="das", label="form", steps=2)
    run = CachedRun(model, TRAIN)
    results = [directions, directions[1, "end"], run.patch(directions), run.ablate(directions[1, "end"], fill="mean")]
    for result in results:
        result.save(tmp_path / "d.safetensors")
        loaded = tlloc.load(tmp_path / "d.safetensors")
        assert repr(loaded) == repr(result)
        assert loaded.to_frame().equals(result.to_frame())
        assert loaded.plot().data
    assert all("Not held out" in repr(result) for result in results[2:])
    assert "random directions" in repr(results[3])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda m, _: tlloc.find_directions(m, TRAIN[::2], label="form"), "must have two classes"),
        (lambda m, _: tlloc.find_directions(m, TRAIN, label="from"), "Did you mean 'form'"),
        (lambda m, _: tlloc.find_directions(m, TRAIN, rank=33), "only 32 dimensions"),
        (lambda m, _: tlloc.find_directions(m, TRAIN[:3]), "Too few pairs"),
        (lambda m, _: tlloc.find_directions(m, TRAIN, label="form")[0, "nuon"], "Did you mean 'noun'"),
        (
            lambda m, other: tlloc.ablate(other, TEST, tlloc.find_directions(m, TRAIN, label="form")[0, "noun"]),
            "belong to",
        ),
        (lambda m, other: CachedRun(other, TEST).patch(tlloc.find_directions(m, TRAIN, label="form")), "belong to"),
    ],
)
def test_invalid_input_is_refused(model, load, invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call(model, load("llama"))


@pytest.mark.real
def test_pythia_reproduces_causalgym_reference_values(data):
    model, gym = tlloc.load_model("EleutherAI/pythia-70m"), tlloc.load_benchmark("causalgym")
    reference = json.loads((Path(__file__).parents[1] / "reference/pythia-causalgym.json").read_text())
    for task, expected in reference.items():
        train = gym[task].where(split="train")
        run = CachedRun(model, gym[task].where(split="test"))
        result = run.patch(tlloc.find_directions(model, train, label="base_type"))
        columns = [train.regions.index(region) for region in result.columns]
        assert_allclose(result.changes.mean(-1), np.array(expected["mean_difference"])[:, columns], atol=0.02)
        if task == "agr_gender":
            learned = run.patch(tlloc.find_directions(model, train, method="das", controls=False)).changes.mean(-1)
            assert learned[range(6), np.argmax(expected["whole"], axis=1)].mean() >= np.mean(
                expected["das_at_best_region"]
            )
