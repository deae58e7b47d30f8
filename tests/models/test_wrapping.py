"""Wrapping a Hugging Face model and tokenizer that the user has loaded."""

import pytest
import torch
import transformers as hf
from hf_models import compute_hf_scores, load_hf_model
from numpy.testing import assert_allclose
from tokenizers import processors

import tlloc
from tlloc import InputError


@pytest.mark.parametrize("family", ["gpt2", "pythia", "llama"])
def test_wrapped_model_shares_its_weights_and_is_not_modified(get_model_directory, load, family, pairs, tmp_path):
    original, tokenizer = load_hf_model(get_model_directory(family))

    def snapshot_state():
        return (
            list(original.state_dict()),
            original.config.to_dict(),
            original.training,
            tokenizer("It").input_ids,
            repr(original),
        )

    before = snapshot_state()
    model = tlloc.load_model(original.train(), tokenizer=tokenizer)
    assert original.training
    assert model.W_E.data_ptr() == original.get_input_embeddings().weight.data_ptr()
    original.eval()
    tlloc.attribute(model, pairs[:4])
    assert snapshot_state() == before
    assert_allclose(
        tlloc.score(model, pairs[:4]).good, compute_hf_scores(original, tokenizer, pairs.good[:4]), rtol=1e-5
    )
    original.save_pretrained(tmp_path)
    assert tlloc.localize(model, pairs).top(n=3) == tlloc.localize(load(family), pairs).top(n=3)

    for weight in original.parameters():  # as training does; TransformerLens holds copies of some
        weight.data.mul_(1.1)
    assert_allclose(
        tlloc.score(model, pairs[:4]).good, compute_hf_scores(original, tokenizer, pairs.good[:4]), rtol=1e-5
    )


def test_model_that_cannot_be_wrapped_exactly_is_refused(get_model_directory):
    original, tokenizer = load_hf_model(get_model_directory("gpt2"))
    original.transformer.h[0].attn.c_attn.register_forward_hook(lambda module, x, y: 3 * y)
    with pytest.raises(InputError, match=r"hook on transformer.h.0.attn.c_attn"):
        tlloc.load_model(original, tokenizer=tokenizer)
    with pytest.raises(InputError, match="predicts tokens, not this GPT2Model"):
        tlloc.load_model(original.transformer, tokenizer=tokenizer)


def test_first_token_follows_the_tokenizer(get_model_directory, tmp_path):
    original, xglm_style_tokenizer = load_hf_model(get_model_directory("gpt2"))
    xglm_style_tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "</s> $A", special_tokens=[("</s>", 1)]
    )
    vocabulary = {token: index for index, token in enumerate("[PAD] [UNK] [CLS] [SEP] [MASK] 他 们".split())}
    for tokenizer, expected in ((xglm_style_tokenizer, "</s>"), (hf.BertTokenizer(vocabulary), "[CLS]")):
        report = tlloc.tokenize(tlloc.load_model(original, tokenizer=tokenizer), tlloc.Pairs(["他们"], ["们他"]))
        assert report.good[0][0] == expected != report.good[0][1]
        assert "[SEP]" not in report.good[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.mlp, "act_fn", torch.nn.ReLU()),
        lambda block: setattr(block.self_attn, "scaling", 1.0),
        lambda block: setattr(block.mlp, "forward", lambda x: 0 * x),
    ],
    ids=["module", "number", "function"],
)
def test_change_to_the_original_that_is_no_weight_is_refused(get_model_directory, pairs, change):
    original, tokenizer = load_hf_model(get_model_directory("llama"))
    model = tlloc.load_model(original, tokenizer=tokenizer)
    original.config.pad_token_id = 0
    original.generate(torch.tensor([[5, 6]]), max_new_tokens=2)
    tlloc.score(model, pairs[:2])
    change(original.model.layers[0])
    with pytest.raises(InputError, match=r"model\.layers\.0.*load_model again"):
        tlloc.score(model, pairs[:2])
