"""No cached value outlives the state that it was computed from, and threads do not corrupt a model."""

import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
from hook_reference import score_with_edits
from numpy.testing import assert_allclose

import tlloc
from tlloc.core import model_lock
from tlloc.engine import runner

PROMPTS = tlloc.Pairs(
    ["The pilots here", "The farmers here"],
    ["The farmers here", "The pilots here"],
    [(" are", " is"), (" was", " were")],
)


def test_cached_run_evaluates_a_changed_closure(model):
    token = [5]

    def metric(log_probabilities):
        return log_probabilities[:, token[0]]

    run = tlloc.CachedRun(model, PROMPTS, metric=metric)
    first = run.score().good
    token[0] = 9
    expected = tlloc.ablate(model, PROMPTS, "L1.N3", metric=metric, controls=0)
    actual = run.ablate("L1.N3", controls=0)
    assert_allclose(actual.intact.good, expected.intact.good, atol=1e-5)
    assert_allclose(actual.ablated.good, expected.ablated.good, atol=1e-5)
    assert np.abs(actual.intact.good - first).min() > 0.01


@pytest.mark.parametrize("kind", ["hook", "hook at a late position", "steering"])
def test_edge_check_is_repeated_under_a_later_hook(fresh, kind):
    prompts = tlloc.Pairs(
        ["The pilots here by the old #"], ["The pilots here by the old %"], [(" are", " is")], exact_answers=True
    )
    run = tlloc.CachedRun(fresh, prompts)
    run.patch("embed->logits")

    def scale(activations, hook):
        start = 0 if kind == "hook" else 6
        return torch.cat([activations[:, :start], 2 * activations[:, start:]], dim=1)

    if kind == "steering":
        context = tlloc.steering(fresh, [f"L0.R{index}" for index in range(32)], scale=2, positions=slice(6, None))
    else:
        context = fresh.hooks(fwd_hooks=[("blocks.0.hook_resid_post", scale)])
    with context, pytest.raises(tlloc.NotApplicableError, match="cannot be split into edges"):
        run.patch("embed->logits")
    run.patch("embed->logits")


def test_damage_estimate_depends_on_regions(get_model_directory):
    def attribute(model, boundary):
        sides = [
            [{"start": text[:boundary], "rest": text[boundary:]} for text in side]
            for side in (PROMPTS.good, PROMPTS.bad)
        ]
        pairs = tlloc.Pairs.from_regions(*sides, PROMPTS.answers)
        options = {"fill": "mean", "positions": "rest", "net_of_damage": True, "text": ["The gate is old.", "It was."]}
        return tlloc.attribute(model, pairs, "neuron", **options).values

    first, second = (tlloc.load_model(get_model_directory("gpt2")) for _ in range(2))
    attribute(first, 3)
    assert_allclose(attribute(first, 11), attribute(second, 11), atol=1e-7)


def test_means_are_recomputed_after_a_change(fresh, pairs):
    def ablate():
        return tlloc.ablate(fresh, pairs[:4], "L2.N3 L2.N7", fill="mean", reference=pairs, controls=0).ablated.good

    before = ablate()
    with tlloc.ablating(fresh, "L0.H1 L0.H2"):
        under_edit = ablate()
    assert_allclose(ablate(), before)
    with fresh.hooks(fwd_hooks=[("blocks.0.attn.hook_z", zero_heads)]):
        assert_allclose(ablate(), under_edit, rtol=1e-5)


def zero_heads(vectors, hook):
    vectors = vectors.clone()
    vectors[:, 1:, 1:3] = 0
    return vectors


def test_cached_run_follows_a_persistent_edit(model, pairs):
    run = tlloc.CachedRun(model, pairs[:4])
    intact = run.score().good
    with tlloc.steering(model, "L0.R1 L1.R2", add=3.0):
        assert not run.is_current
        assert_allclose(run.score().good, tlloc.score(model, pairs[:4]).good, rtol=1e-5)
        assert np.abs(run.score().good - intact).min() > 1e-3
    assert_allclose(run.score().good, intact)


