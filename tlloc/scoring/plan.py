"""The scoring plan: which tokens make up the score of a sentence or a prompt, and how."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from tlloc.core.errors import InputError, NotApplicableError, format_excerpt
from tlloc.core.sequences import Tokens, get_common_prefix_length
from tlloc.engine import NextToken, Span
from tlloc.scoring.answers import append_answers, join_answers
from tlloc.scoring.metrics import DIFFERENCE, KL, Metric
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.texts import TokenizedTexts
from tlloc.stimuli.answers import Member
from tlloc.stimuli.pairs import Stimuli


@dataclass(frozen=True)
class ScoringPlan:
    """A sentence is one scored *sequence*, and a prompt is one with each of its answers, or one for them all.

    Attributes:
        texts: The text of each sequence.
        weights: A text's score is the weighted sum of its sequences' totals, unless there is a `metric`.
        metric: Compares the summed probability of a text's sequences of weight 1 with that of those of weight -1.
        relative: With `next_token`, as for `ScoredSpans`.
        checks_greedy: Whether there are only right answers, so that a text is correct if greedy decoding gives one.
    """

    sequences: list[Span]
    texts: Int[np.ndarray, "sequence"]
    weights: Float[np.ndarray, "sequence"]
    relative: bool = False
    next_token: NextToken | None = None
    metric: Metric | None = None
    checks_greedy: bool = False

    @classmethod
    def from_texts(cls, texts: TokenizedTexts, metric: Metric, differences_only: bool = False) -> ScoringPlan:
        groups = texts.source.answer_groups
        if not metric.uses_answers:
            return _plan_next_token(texts, _make_distribution_metric(texts.stimuli, metric))
        if not groups:
            return _plan_sentences(texts, differences_only)
        has_sets = any(isinstance(answer, tuple) for group in groups for answer in group)
        if metric.name == DIFFERENCE and texts.source.has_wrong_answers and not has_sets:
            return _plan_two_answers(texts)
        return _plan_answer_sets(texts, metric)

    @property
    def answer_lengths(self) -> Int[np.ndarray, "text"] | None:
        """The number of tokens in each text's answer, if it has just one."""
        is_single = self.checks_greedy and self.metric is None
        return np.array([sequence.stop - sequence.start for sequence in self.sequences]) if is_single else None

    def compute_scores(self, totals: Float[np.ndarray, "sequence"]) -> Float[np.ndarray, "text"]:
        if self.metric is None:
            return np.bincount(self.texts, totals * self.weights)
        return self._compare_totals(torch.from_numpy(totals)).numpy()

    def compute_slopes(self, totals: Callable[[], Float[np.ndarray, "sequence"]]) -> Float[np.ndarray, "sequence"]:
        """Return the derivative of the scores with respect to `totals()`, which only a nonlinear score evaluates."""
        if self.metric is None:
            return self.weights
        return np.asarray(
            torch.func.grad(lambda values: self._compare_totals(values).sum())(torch.from_numpy(totals()))
        )

    def _compare_totals(self, totals: Float[Tensor, "sequence"]) -> Float[Tensor, "text"]:
        assert self.metric
        # The start indices of each text's right answers and of its wrong ones.
        starts = np.flatnonzero((np.diff(self.weights, prepend=0) != 0) | (np.diff(self.texts, prepend=0) != 0))
        groups = totals.tensor_split(starts[1:].tolist())
        sums = nn.utils.rnn.pad_sequence(list(groups), batch_first=True, padding_value=-math.inf).logsumexp(dim=1)
        scores: Tensor = sums if self.checks_greedy else self.metric.compare_answers(sums[0::2], sums[1::2])
        return scores


def make_sentence_span(context: ModelContext, tokens: Tokens) -> Span:
    """Return the span of `tokens` that makes up a sentence's score."""
    if context.info.masked:
        return Span(tokens, len(context.tokenizer.before), len(tokens) - len(context.tokenizer.after))
    return Span(tokens, 1, len(tokens))


