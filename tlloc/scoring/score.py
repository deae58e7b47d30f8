"""Scores sentences by their probability."""

from typing import Any

from tlloc.core.errors import InputError
from tlloc.core.model_lock import locks_model
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.models.identity import Model
from tlloc.scoring.metrics import KL, MetricLike
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import StimuliLike


@locks_model
def score(model: Model, pairs: StimuliLike, *, metric: MetricLike = None, protocol: Protocol | str = DEFAULT) -> Any:
    """Compute each sentence's log-probability, and the fraction of pairs in which the good sentence is likelier.

    Where the pairs carry answers, a prompt's score is log p(right answer) - log p(wrong answer),
    and a pair is correct if its good prompt scores above zero. A set's probability is the sum of its members'.

    `Texts` give `TextScores`, with one value for each text.

    Args:
        pairs: `Pairs` or `Texts`; or a string, or a list of strings, chats or lists of token ids.
        metric: "probability_difference" for p(right) - p(wrong). Or a function that gets the next token's
            log-probabilities, text by vocabulary, and gives a differentiable number for each text. It gets some
            of the texts at a time; a second parameter, if it has one, gets their `Pairs` or `Texts`.
            Edits also take "kl".
    """
    return compute_intact_scores(ScoringTask(ModelContext(model, protocol), pairs, metric))


def compute_intact_scores(task: ScoringTask) -> Any:
    if task.metric.name == KL:
        raise InputError(
            "metric='kl' compares an edited model with the intact one. Use it with ablate, steer or patch."
        )
    return task.compute_scores()[0]
