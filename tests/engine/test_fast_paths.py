"""Each fast path against its reference computation, and the private names that the fast paths depend on."""

import numpy as np
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from reference_model import ReferenceModel
from torch.nn import functional as F
from transformers.activations import NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import tlloc
from tlloc.engine import attention, readout, runner
from tlloc.engine.fast_paths import kernels, matmul
from tlloc.models import checksums
from tlloc.models.model_adapter import CACHE_METHOD, ModelAdapter

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def onednn_calls(monkeypatch):
    """Route matrix products to oneDNN regardless of speed, and return the recorded calls."""
    calls = []
    product = matmul.apply_onednn_linear
    monkeypatch.setattr(matmul, "is_onednn_faster", lambda: True)
    monkeypatch.setattr(matmul, "_MIN_ELEMENTS_TO_PACK", 0)
    monkeypatch.setattr(matmul, "apply_onednn_linear", lambda *args: calls.append(args) or product(*args))
    return calls


def test_tanh_gelu():
    x = torch.linspace(-30, 30, 10_001)
    torch.testing.assert_close(
        kernels.apply_tanh_gelu(x), NewGELUActivation()(x.double()).float(), rtol=1e-5, atol=1e-6
    )


def test_gpt2_gelus_and_norms_are_fused(model, hooked):
    assert len(list(kernels.iter_fused_replacements(ModelAdapter(model).modules))) == (3 if hooked else 3 + 7)


def test_vocabulary_tiles(model, pairs, get_reference_model, monkeypatch):
    monkeypatch.setattr(readout, "CPU_TILE", 37)
    monkeypatch.setattr(readout, "GPU_TILE", 37)
    assert_allclose(tlloc.score(model, pairs).good, get_reference_model("gpt2").compute_scores(pairs.good), rtol=1e-5)


def test_edited_pass_skips_the_blocks_before_its_edit(fresh, pairs, monkeypatch):
    monkeypatch.setattr("tlloc.engine.packing._MAX_PADDING_FRACTION", 1)  # so that padded pairs make one batch too
    calls = []
    mlp = fresh.blocks[1].mlp
    vars(mlp)["forward"] = lambda x, forward=mlp.forward: calls.append(1) or forward(x)
    tlloc.ablate(fresh, pairs, "L2.N0", controls=3)
    assert len(calls) == 1


def test_bridge_that_ignores_the_cache_callback_raises(load, pairs, monkeypatch):
    assert hasattr(type(load("gpt2").blocks[0].attn), CACHE_METHOD)
    monkeypatch.setattr(attention, "CACHE_METHOD", "renamed")
    with pytest.raises(RuntimeError, match="no longer calls"):
        tlloc.score(load("gpt2"), pairs)


@needs_onednn
@pytest.mark.parametrize("family", ["gpt2", "llama", "pythia"])
def test_onednn_products(get_model_directory, get_reference_model, family, hooked, pairs, onednn_calls, monkeypatch):
    monkeypatch.setattr(runner, "get_batch_token_budget", lambda adapter: 128)
    model = tlloc.load_model(get_model_directory(family), device="cpu", hooked=hooked)
    reference_model = get_reference_model(family)
    assert_allclose(
        tlloc.capture(model, pairs).good,
        reference_model.read_last_token_units(pairs.good, "resid"),
        rtol=1e-4,
        atol=1e-4,
    )
    assert_allclose(tlloc.score(model, pairs).good, reference_model.compute_scores(pairs.good), rtol=1e-5)
    assert onednn_calls


@needs_onednn
def test_onednn_uses_a_modified_weight(get_model_directory, pairs, onednn_calls, monkeypatch):
    model = tlloc.load_model(get_model_directory("gpt2"), device="cpu")
    before = tlloc.score(model, pairs).good
    model.blocks[1].mlp.W_out.data.mul_(3)  # through .data, which increments no version counter
    after = tlloc.score(model, pairs).good
    monkeypatch.setattr(matmul, "is_onednn_faster", lambda: False)
    assert_allclose(after, tlloc.score(model, pairs).good, rtol=1e-5)
    assert not np.allclose(after, before, rtol=1e-3)


@needs_onednn
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_onednn_gradients(get_model_directory, family, pairs, request, monkeypatch):
    model = tlloc.load_model(get_model_directory(family), device="cpu")
    monkeypatch.setattr(matmul, "is_onednn_faster", lambda: False)
    expected = tlloc.attribute(model, pairs[:8], "neuron").values
    request.getfixturevalue("onednn_calls")
    backward = matmul._OneDNNLinear.backward
    passes = []
    monkeypatch.setattr(matmul._OneDNNLinear, "backward", lambda *args: passes.append(1) or backward(*args))
    assert_allclose(tlloc.attribute(model, pairs[:8], "neuron").values, expected, atol=1e-5)
    assert passes


