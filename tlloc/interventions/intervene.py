"""The steps that ablating, steering and dose curves share, whether a run is cached or not."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any, cast

from tlloc.core.errors import InputError, check_count
from tlloc.core.protocol import DEFAULT
from tlloc.interventions.ablation import Ablation
from tlloc.interventions.damage import DamageMeter, DamageMeterEntry, InterventionPlan, Text, check_text_is_held_out
from tlloc.interventions.editor import resolve_reference
from tlloc.interventions.intervention import Intervention
from tlloc.interventions.random_sets import has_no_matched_control, random_controls
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.scoring.texts import Mask
from tlloc.stimuli.pairs import StimuliLike
from tlloc.stimuli.positions import Position, Positions, check_names
from tlloc.stimuli.text import get_unrelated_text
from tlloc.units.sets import Units, UnitsLike
from tlloc.units.sites import normalize_sites
from tlloc.units.unit import Unit


def resolve_units(context: ModelContext, units: UnitsLike, *, may_be_empty: bool = False, edges: bool = False) -> Units:
    unit_set = Units(units).of_model(context.info)
    context.register_autoencoders(unit_set.autoencoders)
    if not unit_set.kind.has_activations:
        if not edges:
            raise InputError("Edges can only be patched. To cut some, use CachedRun.patch(edges, direction='corrupt').")
        return unit_set
    if not unit_set and not may_be_empty:
        raise InputError("The set of units is empty, so there is nothing to edit. Give at least one unit.")
    return unit_set


def resolve_edit_positions(sets: Iterable[Units], positions: Positions) -> Positions:
    """Return `positions` if they are given, and otherwise the default of the units' kind."""
    if positions is not None:
        if unit := next(
            (unit for units in sets if units.has_positions for unit in units if unit.position is not None), None
        ):
            raise InputError(
                f"{unit} has a position of its own, which positions={positions!r} contradicts. Leave out positions, or "
                "pass units.without_positions()."
            )
        return positions
    defaults = {units.kind.get_default_position(unit) for units in sets for unit in units}
    if len(defaults) > 1:
        raise InputError("These directions belong to different regions. Say where to edit them all, with positions=.")
    return cast(Positions, next(iter(defaults), None))


def check_unit_positions(task: ScoringTask, units: Units, *, is_steering: bool = False) -> None:
    """Raise an error for a unit at a position that a text lacks, in a region that no text has, or edited twice."""
    if not units.has_positions:
        return
    masks: dict[Position | None, Mask] = {None: task.texts.get_position_mask(None)}
    for position, group in units.group_by_position().items():
        if position is not None:
            check_names(task.stimuli, positions := cast(Positions, (position,)))
            masks[position] = task.texts.get_position_mask(positions, f"{group[0]}'s position")
            if not masks[position].any():
                raise task.texts.make_empty_region_error([position])
    check_edited_once(units, is_steering, lambda first, second: (masks[first] & masks[second]).any())


def check_edited_once(units: Units, is_steering: bool, share_token: Callable[[Any, Any], object]) -> None:
    """Raise an error if two positions of `units` can name one token, at which their edits would compound.

    Replacing a coordinate twice is harmless. Steering it twice is not, nor is encoding an SAE's edited input again.
    """
    if units.kind.has_unit_controls and not is_steering:
        return
    groups: dict[object, dict[object, Unit]] = defaultdict(dict)
    for unit in units:
        key = replace(unit, position=None) if units.kind.has_unit_controls else unit.layer
        groups[key].setdefault(unit.position, unit)
    share_token = cache(share_token)
    for group in groups.values():
        for first, second in combinations(group.values(), 2):
            if share_token(first.position, second.position):
                raise InputError(
                    f"{first} and {second} can name the same token, which would be edited twice. Leave out one, or "
                    "write both positions in the same way."
                )


def apply_intervention_defaults(intervention: Intervention, context: ModelContext, units: Units) -> Intervention:
    """Fill in the settings that depend on the protocol and on the units."""
    if intervention.keep_only and units and units.without_positions().grid is None:
        raise InputError("keep_only is for units, not for directions. To test that one suffices, patch it.")
    sites = (
        normalize_sites([*intervention.sites, *(unit.site for unit in units)]) if intervention.sites else units.sites
    )
    if intervention.keep_only and not sites:
        raise InputError("This empty set has no site at which to ablate everything. Name it, as in keep_only='head'.")
    return replace(
        intervention,
        sites=sites if intervention.keep_only else (),
        spares_bos=context.protocol.edited == "after_bos",
        redirected=not units.kind.has_unit_controls or (intervention.fill is None and has_no_matched_control(units)),
    )


