"""Activation patching: puts activations from one side of each pair into the run of the other."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from jaxtyping import Bool, Float, Int

from tlloc.core.errors import InputError, NotApplicableError, check_choice
from tlloc.core.progress import make_progress_bar
from tlloc.engine import UNTOUCHED, Basis, Edit, Rows, combine_edits, group_units_by_basis, make_basis
from tlloc.interventions.edges import EdgePatcher
from tlloc.interventions.intervene import check_unit_positions, resolve_edit_positions, resolve_units
from tlloc.interventions.patching import PATCHED_SIDE_BY_DIRECTION, Patching, has_gap
from tlloc.scoring.alignment import Alignment, check_patchable
from tlloc.scoring.metrics import DIFFERENCE
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pairs import TokenizedPairs
from tlloc.scoring.scores import Scores
from tlloc.scoring.task import ScoringTask
from tlloc.scoring.texts import Mask
from tlloc.stimuli.positions import Position, Positions, get_position_names
from tlloc.stimuli.regions import DEFAULT_REGIONS
from tlloc.units.sets import Units, UnitsLike
from tlloc.units.sites import SITES

_MIN_GAP = 1e-4  # in nats, or for another metric as a share of its size; rounding moves scores by a few percent of this

# The bases that one patch edits, by the position of their units.
_Target = dict[Position | None, list[Basis]]


def patch_task(
    task: ScoringTask,
    units: UnitsLike | None,
    site: str | None,
    by_position: bool,
    by_region: bool | str,
    direction: str,
    positions: Positions,
) -> Patching:
    """See `CachedRun.patch`."""
    check_choice("direction", direction, PATCHED_SIDE_BY_DIRECTION)
    if by_region not in (True, False, "last") or (by_region and by_position):
        raise InputError("by_region is True, False or 'last', and cannot go with by_position.")
    side = PATCHED_SIDE_BY_DIRECTION[direction]
    context = task.context
    unit_set = None if units is None else resolve_units(context, units, edges=True)
    if unit_set is None:
        check_choice("site", site := site or "head", SITES)
        by_position = by_position or site != "head"
    elif site is not None:
        raise InputError("Give units to patch one set, or site to sweep over it, not both.")
    elif unit_set.has_positions and (by_position or by_region):
        raise InputError("These units have positions of their own. To sweep, pass units.without_positions().")
    elif not (by_position or by_region):
        check_unit_positions(task, unit_set)
        positions = resolve_edit_positions([unit_set], positions)

    edges = EdgePatcher(task) if unit_set is not None and not unit_set.kind.has_activations else None
    alignment = edges.alignment if edges else Alignment(task, side)
    step_mask = task.get_step_mask(positions)
    is_included = task.texts.find_editable_items(positions)
    unequal = alignment.unequal
    check_patchable(is_affected := alignment.get_affected_pairs(step_mask), positions)
    (intact,) = task.compute_scores()
    check_gap(intact)
    n_unequal = int((is_included & unequal).sum())
    is_included = is_included & edges.is_equal_length if edges else is_included
    columns = _make_columns(task.paired_texts, positions, by_position, by_region)
    masks = [task.gather_at_steps(column.mask, False) for column in columns] or [step_mask]
    covered = np.array([column.pairs & is_included for column in columns] or [is_included])

    if edges and unit_set is not None:
        if direction == "restore" and unit_set:
            edges.check_positions_connected(masks, positions)
            edges.check_edges_connected(list(unit_set))
        (changes,) = edges.compute_score_changes([list(unit_set)], masks, direction)
    else:
        is_patched, targets = (
            _make_sweep_targets(context, str(site))
            if unit_set is None
            else (np.array(True), [_group_bases(context, unit_set)])
        )
        locations = {basis.location for target in targets for bases in target.values() for basis in bases}
        rows, tables = alignment.get_source_activations(sorted(locations))
        row_sets = [np.where(mask, rows, UNTOUCHED) for mask in masks]

        def make_edit(position: Position | None, bases: list[Basis], rows: Rows) -> Edit:
            if position is not None:
                rows = np.where(task.get_step_mask((position,)), rows, UNTOUCHED)
            return Edit(bases, tables=tables, rows=rows)

        edits = [
            combine_edits([make_edit(*part, row_set) for part in target.items()])
            for target, row_set in product(targets, row_sets)
        ]
        changes = np.full((*is_patched.shape, len(masks), len(task.pairs)), np.nan)
        changes[is_patched] = compute_score_changes(task, edits, side).reshape(len(targets), len(masks), -1)
    names, labels = tuple(column.name for column in columns), tuple(column.label for column in columns)
    counts = int((is_included & ~is_affected).sum()), n_unequal
    return Patching(
        intact.provenance,
        unit_set,
        site,
        direction,
        positions,
        names,
        labels,
        intact,
        changes * covered,
        covered,
        *counts,
        is_last_token_only=by_region == "last",
    )


def compute_score_changes(task: ScoringTask, edits: Sequence[Edit], side: int) -> Float[np.ndarray, "edit pair"]:
    with make_progress_bar("Patching", len(task.scored.inputs) * (1 + len(edits))) as progress:
        values = task.compute_values(edits, progress)
    return values[1:, side] - values[0, side]


def check_gap(intact: Scores) -> None:
    threshold = _MIN_GAP * (1 if intact.metric == DIFFERENCE else np.abs([intact.good, intact.bad]).mean())
    if has_gap(intact) and abs(intact.mean_difference) <= threshold:
        raise NotApplicableError(
            f"The gap between good and bad prompts is too small to normalize by ({intact.mean_difference:.1e}). "
            "Use prompts that the model answers differently, with the good prompt's answer first in each pair."
        )


@dataclass(frozen=True)
class _Column:
    """One position or region of a sweep: its tokens, and the pairs that have any."""

    name: int | str
    label: str
    mask: Mask
    pairs: Bool[np.ndarray, "pair"]


def _group_bases(context: ModelContext, units: Units) -> _Target:
    groups = units.group_by_position().items()
    return {
        position: [basis for _, basis in group_units_by_basis(context.adapter, group)] for position, group in groups
    }


def _make_sweep_targets(context: ModelContext, site: str) -> tuple[Bool[np.ndarray, "layer *head"], list[_Target]]:
    """Return the cells that exist, and a basis for each: one head or, at another site, one whole layer."""
    layers = context.info.get_layers(site)
    is_unit = context.make_grid(site).is_unit
    if site == "head":
        return is_unit, [
            {None: [make_basis(context.adapter, site, layer, [head])]} for layer, head in np.argwhere(is_unit).tolist()
        ]
    return is_unit[:, 0], [{None: [make_basis(context.adapter, site, layer)]} for layer in layers]


def _make_columns(
    texts: TokenizedPairs, positions: Positions, by_position: bool, by_region: bool | str
) -> list[_Column]:
    if not (by_position or by_region):
        return []
    names, regions = texts.get_regions(
        named=not set(get_position_names(positions)) & set(DEFAULT_REGIONS) - set(texts.stimuli.regions)
    )
    is_requested = texts.get_position_mask(slice(None) if positions is None else positions)
    candidates: dict[int | str, Mask]
    if not by_region and isinstance(positions, tuple) and not get_position_names(positions):
        candidates = {position: texts.get_position_mask((position,)) for position in positions}
    elif not by_region and _have_one_layout(texts, regions):
        candidates = {position: texts.positions == position for position in range(texts.lengths[0])}
    else:
        candidates = {name: regions == index for index, name in enumerate(names)}
        if by_region == "last":
            candidates = {
                name: texts.positions == texts.get_last_positions(mask)[texts.text_indices]
                for name, mask in candidates.items()
            }

    def format_label(name: int | str) -> str:
        if isinstance(name, str):
            return name
        token_ids = np.array([tokens[name] for tokens in texts.tokens]).reshape(2, -1)
        first_ids = dict.fromkeys(token_ids[:, 0].tolist())
        pieces = " / ".join(texts.context.tokenizer.decode_tokens((token_id,))[0] for token_id in first_ids)
        return f"{pieces} …" if np.ptp(token_ids, axis=1).any() else pieces

    columns = [
        _Column(name, format_label(name), mask & is_requested, texts.get_nonempty_mask(mask & is_requested))
        for name, mask in candidates.items()
    ]
    return [column for column in columns if column.pairs.any()]


def _have_one_layout(texts: TokenizedPairs, regions: Int[np.ndarray, "token"]) -> bool:
    """Whether all texts have as many tokens, with their regions ending at the same positions."""
    if np.ptp(texts.lengths):
        return False
    boundaries = np.diff(regions.reshape(len(texts.tokens), -1), axis=1) != 0
    return not texts.stimuli.layouts or bool((boundaries == boundaries[0]).all())
