"""Damage: the increase in loss on unrelated text under an edit."""

import copy
import gc

import numpy as np
import pytest
from reference_model import SITES
from samples import MIXED
from workloads import UNITS

import tlloc
from tlloc.core.errors import OutOfMemoryError
from tlloc.engine import runner
from tlloc.engine.runner import Runner
from tlloc.models.model_adapter import ModelAdapter
from tlloc.stimuli.text import get_unrelated_text


@pytest.mark.parametrize("site", SITES)
def test_damage_is_the_loss_increase_on_unrelated_text(model, get_reference_model, pairs, site):
    text = ["It rained all day.", "Nobody came, so we left."]
    reference_model = get_reference_model("gpt2")
    effect = tlloc.ablate(model, pairs, tlloc.localize(model, pairs, site).top(n=3), text=text, controls=1)
    assert not effect.known_damage
    for damage, units in ((effect.damage, effect.units), (effect.control_damage[0], effect.control_units[0])):
        intact, edited = (
            np.concatenate([reference_model.compute_log_probs(t, units=u) for t in text]) for u in ((), units)
        )
        assert damage == pytest.approx((intact - edited).mean(), abs=1e-5)


def test_damage_is_saved_and_holds_no_model_reference(get_model_directory, pairs, tmp_path):
    model = tlloc.load_model(get_model_directory("gpt2"))
    saved, unsaved = (tlloc.ablate(model, pairs, MIXED, text="It rained.\nWe left.") for _ in range(2))
    saved.save(tmp_path / "effect")
    del model
    gc.collect()
    assert tlloc.load(tmp_path / "effect").damage == copy.deepcopy(saved).damage != 0
    with pytest.raises(tlloc.InputError, match="it is gone"):
        _ = unsaved.damage


def test_short_context_truncates_the_bundled_text_but_not_user_text(load, pairs, monkeypatch):
    monkeypatch.setattr(ModelAdapter, "context_length", 20)
    assert tlloc.ablate(load("gpt2"), pairs, MIXED).damage != 0
    assert "indirect_object" not in tlloc.inspect(load("gpt2"), pairs, "L0.N0").phenomena
    with pytest.raises(tlloc.InputError, match="never truncates"):
        _ = tlloc.ablate(load("gpt2"), pairs, MIXED, text=["~" * 20]).damage


def test_bundled_selection_and_reporting_texts_are_disjoint():
    assert not set(get_unrelated_text(None, "selecting")) & set(get_unrelated_text(None, "reporting"))


def test_out_of_memory_is_not_reported_as_a_missing_model(load, pairs, monkeypatch):
    effect = tlloc.ablate(load("gpt2"), pairs, "L0.R0", text="A text of its own.")

    def raise_out_of_memory(*arguments, **options):
        raise OutOfMemoryError("out of memory")

    monkeypatch.setattr(Runner, "map_batches", raise_out_of_memory)
    with pytest.raises(OutOfMemoryError):
        effect.figures()


def test_intact_score_is_cached_until_a_weight_changes(fresh, pairs, monkeypatch):
    passes = []
    forward = runner.Runner.forward
    monkeypatch.setattr(runner.Runner, "forward", lambda *args: passes.append(1) or forward(*args))

    def measure_damage():
        effect = tlloc.ablate(fresh, pairs[:2], UNITS, controls=0, text="The pilots are late.")
        passes.clear()
        return effect.damage, len(passes)

    first, second = measure_damage(), measure_damage()
    assert (first[1], second) == (2, (first[0], 1))
    fresh.blocks[0].mlp.W_out.data.mul_(2)
    assert measure_damage()[1] == 2