def run_intervention(
    task: ScoringTask,
    sets: Sequence[UnitsLike],
    intervention: Intervention,
    controls: int,
    reference: StimuliLike | None,
    seed: int,
    text: Text,
    *,
    sets_without_controls: Sequence[UnitsLike] = (),
) -> list[Ablation]:
    """Return a result for each of `sets`, then for each of `sets_without_controls`, without controls.

    All share one clean pass.
    """
    plans = plan_interventions(
        task, sets, intervention, controls, reference, seed, sets_without_controls=sets_without_controls
    )
    return run_plans(task, plans, text)


def plan_interventions(
    task: ScoringTask,
    sets: Sequence[UnitsLike],
    intervention: Intervention,
    controls: int,
    reference: StimuliLike | None,
    seed: int,
    *,
    sets_without_controls: Sequence[UnitsLike] = (),
) -> list[InterventionPlan]:
    context = task.context
    check_count("controls", controls, 0)
    check_count("seed", seed, 0)
    unit_sets = [
        resolve_units(context, units, may_be_empty=intervention.keep_only) for units in (*sets, *sets_without_controls)
    ]
    intervention = replace(intervention, positions=resolve_edit_positions(unit_sets, intervention.positions))
    # Steering's controls are always matched by layer.
    control_protocol = context.protocol if intervention.fill else DEFAULT

    plans = []
    for index, units in enumerate(unit_sets):
        set_intervention = apply_intervention_defaults(intervention, context, units)
        count = controls if index < len(sets) and units else 0
        control_sets = (units,) * count
        if count and not set_intervention.redirected:
            control_sets = random_controls(units, count, seed=seed, protocol=control_protocol)
        source = resolve_reference(units, set_intervention.fill, reference, task.stimuli)
        if source and reference is None and set_intervention.positions is not None and len(set(source.strings)) == 1:
            raise InputError(
                f"fill={set_intervention.fill!r} at positions={set_intervention.positions!r} would take its values "
                "from the one text that selected the units, and so hardly change that text. Pass other texts as "
                "reference=."
            )
        plans.append(InterventionPlan(units, control_sets, set_intervention, source, seed))
    return plans


def run_plans(task: ScoringTask, plans: Sequence[InterventionPlan], text: Text) -> list[Ablation]:
    """Make the planned edits and score them. All plans must edit the same positions."""
    context = task.context
    passages = get_unrelated_text(text, "reporting")
    intervention = plans[0].intervention
    is_editable = task.texts.find_editable_items(intervention.positions)
    _check_affects_scores(task, intervention.positions)
    for plan in plans:
        check_unit_positions(task, plan.units, is_steering=intervention.fill is None)
        if None not in (groups := plan.units.group_by_position()) and not intervention.keep_only:
            _check_affects_scores(task, cast(Positions, tuple(groups)))
        check_text_is_held_out(plan.units, passages)
    editors = [plan.make_editor(context) for plan in plans]

    scores = task.compute_scores(
        "Ablating" if intervention.fill else "Steering",
        lambda part: [e for editor in editors for e in editor.make_task_edits(part)],
    )
    intact, *edited = (condition_scores.having(is_editable) for condition_scores in scores)
    results = []
    meter = DamageMeter(context, passages, plans)
    for index, plan in enumerate(plans):
        ablated, *control_scores = (edited.pop(0) for _ in range(1 + len(plan.controls)))
        fields = (
            plan.units,
            plan.intervention,
            plan.reference,
            plan.seed,
            intact,
            ablated,
            tuple(control_scores),
            plan.controls,
        )
        results.append(Ablation(intact.provenance, *fields, meter=DamageMeterEntry(meter, index)))
    return results


def _check_affects_scores(task: ScoringTask, positions: Positions) -> None:
    texts = task.texts
    if positions is None:
        return
    if not (mask := texts.get_position_mask(positions)).any():
        raise InputError(
            f"positions={positions!r} selects no token: the longest text has {texts.lengths.max()}, any BOS included."
        )
    if not texts.can_affect_scores(mask):
        raise InputError(
            f"An edit at positions={positions!r} cannot change any score: a token affects only those after it. "
            "Choose earlier positions, or use prompts with answers, whose last token predicts the answer."
        )
