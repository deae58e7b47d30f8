"""Builds the edit that removes every unit at once, from whose gradients each unit's effect is estimated."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from tlloc.engine import UNTOUCHED, Edit, ScoredSpans, iter_first_order_losses, make_grid_bases
from tlloc.interventions.editor import compute_site_mean
from tlloc.models.numerics import check_finite, make_accumulator
from tlloc.scoring.alignment import Alignment, check_patchable
from tlloc.scoring.metrics import KL
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import Stimuli
from tlloc.stimuli.positions import Positions
from tlloc.units.grid import Grid

# per part, if each text's activations or full output distribution are held in memory
MAX_RESIDENT_TOKENS = 4096


def iter_removal_edits(
    task: ScoringTask, grid: Grid, method: str, fill: str, positions: Positions, *, by_position: bool = False
) -> Iterator[tuple[ScoringTask, Edit]]:
    """Yield each part of `task` with the edit of all units whose effect `method` estimates.

    With `by_position`, a mean is taken over all positions, as it is when a unit at a position is ablated.
    """
    if method != "patching":
        edit = make_removal_edit(
            task.context, grid, task.stimuli if fill == "mean" else None, None if by_position else positions
        )
        for _, part in task.iter_parts(MAX_RESIDENT_TOKENS if task.metric.name == KL else None):
            yield (
                part,
                edit
                if positions is None
                else replace(edit, rows=np.where(part.get_step_mask(positions), 0, UNTOUCHED)),
            )
        return

    bases = list(make_grid_bases(task.context.adapter, grid).values())
    affected_masks = []
    for _, part in task.iter_parts(MAX_RESIDENT_TOKENS):
        alignment = Alignment(part, 1)
        mask = part.get_step_mask(positions)
        affected_masks.append(alignment.get_affected_pairs(mask))
        if affected_masks[-1].any():
            rows, tables = alignment.get_source_activations([basis.location for basis in bases])
            yield part, Edit(bases, tables=tables, rows=np.where(mask, rows, UNTOUCHED))
    check_patchable(np.concatenate(affected_masks), positions)


def make_removal_edit(context: ModelContext, grid: Grid, reference: Stimuli | None, positions: Positions) -> Edit:
    """Remove every unit at every position but BOS. A mean fill is taken over `reference` at `positions`."""
    bases = make_grid_bases(context.adapter, grid)
    zero = context.adapter.to_tensor(np.zeros(1), context.adapter.dtype)
    constants = [
        zero if reference is None else compute_site_mean(context, reference, positions, *location) for location in bases
    ]
    return Edit(list(bases.values()), constants, start=len(context.tokenizer.before))


def sum_estimated_losses(
    context: ModelContext,
    grid: Grid,
    scored: ScoredSpans,
    weights: Float[np.ndarray, "span"],
    edit: Edit,
    progress: tqdm,
    *,
    first_basis_index: int = 0,
    squared: bool = False,
    row_groups: Int[np.ndarray, "row"] | None = None,
) -> Float[np.ndarray, "*group layer unit"]:
    """Sum each unit's estimated loss over tokens. `edit` holds the grid's bases from the `first_basis_index` on.

    Args:
        row_groups: For a separate sum over each group of tokens, the group of each value of `edit.rows`.
    """
    group_shape = () if row_groups is None else (row_groups.max() + 1,)
    groups = None if row_groups is None else context.adapter.to_tensor(row_groups)
    total = make_accumulator(context.adapter, *group_shape, *grid.shape)
    for index, losses, rows in iter_first_order_losses(context.runner, scored, weights, edit, progress):
        cells = total[..., *grid.get_cells(*grid.site_layers[first_basis_index + index])]
        losses = (losses**2 if squared else losses).to(total.device)
        if groups is None:
            cells += losses.sum(0)
        else:
            cells.index_add_(0, groups[rows], losses.to(total.dtype))
    check_finite(context.adapter, total, metric=bool(scored.next_token))
    return total.cpu().numpy()
