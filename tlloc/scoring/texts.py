"""Tokenized texts, and the resolution of positions to token masks."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from tlloc.core.errors import InputError, NotApplicableError, format_excerpt, format_name_list
from tlloc.core.sequences import Tokens, concatenate_ranges
from tlloc.engine import Span
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.scores import ItemScores, TextScores, TokenScores
from tlloc.stimuli.pairs import Stimuli
from tlloc.stimuli.positions import (
    LAST_TOKEN_SUFFIX,
    Positions,
    TokenPositions,
    check_names,
    get_position_names,
    select_positions,
)
from tlloc.stimuli.text_types import TokenIds
from tlloc.stimuli.texts import Texts
from tlloc.units.provenance import Provenance

Mask = Bool[np.ndarray, "token"]

# Sentinel region indices.
BEFORE, AFTER, UNNAMED = -3, -2, -1

TOKENIZER_ADVICE = "Use a model whose tokenizer knows this script; tlloc.tokenize shows what this one makes of it."


class TokenizedTexts:
    """Texts as a model sees them. A flat array has an entry for each token, text after text.

    An *item* is what gets one result. Here it is a text; `TokenizedPairs` has items of two sides.

    Args:
        as_prompts: Leave out the special tokens that end a text, since an answer is to follow.

    Attributes:
        stimuli: The `Texts` or `Pairs` that were given.
        source: All their texts, side after side.
        rendered: Each text as it is tokenized: after any chat template and, for a prompt, without a trailing space.
    """

    side_count: ClassVar[int] = 1

    def __init__(
        self, context: ModelContext, stimuli: Stimuli, *, as_prompts: bool = False, tokens: list[Tokens] | None = None
    ) -> None:
        self.context = context
        self.stimuli = stimuli
        self.source = stimuli if isinstance(stimuli, Texts) else stimuli.to_texts()
        self.strings = self.source.texts
        self.as_prompts = as_prompts
        self.n_before = len(context.tokenizer.before)
        self.n_after = np.zeros(len(self.strings), int)
        if context.tokenizer.after and not as_prompts:
            self.n_after[:] = list(map(context.tokenizer.count_closing_tokens, self.strings))
        if tokens is None:
            self._check_token_ids()
            tokenizer = context.tokenizer
            tokens = (
                tokenizer.encode_prompts(self.rendered, exact=True) if as_prompts else tokenizer.encode(self.rendered)
            )
        self.tokens = tokens
        self.lengths = np.array(list(map(len, self.tokens)))
        self.offsets = np.cumsum(self.lengths) - self.lengths

    @property
    def item_count(self) -> int:
        return len(self.stimuli)

    def get_text_indices(self, items: Int[np.ndarray, "item"]) -> Int[np.ndarray, "text"]:
        """Return the texts of `items`, side after side."""
        return np.concatenate([side * self.item_count + items for side in range(self.side_count)])

    def split_sides(self, by_text: np.ndarray) -> np.ndarray:
        """Reshape the last axis, which has an entry for each text, to side by item."""
        return by_text.reshape(*by_text.shape[:-1], self.side_count, -1)

    def take(self, items: Int[np.ndarray, "item"]) -> Self:
        tokens = [self.tokens[text] for text in self.get_text_indices(items)]
        return type(self)(self.context, self.stimuli[items], as_prompts=self.as_prompts, tokens=tokens)

    @cached_property
    def item_strings(self) -> list[tuple[str, ...]]:
        """The texts of each item."""
        sides = (self.strings[side * self.item_count :][: self.item_count] for side in range(self.side_count))
        return list(zip(*sides, strict=True))

    @cached_property
    def rendered(self) -> list[str]:
        tokenizer = self.context.tokenizer
        strips_space = (self.as_prompts or self.source.answers is not None) and not self.source.exact_answers
        return list(map(tokenizer.render_prompt if strips_space else tokenizer.render_chat, self.strings))

    @cached_property
    def text_indices(self) -> Int[np.ndarray, "token"]:
        return np.repeat(np.arange(len(self.tokens)), self.lengths)

    @cached_property
    def positions(self) -> Int[np.ndarray, "token"]:
        return concatenate_ranges(np.zeros_like(self.lengths), self.lengths)

    @cached_property
    def character_ends(self) -> Int[np.ndarray, "token"]:
        """The character at which each token ends in its text; 0 for a special token."""
        ends: list[int] = []
        lengths = np.array(list(map(len, self.context.tokenizer.encode(self.rendered, ends=ends))))
        return np.array(ends)[concatenate_ranges(np.cumsum(lengths) - lengths, self.lengths)]

    @cached_property
    def scored_mask(self) -> Mask:
        """The tokens whose log-probabilities make up the score of a text without an answer."""
        is_scored = self._get_named_mask("mean") if self.context.info.masked else self.positions > 0
        positions = self.source.score_positions
        if positions is not None:
            is_scored &= self.get_position_mask(positions, "score_positions")
        if len(unscored := np.flatnonzero(~np.logical_or.reduceat(is_scored, self.offsets))):
            text = format_excerpt(self.strings[unscored[0]])
            raise InputError(
                f"{text} is a single token, and this protocol leaves the first token unscored. Lengthen the sentence, "
                "or use the default protocol."
                if positions is None
                else f"score_positions={positions!r} selects no token of {text}, which has {self.lengths[unscored[0]]} "
                "tokens. The first token has no score."
            )
        return is_scored

    def find_shared_score_prefixes(self) -> Int[np.ndarray, "text"]:
        """Return how many leading tokens of each text may go unscored with no change to its item's objective."""
        return np.zeros_like(self.lengths)

    def get_regions(self, named: bool = True) -> tuple[tuple[str, ...], Int[np.ndarray, "token"]]:
        """Return the names of the texts' regions, and each token's index among them."""
        if named and self.source.layouts:
            return self.source.regions, self._named_regions
        return (), self._mark_special_tokens(np.full_like(self.positions, UNNAMED))

    def get_position_mask(self, positions: Positions, argument: str = "positions") -> Mask:
        """Mark the tokens at `positions`. The default is every token but BOS, unless the protocol edits BOS too."""
        if positions is None:
            return self.positions >= self.context.first_edited_position
        indices: TokenPositions
        if isinstance(positions, slice):
            indices = positions
        else:
            indices = tuple(item for item in positions if isinstance(item, int)) if isinstance(positions, tuple) else ()
            for index in indices:
                self._check_position_in_range(index, argument)
        by_length = {length: select_positions(indices, length, length) for length in set(self.lengths.tolist())}
        is_selected = np.concatenate([by_length[length] for length in self.lengths.tolist()])
        for name in get_position_names(positions):
            is_selected |= self._get_named_mask(name)
        return is_selected

    def can_affect_scores(self, mask: Mask) -> bool:
        """Whether an edit at `mask` can change a score. At a causal model's last token, that needs an answer."""
        is_last = self.positions == self.lengths[self.text_indices] - 1
        return self.as_prompts or self.context.info.masked or bool((mask & ~is_last).any())

    def get_last_positions(self, mask: Mask) -> Int[np.ndarray, "text"]:
        """Return each text's last position in `mask`, or -1."""
        return np.maximum.reduceat(np.where(mask, self.positions, -1), self.offsets)

    def find_runs(self, mask: Mask) -> tuple[list[Span], Int[np.ndarray, "run"]]:
        """Return each run of consecutive tokens in `mask`, and its text."""
        is_first = self.positions == 0
        starts = np.flatnonzero(mask & (is_first | ~np.roll(mask, 1)))
        ends = np.flatnonzero(mask & (np.roll(is_first, -1) | ~np.roll(mask, -1)))
        texts = self.text_indices[starts]
        bounds = zip(texts.tolist(), self.positions[starts].tolist(), self.positions[ends].tolist(), strict=True)
        return [Span(self.tokens[text], start, end + 1) for text, start, end in bounds], texts

    def get_nonempty_mask(self, mask: Mask) -> Bool[np.ndarray, "item"]:
        """Mark the items that have a token of `mask` on every side."""
        return np.asarray(self.split_sides(np.logical_or.reduceat(mask, self.offsets)).all(axis=0))

    def find_editable_items(self, positions: Positions) -> Bool[np.ndarray, "item"]:
        """Mark the items that an edit at `positions` applies to: those in which a named region is not empty."""
        check_names(self.stimuli, positions)
        is_editable = (
            self.get_nonempty_mask(self.get_position_mask(positions))
            if get_position_names(positions)
            else np.ones(self.item_count, dtype=bool)
        )
        if not is_editable.any():
            raise self.make_empty_region_error(get_position_names(positions))
        return is_editable

    def make_empty_region_error(self, regions: Sequence[object]) -> InputError:
        scope = "every text" if self.side_count == 1 else "every pair, on one side at least"
        return NotApplicableError(
            f"The region {format_name_list(list(map(repr, regions)))} is empty in {scope}. A token belongs to the "
            "region in which it ends, so a region that lies within a token has none. Choose another."
        )

    def check_meaningful(self) -> None:
        """Raise if more than half of the tokens are unknown to the tokenizer."""
        token_count = (self.lengths - self.n_before - self.n_after).sum()
        if 2 * (unknown_count := self.count_unknown_tokens().sum()) > token_count:
            raise NotApplicableError(
                f"{unknown_count / token_count:.0%} of these tokens are unknown to {self.context.info}. "
                f"{TOKENIZER_ADVICE}"
            )

    def count_unknown_tokens(self) -> Int[np.ndarray, "text"]:
        token = self.context.tokenizer.unknown
        return np.array([0] * len(self.tokens) if token is None else [tokens.count(token) for tokens in self.tokens])

    def make_scores(
        self,
        provenance: Provenance,
        values: Float[np.ndarray, "text"],
        metric: str,
        tokens: TokenScores | None,
        is_greedy: Bool[np.ndarray, "text"] | None,
        answer_lengths: Int[np.ndarray, "text"] | None,
    ) -> ItemScores:
        return TextScores(provenance, values, metric, tokens, is_greedy, answer_lengths)

    @cached_property
    def _named_regions(self) -> Int[np.ndarray, "token"]:
        """Each token's region, which is the one in which its last character lies."""
        assert self.source.layouts
        index_by_name = {name: index for index, name in enumerate(self.source.regions)}
        stride = max(map(len, self.strings)) + 1  # puts all texts on one axis
        boundaries = [
            (text * stride + end, index_by_name.get(name, UNNAMED))
            for text, layout in enumerate(self.source.layouts)
            for name, end in layout
        ]
        ends, regions = np.array(boundaries).T
        return self._mark_special_tokens(
            regions[np.searchsorted(ends, self.text_indices * stride + np.maximum(self.character_ends, 1))]
        )

    def _mark_special_tokens(self, regions: Int[np.ndarray, "token"]) -> Int[np.ndarray, "token"]:
        is_after = self.positions >= (self.lengths - self.n_after)[self.text_indices]
        return np.where(self.positions < self.n_before, BEFORE, np.where(is_after, AFTER, regions))

    def _get_named_mask(self, name: str) -> Mask:
        if name.endswith(LAST_TOKEN_SUFFIX):
            last_positions = self.get_last_positions(self._get_named_mask(name.removesuffix(LAST_TOKEN_SUFFIX)))
            return np.asarray(self.positions == last_positions[self.text_indices])
        is_ordinary = self._mark_special_tokens(np.zeros_like(self.positions)) == 0
        if name == "mean":
            return np.asarray(is_ordinary)
        if name == "last":
            # A left-to-right model has seen the whole text at its very last token, which may be a special one.
            last_positions = self.get_last_positions(is_ordinary) if self.context.info.masked else self.lengths - 1
            return np.asarray(self.positions == last_positions[self.text_indices])
        names, regions = self.get_regions(named=name in self.stimuli.regions)
        # A part of the texts may lack a region that others have.
        return np.asarray(regions == names.index(name)) if name in names else np.zeros_like(is_ordinary)

    def _check_position_in_range(self, position: int, argument: str) -> None:
        if not -(length := self.lengths.min()) <= position < length:
            side = "before the start" if position < 0 else "past the end"
            raise InputError(
                f"{argument}={position} is {side} of {format_excerpt(self.strings[self.lengths.argmin()])}, "
                f"which has {length} tokens, any BOS included. "
                "Choose another; negative ones count from each text's end."
            )

    def _check_token_ids(self) -> None:
        vocabulary_size = self.context.tokenizer.vocabulary_size
        for index, text in enumerate(self.strings):
            if isinstance(text, TokenIds) and max(text.ids) >= vocabulary_size:
                raise InputError(
                    f"texts[{index % self.item_count}] has the token id {max(text.ids)}, which is outside the "
                    f"vocabulary of {self.context.info}: its ids run from 0 to {vocabulary_size - 1}."
                )
