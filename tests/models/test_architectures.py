"""Architectures that need special handling."""

import pytest
import tiny
import transformers as hf
from conftest import HAS_HOOKED
from numpy.testing import assert_allclose
from reference_model import ReferenceModel

import tlloc
from tlloc import InputError

needs_transformer_lens_4 = pytest.mark.skipif(HAS_HOOKED, reason="needs TransformerLens 4")


def load_from_config(tmp_path, config):
    return tlloc.load_model(tiny.save_model("odd", tmp_path, config=config))


def test_mixture_of_experts_output_is_not_read_as_neurons(tmp_path, pairs):
    model = load_from_config(
        tmp_path, hf.GptOssConfig(**tiny.GEMMA | {"intermediate_size": 32}, num_local_experts=4, num_experts_per_tok=2)
    )
    with pytest.raises(InputError, match="does not expose its MLP neurons"):
        tlloc.localize(model, pairs, "neuron")


def test_bidirectional_gemma_is_captured_but_not_scored(tmp_path, pairs):
    model = load_from_config(tmp_path, hf.Gemma3TextConfig(**tiny.GEMMA3, use_bidirectional_attention=True))
    expected = [ReferenceModel(tmp_path).read_units(text, "resid")[2] for text in pairs.good[:6]]
    assert_allclose(tlloc.capture(model, pairs[:6], pooling=2).good, expected, atol=1e-4)
    with pytest.raises(InputError, match="sees what it is to predict"):
        tlloc.score(model, pairs)


@needs_transformer_lens_4
def test_gemma_4(tmp_path, pairs):
    sizes = {
        "global_head_dim": 32,
        "vocab_size_per_layer_input": tiny.VOCABULARY_SIZE,
        "hidden_size_per_layer_input": 8,
    }
    layer_types = ["sliding_attention", "sliding_attention", "full_attention"]
    model = load_from_config(tmp_path, hf.Gemma4TextConfig(**tiny.GEMMA, **sizes, layer_types=layer_types))
    reference_model = ReferenceModel(tmp_path)
    assert_allclose(tlloc.score(model, pairs[:4]).good, reference_model.compute_scores(pairs.good[:4]), rtol=1e-4)
    for site in ("resid", "neuron"):
        assert_allclose(
            tlloc.capture(model, pairs[:4], site).good,
            reference_model.read_last_token_units(pairs.good[:4], site),
            atol=1e-4,
        )


def test_no_promoted_tokens_with_a_projection_before_the_unembedding(tmp_path, pairs):
    shape = {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False}  # as in OPT-350m
    model = load_from_config(tmp_path, hf.OPTConfig(**shape, **tiny.COMMON | {"pad_token_id": 1}))
    assert tlloc.inspect(model, pairs[:4], "L1.N1", benchmark={}).promoted == ()


@needs_transformer_lens_4
@pytest.mark.real
def test_xlm_roberta():
    name = "FacebookAI/xlm-roberta-base"
    pairs = tlloc.Pairs(["Die Kinder spielen draußen."], ["Die Kinder spielt draußen."])
    assert tlloc.score(tlloc.load_model(name), pairs).margin > 1
