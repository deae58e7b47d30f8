"""Chunked execution, retries after out-of-memory errors, and release of activations."""

import gc

import pytest
import torch
from numpy.testing import assert_allclose
from workloads import FUNCTIONS, for_each_function

import tlloc
from tlloc.engine import runner
from tlloc.engine.spans import ScoredSpans
from tlloc.scoring import task

for_causal_and_masked = pytest.mark.parametrize("family", ["gpt2", "bert"])
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def limit_memory(monkeypatch, n_tokens):
    """Make batches above `n_tokens` fail after their hooks have run. Return the list of failed batches."""
    failed = []
    forward = runner.Runner.forward

    def forward_with_limit(self, batch, *args):
        logits = forward(self, batch, *args)
        if batch.tokens.size > n_tokens:
            failed.append(batch)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return logits

    monkeypatch.setattr(runner.Runner, "forward", forward_with_limit)
    return failed


@for_causal_and_masked
@for_each_function
def test_chunks_and_smaller_batches_equal_a_single_pass(load, family, function, pairs, monkeypatch):
    model = load(family)
    subset = pairs[:12] if family == "gpt2" else pairs[:4]
    expected = function(model, subset)
    with monkeypatch.context() as patch:
        patch.setattr(task, "PART_TOKENS", 100)
        assert_allclose(function(model, subset), expected, **CLOSE)
    failed = limit_memory(monkeypatch, 60)
    assert_allclose(function(model, subset), expected, **CLOSE)
    assert 0 < len(failed) < 15


@for_each_function
def test_text_that_exceeds_memory_raises_with_advice(load, function, pairs, monkeypatch):
    limit_memory(monkeypatch, 2)
    monkeypatch.setattr(runner, "clear_device_cache", lambda **options: None)  # collecting garbage is slow
    with pytest.raises(MemoryError, match=r"ran out of memory .* one text .*bfloat16"):
        function(load("gpt2"), pairs[:6])


def test_other_errors_are_not_retried(load, pairs, monkeypatch):
    def raise_error(*args):
        raise RuntimeError("device-side assert")

    monkeypatch.setattr(runner.Runner, "forward", raise_error)
    with pytest.raises(RuntimeError, match="device-side"):
        tlloc.score(load("gpt2"), pairs)


@for_causal_and_masked
@pytest.mark.parametrize("function", ["score", "ablate", "positions", "attribute"])
def test_spans_are_built_one_chunk_at_a_time(load, family, function, pairs, monkeypatch):
    sizes = []
    initialize = ScoredSpans.__init__

    def record_size(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        sizes.append(len(self.tokens))

    monkeypatch.setattr(ScoredSpans, "__init__", record_size)
    FUNCTIONS[function](load(family), pairs)
    full_size = max(sizes)
    sizes[:] = []
    monkeypatch.setattr(task, "PART_TOKENS", full_size // 5)
    FUNCTIONS[function](load(family), pairs)
    assert max(sizes) < full_size / 4


@for_each_function
def test_activations_are_not_in_reference_cycles(load, function, pairs):
    model = load("gpt2")
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        function(model, pairs[:6])
        gc.collect()
        leaked = [value for value in gc.garbage if type(value) is torch.Tensor and value.numel() > 100]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert len(leaked) == 0
