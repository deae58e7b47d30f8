"""One unit's activation at every token of some texts."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from tlloc.core.sequences import Tokens
from tlloc.engine import Basis, Span, read_token_features
from tlloc.inspection.inspection import Example
from tlloc.scoring.model_context import ModelContext

_CORPUS_CHUNK_SIZE = 64  # in texts
_WINDOW_SIZE = 128  # in tokens
_CONTEXT_TOKEN_COUNT = 12


@dataclass(frozen=True)
class Response:
    tokens: Tokens
    vectors: Float[np.ndarray, "position value"]

    @property
    def values(self) -> Float[np.ndarray, "position"]:
        """The unit's activations. For a head or a subspace, these are norms."""
        return np.asarray(np.linalg.norm(self.vectors, axis=1) if self.vectors.shape[1] > 1 else self.vectors[:, 0])

    @property
    def peak(self) -> float:
        return float(self.values[min(1, len(self.tokens) - 1) :].max())

    def pool_span(self, span: Span) -> float:
        return float(self.values[span.start : span.stop].mean()) if span.start < span.stop else np.nan

    def find_read_position(self, span: Span) -> int:
        """Return the most active position of a nonempty `span`. Position 0 is excluded unless it is the only one."""
        start = min(max(span.start, 1), span.stop - 1)
        return start + int(self.values[start : span.stop].argmax())

    def to_example(self, context: ModelContext, label: str, span: Span | None = None) -> Example:
        """Make an example that is pooled over `span` or, without one, has the peak as its pooled value."""
        pieces, starts = context.tokenizer.decode_whole_characters(self.tokens)
        values = np.maximum.reduceat(self.values, starts)
        if span is None:
            return Example(label, tuple(pieces), values, self.peak)
        read_index = bisect_right(starts, self.find_read_position(span)) - 1 if span.start < span.stop else None
        return Example(label, tuple(pieces), values, self.pool_span(span), read_index)


def read_responses(context: ModelContext, basis: Basis, sequences: Sequence[Tokens]) -> list[Response]:
    """Read the unit at every token, in one pass that stops at its layer."""
    rows, tables = read_token_features(context.runner, sequences, [basis])
    by_text = np.split(tables[basis.location].float().cpu().numpy()[rows], np.cumsum(list(map(len, sequences)))[:-1])
    return list(map(Response, sequences, by_text, strict=True))


def find_top_corpus_examples(context: ModelContext, basis: Basis, texts: Iterable[str], n: int) -> tuple[Example, ...]:
    """Return excerpts around the `n` highest peaks. `texts` are streamed in chunks, and split into windows."""
    top_responses: list[Response] = []
    before, after = context.tokenizer.before, context.tokenizer.after
    window_size = min(_WINDOW_SIZE, context.adapter.context_length - len(before) - len(after))
    with tqdm(desc="Reading the corpus", unit=" texts", delay=2, leave=False) as progress:
        for chunk in batched(texts, _CORPUS_CHUNK_SIZE, strict=False):
            encoded = context.tokenizer.encode_answers(chunk)
            windows = {
                (*before, *ids[index : index + window_size], *after)
                for ids in encoded
                for index in range(0, len(ids), window_size)
            }
            new_windows = sorted(windows - {response.tokens for response in top_responses})
            top_responses = heapq.nlargest(
                n,
                [*top_responses, *(read_responses(context, basis, new_windows) if new_windows else ())],
                key=lambda r: r.peak,
            )
            progress.update(len(chunk))

    def make_peak_example(response: Response) -> Example:
        example = response.to_example(context, "corpus")
        index = int(np.flatnonzero(example.values == example.peak)[-1])
        excerpt = slice(max(index - _CONTEXT_TOKEN_COUNT, 0), index + _CONTEXT_TOKEN_COUNT // 2)
        return Example(example.label, example.tokens[excerpt], example.values[excerpt], example.pooled)

    return tuple(map(make_peak_example, top_responses))
