"""Summaries of ablations, dose curves and patches, for display."""

from collections.abc import Sequence

import numpy as np

from tlloc.core.errors import format_name_list
from tlloc.interventions.ablation import Ablation
from tlloc.interventions.dose_response import DoseCurve, get_primary_metric
from tlloc.interventions.patching import Patching
from tlloc.results.formatting import format_count, format_points
from tlloc.results.rendering import MAX_DISPLAY_ROWS, Summary, summarize
from tlloc.scoring.metrics import FUNCTION, KL
from tlloc.scoring.scores import Scores, TextScores
from tlloc.scoring.views import (
    describe_accuracy,
    describe_correctness,
    describe_difference,
    describe_fraction_correct,
    describe_metric,
)
from tlloc.stimuli.positions import describe_positions
from tlloc.stimuli.views import describe_amount
from tlloc.units.views import describe_sites, describe_source


def format_difference_change(effect: Ablation) -> str:
    low, high = effect.difference_drop_interval
    before, after = effect.intact.mean_difference, effect.ablated.mean_difference
    fall = f"a fall of {effect.difference_drop:z.3f}, 95% CI {low:z.3f} to {high:z.3f}"
    return f"{before:z.2f} to {after:z.2f} {describe_metric(effect.intact)[1]}".rstrip() + f"  ({fall})"


def format_ablation_title(effect: Ablation, units: str | None = None) -> str:
    intervention = effect.intervention
    units = units or format_count(len(effect.units), effect.units.kind.noun)
    position_text = describe_positions(intervention.positions) or (
        "" if intervention.spares_bos else ", at every position"
    )
    if effect.units.has_positions:
        position_text = ", each at its own position"
    if intervention.fill is None:
        added = "a vector" if isinstance(intervention.add, tuple) else f"{intervention.add:g}"
        return f"Steering of {units}: times {intervention.scale:g}, plus {added}{position_text}"
    if intervention.keep_only:
        units = f"all {describe_sites(intervention.sites)}" + f" but {units}" * bool(effect.units)
    return f"{intervention.fill.capitalize()} ablation of {units}{position_text}"


def get_leak_warnings(effect: Ablation | Patching) -> list[str]:
    if effect.held_out:
        return []
    noun = "pair" if isinstance(effect.intact, Scores) else "text"
    if len(effect.stimuli) == 1:
        return [f"Not held out: this {noun} selected the units. To see if they generalize, test them on other {noun}s."]
    return [
        f"Not held out: {effect.leaked:,} of these {describe_amount(effect.stimuli)} share a sentence with those that "
        f"selected the units. Use train, test = {noun}s.split()."
    ]


def format_patch_title(patching: Patching) -> str:
    noun = "unit" if patching.units is None else patching.units.kind.noun
    target = describe_sites([str(patching.site)]) if patching.units is None else format_count(len(patching.units), noun)
    direction_text = "good into bad" if patching.direction == "restore" else "bad into good"
    return f"Patching {target}, {direction_text}{describe_positions(patching.positions)}"


def describe_patch_scale(patching: Patching) -> str:
    name, unit = describe_metric(patching.intact)
    if patching.intact.metric == KL:
        return "The KL divergence of the patched prediction from the unpatched one, in nats"
    if not patching.normalized:
        return f"The change in the patched sentence's {name}, in {unit}"
    verb = "restored" if patching.direction == "restore" else "lost"
    gap = f"{patching.intact.mean_difference:.3g} {unit}".rstrip()
    return f"The share {verb} of the good-bad gap in {name}, which is {gap}"


def get_patch_notes(patching: Patching) -> list[str]:
    notes = []
    if _is_edge_patch(patching) and patching.unequal:
        return [f"Edges need prompts of equal token length, so {format_count(patching.unequal, 'pair')} went unused."]
    if patching.unequal:
        notes.append(
            f"In {format_count(patching.unequal, 'pair')} a region has more tokens on one side. Tokens match from its "
            "end, and any extra ones at its start are not patched."
        )
    if max_empty_count := len(patching.pairs) - patching.covered.sum(axis=-1).min():
        notes.append(f"A region is empty in up to {format_count(max_empty_count, 'pair')}, which its value leaves out.")
    if empty_count := int(np.isnan(patching.changes).any(axis=-1).sum()):
        notes.append(f"No direction was fitted, and so no value measured, in {format_count(empty_count, 'cell')}.")
    if patching.axes[-1:] == ("position",) and any(" / " in token for token in patching.tokens):
        notes.append("Where the two texts differ, a position is labelled good token / bad token.")
    return notes


