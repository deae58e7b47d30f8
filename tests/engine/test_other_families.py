"""Families outside CHECKED_FAMILIES pass fast path validation, and equal plain Hugging Face."""

import numpy as np
import pytest
import torch
import transformers as hf
from hook_reference import score_with_edits
from numpy.testing import assert_allclose
from samples import AWKWARD, CLOSE
from tiny import UNLISTED, save_model

import tlloc
from tlloc.engine.fast_paths import matmul
from tlloc.engine.fast_paths.fast_path_validation import make_validated_adapter
from tlloc.units.sites import FAST_PATHS

PACKED_FAMILIES = ["olmo2", "olmo3", "smollm3", "qwen3_moe", "granite", "falcon", "opt", "gptj"]


@pytest.mark.parametrize("family", [*PACKED_FAMILIES, "mamba", "lfm2"])
def test_scores_and_edits(family, tmp_path, monkeypatch):
    monkeypatch.setattr(matmul, "is_onednn_faster", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(matmul, "_MIN_ELEMENTS_TO_PACK", 0)
    grouped_calls = []
    route = matmul.OneDNNMatmulMode._route_grouped_mm
    monkeypatch.setattr(
        matmul.OneDNNMatmulMode, "_route_grouped_mm", lambda *a, **k: grouped_calls.append(1) or route(*a, **k)
    )
    model = tlloc.load_model(save_model("llama", tmp_path, config=UNLISTED[family]()))
    reference_model = hf.AutoModelForCausalLM.from_pretrained(tmp_path).eval()
    adapter = make_validated_adapter(model)
    assert (adapter.enabled_fast_paths == FAST_PATHS and adapter.allows_packing) == (family in PACKED_FAMILIES)

    @torch.no_grad()
    def compute_score(text):
        tokens = model.tokenizer(text, return_tensors="pt")["input_ids"]
        return reference_model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None]).sum().item()

    effect = tlloc.CachedRun(model, AWKWARD).ablate("L0.R3 L1.R7", positions=slice(2, None), controls=0)
    assert_allclose(effect.intact.good, list(map(compute_score, AWKWARD.good)), **CLOSE)
    hooks = [("resid", layer, lambda x, index=index: x[0, 2:, index].zero_()) for layer, index in ((0, 3), (1, 7))]
    assert_allclose(effect.ablated.bad, [score_with_edits(model, text, hooks) for text in AWKWARD.bad], **CLOSE)
    assert np.abs(effect.ablated.bad - effect.intact.bad).max() > 1e-3
    assert len(adapter.get_position_wise_tail()) == 3 or family != "qwen3_moe"  # two projections, and the experts
    assert bool(grouped_calls) == (family == "qwen3_moe" and adapter.device.type == "cpu" and matmul.is_onednn_faster())
