"""A model's scores on pairs, and on texts without partners."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int
lazy import pandas as pd

from tlloc.core.errors import NotApplicableError
from tlloc.core.storage import storable
from tlloc.scoring.metrics import DIFFERENCE, KL, PROBABILITY
from tlloc.stats.intervals import Interval, compute_mean_interval, compute_proportion_interval
from tlloc.stimuli.pairs import Stimuli
from tlloc.units.provenance import Measurement, Provenance


@storable(field_names={"first_position": "first", "piece_indices": "numbers"})
@dataclass(frozen=True, eq=False)
class TokenScores:
    """The log-probability of each scored token, text after text. Of pairs, the good texts come first.

    Attributes:
        first_position: The position of a text's first scored token.
        piece_indices: Each token's index in `pieces`.
        positions: Each token's position, if they do not simply follow `first_position`.
    """

    first_position: int
    counts: Int[np.ndarray, "text"]
    pieces: tuple[str, ...]
    piece_indices: Int[np.ndarray, "token"]
    regions: Int[np.ndarray, "token"] | None
    values: Float[np.ndarray, "token"]
    positions: Int[np.ndarray, "token"] | None = None

    def select(self, is_selected: Bool[np.ndarray, "item"], before: Stimuli, after: Stimuli) -> TokenScores:
        """Return the tokens of some items of `before`. They make up `after`, which may have fewer regions."""
        texts = np.tile(is_selected, len(self.counts) // len(is_selected))
        tokens = np.repeat(texts, self.counts)
        regions = None
        if self.regions is not None:
            indices = [after.regions.index(name) if name in after.regions else -1 for name in (*before.regions, "")]
            regions = np.array(indices, np.int16)[self.regions[tokens].clip(min=-1)]
        return replace(
            self,
            counts=self.counts[texts],
            piece_indices=self.piece_indices[tokens],
            regions=regions,
            values=self.values[tokens],
            positions=None if self.positions is None else self.positions[tokens],
        )


class ItemScores(Measurement):
    """The base class of the scores of pairs and of texts. An item is a pair or a text."""

    metric: str
    tokens: TokenScores | None

    @property
    @abstractmethod
    def objective(self) -> Float[np.ndarray, "item"]:
        """The number that attribution estimates the change of, for each item."""

    @property
    @abstractmethod
    def has_accuracy(self) -> bool:
        """Whether the metric defines which items are correct."""

    @property
    @abstractmethod
    def correct(self) -> Bool[np.ndarray, "item"]:
        """Whether each item is correct."""

    @property
    def accuracy(self) -> float:
        """The fraction of items that are correct, from 0 to 1."""
        return float(self.correct.mean())

    @property
    def interval(self) -> Interval:
        """A 95% confidence interval for the accuracy."""
        return compute_proportion_interval(self.correct[self._distinct_indices])

    def token_log_probabilities(self) -> pd.DataFrame:
        """Return a table with a row for each scored token. A token's surprisal is its negated log-probability."""
        if (tokens := self.tokens) is None:
            raise NotApplicableError(
                "Only scores of sentences have a value for each token, and only if they were saved with one. For "
                "prompts, score each prompt and its answer as a sentence."
            )
        texts = np.repeat(np.arange(len(tokens.counts)), tokens.counts)
        frame = self._label_texts(texts)
        frame["position"] = tokens.positions
        if tokens.positions is None:
            frame["position"] = tokens.first_position + frame.groupby(texts).cumcount()
        frame["token"] = np.array(tokens.pieces, dtype=object)[tokens.piece_indices]
        if tokens.regions is not None:
            frame["region"] = np.array([*self.stimuli.regions, ""], dtype=object)[tokens.regions.clip(min=-1)]
        return frame.assign(log_probability=tokens.values)

    def having(self, kept: Bool[np.ndarray, "item"]) -> Self:
        """Return the scores of the pairs or texts that the mask `kept` marks."""
        if kept.all():
            return self
        stimuli = self.stimuli[kept]
        provenance: Provenance = replace(self.provenance, stimuli=stimuli, left_out=int((~kept).sum()))
        tokens = self.tokens and self.tokens.select(kept, self.stimuli, stimuli)
        arrays = {name: value[kept] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, provenance=provenance, tokens=tokens, **arrays)  # type: ignore[call-arg]

    @abstractmethod
    def _label_texts(self, texts: Int[np.ndarray, "row"]) -> pd.DataFrame:
        """Return the columns that identify these texts."""

    def _make_accuracy_error(self, alternative: str) -> NotApplicableError:
        metric = {KL: "metric='kl'", DIFFERENCE: "A text's own log-probability"}.get(self.metric, "A custom metric")
        return NotApplicableError(
            f"{metric} does not define whether a prediction is correct, so there is no accuracy or margin. "
            f"{alternative}"
        )


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Scores(ItemScores):
    """Each sentence's log-probability in nats or, for prompts, the metric: by default, log p(right) - log p(wrong)."""

    good: Float[np.ndarray, "pair"]
    bad: Float[np.ndarray, "pair"]
    metric: str = DIFFERENCE
    tokens: TokenScores | None = None

    @property
    def has_accuracy(self) -> bool:
        """Whether the metric compares a right with a wrong answer. KL divergences and custom metrics do not."""
        return self.metric in (DIFFERENCE, PROBABILITY)

    @property
    def margin(self) -> Float[np.ndarray, "pair"]:
        """By how much each pair is right: the good score minus the bad one or, for prompts, the good prompt's score."""
        if not self.has_accuracy:
            raise self._make_accuracy_error("Use .good and .bad, or the default metric.")
        return self.difference if self.pairs.answers is None else self.good

    @property
    def difference(self) -> Float[np.ndarray, "pair"]:
        """The good score minus the bad one, on prompts too."""
        return self.good - self.bad

    @property
    def objective(self) -> Float[np.ndarray, "pair"]:
        return self.difference

    @property
    def mean_difference(self) -> float:
        return float(self.difference.mean())

    @property
    def difference_interval(self) -> Interval:
        return compute_mean_interval(self.difference[self._distinct_indices])

    @property
    def correct(self) -> Bool[np.ndarray, "pair"]:
        """Whether each pair is correct. A tie counts as wrong."""
        return self.margin > 0

    @property
    def ties(self) -> int:
        return int((self.margin == 0).sum())

    def to_frame(self) -> pd.DataFrame:
        """A row for each pair, with its scores and metadata."""
        accuracy_columns = {"margin": self.margin, "correct": self.correct} if self.has_accuracy else {}
        return self._make_stimuli_frame(good_score=self.good, bad_score=self.bad, **accuracy_columns)

    def _label_texts(self, texts: Int[np.ndarray, "row"]) -> pd.DataFrame:
        sides, pairs = np.divmod(texts, len(self.pairs))
        return pd.DataFrame({"pair": pairs, "side": np.array(["good", "bad"])[sides]})


