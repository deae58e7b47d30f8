"""Metrics, which reduce a prompt's prediction to one number."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from tlloc.core.errors import InputError, check_choice
from tlloc.stimuli.pairs import Stimuli
from tlloc.stimuli.texts import Texts

DIFFERENCE, PROBABILITY, KL, FUNCTION = "log_probability_difference", "probability_difference", "kl", "function"

# A name; or a function of the next token's log-probabilities (text by vocabulary), with a number for each text.
MetricLike = str | Callable[..., Any] | None


@dataclass(frozen=True)
class Metric:
    name: str = DIFFERENCE
    function: Callable[..., Any] | None = None

    @classmethod
    def resolve(cls, metric: MetricLike | Metric) -> Metric:
        if isinstance(metric, Metric):
            return metric
        if callable(metric):
            return cls(FUNCTION, metric)
        check_choice("metric", name := DIFFERENCE if metric is None else metric, (DIFFERENCE, PROBABILITY, KL))
        return cls(name)

    @property
    def uses_answers(self) -> bool:
        return self.name in (DIFFERENCE, PROBABILITY)

    def check_pairs(self, texts: Texts) -> None:
        if self.name == PROBABILITY and not texts.has_wrong_answers:
            raise InputError(
                "metric='probability_difference' compares a right and a wrong answer to a prompt, and these texts have "
                "none. Give them answers as (right, wrong), or leave metric out."
            )
        if not self.uses_answers and texts.score_positions is not None:
            raise InputError(
                f"score_positions={texts.score_positions!r} selects tokens of a text, but this metric reads the "
                "prediction after its last token. Leave out one of them."
            )

    def check_has_gradient(self, remedy: str) -> None:
        if self.name == KL:
            raise InputError(
                f"metric='kl' is at its minimum on the intact model, so its gradient there is zero. {remedy}"
            )

    def compare_answers(self, right: Any, wrong: Any) -> Any:
        """Compute the metric from the log-probabilities of the right and the wrong answers, as tensors."""
        return right - wrong if self.name == DIFFERENCE else right.exp() - wrong.exp()

    def call_function(self, log_probabilities: Any, stimuli: Stimuli, rows: Int[np.ndarray, "text"]) -> Any:
        """Call the user's `function`. If it takes a second argument, pass it the items of `stimuli` at `rows`."""
        assert self.function
        values = self.function(log_probabilities, *([stimuli[rows]] if _takes_stimuli(self.function) else []))
        shape = getattr(values, "shape", None)
        if not isinstance(values, type(log_probabilities)) or shape != (len(rows),):
            description = f"a {type(values).__name__}" + (f" of shape {tuple(shape)}" if shape is not None else "")
            raise InputError(
                f"The metric gave {description} for {len(rows)} texts. It gets log-probabilities, text by vocabulary, "
                "and must give a tensor with one number for each text, as `lambda p: p[:, 389] - p[:, 318]` does."
            )
        return values.to(log_probabilities)


def _takes_stimuli(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) > 1
