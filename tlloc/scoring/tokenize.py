"""Shows how a model's tokenizer sees pairs or texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tlloc.core.model_lock import locks_model
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.core.sequences import Tokens, get_common_prefix_length
from tlloc.models.identity import Model
from tlloc.scoring.answers import append_answers
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pairs import tokenize_stimuli
from tlloc.scoring.pooling import get_pooling_spans
from tlloc.scoring.texts import TokenizedTexts
from tlloc.scoring.tokenization import TextTokenization, Tokenization
from tlloc.stimuli.pairs import Pairs, StimuliLike, as_stimuli
from tlloc.stimuli.positions import Pooling


@locks_model
def tokenize(
    model: Model, pairs: StimuliLike, *, pooling: Pooling | None = None, protocol: Protocol | str = DEFAULT
) -> Any:
    """Report the tokens of each text and answer, and where units are read. Runs no forward pass.

    Returns:
        For `Pairs`, a `Tokenization`, which also says where partners differ; look at it before trusting a contrast on
        new stimuli. For `Texts`, a `TextTokenization`.
    """
    context = ModelContext(model, protocol)
    pooling = context.resolve_pooling(pooling)
    stimuli = as_stimuli(pairs)
    if isinstance(stimuli, Pairs):
        stimuli.check_paired("The token report")
    texts = tokenize_stimuli(context, stimuli)
    spans = get_pooling_spans(texts, pooling)
    answers = _get_answer_tokens(tokenize_stimuli(context, stimuli, as_prompts=True)) if stimuli.answers else []
    pieces = _decode_sequences(context, [*texts.tokens, *answers])
    answer_pieces = pieces[len(spans) :]
    right, wrong = (answer_pieces[0::2], answer_pieces[1::2]) if texts.source.has_wrong_answers else (answer_pieces, ())
    provenance = context.make_provenance(stimuli)
    read_ranges = np.array([(span.start, span.stop) for span in spans])
    unknown_counts = texts.split_sides(texts.count_unknown_tokens()).sum(axis=0)
    if not isinstance(stimuli, Pairs):
        return TextTokenization(
            provenance, pooling, pieces[: len(spans)], tuple(texts.tokens), read_ranges, unknown_counts, right, wrong
        )

    pair_count = len(stimuli)
    partners = list(zip(spans[:pair_count], spans[pair_count:], strict=True))
    return Tokenization(
        provenance,
        pooling,
        good=pieces[:pair_count],
        bad=pieces[pair_count : 2 * pair_count],
        first_difference=np.array(
            [-1 if g.tokens == b.tokens else get_common_prefix_length(g.tokens, b.tokens) for g, b in partners]
        ),
        read_good=read_ranges[:pair_count],
        read_bad=read_ranges[pair_count:],
        differs_where_read=np.array([g.tokens[g.start : g.stop] != b.tokens[b.start : b.stop] for g, b in partners]),
        unknown=unknown_counts,
        right=right,
        wrong=wrong,
    )


def _decode_sequences(context: ModelContext, sequences: Sequence[Tokens]) -> tuple[tuple[str, ...], ...]:
    """Return each token as text. A character of several tokens is at the last of them, and the others are empty."""
    vocabulary = tuple({*tokens for tokens in sequences})
    text_by_token = dict(zip(vocabulary, context.tokenizer.decode_tokens(vocabulary), strict=True))
    partial_tokens = {token for token, text in text_by_token.items() if "\ufffd" in text}

    def decode_sequence(tokens: Tokens) -> tuple[str, ...]:
        if partial_tokens.isdisjoint(tokens):
            return tuple(map(text_by_token.__getitem__, tokens))
        pieces, starts = context.tokenizer.decode_whole_characters(tokens)
        piece_by_stop = dict(zip([*starts[1:], len(tokens)], pieces, strict=True))
        return tuple(piece_by_stop.get(position + 1, "") for position in range(len(tokens)))

    return tuple(map(decode_sequence, sequences))


def _get_answer_tokens(prompts: TokenizedTexts) -> list[Tokens]:
    """Return what each answer adds to its text or good prompt, including any prompt tokens that it changes."""
    answer_count = len(prompts.source.answer_groups[0])
    closing_count = len(prompts.context.tokenizer.after_answer)
    return [
        tokens[get_common_prefix_length(tokens, prompts.tokens[index // answer_count]) : len(tokens) - closing_count]
        for index, tokens in enumerate(append_answers(prompts)[: answer_count * prompts.item_count])
    ]
