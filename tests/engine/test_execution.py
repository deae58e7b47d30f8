"""No fast path changes a result, and a hook that does not fire is an error."""

import numpy as np
import pytest
import torch
from hook_reference import encode_text, read_activations, score_with_edits
from numpy.testing import assert_allclose

import tlloc
from tlloc.attribution.damage_penalty import estimate_damage
from tlloc.engine.fast_paths.fast_path_validation import make_validated_adapter
from tlloc.models.model_adapter import ModelAdapter
from tlloc.scoring.model_context import ModelContext
from tlloc.units.sites import FAST_PATHS


@pytest.mark.parametrize("edit", ["ablate", "ablating", "cached"])
def test_edit_whose_hook_never_fires_is_an_error(get_model_directory, pairs, edit):
    model = tlloc.load_model(get_model_directory("gpt2"))
    mlp = model.blocks[1].mlp
    vars(mlp)["forward"] = torch.zeros_like  # which calls none of its hook points

    def score_in_block():
        with tlloc.ablating(model, "L1.N3"):
            tlloc.score(model, pairs)

    calls = {
        "ablate": lambda: tlloc.ablate(model, pairs, "L1.N3", controls=0),
        "ablating": score_in_block,
        "cached": lambda: tlloc.CachedRun(model, pairs).ablate("L1.N3", controls=0),
    }
    with pytest.raises(tlloc.InputError, match=r"Layer 1 .* does not expose its MLP neurons"):
        calls[edit]()


@pytest.mark.parametrize(("site", "units"), [("resid", [f"L2.R{i}" for i in range(32)]), ("head", ["L2.H0", "L2.H3"])])
def test_patching_the_last_block_from_a_position_that_predicts_nothing(model, site, units):
    start = "The teachers near the old gate"
    good, bad = {"subject": f"{start} pilots", "adverb": " often"}, {"subject": f"{start} pilot", "adverb": ""}
    pairs = tlloc.Pairs.from_regions([good], [bad], [(" are", " is")])
    source = read_activations(model, good["subject"], site, 2)[0, -1]
    indices = [unit.index for unit in tlloc.Units(units)]

    def patch(values):
        values[0, encode_text(model, bad["subject"]).shape[1] - 1, indices] = source[indices]

    effect = tlloc.CachedRun(model, pairs).patch(units, positions="subject:last")
    right, wrong = (score_with_edits(model, bad["subject"] + answer, [(site, 2, patch)]) for answer in pairs.answers[0])
    assert_allclose(effect.changes[0] + effect.intact.bad, right - wrong, atol=1e-4)
    assert abs(effect.changes[0, 0]) > 0.01


def test_estimated_damage_is_independent_of_shared_prefixes(model):
    context = ModelContext(model, tlloc.DEFAULT)
    start = "The teachers near the old gate"
    passages = (f"{start} are late.", f"{start} are late!", f"{start} were", f"{start} were")
    counts = np.array([encode_text(model, passage).shape[1] - 1 for passage in passages])
    separate = [estimate_damage(context, context.make_grid("neuron"), (passage,), None) for passage in passages]
    together = estimate_damage(context, context.make_grid("neuron"), passages, None)
    assert_allclose(together, np.average(separate, axis=0, weights=counts), rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "is_packable"), [("olmo2", True), ("granite", True), ("lfm2", False)])
def test_validation_in_each_dtype(get_model_directory, family, is_packable, dtype):
    adapter = make_validated_adapter(tlloc.load_model(get_model_directory(family), dtype=dtype))
    assert (adapter.enabled_fast_paths == FAST_PATHS and adapter.allows_packing) == is_packable


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_validation_rejects_a_wrong_logit_scale(get_model_directory, dtype, monkeypatch):
    monkeypatch.setattr(ModelAdapter, "logit_scale", 1.0)
    assert (
        make_validated_adapter(tlloc.load_model(get_model_directory("granite"), dtype=dtype)).enabled_fast_paths == ()
    )


def test_validation_covers_sites_other_than_the_residual_stream(get_model_directory, monkeypatch):
    monkeypatch.setattr(
        "tlloc.engine.fast_paths.kernels._call_between_hook_points", lambda bridge, kernel, x: kernel(x)
    )
    assert make_validated_adapter(tlloc.load_model(get_model_directory("olmo2"))).enabled_fast_paths == ()


@pytest.mark.real
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "gpt2"])
def test_real_model_passes_validation_in_bfloat16(name, monkeypatch):
    monkeypatch.setattr("tlloc.models.model_adapter.CHECKED_FAMILIES", frozenset())
    assert make_validated_adapter(tlloc.load_model(name, dtype="bfloat16")).enabled_fast_paths == FAST_PATHS
