"""Consistency and ablation over phenomena, and how the two relate."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
lazy from scipy.stats import pearsonr

from tlloc.aggregate.breakdown import Breakdown, Evidence, Relation, get_frame_columns
from tlloc.aggregate.inputs import UNNAMED, Categories, Grouping, make_breakdown
from tlloc.controls.consistency import Consistency
from tlloc.core.errors import InputError, NotApplicableError, format_name_list
from tlloc.interventions.ablation import Ablation


def consistency(
    checks: Iterable[Consistency] | Mapping[str, Consistency] | pd.DataFrame, categories: Categories | None = None
) -> Breakdown:
    """Tabulate each phenomenon's consistency, its control and chance (the paper's Figs. 1 and 17).

    Args:
        checks: From `cross_validate`, of any models. Or a table with the columns model, phenomenon,
            consistency and, if known, control and chance, in percent.
    """
    frame = _build_table(checks, Consistency, ["consistency"], categories)
    conditions = ["consistency", "control", "chance"]
    return make_breakdown(
        frame, "Units that every fold selects", "phenomenon", conditions, "selected in every fold (%)"
    )


def ablation(
    effects: Iterable[Ablation] | Mapping[str, Ablation] | pd.DataFrame, categories: Categories | None = None
) -> Breakdown:
    """Tabulate accuracy intact, with random units ablated, and with the phenomenon's own (Figs. 2 and 19).

    Args:
        effects: From `ablate`, of any models. Or a table with the columns model, phenomenon, intact,
            ablated and, if known, random, in percent.
    """
    frame = _build_table(effects, Ablation, ["intact", "ablated"], categories)
    frame["drop"] = frame["intact"] - frame["ablated"]
    notes = []
    if leaked := int(frame["leaked"].sum()) if "leaked" in frame else 0:
        notes.append(f"{leaked:,} of {frame['pairs'].sum():,} tested pairs share a sentence with the selecting ones")
    conditions = ["intact", "random", "ablated"]
    return make_breakdown(
        frame, "Accuracy under ablation", "phenomenon", conditions, "accuracy (%)", notes=tuple(notes)
    )


def compare_settings(results: Mapping[Any, Breakdown], setting: str = "setting") -> Breakdown:
    """Compare the means of one analysis across settings, such as 0.5%, 1% and 5% (Figs. 9 to 14)."""
    if not results or not all(isinstance(result, Breakdown) for result in results.values()):
        raise InputError(
            "compare_settings takes a result of tlloc.aggregate for each setting, as in {'1%': one, '5%': five}."
        )
    first = next(iter(results.values()))
    frames = [result.by_model(complete_only=False).reset_index() for result in results.values()]
    for label, frame in zip(results, frames, strict=True):
        frame.insert(1, setting, str(label))
    conditions = dict.fromkeys(name for result in results.values() for name in result.conditions)
    return make_breakdown(pd.concat(frames), f"{first.title}, by {setting}", setting, list(conditions), first.measure)


def consistency_vs_ablation(checks: Breakdown, effects: Breakdown) -> Relation:
    """Correlate consistency with the ablation drop: Pearson's r over phenomena, averaged over models (Fig. 21)."""
    frames = _extract_column(checks, "consistency", "consistency"), _extract_column(effects, "drop", "drop")
    return _correlate(
        "Consistency against the effect of ablation", frames, "consistency (%)", "drop in accuracy (points)"
    )


def zero_vs_mean(zero: Breakdown, mean: Breakdown) -> Relation:
    """Correlate the drops under `zero` and `mean` ablation: Pearson's r over phenomena (Fig. 19)."""
    frames = _extract_column(zero, "drop", "zero"), _extract_column(mean, "drop", "mean")
    return _correlate("Mean against zero ablation", frames, "drop with zeros (points)", "drop with means (points)")


def _build_table(
    results: Any,
    result_type: type[Consistency] | type[Ablation],
    required: Sequence[str],
    categories: Categories | None,
) -> pd.DataFrame:
    if isinstance(results, pd.DataFrame):
        frame = results.copy()
    else:
        entries = results.items() if isinstance(results, Mapping) else ((None, result) for result in results)
        frame = pd.DataFrame([_build_row(name, result, result_type) for name, result in entries])
    if frame.empty:
        raise NotApplicableError("There are no results to sum up. Give at least one.")
    if missing := [name for name in ("phenomenon", *required) if name not in frame]:
        raise InputError(
            f"The table lacks the columns {format_name_list(missing)}. It has {format_name_list(list(frame))}."
        )
    if "model" not in frame:
        frame.insert(0, "model", UNNAMED)
    if (repeated := frame.duplicated(["model", "phenomenon"])).any():
        raise InputError(
            f"{frame['phenomenon'][repeated].iloc[0]!r} comes twice for one model. Pass a dict by phenomenon."
        )
    if (grouping := Grouping.from_categories(categories)).members:
        frame.insert(2, "category", frame["phenomenon"].map(grouping.get_category))
    return frame


def _build_row(name: str | None, result: object, result_type: type[Consistency] | type[Ablation]) -> dict[str, Any]:
    if not isinstance(result, result_type):
        raise InputError(
            f"Expected {result_type.__name__} results, not {type(result).__name__}. Pass a list or a dict of them."
        )
    return {"model": str(result.model), "phenomenon": name or result.pairs.name, **result.figures()}


def _extract_column(result: Breakdown, column: str, name: str) -> pd.DataFrame:
    if not isinstance(result, Breakdown) or column not in result.columns:
        raise InputError(
            f"Expected a result of tlloc.aggregate with the column {column!r}. Check the order of the arguments."
        )
    return result.to_frame()[["model", "phenomenon", column]].rename(columns={column: name})


def _correlate(title: str, frames: Sequence[pd.DataFrame], x_measure: str, y_measure: str) -> Relation:
    frame = frames[0].merge(frames[1]).dropna().groupby("phenomenon", sort=False).mean(numeric_only=True).reset_index()
    _, x, y = frame.columns
    if len(frame) < 3:
        raise NotApplicableError("A correlation needs at least three phenomena that have both measures.")
    r, p = map(float, pearsonr(frame[x], frame[y])) if min(frame[x].std(), frame[y].std()) > 1e-9 else (None, None)
    test = Evidence(title, "Pearson's r", r, p, len(frame), "phenomena taken as independent")
    return Relation(
        title=title,
        columns=get_frame_columns(frame),
        tests=(test,),
        item="phenomenon",
        x=x,
        y=y,
        x_measure=x_measure,
        y_measure=y_measure,
    )
