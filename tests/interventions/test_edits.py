"""Each cached or batched intervention equals a plain run_with_hooks, one sentence at a time."""

import numpy as np
import pytest
import torch
from hook_reference import encode_text, make_replacement_hooks, read_activations, score_with_edits
from numpy.testing import assert_allclose, assert_array_equal
from samples import AWKWARD, CLOSE, MIXED
from scipy import stats

import tlloc
from tlloc.engine import runner

PAIRS = AWKWARD[[0, 1, 2, 4, 5]]


def assert_scores_equal_reference(model, scores, make_hooks):
    for actual, texts in ((scores.good, scores.pairs.good), (scores.bad, scores.pairs.bad)):
        assert_allclose(actual, [score_with_edits(model, text, make_hooks(text)) for text in texts], **CLOSE)


@pytest.mark.parametrize("positions", [None, -2, [0, 2], slice(3, None)], ids=str)
def test_zero_ablation_at_selected_positions(any_model, positions):
    edited_positions = slice(1, None) if positions is None else positions
    for units in (MIXED, "L1.R0 L2.N1", "L2.R3"):
        cached = tlloc.CachedRun(any_model, PAIRS).ablate(units, positions=positions, controls=1)
        for scores, edited in ((cached.ablated, cached.units), (cached.controls[0], cached.control_units[0])):
            hooks = make_replacement_hooks(edited, lambda unit, old: 0, edited_positions)
            assert_scores_equal_reference(any_model, scores, lambda text, hooks=hooks: hooks)
        streamed = tlloc.ablate(any_model, PAIRS, units, positions=positions, controls=1)
        assert_allclose(streamed.ablated.good, cached.ablated.good, **CLOSE)
        assert streamed.ablated.ties >= 1 <= cached.ablated.ties


def test_steering(any_model):
    vector = torch.linspace(-1, 1, any_model.cfg.d_head)
    amounts = {unit: vector if unit.site == "head" else torch.tensor(unit.index - 3.0) for unit in MIXED}
    effect = tlloc.CachedRun(any_model, PAIRS).steer(MIXED, scale=-2, add=list(amounts.values()), controls=1)
    assert_scores_equal_reference(
        any_model,
        effect.ablated,
        lambda text: make_replacement_hooks(MIXED, lambda unit, old: -2 * old + amounts[unit].to(old)),
    )
    with tlloc.steering(any_model, MIXED, scale=-2, add=list(amounts.values())):
        assert_allclose(tlloc.score(any_model, PAIRS).good, effect.ablated.good, **CLOSE)


def test_keep_only(any_model):
    kept = tlloc.Units("L0.H1 L2.H0 L2.H3")
    others = tlloc.Units(f"L{layer}.H{head}" for layer in range(3) for head in range(4)) - kept
    effect = tlloc.CachedRun(any_model, PAIRS).ablate(kept, keep_only=True, controls=1)
    assert_scores_equal_reference(
        any_model, effect.ablated, lambda text: make_replacement_hooks(others, lambda unit, old: 0)
    )


def test_resampling(any_model):
    source_text = "We sing often."

    def make_hooks(text):
        positions = np.arange(1, encode_text(any_model, text).shape[1]).clip(
            max=encode_text(any_model, source_text).shape[1] - 1
        )
        source_values = {(u.site, u.layer): read_activations(any_model, source_text, u.site, u.layer) for u in MIXED}
        return make_replacement_hooks(
            MIXED, lambda unit, old: source_values[unit.site, unit.layer][0, positions, unit.index]
        )

    reference = tlloc.Pairs([source_text], [source_text])
    effect = tlloc.CachedRun(any_model, PAIRS).ablate(MIXED, fill="resample", reference=reference, controls=0)
    assert_scores_equal_reference(any_model, effect.ablated, make_hooks)


def test_resampling_uses_other_sentences_independently_of_order(model, pairs):
    def compute_scores(pairs, **options):
        return tlloc.ablate(model, pairs, MIXED, fill="resample", controls=0, **options).ablated.good

    assert_allclose(compute_scores(pairs), compute_scores(pairs[::-1])[::-1], rtol=1e-6)
    assert not np.allclose(compute_scores(pairs), compute_scores(pairs, seed=1))
    with pytest.raises(tlloc.InputError, match="other sentences"):
        compute_scores(pairs[:1])


def test_difference_and_negative_positions_of_prompts(model):
    prompts = tlloc.Pairs(["The pilot is"], ["The ~~ is"], [(" late.", " calm.")])
    for positions, good_positions, bad_positions in (("difference", [2], [2, 3, 4]), (-1, [3], [5])):
        effect = tlloc.ablate(model, prompts, MIXED, positions=positions, controls=0)
        for actual, prompt, edited_positions in (
            (effect.ablated.good, "The pilot is", good_positions),
            (effect.ablated.bad, "The ~~ is", bad_positions),
        ):
            right, wrong = (
                score_with_edits(model, prompt + a, make_replacement_hooks(MIXED, lambda u, old: 0, edited_positions))
                for a in prompts.answers[0]
            )
            assert_allclose(actual, [right - wrong], **CLOSE)


