"""One unit's activation and ablation effect in each region, and a head's attention."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from tlloc.engine import read_attention_patterns
from tlloc.inspection.inspection import ByRegion
from tlloc.inspection.responses import Response
from tlloc.interventions.editor import Editor
from tlloc.interventions.intervention import Intervention
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.scoring.texts import TokenizedTexts
from tlloc.stats.intervals import compute_mean_interval
from tlloc.stimuli.pairs import Pairs
from tlloc.units.sets import Units
from tlloc.units.unit import Unit

_MIN_EFFECT = 0.01  # in nats
_RANDOM_TEXT_COUNT = 2
_RANDOM_TOKEN_COUNT = 16


def compute_region_profile(
    texts: TokenizedTexts, units: Units, responses: list[Response], task: ScoringTask | None
) -> ByRegion:
    """Compute activations on `texts`, and effects and attention on `task`. Unpaired sentences have no task."""
    context, stimuli = texts.context, texts.stimuli
    names = tuple(name for name in stimuli.regions if texts.get_position_mask(name).any())
    values = np.concatenate([response.values for response in responses])
    is_first_side = texts.text_indices < len(stimuli.good if isinstance(stimuli, Pairs) else stimuli)
    sides = (is_first_side, ~is_first_side)[: texts.side_count]
    end_masks = [texts.get_position_mask(f"{name}:last") for name in names]
    activations = np.array(
        [[_compute_mean_or_nan(values[end_mask & side]) for side in sides] for end_mask in end_masks]
    )
    if task is None:
        return ByRegion(names, activations, np.full((len(names), 3), np.nan), None)

    zero_ablation = Intervention.from_ablation("zero")
    editors = [Editor(context, [units], replace(zero_ablation, positions=name), None, 0) for name in names]
    intact, *edited = task.compute_scores(
        "Ablating", lambda part: [edit for editor in editors for edit in editor.make_task_edits(part)]
    )
    effects = np.full((len(names), 3), np.nan)
    for row, name, scores in zip(effects, names, edited, strict=True):
        drops = intact.objective - scores.objective
        has_region = task.texts.get_nonempty_mask(task.texts.get_position_mask(name))
        row[0] = _compute_mean_or_nan(drops[has_region])
        if len(distinct := np.intersect1d(np.flatnonzero(has_region), task.stimuli.distinct_indices)) > 1:
            row[1:] = compute_mean_interval(drops[distinct])
    attention = _compute_region_attention(task.texts, names, units[0]) if units[0].site == "head" else None
    return ByRegion(names, activations, effects, attention)


def select_region(regions: ByRegion, site: str) -> str:
    """Return the region with the largest significant effect or, if there is none, with the highest activation.

    An effect on one text is exact. A negative neuron is inactive; other units act with either sign.
    """
    effects, low, high = regions.effects.T
    is_significant = (np.isnan(low) | (low * high > 0)) & (np.abs(effects) > _MIN_EFFECT)
    if is_significant.any():
        return regions.names[int(np.where(is_significant, np.abs(effects), 0).argmax())]
    activity = (regions.activations if site == "neuron" else np.abs(regions.activations)).mean(axis=1)
    return regions.names[int(np.nan_to_num(activity, nan=-np.inf).argmax())]


def _compute_region_attention(
    texts: TokenizedTexts, names: tuple[str, ...], head: Unit
) -> Float[np.ndarray, "region first_and_region"]:
    key_masks = np.array(
        [texts.positions == 0, *(texts.get_position_mask(name) & (texts.positions > 0) for name in names)]
    )
    patterns = read_attention_patterns(texts.context.runner, head, texts.tokens)
    by_token = np.vstack(
        [
            pattern @ text_keys.T
            for pattern, text_keys in zip(patterns, np.split(key_masks, texts.offsets[1:], axis=1), strict=True)
        ]
    )
    return np.array(
        [
            [_compute_mean_or_nan(column) for column in by_token[texts.get_position_mask(f"{name}:last")].T]
            for name in names
        ]
    )


def compute_head_scores(context: ModelContext, head: Unit) -> dict[str, float]:
    """Compute the scores of Olsson et al. (2022), on a sequence of random tokens that is repeated."""
    period = min(_RANDOM_TOKEN_COUNT, (context.adapter.context_length - 2) // 2)
    prefix = context.tokenizer.before
    vocabulary_size = len(context.adapter.model.tokenizer)
    rng = np.random.default_rng(0)
    random_ids = rng.integers(vocabulary_size // 20, vocabulary_size // 2, (_RANDOM_TEXT_COUNT, period)).tolist()
    patterns = np.mean(
        read_attention_patterns(context.runner, head, [(*prefix, *ids, *ids) for ids in random_ids]), axis=0
    )
    query_positions = np.arange(len(prefix) + period + 1, len(patterns))
    distances = {"previous token": 1, "duplicate token": period, "induction": period - 1}
    return {
        kind: float(patterns[query_positions, query_positions - distance].mean())
        for kind, distance in distances.items()
    }


def _compute_mean_or_nan(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else np.nan
