"""Packs many edited variants of the same sentences into shared batches.

A token and its edit are encoded as one integer, a *symbol*. Packing the symbols shares exactly the valid prefixes: two
sentences share a prefix only if its edits are identical, and all tokens before a sentence's first edited token are
shared with the clean run.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from tlloc.core.sequences import Tokens, concatenate_ranges
from tlloc.engine.edits import UNTOUCHED, Edit, Placement
from tlloc.engine.packing import Batch
from tlloc.engine.runner import Runner
from tlloc.engine.spans import ScoredSpans
from tlloc.models.model_adapter import ModelAdapter


@dataclass(frozen=True)
class EditedBatch:
    """A batch in which member `i` is span `spans[i]` under edit `edits[i]`."""

    batch: Batch
    edits: Int[np.ndarray, "member"]
    spans: Int[np.ndarray, "member"]
    placements: list[Placement]


def map_edited_batches[T](
    runner: Runner,
    process: Callable[[EditedBatch], T],
    scored: ScoredSpans,
    edits: Sequence[Edit],
    progress: tqdm,
    *,
    cached: bool,
    spans: Int[np.ndarray, "span"] | None = None,
    batch_scale: float = 1,
) -> Iterator[T]:
    """Like `Runner.map_batches`, over every span of `scored` under each of `edits` that can change its score.

    Args:
        cached: Whether the clean keys and values are cached, so that unedited prefixes need no pass.
        spans: Run only these spans.
    """
    vocabulary_size = runner.adapter.model.cfg.d_vocab
    span_indices = np.arange(len(scored.inputs)) if spans is None else spans
    lengths = scored.input_lengths[span_indices]
    steps = concatenate_ranges(scored.offsets[span_indices], lengths)
    offsets = np.cumsum(lengths) - lengths
    tokens, positions = scored.tokens[steps], scored.positions[steps]
    sequences: list[Tokens] = []
    variants = []
    for edit_index, edit in enumerate(edits):
        rows = np.where(positions < edit.start, UNTOUCHED, 0) if edit.rows is None else edit.rows[steps]
        tags = np.where(rows == UNTOUCHED, 0, 1 + edit_index + len(edits) * rows)
        symbols = (tokens + vocabulary_size * tags).tolist()
        first_edited = np.minimum.reduceat(np.where(tags > 0, positions, len(scored.tokens)), offsets)
        affected = np.flatnonzero(first_edited < scored.reach[span_indices])
        bounds = zip(offsets[affected].tolist(), (offsets + lengths)[affected].tolist(), strict=True)
        sequences += [tuple(symbols[start:stop]) for start, stop in bounds]
        variants.append(np.stack([np.full_like(affected, edit_index), span_indices[affected], first_edited[affected]]))
    edit_indices, spans, cached_lengths = np.concatenate(variants, axis=1)
    progress.update(len(edits) * len(span_indices) - len(sequences))

    def process_batch(batch: Batch) -> T:
        tags, tokens = np.divmod(batch.tokens, vocabulary_size)
        slots = np.flatnonzero(tags)
        rows, slot_edits = np.divmod(tags.flat[slots] - 1, len(edits))
        batch_edits = np.unique(slot_edits)
        covers_all_slots = len(batch_edits) == 1 and bool(tags.flat[batch.paths[batch.paths < tags.size]].all())
        placements = [
            *edits[index].make_placements(
                runner.adapter, slots[slot_edits == index], rows[slot_edits == index], covers_all_slots
            )
            for index in batch_edits
        ]
        return process(
            EditedBatch(replace(batch, tokens=tokens), edit_indices[batch.members], spans[batch.members], placements)
        )

    batches = runner.map_batches(
        process_batch,
        sequences,
        progress,
        cached=cached_lengths.tolist() if cached else None,
        batch_scale=batch_scale,
        prompt_lengths=scored.prompt_lengths[spans],
    )
    return (result for _, result in batches)


def make_uniform_edited_batch(adapter: ModelAdapter, batch: Batch, edit: Edit) -> EditedBatch:
    """Apply `edit`, which has no `rows`, to the clean `batch`. This needs no repacking."""
    slots = adapter.to_tensor(np.flatnonzero(batch.positions >= edit.start))
    return EditedBatch(batch, np.zeros_like(batch.members), batch.members, [Placement(edit, slots, slots)])
