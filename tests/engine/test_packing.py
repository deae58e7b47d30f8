"""No result depends on the order of pairs, on batching or on packing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tlloc
from tlloc.engine import packing, runner
from tlloc.engine.attention import compute_key_visibility
from tlloc.models.model_adapter import ModelAdapter

# Few distinct words, so that prefixes, repeats and single tokens are common.
sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), min_size=1, max_size=60)
sentences = st.lists(st.sampled_from(["The", "pilot", "is", "are", "late."]), min_size=1, max_size=8).map(" ".join)
# A set in which many pairs have identical sides is refused.
pair_sets = (
    st.lists(st.tuples(sentences, sentences), min_size=2, max_size=14)
    .filter(lambda rows: sum(good == bad for good, bad in rows) <= 1)
    .map(lambda rows: tlloc.Pairs(*zip(*rows, strict=True)))
)


def compute_results(model, pairs):
    activations = tlloc.capture(model, pairs, ["head", "neuron", "resid"])
    effect = tlloc.ablate(model, pairs, "L1.N3 L1.H0 L2.R5", fill="mean", reference=pairs, controls=0)
    return activations.good, activations.bad, effect.intact.good, effect.ablated.bad


@given(sequences, st.integers(1, 80), st.sampled_from([0, 4, 100]))
def test_each_token_attends_to_exactly_its_prefix(sequences, budget, share_up_to):
    members = []
    for batch in packing.pack_batches(sequences, budget, max_packed_length=share_up_to):
        members += batch.members.tolist()
        keys, visible = compute_key_visibility(batch, np.asarray)
        for member, distinct in zip(batch.members, batch.distinct, strict=True):
            sequence = sequences[member]
            slots = batch.get_slots(np.array([distinct]), np.array([0]), np.array([len(sequence)]))
            assert tuple(batch.tokens.flat[slots]) == sequence
            assert batch.positions.flat[slots].tolist() == list(range(len(sequence)))
            for position, slot in enumerate(slots):
                row, column = divmod(slot, batch.tokens.shape[1])
                assert keys[row][visible[row, column]].tolist() == slots[: position + 1].tolist()
    assert sorted(members) == list(range(len(sequences)))


@given(sequences, st.integers(1, 80))
def test_cached_tokens_are_visible_but_not_computed(sequences, budget):
    sequences = [(*sequence, 2) for sequence in sequences]
    cached = [sequence.index(2) for sequence in sequences]
    for batch in packing.pack_batches(sequences, budget, max_packed_length=100, cached=cached):
        keys, visible = compute_key_visibility(batch, np.asarray)
        for member, distinct in zip(batch.members, batch.distinct, strict=True):
            slots = batch.get_slots(np.array([distinct]), np.array([0]), np.array([len(sequences[member])]))
            assert (slots >= batch.tokens.size).tolist() == [p < cached[member] for p in range(len(slots))]
            row, column = divmod(slots[-1], batch.tokens.shape[1])
            assert sorted(keys[row][visible[row, column]]) == sorted(slots)


@given(sequences)
def test_batch_holds_each_distinct_prefix_once(sequences):
    (batch,) = packing.pack_batches(sequences, 10_000, max_packed_length=100)
    prefixes = {sequence[:stop] for sequence in sequences for stop in range(1, len(sequence) + 1)}
    assert len(prefixes) <= batch.tokens.size < len(prefixes) + len(batch.tokens)


@given(sequences, st.integers(9, 80), st.sampled_from([0, 100]))
def test_batches_are_sized_by_tokens(sequences, budget, share_up_to):
    assert all(
        b.tokens.size <= 2.25 * budget + 20
        for b in packing.pack_batches(sequences, budget, max_packed_length=share_up_to)
    )


@given(pair_sets, st.randoms(use_true_random=False))
def test_results_do_not_depend_on_pair_order(model, pairs, random):
    order = random.sample(range(len(pairs)), len(pairs))
    for actual, shuffled in zip(compute_results(model, pairs), compute_results(model, pairs[order]), strict=True):
        assert_array_equal(actual[order], shuffled)
    assert_allclose(tlloc.localize(model, pairs).values, tlloc.localize(model, pairs[order]).values, atol=1e-6)


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
@given(pair_sets, st.integers(1, 60), st.integers(1, 30), st.booleans())
def test_results_do_not_depend_on_batching_or_packing(load, family, pairs, budget, width, packed):
    expected = compute_results(load(family), pairs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "get_batch_token_budget", lambda adapter: budget)
        patch.setattr(packing, "MIN_ROW_WIDTH", width)
        patch.setattr(ModelAdapter, "allows_packing", packed)
        for actual, expected_values in zip(compute_results(load(family), pairs), expected, strict=True):
            assert_allclose(actual, expected_values, rtol=1e-4, atol=1e-4)


def test_folds_and_their_control_do_not_depend_on_order(model, pairs):
    original, reordered = (tlloc.cross_validate(tlloc.capture(model, p), percent=10) for p in (pairs, pairs[::-1]))
    assert (original.folds, original.control_folds) == (reordered.folds, reordered.control_folds)


def test_identical_sentences_tie_exactly_across_batches(model, pairs, monkeypatch):
    monkeypatch.setattr(runner, "get_batch_token_budget", lambda adapter: 20)
    scores = tlloc.score(model, tlloc.Pairs(pairs.good, pairs.good[:15] + pairs.bad[15:]))
    assert scores.ties == 15
    assert not scores.correct[:15].any()


def test_padded_batches_are_split_when_padding_exceeds_the_batch_cost():
    short, long = ([(index,) * length for index in range(20)] for length in (5, 20))
    assert [batch.tokens.shape for batch in packing.pack_batches(short + long, 1024)] == [(20, 5), (20, 20)]
    assert [batch.tokens.shape for batch in packing.pack_batches([*short, (0,) * 6], 1024)] == [(21, 6)]
