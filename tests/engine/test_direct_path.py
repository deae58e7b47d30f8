"""Direct effects and promoted tokens: their checks, their refusals, and unusual weights and devices."""

import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from numpy.testing import assert_allclose
from reference_model import ReferenceModel
from two_devices import FIRST, SECOND, TwoDevices

import tlloc
from tlloc.core.errors import NotApplicableError
from tlloc.engine.fast_paths import matmul
from tlloc.models.model_adapter import ModelAdapter

ANSWERS = (" is", " are")
PROMPTS = tlloc.Pairs(
    good=["The pilot", "The pilot near the gate", "The farmer"],
    bad=["The pilots", "The pilots near the gate", "The farmers"],
    answers=[ANSWERS] * 3,
)


def get_promoted(model, unit):
    return dict(tlloc.inspect(model, PROMPTS, unit, benchmark={}).promoted)


def assert_same_promoted(actual, expected, tolerance):
    assert expected
    assert_allclose(list(actual.values()), list(expected.values()), atol=tolerance)
    assert len(actual.keys() & expected.keys()) >= len(expected) - 2


@pytest.mark.parametrize("family", ["gpt2", "granite", "olmo2", "gemma4", "cohere"])
def test_promoted_tokens_follow_the_gradient_of_the_direct_path(load, get_reference_model, family):
    model = load(family)
    reference_model = get_reference_model(family)
    text = PROMPTS.good[0]
    promoted = get_promoted(model, "L1.N3")
    (token, score), *others = [item for item in promoted.items() if len(reference_model.encode_text(item[0])) == 2]
    sign = np.sign(reference_model.read(text, "neuron")[1][-1, 3])
    effects = np.array([reference_model.compute_direct_effects(text, (token, t), "neuron")[1][3] for t, _ in others])
    ratios = sign * effects / np.array([score - other for _, other in others])
    assert len(ratios) > 1
    assert ratios.min() > 0
    assert ratios.max() / ratios.min() < (4 if family == "gemma4" else 1.01)  # the slope of a soft cap varies by token


def test_negative_multiplier_reverses_the_promoted_tokens(get_model_directory):
    model = tlloc.load_model(get_model_directory("gemma4"))
    page = tlloc.inspect(model, PROMPTS, "L1.N3", benchmark={})
    model.blocks[-1].original_component.layer_scalar.neg_()
    assert list(get_promoted(model, "L1.N3")) == list(dict(page.suppressed))


def test_no_tokens_are_promoted_where_the_path_is_not_verified(load):
    page = tlloc.inspect(load("gemma4_moe"), PROMPTS, "L1.N3", benchmark={})
    assert page.promoted == ()
    assert "no linear path" in page._repr_html_()


@pytest.mark.parametrize(
    ("hook_name", "reason"),
    [
        ("blocks.1.hook_resid_post", "the output of block 1 is not the sum"),
        ("blocks.2.hook_attn_out", "the attention heads of block 2 do not sum"),
        ("ln_final.hook_out", "the input of its unembedding is not a norm"),
        ("unembed.hook_out", "on one prompt they sum to"),
    ],
)
def test_step_that_is_not_linear_is_refused(get_model_directory, hook_name, reason):
    model = tlloc.load_model(get_model_directory("llama"))
    model.add_hook(hook_name, lambda x, hook: x.abs())
    with pytest.raises(NotApplicableError, match=f"{reason}.*hook of yours"):
        tlloc.CachedRun(model, PROMPTS).direct_effects("head")


def test_projection_before_the_unembedding_is_refused(tmp_path):
    config = tiny.UNLISTED["opt"]()
    config.word_embed_proj_dim = 16
    model = tlloc.load_model(tiny.save_model("opt", tmp_path, config=config))
    with pytest.raises(NotApplicableError, match="not followed by a norm and the unembedding"):
        tlloc.CachedRun(model, PROMPTS).direct_effects("head")


@pytest.mark.parametrize("metric", ["probability_difference", lambda p: p[:, 5]], ids=["name", "function"])
def test_another_metric_is_refused_and_the_advice_works(model, metric):
    run = tlloc.CachedRun(model, PROMPTS, metric=metric)
    with pytest.raises(NotApplicableError, match="pass metric='log_probability_difference'"):
        run.direct_effects()
    effects = run.direct_effects(metric="log_probability_difference")
    assert_allclose(effects.scores, tlloc.CachedRun(model, PROMPTS).direct_effects().scores, atol=1e-6)


