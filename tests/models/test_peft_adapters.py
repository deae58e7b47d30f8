"""Models with PEFT adapters."""

from contextlib import nullcontext

import numpy as np
import peft
import pytest
from hf_models import LORA_TARGETS, add_lora_adapter, compute_hf_scores, load_hf_model
from numpy.testing import assert_allclose
from reference_model import ReferenceModel
from transformer_lens.model_bridge.sources import build_bridge_from_module

import tlloc
from tlloc import InputError


@pytest.mark.parametrize("family", LORA_TARGETS)
def test_adapter_applies_until_it_is_disabled(get_model_directory, load, family, pairs, tmp_path):
    base, tokenizer = load_hf_model(get_model_directory(family))
    adapted = add_lora_adapter(base, family)
    subset = pairs[:4]
    model = tlloc.load_model(adapted, tokenizer=tokenizer)
    run = tlloc.CachedRun(model, subset)
    scores = []
    for context in (nullcontext, adapted.disable_adapter, nullcontext):
        with context():
            assert run.is_current == (not scores)
            scores.append(run.ablate("L1.H1", controls=0).intact.good)
            assert_allclose(scores[-1], compute_hf_scores(adapted, tokenizer, subset.good), rtol=1e-4)
    assert not np.allclose(*scores[:2], rtol=1e-3)
    assert_allclose(scores[1], tlloc.score(load(family), subset).good, rtol=1e-5)

    adapted.save_pretrained(tmp_path)
    from_directory = tlloc.load_model(tmp_path)
    assert_allclose(tlloc.score(from_directory, subset).good, scores[0], rtol=1e-4)
    assert tlloc.model_revision(tmp_path) != tlloc.model_revision(get_model_directory(family))
    with pytest.raises(InputError, match="belong to"):
        tlloc.ablate(from_directory, subset, tlloc.localize(load(family), subset).top(n=1))


def test_manually_wrapped_adapter(get_model_directory, pairs):
    def build_bridge(family):
        base, tokenizer = load_hf_model(get_model_directory(family))
        adapted = add_lora_adapter(base, family)
        layers = [module for module in adapted.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
        return build_bridge_from_module(base, type(base).__name__, hf_config=base.config, tokenizer=tokenizer), layers

    with pytest.raises(InputError, match="dropped part of the adapter"):
        tlloc.score(build_bridge("gpt2")[0], pairs)
    model, layers = build_bridge("llama")
    run = tlloc.CachedRun(model, pairs[:4])
    for layer in layers:
        layer.enable_adapters(False)
    assert not run.is_current
    assert_allclose(
        run.score().good, ReferenceModel(get_model_directory("llama")).compute_scores(pairs.good[:4]), rtol=1e-5
    )
