"""`ablating` and `steering` give positions the meaning that they have in `ablate`, in every kind of call."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tlloc

UNITS = "L0.R1 L0.R5 L1.H2 L1.R9"
LONG, SHORT = "The teachers near the old gate", "The teachers"
PROMPTS = tlloc.Pairs(
    [LONG, SHORT], ["The pilots near", "The teachers near"], [(" are", " is"), (" complain loudly", " complains")]
)
SENTENCES = tlloc.Pairs([LONG, SHORT + " are"], [LONG + " is", SHORT + " are late"])
POSITIONS = [None, -1, -2, 2, [1, -1], slice(2, None), slice(-2, None), slice(1, -1)]


@pytest.mark.parametrize("positions", POSITIONS, ids=str)
def test_scores_in_a_block_equal_those_of_steer(model, positions):
    for pairs in (PROMPTS, SENTENCES)[: 1 if positions == -1 else 2]:
        expected = tlloc.steer(model, pairs, UNITS, add=4.0, positions=positions, controls=0)
        with tlloc.steering(model, UNITS, add=4.0, positions=positions):
            # The second edit resumes from a clean pass that already has the first.
            unchanged = tlloc.steer(model, pairs, "L2.R0", add=1e-9, positions=slice(1, None), controls=0)
            for scores in (tlloc.score(model, pairs), unchanged.ablated):
                assert_allclose([scores.good, scores.bad], [expected.ablated.good, expected.ablated.bad], atol=1e-4)
        assert np.abs(expected.ablated.good - expected.intact.good).max() > 0.01


def test_attribution_in_a_block_equals_that_under_a_user_hook(model):
    def add_offset(activations, hook):
        return (
            activations
            + 4.0 * (torch.arange(activations.shape[1]) == activations.shape[1] - 3).to(activations)[:, None]
        )

    with tlloc.steering(model, [f"L0.R{index}" for index in range(32)], add=4.0, positions=-3):
        actual = tlloc.attribute(model, SENTENCES, "neuron").values
    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", add_offset)]):
        assert_allclose(actual, tlloc.attribute(model, SENTENCES, "neuron").values, atol=1e-4)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("positions", [None, -1, 1, slice(-2, None)], ids=str)
def test_padded_batch_equals_single_texts(fresh, positions, side):
    fresh.tokenizer.padding_side = side
    short_length = fresh.to_tokens(SHORT).shape[1]
    intact = fresh(SHORT)[0]
    with tlloc.steering(fresh, UNITS, add=4.0, positions=positions):
        batch = fresh([LONG, SHORT])
        expected = fresh(SHORT)[0]
        assert_allclose(batch[0].detach().cpu(), fresh(LONG)[0].detach().cpu(), atol=1e-4)
    actual = batch[1, :short_length] if side == "right" else batch[1, -short_length:]
    assert_allclose(actual.detach().cpu(), expected.detach().cpu(), atol=1e-4)
    assert (expected - intact).abs().max() > 0.01


@pytest.mark.parametrize("positions", POSITIONS, ids=str)
def test_cached_uncached_and_tlloc_generation_agree(model, positions):
    tokens = model.to_tokens(LONG)
    options = {"max_new_tokens": 6, "do_sample": False, "verbose": False, "stop_at_eos": False}
    with tlloc.steering(model, UNITS, add=4.0, positions=positions):
        cached, uncached = (
            model.generate(tokens, use_past_kv_cache=use_cache, **options) for use_cache in (True, False)
        )
        text = tlloc.generate(model, LONG, 6)
    assert torch.equal(cached, uncached)
    assert text == model.tokenizer.decode(cached[0, tokens.shape[1] :])


def test_position_past_the_end_is_refused(model):
    with tlloc.ablating(model, UNITS, positions=40), pytest.raises(tlloc.InputError, match="positions=40 is past"):
        tlloc.score(model, PROMPTS)