@storable
@dataclass(frozen=True, eq=False, repr=False)
class TextScores(ItemScores):
    """A score for each of some `Texts`.

    Attributes:
        values: In summed nats: log p(answer | text), log p(right) - log p(wrong) or, without answers, the text's own
            log-probability. With another metric, its value.
        is_greedy: For single answers or sets, whether greedy decoding gives one.
        answer_lengths: For single answers, the number of tokens in each.
    """

    values: Float[np.ndarray, "text"]
    metric: str = DIFFERENCE
    tokens: TokenScores | None = None
    is_greedy: Bool[np.ndarray, "text"] | None = None
    answer_lengths: Int[np.ndarray, "text"] | None = None

    @property
    def objective(self) -> Float[np.ndarray, "text"]:
        return self.values

    @property
    def has_accuracy(self) -> bool:
        """Whether the texts have answers, and the metric is computed from them."""
        return self.metric in (DIFFERENCE, PROBABILITY) and self.stimuli.answers is not None

    @property
    def correct(self) -> Bool[np.ndarray, "text"]:
        """Whether each answer is the greedy continuation or, with a wrong answer, is likelier than that."""
        if not self.has_accuracy:
            raise self._make_accuracy_error("Use .values, or give the texts answers and use the default metric.")
        return self.values > 0 if self.is_greedy is None else self.is_greedy

    @property
    def ties(self) -> int:
        """The number of texts whose right and wrong answers are equally likely. A tie counts as wrong."""
        return int((self.values == 0).sum()) if self.has_accuracy and self.is_greedy is None else 0

    @property
    def loss(self) -> float | None:
        """The mean surprisal of a scored token, in nats. None for differences, sets and other metrics."""
        if self.tokens is not None:
            return -float(self.tokens.values.mean(dtype=np.float64))
        return None if self.answer_lengths is None else -float(self.values.sum() / self.answer_lengths.sum())

    def to_frame(self) -> pd.DataFrame:
        """A row for each text, with its score and metadata."""
        columns: dict[str, object] = {"score": self.values}
        if self.has_accuracy:
            columns["correct"] = self.correct
        if (counts := self.answer_lengths if self.tokens is None else self.tokens.counts) is not None:
            columns["scored_tokens"] = counts
        return self._make_stimuli_frame(**columns)

    def _label_texts(self, texts: Int[np.ndarray, "row"]) -> pd.DataFrame:
        return pd.DataFrame({"text": texts})