def make_scored_spans(context: ModelContext, sequences: Sequence[Span]) -> tuple[list[Span], Int[np.ndarray, "span"]]:
    """Return the spans that score `sequences`, and each span's sequence. A masked model needs one span per token."""
    if not context.info.masked:
        return list(sequences), np.arange(len(sequences))
    get_word = context.tokenizer.get_word_range
    spans = [
        Span(s.tokens, position, position + 1, get_word(s.tokens, position).stop - position)
        for s in sequences
        for position in range(s.start, s.stop)
    ]
    return spans, np.repeat(np.arange(len(sequences)), [s.stop - s.start for s in sequences])


def get_first_scored_position(first: Tokens, second: Tokens) -> int:
    """Return the first position to score for the difference of `first` and `second`, whose common prefix cancels."""
    return max(1, min(get_common_prefix_length(first, second), len(first) - 1, len(second) - 1))


def _plan_sentences(texts: TokenizedTexts, differences_only: bool) -> ScoringPlan:
    """Plan a sequence for each run of scored tokens."""
    context = texts.context
    is_scored = texts.scored_mask
    is_mean = context.protocol.sentence_score == "mean"
    if differences_only and not (is_mean or context.info.masked or context.has_positional_hooks):
        is_scored = is_scored & (texts.positions >= texts.find_shared_score_prefixes()[texts.text_indices])
    sequences, text_indices = texts.find_runs(is_scored)
    token_counts = np.add.reduceat(is_scored, texts.offsets, dtype=int)
    return ScoringPlan(
        sequences, text_indices, 1 / token_counts[text_indices] if is_mean else np.ones(len(text_indices))
    )