def test_many_small_batches(load, pairs, monkeypatch):
    options = {"fill": "resample", "positions": slice(2, None)}
    expected = tlloc.ablate(load("gemma3"), pairs, MIXED, **options)
    monkeypatch.setattr(runner, "get_batch_token_budget", lambda adapter: 17)
    for effect in (
        tlloc.ablate(load("gemma3"), pairs, MIXED, **options),
        tlloc.CachedRun(load("gemma3"), pairs).ablate(MIXED, **options),
    ):
        assert_allclose(
            [s.bad for s in effect.conditions.values()], [s.bad for s in expected.conditions.values()], **CLOSE
        )


def test_edit_recomputes_only_its_blocks_and_positions_and_shares_batches(get_model_directory):
    model = tlloc.load_model(get_model_directory("gpt2"))
    sizes_by_layer = {0: [], 1: []}
    for layer, sizes in sizes_by_layer.items():
        mlp = model.blocks[layer].mlp
        vars(mlp)["forward"] = lambda x, sizes=sizes, forward=mlp.forward: (
            sizes.append(x.shape[:2].numel()) or forward(x)
        )
    run = tlloc.CachedRun(model, tlloc.Pairs(["The pilot is"], ["The are is"], [(" a", " b")]))
    run.ablate("L1.N0", positions=-1, controls=4)
    assert sizes_by_layer == {0: [6], 1: [6, 5 * 2]}


@pytest.mark.parametrize("change", ["in place", "data", "sign", "swap", "dtype", "hook"])
def test_model_change_invalidates_the_cached_run(fresh, pairs, change):
    run = tlloc.CachedRun(fresh, pairs)
    before = run.ablate("L2.N1", fill="mean", reference=pairs, controls=0)
    weight = fresh.blocks[1].mlp.W_out
    with torch.no_grad():
        {
            "in place": lambda: weight.mul_(2),
            "data": lambda: weight.data[3, 3].add_(1),
            "sign": lambda: weight.data[5].neg_(),
            "swap": lambda: weight.data.copy_(weight.data.roll(2, 0)),
            "dtype": lambda: fresh.to(torch.bfloat16),
            "hook": lambda: fresh.add_hook("blocks.0.hook_mlp_out", lambda x, hook: 2 * x),
        }[change]()
    after, expected = (
        ablate("L2.N1", fill="mean", reference=pairs, controls=0)
        for ablate in (run.ablate, tlloc.CachedRun(fresh, pairs).ablate)
    )
    assert_array_equal([after.intact.good, after.ablated.good], [expected.intact.good, expected.ablated.good])
    assert not np.array_equal(after.intact.good, before.intact.good)
    with pytest.raises(tlloc.InputError, match="have changed"):
        _ = before.damage


def test_cached_run_follows_a_mutated_then_removed_hook(fresh, pairs):
    strength = [1.0]
    intact = tlloc.score(fresh, pairs).good
    with fresh.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: strength[0] * x)]):
        run = tlloc.CachedRun(fresh, pairs)
        strength[0] = 3.0
        assert_array_equal(run.score().good, tlloc.score(fresh, pairs).good)
    assert_array_equal(run.score().good, intact)


def test_flips_and_the_mean_difference(model, pairs):
    effect = tlloc.ablate(model, pairs, tlloc.localize(model, pairs).top(percent=30), controls=0)
    correct_before, correct_after = effect.intact.good > effect.intact.bad, effect.ablated.good > effect.ablated.bad
    assert (effect.flipped, effect.recovered) == (
        pairs[correct_before & ~correct_after],
        pairs[correct_after & ~correct_before],
    )
    assert len(effect.flipped) + len(effect.recovered) > 0
    drops = (effect.intact.good - effect.intact.bad) - (effect.ablated.good - effect.ablated.bad)
    assert_allclose(effect.difference_drop_interval, stats.ttest_1samp(drops, 0).confidence_interval())


def test_dose_curve_is_an_ablation_for_each_k(model, pairs):
    ranking = tlloc.localize(model, pairs[:20], "neuron")
    options = {"fill": "mean", "text": ["It rained."]}
    for curve in (
        tlloc.dose_curve(model, pairs[20:], ranking, [9, 2], **options),
        tlloc.CachedRun(model, pairs[20:]).dose_curve(ranking, [9, 2], **options),
    ):
        for k, effect, damage in zip([2, 9], curve.effects, curve.to_frame()["damage"], strict=True):
            expected = tlloc.ablate(model, pairs[20:], ranking.top(n=k), controls=1, **options)
            assert_allclose(
                [effect.ablated.good, effect.controls[0].good],
                [expected.ablated.good, expected.controls[0].good],
                **CLOSE,
            )
            assert damage == pytest.approx(expected.damage, abs=1e-5)


def test_keep_only_ablates_all_the_sites_that_were_searched(load, pairs):
    model = load("gpt2")
    ranking = tlloc.localize(model, pairs, ["head", "neuron"])
    (effect,) = tlloc.dose_curve(model, pairs, ranking, [1], keep_only=True, bottom=False).effects
    all_units = ranking.units_at(np.arange(ranking.grid.size))
    for kept, scores in ((effect.units, effect.ablated), (effect.control_units[0], effect.controls[0])):
        assert_allclose(scores.good, tlloc.ablate(model, pairs, all_units - kept, controls=0).ablated.good, atol=1e-4)