def _is_edge_patch(patching: Patching) -> bool:
    return patching.units is not None and not patching.units.kind.has_activations


def _describe_custom_metric(effect: Ablation, edit_label: str, control_label: str) -> list[tuple[str, str]]:
    intact, ablated, *controls = effect.to_frame().itertuples()
    change = f"{ablated.change:+z.3g}  (95% CI {ablated.change_low:z.3g} to {ablated.change_high:z.3g})"
    means = [("intact", intact), (edit_label, ablated)]
    facts = [(f"your metric, {name}", f"{row.good:z.3g} on good, {row.bad:z.3g} on bad") for name, row in means]
    facts.append(("change on good", change))
    if controls:
        facts.append(
            (f"change on good, {control_label}", format_name_list([f"{row.change:+z.3g}" for row in controls]))
        )
    return [*facts, (describe_difference(effect.intact), format_difference_change(effect))]


def _describe_text_scores(effect: Ablation, edit_label: str, control_label: str) -> list[tuple[str, str]]:
    name, unit = describe_metric(effect.intact)
    frame = effect.to_frame()
    intact, ablated, *controls = frame.itertuples()
    change = f"{ablated.change:+z.3f}"
    if np.isfinite(ablated.change_low):
        change += f"  (95% CI {ablated.change_low:z.3f} to {ablated.change_high:z.3f})"
    facts = [
        (f"mean {name}", f"{intact.score:z.3f} intact, {ablated.score:z.3f} {edit_label}" + f" ({unit})" * bool(unit))
    ]
    facts.append(("change", change))
    if controls:
        facts.append((f"change, {control_label}", format_name_list([f"{row.change:+z.3f}" for row in controls])))
    if "loss" in frame:
        control_text = f", {frame['loss'][2:].mean():.3f} with {control_label}" * bool(controls)
        facts.append(
            ("loss", f"{intact.loss:.3f} intact, {ablated.loss:.3f} {edit_label}{control_text} (nats per token)")
        )
    if effect.intact.has_accuracy:
        for condition, scores in (("intact", effect.intact), (edit_label, effect.ablated)):
            facts.append((f"{describe_correctness(scores)}, {condition}", describe_fraction_correct(scores)))
    return facts


@summarize.register
def _summarize_ablation(effect: Ablation) -> Summary:
    edit_label = "ablated" if effect.intervention.fill else "steered"
    control_label = "random directions" if effect.intervention.redirected else "random units"
    facts = [("from", describe_source(effect))]
    if isinstance(effect.intact, TextScores):
        facts += _describe_text_scores(effect, edit_label, control_label)
    elif effect.intact.has_accuracy:
        facts += [
            ("accuracy, intact", describe_accuracy(effect.intact)),
            (f"accuracy, {edit_label}", describe_accuracy(effect.ablated)),
        ]
        drops = [("drop", format_points(effect.drop, effect.drop_interval))]
        if effect.excess_drop is not None and effect.excess_drop_interval is not None:
            control_accuracies = format_name_list([f"{control.accuracy:.1%}" for control in effect.controls])
            facts.append(
                (f"accuracy, {control_label}", f"{effect.control_accuracy:.1%}  (mean of {control_accuracies})")
            )
            drops.append(("drop beyond random", format_points(effect.excess_drop, effect.excess_drop_interval)))
        facts += [
            *drops,
            ("pairs flipped", f"{len(effect.flipped):,} to wrong, {len(effect.recovered):,} to right"),
            (describe_difference(effect.intact), format_difference_change(effect)),
        ]
    elif effect.intact.metric == FUNCTION:
        facts += _describe_custom_metric(effect, edit_label, control_label)
    else:
        ablated, *controls = effect.to_frame()[1:].itertuples()
        facts.append(
            (
                f"KL divergence, {edit_label}",
                f"{ablated.kl:.3g} nats  (95% CI {ablated.kl_low:.3g} to {ablated.kl_high:.3g})",
            )
        )
        facts += [(f"KL divergence, {control_label}", format_name_list([f"{row.kl:.3g}" for row in controls]))] * bool(
            controls
        )
    damage = effect.known_damage.get("ablated")
    facts.append(
        ("loss on unrelated text", "read .damage to compute it" if damage is None else f"{damage:+z.3f} nats per token")
    )
    return Summary(format_ablation_title(effect), facts, warnings=get_leak_warnings(effect))