def test_display_and_saved_file_include_the_other_parts(load, tmp_path):
    run = tlloc.CachedRun(load("gemma2"), PROMPTS)
    run.direct_effects("head").save(tmp_path / "effects.safetensors")
    effects = tlloc.load(tmp_path / "effects.safetensors")
    assert set(effects.other_parts) == {"embedding", "MLPs", "biases"}
    assert f"{run.score().good.mean():.3f}, the model" in repr(effects)
    assert "soft cap" in repr(effects)


@pytest.mark.parametrize("family", ["gpt2", "gemma4", "granite"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_passes_the_checks(get_model_directory, load, family, dtype):
    effects, expected = (
        tlloc.CachedRun(model, PROMPTS).direct_effects("mlp_out").scores
        for model in (tlloc.load_model(get_model_directory(family), dtype=dtype), load(family))
    )
    assert np.linalg.norm(effects - expected) < 0.2 * np.linalg.norm(expected)


@pytest.mark.parametrize("option", ["load_in_4bit", "load_in_8bit"])
def test_bitsandbytes_equals_the_dequantized_model(tmp_path, option):
    pytest.importorskip("bitsandbytes")
    config = hf.LlamaConfig(**tiny.GROUPED | {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.08})
    tiny.save_model("llama", tmp_path, config=config)

    def load_quantized():
        quantization = hf.BitsAndBytesConfig(**{option: True})
        return hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantization, device_map="cpu")

    reference_model = ReferenceModel(tmp_path)
    reference_model.model.load_state_dict(load_quantized().dequantize().state_dict())
    model = tlloc.load_model(load_quantized(), tokenizer=reference_model.tokenizer)
    for site in ("head", "neuron"):
        effects = tlloc.CachedRun(model, PROMPTS).direct_effects(site).scores[0, 0]
        expected = np.array(list(reference_model.compute_direct_effects(PROMPTS.good[0], ANSWERS, site).values()))
        assert np.linalg.norm(effects - expected) < 0.1 * np.linalg.norm(expected)  # activations are quantized too
    dequantized = tlloc.load_model(reference_model.model, tokenizer=reference_model.tokenizer)
    assert_same_promoted(get_promoted(model, "L1.N3"), get_promoted(dequantized, "L1.N3"), 0.05)
    assert get_promoted(model, "L1.H1")


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_tied_embeddings_on_two_devices(get_model_directory, family, monkeypatch):
    monkeypatch.setattr(matmul, "is_onednn_faster", lambda: False)
    model = tlloc.load_model(get_model_directory(family), device="cpu")

    def run_analyses():
        run = tlloc.CachedRun(model, PROMPTS)
        effects = [run.direct_effects(site).scores for site in ("head", "neuron", "resid")]
        return effects, get_promoted(model, "L2.N3"), get_promoted(model, "L0.H1")

    expected_effects, *expected_tokens = run_analyses()
    devices = TwoDevices()
    for module in (model.blocks[1], model.blocks[2], model.ln_final):
        devices.dispatch(module.original_component, SECOND)
    devices.dispatch(model.unembed.original_component, FIRST)
    with devices:
        assert model.ln_final.weight.device != model.unembed.original_component.weight.device
        effects, *tokens = run_analyses()
    for actual, expected in zip(effects, expected_effects, strict=True):
        assert_allclose(actual, expected, atol=1e-5)
    for actual, expected in zip(tokens, expected_tokens, strict=True):
        assert_same_promoted(actual, expected, 1e-4)


@pytest.mark.parametrize("unit", ["L1.N3", "L1.H1"])
def test_inspect_sends_no_float64_to_the_device(model, unit, monkeypatch):
    dtypes = set()
    to_tensor = ModelAdapter.to_tensor

    def record_dtype(*args, **kwargs):
        dtypes.add((tensor := to_tensor(*args, **kwargs)).dtype)
        return tensor

    monkeypatch.setattr(ModelAdapter, "to_tensor", record_dtype)
    assert get_promoted(model, unit)
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes
