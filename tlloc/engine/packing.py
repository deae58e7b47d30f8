"""Arranges token sequences in batches.

In a causal model, sequences with a common prefix have the same activations over that prefix. Sorted,
they form a prefix tree. A *packed* batch lists the tree depth first, so each distinct prefix is
computed once, and each token attends to its ancestors alone:

    The keys are here | The keys is here   ->   The keys are here is here
                                   positions:     0    1   2    3  2    3

The list is split into short rows at arbitrary offsets, with no padding between sentences. A row needs
few tokens from outside it, its *context*: mostly the ancestors of its first token (see `attention`).

A prefix whose keys and values are *cached* stays in the tree, but is omitted from the rows.

A padded batch is the case in which nothing is shared and each row holds one sequence. The layout
depends on the set of sequences alone, so their order cannot change a result even by rounding.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from tlloc.core.sequences import Tokens, concatenate_ranges, get_common_prefix_length

# Attention costs more in wide rows, and copying contexts costs more in narrow ones.
MIN_ROW_WIDTH = 16
# As a fraction of the token budget. It is about the cost of reading the weights for one more batch.
_MAX_PADDING_FRACTION = 0.05


@dataclass(frozen=True)
class Batch:
    """Rows of tokens, and where each sequence lies in them. A *slot* indexes the flattened rows.

    Cached tokens have slots too, which come after those of the rows.

    Attributes:
        ranks: Each slot's index in a depth-first traversal of the tree.
        positions: Each token's position in its own sequence.
        paths: The slots of every distinct sequence, one sequence after the other.
        lengths: The length of each distinct sequence.
        members: Which of the caller's sequences are in this batch.
        distinct: For each member, its distinct sequence; repeats share one.
        persistent_mask: For each token, which of the runner's persistent edits apply to it.
    """

    packed: bool
    tokens: Int[np.ndarray, "row column"]
    positions: Int[np.ndarray, "row column"]
    ranks: Int[np.ndarray, "slot"]
    paths: Int[np.ndarray, "step"]
    lengths: Int[np.ndarray, "distinct"]
    members: Int[np.ndarray, "member"]
    distinct: Int[np.ndarray, "member"]
    persistent_mask: Bool[np.ndarray, "row column edit"] | None = None

    def get_slots(
        self, distinct: Int[np.ndarray, "span"], start: Int[np.ndarray, "span"], stop: Int[np.ndarray, "span"]
    ) -> Int[np.ndarray, "step"]:
        """Return the slots of positions `start` to `stop` of the sequences `distinct`, concatenated over spans."""
        path_starts = np.cumsum(self.lengths) - self.lengths
        return self.paths[concatenate_ranges(path_starts[distinct] + start, stop - start)]

    @cached_property
    def reach(self) -> Int[np.ndarray, "slot"]:
        """Each slot's last descendant's rank. A token's descendants have the ranks from its own up to this one."""
        reach = self.ranks.copy()
        last_ranks = self.ranks[self.paths[np.cumsum(self.lengths) - 1]]
        np.maximum.at(reach, self.paths, np.repeat(last_ranks, self.lengths))
        return reach

    @cached_property
    def keys(self) -> Int[np.ndarray, "row key"]:
        """The slots that each row of a packed batch attends to, padded with -1."""
        ranks, reach = self.ranks.astype(np.int32), self.reach.astype(np.int32)
        row_ranks = ranks[: self.tokens.size].reshape(self.tokens.shape)
        rows, slots = np.divmod(np.flatnonzero((ranks <= row_ranks[:, -1:]) & (row_ranks[:, :1] <= reach)), len(ranks))
        counts = np.bincount(rows)
        keys = np.full((len(row_ranks), counts.max()), -1)
        keys[rows, concatenate_ranges(np.zeros_like(counts), counts)] = slots
        return keys


def pack_batches(
    sequences: Sequence[Tokens],
    budget: int,
    *,
    max_packed_length: float = 0,
    max_padded_length: float = math.inf,
    cached: Sequence[int] | None = None,
) -> Iterator[Batch]:
    """Yield batches that compute about `budget` tokens each, and together contain each of `sequences` once.

    Args:
        max_packed_length: Sequences up to this long are packed; longer ones get a row each.
        max_padded_length: Sequences longer than this are batched only with others of their own length.
        cached: For each sequence, how many leading tokens a packed batch need not compute.
    """
    indices_by_sequence: dict[Tokens, list[int]] = defaultdict(list)
    for index, sequence in enumerate(sequences):
        indices_by_sequence[sequence].append(index)
    sorted_sequences = sorted(indices_by_sequence)

    packable = [s for s in sorted_sequences if len(s) <= max_packed_length]
    cached_lengths = [0 if cached is None else cached[indices_by_sequence[s][0]] for s in packable]
    shared_lengths = list(map(get_common_prefix_length, [(), *packable], packable, strict=False))
    for tree in _split_packed(packable, shared_lengths, cached_lengths, budget):
        yield _build_batch(packable[tree], indices_by_sequence, (shared_lengths[tree], cached_lengths[tree]))
    for rows in _split_padded([s for s in sorted_sequences if len(s) > max_packed_length], budget, max_padded_length):
        yield _build_batch(rows, indices_by_sequence, None)


def _split_packed(
    sorted_sequences: list[Tokens], shared_lengths: list[int], cached: list[int], budget: int
) -> Iterator[slice]:
    shared_lengths = [max(n_shared - n_cached, 0) for n_shared, n_cached in zip(shared_lengths, cached, strict=True)]
    new_counts = [
        len(sequence) - n_cached - n_reused
        for sequence, n_cached, n_reused in zip(sorted_sequences, cached, shared_lengths, strict=True)
    ]
    # Balance the batch sizes, since a last batch of a few tokens would still have to read all the weights.
    target_size = sum(new_counts) / max(math.ceil(sum(new_counts) / budget - 0.25), 1)
    start = size = 0
    for index, (n_new, n_reused) in enumerate(zip(new_counts, shared_lengths, strict=True)):
        # A new batch computes the shared prefix again, so prefer to split at a short prefix.
        if size >= target_size + min(4 * n_reused, budget):
            yield slice(start, index)
            start, size = index, n_reused
        size += n_new
    if sorted_sequences:
        yield slice(start, None)


def _split_padded(sequences: list[Tokens], budget: int, pad_up_to: float) -> Iterator[list[Tokens]]:
    rows: list[Tokens] = []
    n_tokens = 0
    for sequence in sorted(sequences, key=len):
        length = len(sequence)
        exceeds_padding = len(rows) * length - n_tokens > _MAX_PADDING_FRACTION * budget
        if rows and ((len(rows) + 1) * length > budget or exceeds_padding or length > max(pad_up_to, len(rows[-1]))):
            yield rows
            rows = []
            n_tokens = 0
        rows.append(sequence)
        n_tokens += length
    if rows:
        yield rows


def _build_batch(
    sequences: list[Tokens], indices_by_sequence: dict[Tokens, list[int]], tree: tuple[list[int], list[int]] | None
) -> Batch:
    """Build a packed batch or, if `tree` is None, a padded one.

    `tree` has each sequence's common prefix length with its predecessor, and each sequence's cached length.
    """
    lengths = np.array(list(map(len, sequences)))
    max_length = int(lengths.max())
    steps = concatenate_ranges(np.zeros_like(lengths), lengths)
    if tree is None:
        shape = len(sequences), max_length
        paths = concatenate_ranges(np.arange(len(sequences)) * max_length, lengths)
        ranks = np.arange(math.prod(shape))
    else:
        shared_lengths, cached = map(np.array, tree)
        nodes = _compute_tree_paths(lengths, shared_lengths)
        is_computed = np.bincount(nodes, steps >= np.repeat(cached, lengths)) > 0
        computed = np.flatnonzero(is_computed)
        width = max(MIN_ROW_WIDTH, max_length // 2)
        n_rows = math.ceil(len(computed) / width)
        shape = n_rows, math.ceil(len(computed) / n_rows)
        padding = len(is_computed) + np.arange(math.prod(shape) - len(computed))
        ranks = np.concatenate([computed, padding, np.flatnonzero(~is_computed)])
        paths = np.argsort(ranks, kind="stable")[nodes]

    def scatter_to_rows(values: ArrayLike, padding: int) -> Int[np.ndarray, "row column"]:
        by_slot = np.full(len(ranks), padding)
        by_slot[paths] = values
        return by_slot[: math.prod(shape)].reshape(shape)

    member_groups = [indices_by_sequence[sequence] for sequence in sequences]
    return Batch(
        packed=tree is not None,
        # The padding token is arbitrary, since no token attends to it.
        tokens=scatter_to_rows(np.fromiter(chain.from_iterable(sequences), np.int64), sequences[0][0]),
        positions=scatter_to_rows(steps, 0),
        ranks=ranks,
        paths=paths,
        lengths=lengths,
        members=np.array([*members for members in member_groups]),
        distinct=np.repeat(np.arange(len(sequences)), [len(indices) for indices in member_groups]),
    )


def _compute_tree_paths(
    lengths: Int[np.ndarray, "sequence"], shared_lengths: Int[np.ndarray, "sequence"]
) -> Int[np.ndarray, "step"]:
    """Return each token's node index, in depth-first order. A shared token has its node in the previous sequence."""
    columns = np.arange(lengths.max())
    is_token = columns < lengths[:, None]
    is_new = is_token & (columns >= np.append(0, shared_lengths[1:])[:, None])
    return np.asarray(np.maximum.accumulate(is_new * is_new.cumsum().reshape(is_new.shape))[is_token] - 1)
