"""Resolves `pooling` to the span of each text at which its units are read."""

from numbers import Integral

import numpy as np
from jaxtyping import Int

from tlloc.core.errors import InputError
from tlloc.engine import Span
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pairs import require_pairs, tokenize_stimuli
from tlloc.scoring.texts import TokenizedTexts
from tlloc.stimuli.folds import Fold
from tlloc.stimuli.pairs import Pairs, Stimuli
from tlloc.stimuli.positions import Pooling, check_names, normalize_positions
from tlloc.units.provenance import Provenance


def get_pooling_spans(texts: TokenizedTexts, pooling: Pooling, argument: str = "pooling") -> list[Span]:
    """Return a span for each text. It is empty where the region is. Errors name `argument`.

    A region is read at its last token, and "mean" or a slice as the mean over its tokens.
    """
    positions = normalize_positions(pooling)
    if not isinstance(pooling, Integral | str | slice) or (
        isinstance(pooling, slice) and pooling.step not in (None, 1)
    ):
        raise InputError(f"pooling must be a name, one token position or a slice without a step, not {pooling!r}.")
    check_names(texts.stimuli, positions, argument)
    if pooling == "difference" and not (texts.stimuli.layouts and pooling in texts.stimuli.regions):
        stops = np.maximum(require_pairs(texts, "pooling='difference'").find_differing_words()[1], texts.n_before + 1)
        counts = np.ones_like(texts.lengths)
    else:
        mask = texts.get_position_mask(positions, argument)
        stops = texts.get_last_positions(mask) + 1
        counts = np.add.reduceat(mask, texts.offsets, dtype=int)
        counts = counts if pooling == "mean" or isinstance(pooling, slice) else counts.clip(max=1)
    return list(map(Span, texts.tokens, (stops - counts).tolist(), stops.tolist(), strict=True))


def select_pooled_items(context: ModelContext, stimuli: Stimuli, pooling: Pooling) -> tuple[Provenance, list[Span]]:
    """Return the provenance and the spans of the pairs or texts whose `pooling` span is not empty."""
    texts = tokenize_stimuli(context, stimuli)
    texts.check_meaningful()
    spans = get_pooling_spans(texts, pooling)
    provenance, sides = drop_empty_items(texts, spans, pooling)
    return provenance, [spans[text] for text in np.concatenate(sides).tolist()]


def drop_empty_items(
    texts: TokenizedTexts, spans: list[Span], pooling: Pooling
) -> tuple[Provenance, list[Int[np.ndarray, "text"]]]:
    """Drop the items that have an empty span. Return the provenance of the others, and their texts on each side."""
    stimuli = texts.stimuli
    is_paired = isinstance(stimuli, Pairs) and stimuli.paired
    starts = [0, len(stimuli.good)] if isinstance(stimuli, Pairs) else [0]
    masks = np.split(np.array([span.start < span.stop for span in spans]), starts[1:])
    rows = list(map(np.flatnonzero, [masks[0] & masks[1]] * 2 if is_paired else masks))
    if not all(map(len, rows)):
        raise texts.make_empty_region_error([pooling])
    if dropped_count := len(spans) - sum(map(len, rows)):
        stimuli = stimuli.take(Fold(*rows)) if isinstance(stimuli, Pairs) else stimuli[rows[0]]
    provenance = texts.context.make_provenance(stimuli, dropped_count // 2 if is_paired else dropped_count)
    return provenance, [start + side_rows for start, side_rows in zip(starts, rows, strict=True)]
