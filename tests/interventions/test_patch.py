import numpy as np
import pytest
import torch
from hook_reference import encode_text, score_with_edits, score_with_patch
from numpy.testing import assert_allclose
from samples import CLOSE, PROMPTS, UNEQUAL
from transformer_lens import patching

import tlloc
from tlloc import CachedRun, Pairs


@pytest.mark.parametrize("direction", ["restore", "corrupt"])
@torch.no_grad()
def test_sweeps_equal_transformer_lens(any_model, direction):
    model = any_model
    run = CachedRun(any_model, PROMPTS)
    good, bad = (torch.cat([encode_text(model, text) for text in side]) for side in (PROMPTS.good, PROMPTS.bad))
    source, target = (good, bad) if direction == "restore" else (bad, good)
    answers = torch.stack([torch.stack([encode_text(model, a)[0, 1] for a in pair]) for pair in PROMPTS.answers])

    def compute_margin(logits):
        return -logits[:, -1].gather(1, answers).diff().mean()

    start, end = compute_margin(model(target)), compute_margin(model(source))
    arguments = (
        model,
        target,
        model.run_with_cache(source)[1],
        lambda logits: (compute_margin(logits) - start) / (end - start),
    )
    by_layer = {"patch_setter": patching.layer_pos_patch_setter, "index_axis_names": ("layer", "pos")}
    sweeps = [
        ({"site": "head"}, patching.get_act_patch_attn_head_out_all_pos(*arguments)),
        ({"site": "resid"}, patching.generic_activation_patch(*arguments, activation_name="resid_post", **by_layer)),
        ({"site": "mlp_out"}, patching.get_act_patch_mlp_out(*arguments)),
    ]
    if direction == "restore":
        sweeps += [
            ({"site": "head", "by_position": True}, patching.get_act_patch_attn_head_out_by_pos(*arguments).mT),
            ({"site": "attn_out"}, patching.get_act_patch_attn_out(*arguments)),
            ({"site": "neuron"}, sweeps[2][1]),  # all of a layer's neurons make its MLP's output
        ]
    for options, expected in sweeps:
        assert_allclose(run.patch(direction=direction, **options).values, expected.cpu(), rtol=1e-3, atol=1e-3)


def test_unequal_lengths_are_right_aligned_with_multi_token_answers(any_model):
    units = tlloc.Units("L0.H1 L1.N3 L1.R5 L2.H2")
    changes = []
    for good, bad in UNEQUAL:
        change = 0
        for sign, answer in zip((1, -1), UNEQUAL.answers[0], strict=True):
            # The last token of the differing word, the prompt's last token, and the answer.
            tail = np.arange(-encode_text(any_model, answer).shape[1] - 1, 0)
            patched = score_with_patch(any_model, bad + answer, good + answer, units, tail, tail)
            change += sign * (patched - score_with_edits(any_model, bad + answer))
        changes.append(change)
    result = CachedRun(any_model, UNEQUAL).patch(units)
    assert_allclose(result.changes[0], changes, rtol=1e-3, atol=5e-4)
    assert result.values == pytest.approx(np.mean(changes) / result.intact.mean_difference, rel=1e-2, abs=1e-3)
    assert result.unequal == 2
    assert "In 2 pairs a region has more tokens on one side" in repr(result)


@pytest.mark.parametrize("direction", ["restore", "corrupt"])
def test_patching_a_whole_last_layer_closes_the_gap(model, direction):
    all_units = [f"L2.R{index}" for index in range(32)]
    assert CachedRun(model, UNEQUAL).patch(all_units, direction=direction).values == pytest.approx(1, abs=1e-4)


def test_sentence_patching_is_measured_in_nats(model):
    good = "The pilot is late now."
    bad = "The pilot are late now."
    units = tlloc.Units("L0.H1 L1.R4")
    run = CachedRun(model, Pairs([good, "Same."], [bad, "Same."]))
    for direction, text, source_text in (("restore", bad, good), ("corrupt", good, bad)):
        for positions, indices in ((None, slice(None)), (4, [4])):
            expected = score_with_patch(model, text, source_text, units, indices, indices) - score_with_edits(
                model, text
            )
            result = run.patch(units, direction=direction, positions=positions)
            assert_allclose(result.values, expected / 2, **CLOSE)
    assert result.unaffected == 1
    assert "prompts with answers" in repr(result)


def test_texts_of_different_lengths_are_swept_by_region(model):
    prompts = Pairs(["The pilot", "The pilot is ^ ^"], ["The are", "The are is ^ ^"], [(" a", " b")] * 2)
    result = CachedRun(model, prompts).patch(site="resid")
    assert result.columns == ("prefix", "difference", "suffix")
    assert result.covered.tolist() == [[True, True], [True, True], [False, True]]
    assert list(result.plot().data[0].x) == ["prefix", "difference", "suffix"]
    # The value is normalized over the pairs that have the region, not over all pairs.
    assert result.values[2, 2] == pytest.approx(1, abs=1e-4)
    assert CachedRun(model, prompts).patch(site="resid", positions="difference").values.shape == (3, 1)


def test_interval_is_computed_for_the_ratio(model):
    result = CachedRun(model, PROMPTS).patch(site="resid")
    assert_allclose([bound[-1, -1] for bound in result.interval], [1, 1], atol=1e-3)
    assert np.ptp(result.interval, axis=0).max() > 0.1


def test_top_heads_record_their_selection_pairs(model):
    run = CachedRun(model, PROMPTS)
    sweep = run.patch(site="head")
    top = sweep.top(n=3)
    assert [sweep.values[unit.layer, unit.index] for unit in top] == sorted(sweep.values.flat)[:-4:-1]
    assert not run.ablate(top, controls=0).held_out


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (Pairs(["The pilot is"], ["The pilot are"]), {}, "cannot matter.*prompts with answers"),
        (PROMPTS, {"positions": [0, 1]}, "cannot matter"),
        (
            Pairs(["The pilot is", "The are is"], ["The are is", "The pilot is"], [(" a", " b")] * 2),
            {},
            "too small",
        ),
        (PROMPTS, {"positions": 40}, "positions=40 is past the end"),
        (PROMPTS, {"units": "L0.H4"}, "has no unit"),
        (PROMPTS, {"units": "L0.H0", "site": "head"}, "not both"),
        (PROMPTS, {"direction": "back"}, "Unknown direction"),
    ],
)
def test_invalid_input_is_refused(model, pairs, options, message):
    with pytest.raises(tlloc.InputError, match=message):
        CachedRun(model, pairs).patch(**options)


@pytest.mark.real
def test_gpt2_has_the_indirect_object_heads_of_wang_et_al():
    prompts = tlloc.load_benchmark("sample")["indirect_object"][:16]
    values = CachedRun(tlloc.load_model("gpt2"), prompts).patch(site="head").values
    ranked = [divmod(int(index), 12) for index in np.argsort(values, axis=None)]
    assert {(9, 9), (8, 6), (8, 10), (7, 9)} <= set(ranked[-6:])
    assert set(ranked[:2]) == {(10, 7), (11, 10)}
