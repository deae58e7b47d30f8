"""The pairing of tokenized texts: partners, and where they differ."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
from jaxtyping import Bool, Float, Int

from tlloc.core.errors import InputError, NotApplicableError, format_excerpt
from tlloc.core.sequences import get_common_prefix_length
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.scores import Scores, TokenScores
from tlloc.scoring.texts import TOKENIZER_ADVICE, Mask, TokenizedTexts
from tlloc.stimuli.answers import Answer
from tlloc.stimuli.covariates import find_differing_spans
from tlloc.stimuli.pairs import Pairs, Stimuli
from tlloc.stimuli.regions import DEFAULT_REGIONS
from tlloc.stimuli.texts import Texts
from tlloc.stimuli.words import is_word_extension
from tlloc.units.provenance import Provenance

# A few pairs may tie, as some of BLiMP's do. With more, a score measures the tokenizer, not the model.
_MAX_TIE_FRACTION = 0.5
_MAX_MERGED_FRACTION = 0.1
_TOLERATED_PAIR_COUNT = 2


class TokenizedPairs(TokenizedTexts):
    """The good texts of some pairs, then the bad ones."""

    side_count: ClassVar[int] = 2
    stimuli: Pairs

    @cached_property
    def partners(self) -> Int[np.ndarray, "text"]:
        return np.roll(np.arange(len(self.tokens)), self.item_count)

    @cached_property
    def shared_prefixes(self) -> Int[np.ndarray, "text"]:
        """The length of each text's common token prefix with its partner."""
        return np.tile(
            list(map(get_common_prefix_length, self.tokens, self.tokens[self.item_count :], strict=False)), 2
        )

    def find_shared_score_prefixes(self) -> Int[np.ndarray, "text"]:
        return np.minimum(self.shared_prefixes, np.minimum(self.lengths, self.lengths[self.partners]) - 1)

    def get_regions(self, named: bool = True) -> tuple[tuple[str, ...], Int[np.ndarray, "token"]]:
        """Return the region names and each token's index: the pairs' regions if any and `named`, else the defaults."""
        return super().get_regions() if named and self.source.layouts else (DEFAULT_REGIONS, self._default_regions)

    def find_differing_words(self) -> tuple[Int[np.ndarray, "text"], Int[np.ndarray, "text"]]:
        """Return the start and the stop position of the first word of each text that its partner lacks.

        A text that ends before any difference has no such word, and both are its end.
        """
        spans = find_differing_spans(Pairs(self.rendered[: self.item_count], self.rendered[self.item_count :]))
        # From the last letter before the word, since the word's first token may begin with the space.
        bounds = [
            (len(text[: span[0]].rstrip()), span[1]) if span else (len(text),) * 2
            for text, span in zip(self.rendered, spans, strict=True)
        ]
        ends = self.character_ends
        starts = np.where(self.positions > 0, np.roll(ends, 1), 0)
        # The parts of a character all end with it, and so does a token that merely begins within the word.
        start, stop = (
            np.add.reduceat((ends > 0) & ((ends <= limit) | (starts < limit)), self.offsets) + self.n_before
            for limit in np.array(bounds)[self.text_indices].T
        )
        return start, stop

    def check_meaningful(self) -> None:
        """Also raise if too many pairs have identical tokens or identical answers."""
        super().check_meaningful()
        pairs, pair_count = self.stimuli, self.item_count
        if not pairs.paired:
            return
        tied = [index for index in range(pair_count) if self.tokens[index] == self.tokens[pair_count + index]]
        merged = [index for index in tied if pairs.good[index].rstrip(" ") != pairs.bad[index].rstrip(" ")]
        if len(merged) > min(
            max(_MAX_MERGED_FRACTION * pair_count, _TOLERATED_PAIR_COUNT), _MAX_TIE_FRACTION * pair_count
        ):
            raise NotApplicableError(
                f"In {len(merged):,} of these {pair_count:,} pairs, good and bad become the same tokens in "
                f"{self.context.info}, as {format_excerpt(pairs.good[merged[0]])} and "
                f"{format_excerpt(pairs.bad[merged[0]])} do. "
                f"{TOKENIZER_ADVICE}"
            )
        max_tie_count = _get_max_tie_count(pair_count)
        _check_answer_ties(pairs.answers or (), max_tie_count, "pairs")
        has_many_ties = len(tied) > max_tie_count and pairs.answers is None
        if has_many_ties or pairs.good == pairs.bad:
            raise NotApplicableError(
                f"In {len(tied):,} of these {pair_count:,} pairs, good and bad are the same sentence, such as "
                f"{format_excerpt(pairs.good[tied[0]])}. Make them differ, or leave those pairs out. For texts without "
                "partners, use tlloc.Texts(texts, answers)."
            )

    def make_scores(
        self,
        provenance: Provenance,
        values: Float[np.ndarray, "text"],
        metric: str,
        tokens: TokenScores | None,
        is_greedy: Bool[np.ndarray, "text"] | None,
        answer_lengths: Int[np.ndarray, "text"] | None,
    ) -> Scores:
        good, bad = self.split_sides(values)
        return Scores(provenance, good, bad, metric, tokens)

    @cached_property
    def _default_regions(self) -> Int[np.ndarray, "token"]:
        pair_count = self.item_count
        bounds = []
        for index, prefix in enumerate(self.shared_prefixes[:pair_count].tolist()):
            good = self.tokens[index]
            bad = self.tokens[pair_count + index]
            suffix = get_common_prefix_length(good[prefix:][::-1], bad[prefix:][::-1])
            # With "pilot" against "pilot" and "s", both words are the difference, and not the "s" alone.
            is_one_empty = good != bad and prefix + suffix == min(len(good), len(bad)) and prefix > self.n_before
            is_extended = is_one_empty and is_word_extension(self.rendered[index], self.rendered[pair_count + index])
            bounds.append((prefix - is_extended, suffix))
        prefix, suffix = np.tile(bounds, (2, 1))[self.text_indices].T
        return self._mark_special_tokens(
            (self.positions >= prefix).astype(int) + (self.positions >= self.lengths[self.text_indices] - suffix)
        )

    def _get_named_mask(self, name: str) -> Mask:
        if name != "after_difference":
            return super()._get_named_mask(name)
        start, stop = self.find_differing_words()
        positions = np.where(start < stop, stop, stop - 1)
        if len(past_end := np.flatnonzero(positions >= self.lengths)):
            raise InputError(
                f"No token follows the differing word in pair {past_end[0] % self.item_count}, "
                f"{format_excerpt(self.strings[past_end[0]])}. End the sentence with punctuation, or use 'difference'."
            )
        return np.asarray(self.positions == positions[self.text_indices])