def test_cache_does_not_keep_the_model_alive(get_model_directory, pairs):
    model = tlloc.load_model(get_model_directory("gpt2"))
    with tlloc.ablating(model, "L0.H1"):
        assert tlloc.ablate(model, pairs[:2], "L1.N0", fill="mean", reference=pairs[:2], text="It is.").damage
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def load_original(directory):
    return hf.AutoModelForCausalLM.from_pretrained(directory).eval(), hf.AutoTokenizer.from_pretrained(directory)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gpt2", "transformer.h.1.mlp"),
        ("gpt2", "transformer.h.0"),
        ("llama", "model.layers.1.mlp.down_proj"),
        ("llama", "model.layers.0.input_layernorm"),
    ],
)
@pytest.mark.parametrize("is_added_first", [True, False])
def test_hooks_on_the_hugging_face_model_are_followed(get_model_directory, family, name, is_added_first):
    original, tokenizer = load_original(get_model_directory(family))
    pairs = tlloc.Pairs(["The pilots are late."], ["The pilots is late."])
    tokens = torch.tensor([[0, *tokenizer(pairs.good[0], add_special_tokens=False)["input_ids"]]])

    def check_scores():
        expected = original(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None]).sum().item()
        assert tlloc.score(model, pairs).good[0] == pytest.approx(expected, rel=1e-5)
        return expected

    model = None if is_added_first else tlloc.load_model(original, tokenizer=tokenizer)
    with original.get_submodule(name).register_forward_hook(lambda module, inputs, output: 3 * output + 1):
        model = model or tlloc.load_model(original, tokenizer=tokenizer)
        hooked_score = check_scores()
    assert_allclose(model(tokens).detach().cpu(), original(tokens).logits.detach(), atol=1e-4)
    assert abs(check_scores() - hooked_score) > 0.01


def test_later_hook_that_the_bridge_cannot_call_is_refused(get_model_directory, pairs):
    original, tokenizer = load_original(get_model_directory("gpt2"))
    model = tlloc.load_model(original, tokenizer=tokenizer)
    with original.transformer.h[0].attn.c_attn.register_forward_hook(lambda module, inputs, output: 1.001 * output):
        for _ in range(2):
            with pytest.raises(tlloc.InputError, match=r"hook on transformer\.h\.0\.attn\.c_attn"):
                tlloc.score(model, pairs)
    tlloc.score(model, pairs)


def test_threads_share_a_model(fresh, pairs):
    run = tlloc.CachedRun(fresh, pairs[:6])

    def score_under_edit():
        with tlloc.ablating(fresh, "L0.H1"):
            return tlloc.score(fresh, pairs[:6]).good

    calls = [
        lambda: tlloc.score(fresh, pairs).good,
        lambda: tlloc.attribute(fresh, pairs[:6], "neuron").values,
        lambda: tlloc.localize(fresh, pairs[:8]).values,
        lambda: run.ablate("L1.N2", text="It is late.").damage,
        score_under_edit,
    ]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as threads:
        futures = [threads.submit(call) for call in calls * 4]
    for future, values in zip(futures, expected * 4, strict=True):
        assert_allclose(future.result(), values, rtol=1e-5, atol=1e-7)


def test_thread_awaited_inside_an_edit_block_times_out(model, pairs, monkeypatch):
    monkeypatch.setattr(model_lock, "_BLOCK_TIMEOUT_SECONDS", 0.01)
    with tlloc.ablating(model, "L0.H1"), ThreadPoolExecutor(1) as threads, pytest.raises(TimeoutError, match="block"):
        threads.submit(tlloc.score, model, pairs).result()


def test_every_function_of_a_model_takes_the_lock():
    functions = [getattr(tlloc, name) for name in tlloc.__all__] + list(vars(tlloc.CachedRun).values())
    locked_code = model_lock.locks_model(print).__code__
    unlocked = {
        function.__name__
        for function in functions
        if inspect.isfunction(function)
        and {"model", "self"} & set(inspect.signature(function).parameters)
        and function.__code__ is not locked_code
        and not function.__name__.startswith("_")
    }
    assert unlocked == {
        "ablating",
        "steering",
        "explore",
        "control_for",
        "across_training",
    }  # these call locked functions


def test_out_of_memory_is_not_an_input_error(model, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(runner.Runner, "forward", fail)
    for call in (lambda: tlloc.score(model, PROMPTS), lambda: tlloc.attribute(model, PROMPTS, "head")):
        with pytest.raises(MemoryError, match="ran out of memory") as raised:
            call()
        assert not isinstance(raised.value, tlloc.InputError)


def test_cached_run_follows_a_global_hook(load):
    model = load("llama")
    run = tlloc.CachedRun(model, PROMPTS)
    intact = run.score().good

    def halve_linear_output(module, inputs, output):
        return output / 2 if isinstance(module, torch.nn.Linear) else None

    with torch.nn.modules.module.register_module_forward_hook(halve_linear_output), torch.no_grad():
        expected = [score_with_edits(model, PROMPTS.good[0] + answer) for answer in PROMPTS.answers[0]]
        assert run.score().good[0] == pytest.approx(expected[0] - expected[1], abs=1e-4)
        assert abs(run.score().good[0] - intact[0]) > 0.01
    assert_allclose(run.score().good, intact, atol=1e-5)
