"""The tokenization reports for pairs and for texts."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int
lazy import pandas as pd

from tlloc.core.storage import storable
from tlloc.stimuli.positions import Pooling
from tlloc.units.provenance import Measurement


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Tokenization(Measurement):
    """The tokens of each pair, and what about them could confound a contrast.

    Attributes:
        good: Each good sentence's tokens as text, special ones included. A character that takes several tokens
            appears at the last of them, and the others are empty.
        first_difference: The position of each pair's first differing token; -1 if there is none.
        read_good: The start and stop of the positions at which units are read.
        differs_where_read: Whether the tokens at those positions differ within the pair, so that a
            unit can tell the sentences apart without any context.
        unknown: The number of out-of-vocabulary tokens, such as [UNK], in each pair.
        right: With `wrong`, the tokens of each answer after its good prompt; of a set, those of its first member.
    """

    pooling: Pooling
    good: tuple[tuple[str, ...], ...]
    bad: tuple[tuple[str, ...], ...]
    first_difference: Int[np.ndarray, "pair"]
    read_good: Int[np.ndarray, "pair 2"]
    read_bad: Int[np.ndarray, "pair 2"]
    differs_where_read: Bool[np.ndarray, "pair"]
    unknown: Int[np.ndarray, "pair"] | None = None
    right: tuple[tuple[str, ...], ...] = ()
    wrong: tuple[tuple[str, ...], ...] = ()

    @property
    def identical(self) -> Bool[np.ndarray, "pair"]:
        """Pairs whose two sentences have the same tokens. They tie, and so count as wrong."""
        return self.first_difference < 0

    @property
    def extra_tokens(self) -> Int[np.ndarray, "pair"]:
        """How many more tokens the good sentence has than the bad one."""
        return np.array([len(good) - len(bad) for good, bad in zip(self.good, self.bad, strict=True)])

    @property
    def unequal_length(self) -> Bool[np.ndarray, "pair"]:
        return np.asarray(self.extra_tokens != 0)

    @property
    def duplicate(self) -> Bool[np.ndarray, "pair"]:
        """Pairs that repeat an earlier one."""
        return ~np.isin(np.arange(len(self.pairs)), self._distinct_indices)

    def to_frame(self) -> pd.DataFrame:
        """A row for each pair."""
        sides = {name: getattr(self, name) for name in ("good", "bad", "right", "wrong")}
        return self._make_stimuli_frame(
            **{f"{name}_tokens": list(map("|".join, texts)) for name, texts in sides.items() if texts},
            first_difference=self.first_difference,
            extra_tokens=self.extra_tokens,
            differs_where_read=self.differs_where_read,
            identical=self.identical,
            duplicate=self.duplicate,
            **({} if self.unknown is None else {"unknown": self.unknown}),
        )


@storable
@dataclass(frozen=True, eq=False, repr=False)
class TextTokenization(Measurement):
    """The tokens of each of some `Texts`. A token's index in its text is its position.

    Attributes:
        tokens: Each text's tokens as text, as in `Tokenization.good`.
        ids: Their ids.
        read: The start and stop of the positions at which units are read.
        unknown: How many tokens of each text are the tokenizer's unknown token.
        right: With `wrong`, the tokens of each answer; of a set, those of its first member.
    """

    pooling: Pooling
    tokens: tuple[tuple[str, ...], ...]
    ids: tuple[tuple[int, ...], ...]
    read: Int[np.ndarray, "text 2"]
    unknown: Int[np.ndarray, "text"]
    right: tuple[tuple[str, ...], ...] = ()
    wrong: tuple[tuple[str, ...], ...] = ()

    def to_frame(self) -> pd.DataFrame:
        """A row for each text."""
        columns = {"tokens": self.tokens, "answer_tokens": self.right, "wrong_answer_tokens": self.wrong}
        return self._make_stimuli_frame(
            **{name: list(map("|".join, texts)) for name, texts in columns.items() if texts},
            token_count=list(map(len, self.tokens)),
            unknown=self.unknown,
        )
