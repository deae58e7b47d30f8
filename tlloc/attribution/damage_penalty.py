"""Penalizes the units whose removal would raise the loss on unrelated text."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from tlloc.attribution.removals import make_removal_edit, sum_estimated_losses
from tlloc.core.progress import make_progress_bar
from tlloc.engine import UNTOUCHED, ScoredSpans
from tlloc.interventions.damage import make_text_spans
from tlloc.scoring.model_context import ModelContext
from tlloc.stimuli.pairs import Stimuli
from tlloc.stimuli.positions import Positions
from tlloc.units.grid import Grid

# At this weight, on four BLiMP phenomena with gpt2, damage fell by two thirds and the drop hardly at all.
_DAMAGE_WEIGHT = 0.3


def estimate_damage(
    context: ModelContext, grid: Grid, passages: tuple[str, ...], reference: Stimuli | None, positions: Positions = None
) -> Float[np.ndarray, "layer unit"]:
    """Estimate the loss in nats per token on `passages` from removing each unit wherever an ablation would.

    A trained model is near an optimum, where the first-order term is mostly noise. This is the second-order term, with
    squared gradients approximating the curvature.
    """
    spans, _ = make_text_spans(context, passages)
    scored = ScoredSpans(context.runner, spans)
    # Each span has a separate row, so that no two share an edited token, whose gradient would be their sum.
    rows = np.where(scored.positions >= context.first_edited_position, scored.span_indices, UNTOUCHED)
    edit = replace(make_removal_edit(context, grid, reference, positions), rows=rows, strength=0.0)
    with make_progress_bar("Estimating damage", len(spans)) as progress:
        total = sum_estimated_losses(context, grid, scored, np.ones(len(spans)), edit, progress, squared=True) / 2
    return total / sum(span.stop - span.start for span in spans)


def subtract_damage_penalty(
    values: Float[np.ndarray, "layer unit"], damage: Float[np.ndarray, "layer unit"], strength: float
) -> np.ndarray:
    """Subtract the penalty. Effect and damage have different scales, so the top 1% by effect set its weight."""
    top_indices = np.argsort(-values, axis=None, kind="stable")[: max(values.size // 100, 1)]
    median_damage = np.median(damage.flat[top_indices])
    scale = np.median(np.abs(values.flat[top_indices])) / median_damage if median_damage else 0.0
    return np.asarray(values - strength * _DAMAGE_WEIGHT * scale * damage)