def check_text_ties(stimuli: Stimuli) -> None:
    """Raise if `stimuli` are `Texts` whose right answer equals the wrong one in most rows, or in all."""
    if isinstance(stimuli, Texts) and stimuli.has_wrong_answers:
        _check_answer_ties(stimuli.answer_groups, min(_get_max_tie_count(len(stimuli)), len(stimuli) - 1), "texts")


def _get_max_tie_count(item_count: int) -> float:
    return max(_MAX_TIE_FRACTION * item_count, _TOLERATED_PAIR_COUNT)


def _check_answer_ties(answers: Sequence[tuple[Answer, ...]], max_tie_count: float, noun: str) -> None:
    if (tie_count := sum(right == wrong for right, wrong in answers)) > max_tie_count:
        raise NotApplicableError(
            f"In {tie_count:,} of these {len(answers):,} {noun}, the right answer equals the wrong one. Make them "
            f"differ, or leave those {noun} out."
        )


def tokenize_stimuli(context: ModelContext, stimuli: Stimuli, *, as_prompts: bool = False) -> TokenizedTexts:
    return (TokenizedPairs if isinstance(stimuli, Pairs) else TokenizedTexts)(context, stimuli, as_prompts=as_prompts)


def require_pairs(texts: TokenizedTexts, purpose: str) -> TokenizedPairs:
    """Return `texts` as `TokenizedPairs`, or raise an error that `purpose` requires pairs."""
    texts.stimuli.check_paired(purpose)
    assert isinstance(texts, TokenizedPairs)
    return texts
