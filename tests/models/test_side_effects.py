"""The user's hooks apply, and the model and torch's settings are restored after each call."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.overrides import _get_current_function_mode

import tlloc
from tlloc.engine.fast_paths import matmul
from tlloc.models.model_adapter import ModelAdapter


def snapshot_state(model):
    modules = [
        (sorted(vars(m).keys() & {"forward", "_update_kv_cache"}), vars(m).get("act_fn"), m.training)
        for m in ModelAdapter(model).modules
    ]
    hooks = [(list(m._forward_hooks), list(vars(m).get("fwd_hooks", ()))) for m in ModelAdapter(model).modules]
    requires_grad = [weight.requires_grad for weight in ModelAdapter(model).weights]
    return (
        modules,
        hooks,
        requires_grad,
        torch.is_grad_enabled(),
        _get_current_function_mode(),
        torch.get_rng_state().tolist(),
    )


def run_all_analyses(model, pairs):
    units = tlloc.localize(model, pairs, "neuron").top(n=3) | tlloc.attribute(model, pairs, "head").top(n=1)
    tlloc.CachedRun(model, pairs).patch("L1.H0")
    return tlloc.ablate(model, pairs, units, fill="mean", controls=1)


def test_model_state_is_restored(fresh, pairs):
    fresh("The libraries add hooks of their own on first use.")
    fresh.add_hook("blocks.1.mlp.hook_post", lambda activation, hook: None)
    before = snapshot_state(fresh)
    weights = [weight.clone() for weight in fresh.parameters()]
    run_all_analyses(fresh, pairs)
    with tlloc.ablating(fresh, "L1.N0"):
        fresh("The keys")
    assert snapshot_state(fresh) == before
    assert all(torch.equal(a, b) and b.grad is None for a, b in zip(weights, fresh.parameters(), strict=True))


def test_model_state_is_restored_after_an_interrupt_on_any_line(fresh, pairs, monkeypatch):
    monkeypatch.setattr(matmul, "is_onednn_faster", torch.backends.mkldnn.is_available)
    fresh("The libraries add hooks of their own on first use.")
    fresh.blocks[0].train()
    fresh.blocks[1].requires_grad_(False)
    before = snapshot_state(fresh)
    package = tuple(str(Path(tlloc.__file__).parent / name) for name in ("engine", "models"))

    def run_until_line(stop_at):
        """Raise KeyboardInterrupt at the first visit of line `stop_at`. Return the lines in order of first visit."""
        reached = {}

        def trace_lines(frame, event, argument):
            if not frame.f_code.co_filename.startswith(package):
                return None
            line = Path(frame.f_code.co_filename).name, frame.f_lineno
            if event == "line" and reached.setdefault(line, line) == stop_at:
                raise KeyboardInterrupt  # which also ends the tracing
            return trace_lines

        sys.settrace(trace_lines)
        try:
            run_all_analyses(fresh, pairs[:4])
        finally:
            sys.settrace(None)
        return list(reached)

    lines = [
        line
        for line in run_until_line(None)
        if line[0] in ("model_patcher.py", "runner.py", "trace.py", "readout.py", "gradients.py", "kernels.py")
    ]
    assert len(lines) > 80
    for line in lines:
        with pytest.raises(KeyboardInterrupt):
            run_until_line(line)
        assert snapshot_state(fresh) == before, line


def test_interrupt_within_ablating(fresh):
    logits = fresh("The keys")
    with pytest.raises(KeyboardInterrupt), tlloc.ablating(fresh, "L0.H1"):
        raise KeyboardInterrupt
    assert torch.equal(fresh("The keys"), logits)


def test_dropout_is_off_although_the_model_is_in_training_mode(fresh, pairs):
    expected = tlloc.score(fresh, pairs).good
    fresh.train()
    assert_array_equal(tlloc.score(fresh, pairs).good, expected)
    assert fresh.training


@pytest.mark.parametrize("position", [2, -1, -2])
def test_user_hooks_see_unpacked_positions(fresh, pairs, position):
    def steer(activation, hook):
        activation = activation.clone()
        activation[:, position, :8] += 3
        return activation

    fresh.add_hook("blocks.0.hook_resid_post", steer)
    activations, scores = tlloc.capture(fresh, pairs), tlloc.score(fresh, pairs)
    for index, text in enumerate(pairs.good[:8]):
        tokens = fresh.to_tokens(text, prepend_bos=True)
        logits, cache = fresh.run_with_cache(tokens)
        assert_allclose(
            activations.good[index, 2], cache["blocks.2.hook_resid_post"][0, -1].cpu(), rtol=1e-4, atol=1e-4
        )
        expected = logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None]).sum()
        assert scores.good[index] == pytest.approx(expected.item(), rel=1e-5)


def test_left_padding_of_the_tokenizer_changes_nothing(fresh, pairs):
    expected = tlloc.score(fresh, pairs).good
    fresh.tokenizer.padding_side = "left"
    assert_array_equal(tlloc.score(fresh, pairs).good, expected)


@pytest.mark.parametrize("fill", ["zero", "mean"])
def test_ablating_equals_ablate(model, pairs, fill):
    units = tlloc.localize(model, pairs, ["head", "neuron", "resid"]).top(n=12) | "L1.H2"
    effect = tlloc.ablate(model, pairs, units, fill=fill, controls=0)
    with tlloc.ablating(model, units, fill=fill):
        assert_allclose(tlloc.score(model, pairs).good, effect.ablated.good, rtol=1e-5)
    assert not np.allclose(effect.ablated.good, effect.intact.good)


def test_ablating_applies_in_transformer_lens_calls(model):
    options = {"max_new_tokens": 6, "do_sample": False, "verbose": False, "stop_at_eos": False}
    tokens = model.to_tokens("The pilots")
    intact = model.generate(tokens, **options)
    with tlloc.ablating(model, "L0.H0 L0.H1 L1.H2 L2.R0 L2.R1 L2.R2 L2.R3 L2.R4 L2.R5"):
        model.run_with_hooks(tokens, fwd_hooks=[("blocks.1.attn.hook_z", lambda z, hook: z)])
        _, cache = model.run_with_cache(tokens)
        generated = model.generate(tokens, **options)
        assert torch.equal(generated, model.generate(tokens, use_past_kv_cache=False, **options))
    z = cache["blocks.1.attn.hook_z"]
    assert not z[:, 1:, 2].any()
    assert z[:, 0, 2].all()
    assert z[:, :, 1].all()
    assert not torch.equal(generated, intact)


def test_positions_are_absolute_under_the_key_value_cache(model):
    options = {"max_new_tokens": 6, "do_sample": False, "verbose": False, "stop_at_eos": False}
    tokens = model.to_tokens("The pilots")
    with tlloc.steering(model, "L1.R0 L1.R5 L2.R9", add=30.0, positions=tokens.shape[1] + 1):
        cached, uncached = (
            model.generate(tokens, use_past_kv_cache=use_cache, **options) for use_cache in (True, False)
        )
    assert torch.equal(cached, uncached)
    assert not torch.equal(cached, model.generate(tokens, **options))
