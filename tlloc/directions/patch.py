"""Patches each layer's and region's direction in turn, with its controls."""

from dataclasses import replace
from itertools import product

import numpy as np
from jaxtyping import Bool, Float

from tlloc.core.errors import InputError, format_name_list
from tlloc.decoding.decode import read_activations
from tlloc.directions.directions import Directions, get_label_classes
from tlloc.engine import UNTOUCHED, Basis, Edit, make_basis, make_subspace_basis
from tlloc.interventions.patch import check_gap, compute_score_changes
from tlloc.interventions.patching import ARBITRARY, PATCHED_SIDE_BY_DIRECTION, RANDOM, WHOLE, Patching
from tlloc.scoring.alignment import Alignment, check_patchable
from tlloc.scoring.metrics import DIFFERENCE
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import Pairs, Stimuli
from tlloc.stimuli.positions import LAST_TOKEN_SUFFIX, Positions
from tlloc.stimuli.regions import DEFAULT_REGIONS
from tlloc.units.direction import Direction
from tlloc.units.sets import Units

# The arbitrary answers of CausalGym's control task.
_DOG, _GIVE = " dog", " give"


def patch_directions(task: ScoringTask, directions: Directions, direction: str, positions: Positions) -> Patching:
    context = task.context
    side = PATCHED_SIDE_BY_DIRECTION[direction]
    texts = task.texts
    directions.model.check_same_model(context.info)
    positions_by_region: dict[str, Positions] = dict.fromkeys(directions.regions, positions)
    if positions is None and directions.stimuli.regions:
        positions_by_region = {
            name: name + LAST_TOKEN_SUFFIX
            for name in positions_by_region
            if name in (*task.pairs.regions, *DEFAULT_REGIONS)
        }
        if not positions_by_region:
            raise InputError(
                f"These directions are at {format_name_list(directions.regions)}, and the pairs have the regions "
                f"{format_name_list(task.pairs.regions)}. Say where to patch them, as in "
                f"positions='{task.pairs.regions[-1]}:last'."
            )
    else:
        texts.find_editable_items(positions)
    if not (
        positions_by_region := {
            name: selected
            for name, selected in positions_by_region.items()
            if texts.get_nonempty_mask(texts.get_position_mask(selected)).any()
        }
    ):
        raise texts.make_empty_region_error(directions.regions)
    columns = list(map(directions.regions.index, positions_by_region))
    is_covered = np.array(
        [texts.get_nonempty_mask(texts.get_position_mask(selected)) for selected in positions_by_region.values()]
    )
    (intact,) = task.compute_scores()
    alignment = Alignment(task, side)
    check_patchable(
        is_affected := alignment.get_affected_pairs(
            np.any([task.get_step_mask(selected) for selected in positions_by_region.values()], axis=0)
        ),
        positions,
    )
    check_gap(intact)
    is_fitted = directions.is_fitted[:, columns]
    cells = [(layer, columns[index]) for layer, index in np.argwhere(is_fitted).tolist()]

    def compute_changes(
        patched_task: ScoringTask, task_alignment: Alignment, *vector_sets: np.ndarray | None
    ) -> Float[np.ndarray, "kind layer column pair"]:
        def make_cell_basis(vectors: np.ndarray | None, layer: int, column: int) -> Basis:
            location = directions.space, layer
            if vectors is None:
                return make_basis(context.adapter, *location)
            return make_subspace_basis(
                context.adapter, location, vectors[layer, column, :, : context.adapter.get_feature_count(*location)]
            )

        rows, tables = task_alignment.get_source_activations(context.make_grid(directions.space).site_layers)
        rows_by_column = {
            column: np.where(patched_task.get_step_mask(selected), rows, UNTOUCHED)
            for column, selected in zip(columns, positions_by_region.values(), strict=True)
        }
        edits = [
            Edit([make_cell_basis(vectors, *cell)], tables=tables, rows=rows_by_column[cell[1]])
            for vectors, cell in product(vector_sets, cells)
        ]
        values = np.full((len(vector_sets), context.info.n_layers, *is_covered.shape), np.nan)
        values[:, is_fitted] = compute_score_changes(patched_task, edits, side).reshape(
            len(vector_sets), len(cells), -1
        )
        return np.asarray(values * is_covered)

    random_vectors = np.random.default_rng(directions.seed).standard_normal(directions.vectors.shape)
    changes, *control_changes = compute_changes(task, alignment, directions.vectors, random_vectors, None)
    controls = dict(zip((RANDOM, WHOLE), control_changes, strict=True))
    control_vectors = directions.control_vectors if directions.method == "das" else directions.vectors
    has_classes = directions.axis is not None or directions.label in task.pairs.metadata
    if task.pairs.answers and task.metric.name == DIFFERENCE and control_vectors is not None and has_classes:
        control_pairs = assign_arbitrary_answers(
            context, task.pairs, directions.label, directions.stimuli, directions.axis
        )
        control_task = ScoringTask(context, control_pairs)
        (controls[ARBITRARY],) = compute_changes(control_task, Alignment(control_task, side), control_vectors)
    units = Units(directions[layer, directions.regions[column]] for layer, column in cells)
    names = tuple(positions_by_region)
    counts = int((~is_affected).sum()), int(alignment.unequal.sum())
    return Patching(
        intact.provenance,
        units,
        None,
        direction,
        positions,
        names,
        names,
        intact,
        changes,
        is_covered,
        *counts,
        controls,
    )


def assign_arbitrary_answers(
    context: ModelContext, pairs: Pairs, label: str | None, fitted_on: Stimuli, axis: Direction | None
) -> Pairs:
    """Return `pairs` with one arbitrary word as the right answer for each class, by `label` or else by `axis`."""
    if label and label in pairs.metadata:
        positive_class = get_label_classes(fitted_on, label)[-1]
        is_positive: Bool[np.ndarray, "pair"] = np.array(
            [str(value) == str(positive_class) for value in pairs.metadata[label]]
        )
    else:
        good, bad = read_activations(context, pairs, axis, "difference").values
        is_positive = good > bad
    return replace(pairs, answers=tuple((_DOG, _GIVE) if flag else (_GIVE, _DOG) for flag in is_positive))