@summarize.register
def _summarize_dose_curve(curve: DoseCurve) -> Summary:
    last = curve.effects[-1]
    is_paired = isinstance(last.intact, Scores)
    has_accuracy = is_paired and last.intact.has_accuracy

    def format_cell(scores: Sequence[Scores]) -> str:
        return (
            format(np.mean(list(map(get_primary_metric, scores))), ".1%" if has_accuracy else ".3g") if scores else ""
        )

    columns = {
        "units": [f"{k:,}" for k in curve.ks],
        "top": [format_cell([effect.ablated]) for effect in curve.effects],
        "bottom": [format_cell([effect.ablated]) for effect in curve.bottom_effects],
        "random": [format_cell(effect.controls) for effect in curve.effects],
        describe_difference(last.intact): [
            f"{effect.ablated.mean_difference:z.2f}"
            for effect in curve.effects
            if is_paired and last.intact.metric != KL
        ],
    }
    nonempty_columns = {name: cells for name, cells in columns.items() if any(cells)}
    facts = [("from", describe_source(curve))]
    if has_accuracy:
        facts += [("values", "accuracy"), ("accuracy, intact", describe_accuracy(last.intact))]
    elif not is_paired:
        name, unit = describe_metric(last.intact)
        facts += [("values", f"mean {name}" + f", in {unit}" * bool(unit)), ("intact", format_cell([last.intact]))]
    elif last.intact.metric == FUNCTION:
        facts += [("values", "the mean of your metric on the good prompts"), ("intact", format_cell([last.intact]))]
    else:
        facts.append(("values", "KL divergence, in nats"))
    rows = list(zip(*nonempty_columns.values(), strict=True))
    return Summary(
        format_ablation_title(last, "more and more units"),
        facts,
        list(nonempty_columns),
        rows,
        0,
        get_leak_warnings(last),
    )


@summarize.register
def _summarize_patching(patching: Patching) -> Summary:
    has_interval = len(patching.pairs.distinct_indices) > 1

    def format_interval(low: float | np.ndarray, high: float | np.ndarray) -> list[str]:
        return [f"{low:z.3f} to {high:z.3f}"] if has_interval else []

    frame = patching.to_frame().dropna(subset="value")
    controls = [name for name in ("selectivity", "random_direction", "whole_vector") if name in frame]
    top_rows = frame.iloc[np.argsort(-frame["value"].abs().to_numpy(), kind="stable")[: 2 * MAX_DISPLAY_ROWS]]
    rows = [
        [
            *(f"{row[axis]} {row['token']!r}" if axis == "position" else str(row[axis]) for axis in patching.axes),
            f"{row['value']:z.3f}",
            *format_interval(row["low"], row["high"]),
            *(f"{row[name]:z.3f}" for name in controls),
        ]
        for row in top_rows.to_dict("records")
    ]
    facts = [("from", describe_source(patching)), ("value", describe_patch_scale(patching))]
    if "selectivity" in controls:
        facts.append(("selectivity", "The value, minus what the same method achieves for two arbitrary answers"))
    facts += [("note", note) for note in get_patch_notes(patching)]
    if _is_edge_patch(patching) and patching.normalized and not patching.axes:
        name = "faithfulness" if patching.direction == "restore" else "share lost"
        measures = {
            name: (patching.values, *patching.interval),
            "error (mean distance from the whole model, over the gap)": (patching.error, *patching.error_interval),
        }
        if patching.intact.has_accuracy:
            measures["accuracy"] = patching.accuracy, *patching.accuracy_interval
        rows = [[name, f"{value:z.3f}", *format_interval(low, high)] for name, (value, low, high) in measures.items()]
    warnings = get_leak_warnings(patching)
    if not patching.normalized:
        affected_tokens = (
            "the words that the two share" if patching.model.masked else "tokens after the first difference"
        )
        warnings += [
            f"On sentences a patch changes only the scores of {affected_tokens}, never that of the differing word "
            "itself. To see what chooses that word, use prompts with answers."
        ] * (patching.intact.metric != KL)
    elif has_interval and (gap := patching.intact.difference_interval).low < 0 < gap.high:
        warnings.append("The gap between good and bad prompts cannot be told from zero, so these shares are unstable.")
    if patching.unaffected:
        warnings.append(f"No patch can matter on {format_count(patching.unaffected, 'pair')}, counted as no change.")
    header = [
        *(patching.axes or [""] * (len(rows) > 1)),
        "value",
        *["95% CI"] * has_interval,
        *(name.replace("_", " ") for name in controls),
    ]
    return Summary(format_patch_title(patching), facts, header, rows, max(len(frame) - len(rows), 0), warnings)
