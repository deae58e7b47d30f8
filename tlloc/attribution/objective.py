"""The objective that attribution differentiates: the good score minus the bad one, as a weighted sum of spans."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from tlloc.engine import Edit, ScoredSpans, Trace
from tlloc.scoring.metrics import KL
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import Stimuli
from tlloc.stimuli.positions import Positions


def make_attribution_task(context: ModelContext, pairs: Stimuli, settings: Mapping[str, Any]) -> ScoringTask:
    """Make the task, leaving out the pairs in which an edited region is empty."""
    task = ScoringTask(context, pairs, settings.get("metric"))
    is_editable = task.texts.find_editable_items(settings.get("positions"))
    return task if is_editable.all() else task.take(np.flatnonzero(is_editable))


def get_objective_signs(task: ScoringTask) -> Float[np.ndarray, "side"]:
    """Return each side's sign in the objective. A KL divergence counts as a cost on both sides."""
    side_count = task.texts.side_count
    return np.full(side_count, -1 / side_count) if task.metric.name == KL else np.array([1.0, -1.0])[:side_count]


def build_objective_spans(task: ScoringTask, positions: Positions) -> ScoredSpans:
    if task.metric.name == KL:
        Trace(task.context.runner, task.scored).record(task.context.runner, tqdm(disable=True))
    if task.texts.as_prompts or positions is not None:
        return task.scored
    return ScoringTask(task.context, task.stimuli, task.metric, task.texts, differences_only=True).scored


def compute_objective_weights(task: ScoringTask, edit: Edit) -> Float[np.ndarray, "span"]:
    """Return each span's weight. For a nonlinear metric, this is its slope with `edit` applied."""
    slopes = task.plan.compute_slopes(
        lambda: task.sum_per_sequence(task.run([edit] if edit.strength else [], tqdm(disable=True)))[-1]
    )
    return np.asarray(slopes[task.spans[1]] * get_objective_signs(task)[task.text_indices // len(task.stimuli)])
