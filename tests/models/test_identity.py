"""Model digests, and which models accept the units of another."""

import shutil

import pytest
from hf_models import load_hf_model
from transformer_lens.model_bridge import TransformerBridge

import tlloc
from tlloc import InputError


@pytest.mark.parametrize("changed", ["layers.1.mlp.up_proj", "layers.0.self_attn.k_proj", "embed_tokens", "model.norm"])
def test_fine_tuned_model_has_a_distinct_identity_unless_overridden(
    get_model_directory, load, pairs, tmp_path, changed
):
    original, tokenizer = load_hf_model(get_model_directory("llama"))
    next(weight for name, weight in original.named_parameters() if changed in name).data.mul_(1.02)
    for component in (original, tokenizer):
        component.save_pretrained(tmp_path)
    base = load("llama")
    tuned = tlloc.load_model(tmp_path)
    base_ranking, tuned_ranking = tlloc.localize(base, pairs), tlloc.localize(tuned, pairs)
    assert base_ranking.model.revision != tuned_ranking.model.revision
    for other in (tuned, TransformerBridge.boot_transformers(str(tmp_path))):
        with pytest.raises(InputError, match=r"belong to.*across_models=True"):
            tlloc.ablate(other, pairs, base_ranking.top(n=3))
    assert tlloc.compare(base_ranking, tuned_ranking, n=9, across_models=True).correlation > 0.9
    assert (
        tlloc.overlap({"base": base_ranking.top(n=9), "tuned": tuned_ranking.top(n=9)}, across_models=True)[
            "base", "tuned"
        ]
        > 50
    )
    related = tlloc.load_model(tmp_path, same_units_as=base)
    assert tlloc.dose_curve(related, pairs, base_ranking, [2]).effects[0].leaked == len(pairs)


@pytest.mark.parametrize("family", ["gpt2", "pythia", "phi3", "llama"])
def test_manually_booted_bridge_has_the_same_digest(get_model_directory, load, family, pairs):
    booted = TransformerBridge.boot_transformers(str(get_model_directory(family)))
    assert tlloc.score(booted, pairs).model.digest == tlloc.score(load(family), pairs).model.digest


def test_identical_checkpoints_are_refused(get_model_directory, pairs, tmp_path):
    copy = shutil.copytree(get_model_directory("gpt2"), tmp_path / "step0")
    with pytest.raises(InputError, match=r"'step0' and .* have identical weights"):
        tlloc.across_training([copy, get_model_directory("gpt2", 1), get_model_directory("gpt2")], pairs, n=3)
