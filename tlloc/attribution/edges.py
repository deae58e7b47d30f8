"""Edge attribution patching: EAP (Syed et al. 2023), and EAP-IG (Hanna et al. 2024).

1. Run the good and the bad prompts, and keep each source's change in output.
2. Take the metric's gradient at each target's input: on the good run, or at embeddings interpolated towards it.
3. An edge's score is the product of the two, summed over positions and averaged over pairs.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Int

from tlloc.attribution.objective import (
    build_objective_spans,
    compute_objective_weights,
    get_objective_signs,
    make_attribution_task,
)
from tlloc.attribution.removals import MAX_RESIDENT_TOKENS
from tlloc.core.errors import InputError
from tlloc.core.progress import make_progress_bar
from tlloc.engine import UNTOUCHED, CoordinateBasis, Edit, get_source_locations, iter_edge_scores, scale_head_outputs
from tlloc.interventions.edges import get_equal_length_mask
from tlloc.localization.ranking import Ranking
from tlloc.models.model_adapter import HookLocation
from tlloc.models.numerics import check_finite, make_accumulator
from tlloc.scoring.alignment import Alignment, check_patchable
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import Stimuli
from tlloc.stimuli.positions import Positions
from tlloc.units.edge_grid import EdgeGrid, EdgeNotes
from tlloc.units.sites import EDGE

_MAIN_NEURON_COUNT = 3


def make_edge_task(context: ModelContext, pairs: Stimuli, settings: Mapping[str, Any]) -> ScoringTask:
    """Make the task, leaving out the pairs whose two prompts differ in length."""
    task = make_attribution_task(context, pairs, settings)
    is_equal_length = get_equal_length_mask(task)
    return task if is_equal_length.all() else task.take(np.flatnonzero(is_equal_length))


def compute_edge_attribution(
    context: ModelContext, pairs: Stimuli, method: str, settings: Mapping[str, Any]
) -> Ranking:
    task = make_edge_task(context, pairs, settings)
    grid = EdgeGrid(context.info, (EDGE,))
    positions = settings.get("positions")
    if method == "patching":
        task.metric.check_has_gradient("Use method='integrated_gradients', or another metric.")
    fractions = [1.0] if method == "patching" else [step / settings["steps"] for step in range(settings["steps"])]
    names = (*task.stimuli.regions, "")
    by_region = make_accumulator(context.adapter, len(names), grid.size)
    by_neuron = make_accumulator(context.adapter, context.info.n_layers, context.info.d_mlp)
    affected_masks = []
    with make_progress_bar("Attributing", 0) as progress:
        for _, part in task.iter_parts(MAX_RESIDENT_TOKENS):
            task.set_progress_total(progress, part, len(fractions))
            alignment = Alignment(part, 0, named=False)
            scored = build_objective_spans(part, positions)
            affected_masks.append(alignment.get_affected_pairs(part.get_step_mask(positions)))
            if not affected_masks[-1].any():
                continue
            edit, regions = _make_interpolation_edit(part, alignment, names, positions)
            for fraction in fractions:
                step_edit = replace(edit, strength=fraction - 1)
                weights = compute_objective_weights(part, step_edit) / get_objective_signs(part)[0]
                for edge_scores in iter_edge_scores(
                    context.runner, scored, weights, step_edit, regions, grid, progress
                ):
                    for total, scores in ((by_region, edge_scores.by_region), (by_neuron, edge_scores.by_neuron)):
                        for row, values in scores.items():
                            total[row] += values.to(total)
    check_patchable(np.concatenate(affected_masks), positions)
    check_finite(context.adapter, by_region, metric=not task.metric.uses_answers)

    values = by_region.sum(0, keepdim=True).cpu().numpy() / (len(task.stimuli) * len(fractions))
    neurons = [
        tuple(scores.topk(_MAIN_NEURON_COUNT).indices.tolist()) if scores.any() else () for scores in by_neuron.abs()
    ]
    notes = EdgeNotes(names, by_region.abs().argmax(0).to(torch.int16).cpu().numpy(), tuple(neurons))
    provenance = context.make_provenance(task.stimuli, len(pairs) - len(task.stimuli))
    return Ranking(provenance, grid.sites, "all", method, values, np.zeros(grid.shape, bool), settings, None, notes)


def _make_interpolation_edit(
    task: ScoringTask, alignment: Alignment, names: tuple[str, ...], positions: Positions
) -> tuple[Edit, Int[np.ndarray, "row"]]:
    """Return the edit that adds good minus bad to the good prompts' embedding, and each table row's region."""
    adapter = task.context.adapter
    steps = np.flatnonzero(alignment.affects_score)
    rows, tables = task.get_features(np.arange(len(task.text_indices)), _get_read_locations(task.context))
    text_regions, region_indices = task.texts.get_regions()
    regions = task.gather_at_steps(
        np.array([*map(names.index, text_regions), -1])[np.maximum(region_indices, -1)], -1
    ) % len(names)
    keys = np.stack(
        [rows[steps], rows[alignment.sources[steps]], np.where(task.get_step_mask(positions), regions, -1)[steps]]
    )
    (good, bad, region), row_of_step = np.unique(keys, axis=1, return_inverse=True)
    with torch.no_grad():
        for (site, layer), table in tables.items():
            sides = [table[adapter.to_tensor(side).to(table.device)] for side in (good, bad)]
            good_output, bad_output = (
                scale_head_outputs(adapter, layer, side).flatten(1) if site == "head" else side for side in sides
            )
            tables[site, layer] = good_output - bad_output
    edit_rows = np.full_like(rows, UNTOUCHED)
    edit_rows[steps] = row_of_step.ravel()
    return Edit([CoordinateBasis(("embed", 0), 1)], tables=tables, scale=1.0, rows=edit_rows), region


def _get_read_locations(context: ModelContext) -> list[HookLocation]:
    locations = get_source_locations(context.adapter)
    for layer in range(context.info.n_layers):
        with suppress(InputError):  # a mixture of experts has no neuron hook
            context.adapter.get_hook_point("neuron", layer)
            locations.append(("neuron", layer))
    return locations
