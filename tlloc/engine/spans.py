"""The spans of text that a model reads and predicts, and their indices in a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from tlloc.core.errors import NotApplicableError
from tlloc.core.sequences import Tokens, concatenate_ranges
from tlloc.engine.packing import Batch
from tlloc.engine.runner import Runner


@dataclass(frozen=True, slots=True)
class Span:
    """The positions of a sequence, from `start` up to `stop`, that are read or scored.

    Attributes:
        hidden: When a masked model scores it, how many tokens from `start` on are masked.
    """

    tokens: Tokens
    start: int
    stop: int
    hidden: int = 1


@dataclass(frozen=True)
class NextToken:
    """Scores each span by a function of the whole prediction at its start, and not by its own tokens.

    Attributes:
        function: Takes the log-probabilities, the span indices and, if `compares`, the intact log-probabilities.
        vocabulary: If given, the function gets the logits of these tokens alone.
    """

    function: Callable[..., Float[Tensor, "span"]]
    vocabulary: Int[np.ndarray, "token"] | None = None
    compares: bool = False


class ScoredSpans:
    """Spans to be scored, as flat arrays. A *step* indexes all their tokens, one span after the other.

    A *prediction* indexes the scored tokens in the same way. Its score is that token's log-probability.

    Args:
        spans: Each starts at 1 or later, since nothing predicts the first token. For a masked model, each is
            one token, which is masked in the input and predicted at its own position.
        relative: Return logits, not log-probabilities. Valid only for differences at one position,
            in which the normalizer cancels.
        prompt_lengths: How many tokens of each span precede any appended answer. By default all.
        reports_greedy: After the scores of all predictions, a pass also outputs for each 1 if its target is the
            likeliest token, and otherwise 0.

    Attributes:
        tokens: The input token at each step.
        targets: The token to predict at each step.
        start: With `stop`, the positions of each span that make its predictions.
        reach: How many of a span's tokens can affect its score.
        intact: For a comparing `next_token`, each span's log-probabilities in the clean pass, while needed.
    """

    def __init__(
        self,
        runner: Runner,
        spans: Sequence[Span],
        relative: bool = False,
        next_token: NextToken | None = None,
        prompt_lengths: Int[np.ndarray, "span"] | None = None,
        *,
        reports_greedy: bool = False,
    ) -> None:
        if runner.adapter.is_bidirectional:
            raise NotApplicableError(
                f"{runner.adapter.info} is set to attend to later tokens, so it sees what it is to predict and its "
                "scores mean nothing. It can be localized, but for scores use a left-to-right or a masked model."
            )
        self.relative, self.next_token = relative, next_token
        self.intact: dict[int, Float[Tensor, "vocab"]] = {}
        self.lengths = np.array([len(span.tokens) for span in spans])
        self.prompt_lengths = self.lengths if prompt_lengths is None else prompt_lengths
        self.offsets = np.cumsum(self.lengths) - self.lengths
        self.positions = concatenate_ranges(np.zeros_like(self.lengths), self.lengths)
        text_tokens = np.fromiter(chain.from_iterable(span.tokens for span in spans), np.int64)
        start, stop = np.array([(span.start, span.stop) for span in spans]).T
        if runner.adapter.info.masked:
            mask_id = runner.adapter.model.tokenizer.mask_token_id
            self.inputs = [
                (*s.tokens[: s.start], *[mask_id] * s.hidden, *s.tokens[s.start + s.hidden :]) for s in spans
            ]
            self.tokens = np.fromiter(chain.from_iterable(self.inputs), np.int64)
            self.targets = text_tokens
            self.start = start
            self.stop = stop
            self.reach = self.lengths
        else:
            # The last token is only predicted, so the model need not see it.
            self.inputs = [s.tokens[: s.stop - 1] if runner.can_truncate(len(s.tokens)) else s.tokens for s in spans]
            self.tokens = text_tokens
            self.targets = np.roll(text_tokens, -1)
            self.start, self.stop, self.reach = start - 1, stop - 1, stop - 1
        self.input_lengths = np.array(list(map(len, self.inputs)))
        self.counts = self.stop - self.start
        self.first_predictions = np.cumsum(self.counts) - self.counts
        self.prediction_count = int(self.counts.sum())
        self.reports_greedy = reports_greedy

    @cached_property
    def span_indices(self) -> Int[np.ndarray, "step"]:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def get_input_steps(self, batch: Batch, spans: Int[np.ndarray, "member"]) -> tuple[Int[np.ndarray, "step"], ...]:
        """Return the step and the slot of every token of the members of `batch`, whose span indices are `spans`."""
        lengths = batch.lengths[batch.distinct]
        steps = concatenate_ranges(self.offsets[spans], lengths)
        return steps, batch.get_slots(batch.distinct, np.zeros_like(lengths), lengths)

    def sum_per_span(self, scores: Float[np.ndarray, "... output"]) -> Float[np.ndarray, "... span"]:
        return np.add.reduceat(scores[..., : self.prediction_count], self.first_predictions, axis=-1)

    def get_greedy_flags(self, outputs: Float[np.ndarray, "... output"]) -> Float[np.ndarray, "... prediction"]:
        return outputs[..., self.prediction_count :]