def _plan_two_answers(texts: TokenizedTexts) -> ScoringPlan:
    tokenizer = texts.context.tokenizer
    answered = append_answers(texts)
    sequences = []
    relative = True
    for text, pair in enumerate(zip(answered[0::2], answered[1::2], strict=True)):
        right, wrong = bare = [tokens[: len(tokens) - len(tokenizer.after_answer)] for tokens in pair]
        if right == wrong and not _has_equal_answers(texts, text):
            raise _make_overlap_error(texts, text)
        # A masked model hides a word's later pieces, so even pieces that the answers share may score differently.
        start = min(tokenizer.get_word_range(tokens, get_first_scored_position(right, wrong)).start for tokens in pair)
        sequences += [Span(tokens, start, len(bare_tokens)) for tokens, bare_tokens in zip(pair, bare, strict=True)]
        relative &= right[:-1] == wrong[:-1]
    return ScoringPlan(sequences, np.arange(len(sequences)) // 2, np.tile([1.0, -1.0], len(texts.tokens)), relative)


def _plan_answer_sets(texts: TokenizedTexts, metric: Metric) -> ScoringPlan:
    """Plan scores of answer sets. Each member follows the prompt's tokens, so all are from one distribution."""
    tokenizer = texts.context.tokenizer
    after = tokenizer.after_answer
    joined, indices = join_answers(texts)
    distinct = dict.fromkeys(member for answers in joined for answer in answers for member in answer)
    words = [member for member in distinct if isinstance(member, str)]
    tokens_by_member: dict[Member, Tokens] = {member: (member,) for member in distinct if isinstance(member, int)}
    tokens_by_member |= zip(words, tokenizer.encode_answers(words) if words else (), strict=True)
    sets = [[sorted(map(tokens_by_member.__getitem__, answer)) for answer in answers] for answers in joined]
    for index, group in enumerate(sets):
        is_nested = any(second[: len(first)] == first for answer in group for first, second in pairwise(answer))
        all_members = [*answer for answer in group]
        overlaps = len(set(all_members)) < len(all_members) and not _has_equal_answers(texts, indices.index(index))
        if is_nested or () in all_members or overlaps:
            raise _make_overlap_error(texts, indices.index(index))

    has_wrong_answers = texts.source.has_wrong_answers
    if has_wrong_answers and all(len(tokens) == 1 for tokens in tokens_by_member.values()):
        return _plan_next_token(texts, _make_token_set_metric(texts.context, metric, sets, np.array(indices)))
    rows = [
        (Span((*prompt, *member, *after), len(prompt), len(prompt) + len(member)), text, sign)
        for text, (prompt, index) in enumerate(zip(texts.tokens, indices, strict=True))
        for sign, members in zip((1.0, -1.0), sets[index], strict=False)
        for member in members
    ]
    sequences, text_indices, signs = zip(*rows, strict=True)
    tokenizer.check_sequences(
        [texts.strings[text] for text in text_indices], [sequence.tokens for sequence in sequences]
    )
    is_linear = len(sequences) == len(texts.tokens)
    return ScoringPlan(
        list(sequences),
        np.array(text_indices),
        np.array(signs),
        metric=None if is_linear else metric,
        checks_greedy=not has_wrong_answers,
    )


def _make_token_set_metric(
    context: ModelContext, metric: Metric, sets: list[list[list[Tokens]]], set_indices: Int[np.ndarray, "text"]
) -> NextToken:
    vocabulary = np.unique([token for group in sets for members in group for (token,) in members])
    # Each set's tokens, padded with copies of the first, which are masked out.
    width = max(len(members) for group in sets for members in group)
    ids = np.array([[[*members, *members[:1] * (width - len(members))] for members in group] for group in sets])[..., 0]
    padding = np.arange(width) >= np.array([[len(members) for members in group] for group in sets])[..., None]
    uses_logits = metric.name == DIFFERENCE  # in which the normalizer cancels
    columns = np.searchsorted(vocabulary, ids) if uses_logits else ids

    def compare_sets(values: Float[Tensor, "span token"], spans: Int[np.ndarray, "span"]) -> Tensor:
        span_columns, is_padding = (
            context.adapter.to_tensor(array[set_indices[spans]]) for array in (columns, padding)
        )
        by_member = (
            values.gather(1, span_columns.flatten(1)).view(span_columns.shape).masked_fill(is_padding, -math.inf)
        )
        difference: Tensor = metric.compare_answers(*by_member.logsumexp(dim=2).unbind(1))
        return difference

    return NextToken(compare_sets, vocabulary if uses_logits else None)


def _make_distribution_metric(stimuli: Stimuli, metric: Metric) -> NextToken:
    if metric.name != KL:
        return NextToken(
            lambda log_probabilities, spans: metric.call_function(log_probabilities, stimuli, spans % len(stimuli))
        )

    def compute_divergence(edited: Tensor, spans: np.ndarray, intact: Tensor) -> Tensor:
        return F.kl_div(edited, intact, reduction="none", log_target=True).sum(dim=1)

    return NextToken(compute_divergence, compares=True)


def _plan_next_token(texts: TokenizedTexts, next_token: NextToken) -> ScoringPlan:
    """Plan a score of the next token's distribution. An arbitrary token fills the predicted position."""
    tokenizer = texts.context.tokenizer
    after = tokenizer.after_answer
    sequences = [Span((*prompt, prompt[-1], *after), len(prompt), len(prompt) + 1) for prompt in texts.tokens]
    tokenizer.check_sequences(texts.strings, [sequence.tokens for sequence in sequences])
    return ScoringPlan(sequences, np.arange(len(sequences)), np.ones(len(sequences)), next_token=next_token)


def _has_equal_answers(texts: TokenizedTexts, text: int) -> bool:
    """Equal answers are a tie. Different answers that get the same tokens are an error."""
    group = texts.source.answer_groups[text]
    return group[1:] == group[:1]


def _make_overlap_error(texts: TokenizedTexts, text: int) -> InputError:
    return NotApplicableError(
        f"The answers to {format_excerpt(texts.strings[text])} overlap in {texts.context.info}: two become the same "
        "tokens, or one of a set begins with another, and would count twice. Check them with tlloc.tokenize, and "
        "change one."
    )