@needs_onednn
def test_packed_weights_are_cached_only_for_the_last_model(get_model_directory, pairs, onednn_calls, monkeypatch):
    calls = []
    pack = matmul.pack_weight
    monkeypatch.setattr(matmul, "pack_weight", lambda weight: calls.append(1) or pack(weight))
    first, second = (tlloc.load_model(get_model_directory("gpt2"), device="cpu") for _ in range(2))
    counts = []
    for model in (first, first, second, first):
        calls.clear()
        tlloc.localize(model, pairs)
        counts.append(len(calls))
    assert counts[1] == 0 < counts[0] == counts[2] == counts[3]


def test_rms_norm():
    norm = LlamaRMSNorm(16, eps=0.1)
    x = torch.randn(5, 16, generator=torch.Generator().manual_seed(0))
    norm.weight.data = torch.linspace(-1, 2, 16)
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            torch.testing.assert_close(kernels.apply_rms_norm(norm, x), norm(x))


@needs_onednn
def test_onednn_is_bypassed_for_trainable_weights(onednn_calls):
    weight = torch.ones(8, 8, requires_grad=True)
    with matmul.OneDNNMatmulMode([weight]):
        F.linear(torch.ones(200, 8), weight).sum().backward()
    assert not onednn_calls
    assert weight.grad.eq(200).all()


@needs_onednn
@pytest.mark.parametrize(("limit", "packings"), [(2**30, 1), (0, 2)])
def test_only_a_small_model_keeps_packed_weights(onednn_calls, monkeypatch, limit, packings):
    calls = []
    pack = matmul.pack_weight
    monkeypatch.setattr(matmul, "_SMALL_MODEL_BYTES", limit)
    monkeypatch.setattr(matmul, "pack_weight", lambda weight: calls.append(1) or pack(weight))
    weight = torch.ones(8, 8)
    with torch.no_grad(), matmul.OneDNNMatmulMode([weight]):
        for _ in range(2):
            F.linear(torch.ones(200, 8), weight)
    assert len(calls) == packings


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-6), ("bfloat16", 0.05)])
def test_other_dtypes(get_model_directory, get_reference_model, pairs, dtype, tolerance, hooked):
    model = tlloc.load_model(get_model_directory("gpt2"), dtype=dtype, device="cpu", hooked=hooked)
    assert_allclose(
        tlloc.score(model, pairs).good, get_reference_model("gpt2").compute_scores(pairs.good), rtol=tolerance
    )
    ranking = tlloc.localize(model, pairs)
    assert ranking.model.dtype == dtype
    assert_allclose(ranking.values, tlloc.capture(model, pairs).contrast().values, atol=1e-9)


@pytest.fixture
def fused_attention_calls(monkeypatch):
    calls = []
    attend = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or attend(*a, **k))
    return calls


@pytest.mark.parametrize(("family", "n_fused"), [("gpt2", 3), ("llama", 3), ("bert", 3), ("gemma2", 0)])
def test_attention_is_fused_unless_it_is_capped(load, pairs, fused_attention_calls, family, n_fused):
    tlloc.score(load(family), tlloc.Pairs(["It is"], ["It be"]))
    assert len(fused_attention_calls) == n_fused


def test_attention_that_is_scaled_by_layer(tmp_path, pairs):
    config = tiny.CONFIGS["gpt2"]()
    config.scale_attn_by_inverse_layer_idx = True
    directory = tiny.save_model("gpt2", tmp_path, config=config)
    assert_allclose(
        tlloc.score(tlloc.load_model(directory), pairs).good,
        ReferenceModel(directory).compute_scores(pairs.good),
        rtol=1e-5,
    )


def test_builtin_bert_hooks_are_not_user_hooks(get_model_directory):
    model = tlloc.load_model(get_model_directory("bert"))
    assert ModelAdapter(model).allows_fast_paths
    model.blocks[0].mlp.hook_out.add_hook(lambda activation, hook: None, is_permanent=True)
    assert len(ModelAdapter(model).user_hooks) == 1


@pytest.mark.parametrize("site", ["head", "resid"])
def test_patching_cached_sites_needs_no_additional_clean_pass(fresh, site, monkeypatch):
    monkeypatch.setattr("tlloc.scoring.task.read_token_features", None)
    prompts = tlloc.Pairs(["The pilots here"], ["The farmers here"], [(" are", " is")])
    assert tlloc.CachedRun(fresh, prompts).patch(site=site).values.any()


def test_checksum_covers_every_byte_of_a_weight():
    n_rows = checksums._ROWS_PER_BLOCK + 1  # a block, a row, two words and a byte
    weight = torch.zeros(8 * (n_rows * checksums._LANES + 2) + 1, dtype=torch.uint8)
    sums = {checksums.compute_checksum(weight).item()}
    for offset in (0, 8, -25, -2, -1):
        sums.add(checksums.compute_checksum(weight.index_fill(0, torch.tensor(offset), 1)).item())
    assert len(sums) == 6


def test_logsumexp_of_large_and_masked_logits():
    logits = torch.tensor([[1e4, 9_999.0, -3.0], [-torch.inf, 2.0, 1.0], [-torch.inf] * 3])
    assert_allclose(readout._logsumexp_in_place(logits.clone()), logits.logsumexp(dim=1), rtol=1e-6)
