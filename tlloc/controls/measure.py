"""Measures the properties other than grammar in which good and bad sentences may differ."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tlloc.controls.covariates import Covariates
from tlloc.core.errors import check_choice
from tlloc.core.model_lock import locks_model
from tlloc.core.progress import make_progress_bar
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.engine import ScoredSpans, Span, stream_scores
from tlloc.models.identity import Model
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pairs import TokenizedPairs
from tlloc.scoring.plan import make_scored_spans, make_sentence_span
from tlloc.stimuli.covariates import MEASURED, find_first_differing_words, list_measurable_covariates
from tlloc.stimuli.pairs import Pairs, check_pairs


@locks_model
def covariates(
    model: Model, pairs: Pairs, names: str | Iterable[str] | None = None, *, protocol: Protocol | str = DEFAULT
) -> Covariates:
    """Measure each sentence's "length", "last_token", differing "word", "surprisal" and "word_surprisal".

    The two surprisals share one pass. The differing word is the first word in which a pair differs.

    Args:
        names: The covariates to measure. By default all that apply: unpaired sentences have no differing word.
    """
    context = ModelContext(model, protocol)
    check_pairs(pairs, function="covariates")
    requested = (
        list_measurable_covariates(pairs) if names is None else [names] if isinstance(names, str) else list(names)
    )
    for name in requested:
        check_choice("covariate", name, MEASURED)

    texts = TokenizedPairs(context, pairs)
    tokens = texts.tokens
    scored = {}
    if "surprisal" in requested:
        scored["surprisal"] = [make_sentence_span(context, sequence) for sequence in tokens]
    if "word_surprisal" in requested:
        pairs.check_paired("Finding the differing word")
        start, stop = texts.find_differing_words()
        scored["word_surprisal"] = list(map(Span, tokens, start.clip(min=1).tolist(), stop.tolist(), strict=True))
    values: dict[str, Sequence[Any]] = dict(_compute_surprisals(context, scored))
    values["length"] = (texts.lengths - texts.n_before - texts.n_after).tolist()
    last_tokens = tuple(sequence[-1 - after] for sequence, after in zip(tokens, texts.n_after, strict=True))
    # Include the token id, since different partial UTF-8 sequences decode to the same text.
    values["last_token"] = [
        f"{text} ({token})"
        for text, token in zip(context.tokenizer.decode_tokens(last_tokens), last_tokens, strict=True)
    ]
    if "word" in requested:
        values["word"] = find_first_differing_words(pairs)
    return Covariates(context.make_provenance(pairs), {name: tuple(values[name]) for name in requested})


def _compute_surprisals(context: ModelContext, sequences: dict[str, list[Span]]) -> Iterable[tuple[str, list[float]]]:
    """Compute the surprisals. A sequence with no scored token has a surprisal of zero."""
    all_spans = [sequence for group in sequences.values() for sequence in group]
    nonempty = np.flatnonzero([sequence.start < sequence.stop for sequence in all_spans])
    surprisals = np.zeros(len(all_spans))
    if len(nonempty):
        spans, sequence_indices = make_scored_spans(context, [all_spans[index] for index in nonempty])
        scored = ScoredSpans(context.runner, spans)
        with make_progress_bar("Measuring surprisal", len(spans)) as progress:
            surprisals[nonempty] = -np.bincount(
                sequence_indices, scored.sum_per_span(stream_scores(context.runner, scored, [], progress)[0])
            )
    return zip(sequences, surprisals.reshape(len(sequences), -1).tolist() if sequences else [], strict=True)
