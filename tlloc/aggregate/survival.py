"""Overlap and consistency under each control, compared with no control."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from tlloc.aggregate.breakdown import Breakdown
from tlloc.aggregate.categories import agreement_overlap
from tlloc.aggregate.inputs import SHARED_PERCENT, Categories, Grouping, Sets, group_sets_by_model, make_breakdown
from tlloc.core.errors import NotApplicableError
from tlloc.localization.overlap import Overlap
from tlloc.units.sets import Units


def overlap_survival(
    baseline: Sets, controlled: Mapping[str, Sets], categories: Categories, *, agreement: Iterable[str] | None = None
) -> Breakdown:
    """Compute the mean overlap of different kinds of agreement under each control, and with no control.

    A control may lack the phenomena in which it cannot be separated from grammaticality, so its row's
    `uncontrolled` figures are of the same phenomena. `units_kept` is the share of an agreement
    phenomenon's own units that it still selects.

    Args:
        baseline: Each phenomenon's units with no control.
        controlled: Each phenomenon's units under each control, such as `control_for(...).top()` or those of an
            untrained model.
    """
    grouping = Grouping.from_categories(categories, agreement)
    baselines = group_sets_by_model(baseline)
    rows = []
    for control, sets in controlled.items():
        by_model = group_sets_by_model(sets)
        if len(baselines) == len(by_model) == 1:  # an untrained model has another name
            by_model = dict(zip(baselines, by_model.values(), strict=True))
        for model in (model for model in baselines if model in by_model):
            after = {name: units for name, units in by_model[model].items() if name in baselines[model]}
            before = {name: baselines[model][name] for name in after}
            names = [name for name in grouping.list_phenomena(agreement=True) if name in after]
            if not names:
                continue
            comparable = before[names[0]].model == after[names[0]].model
            retained = (
                np.mean([100 * len(before[n] & after[n]) / len(before[n]) for n in names]) if comparable else np.nan
            )
            row = _compute_mean_overlaps(after, grouping) | {
                f"uncontrolled_{k}": v for k, v in _compute_mean_overlaps(before, grouping).items()
            }
            counts = {"units_kept": retained, "agreement_phenomena": len(names), "phenomena": len(after)}
            rows.append({"model": model, "control": control, **row, **counts})
    conditions = ["uncontrolled_other_agreement", "other_agreement", "non_agreement"]
    return make_breakdown(
        rows, "Overlap of different kinds of agreement under each control", "control", conditions, SHARED_PERCENT
    )


def consistency_survival(comparisons: Mapping[str, tuple[Breakdown, Breakdown]]) -> Breakdown:
    """Compute the mean consistency under each control, and that of the same phenomena with no control.

    Args:
        comparisons: By control, what `consistency` gives without it and with it.
    """
    rows = []
    for control, tables in comparisons.items():
        before, after = (table.to_frame().set_index(["model", "phenomenon"])["consistency"] for table in tables)
        merged = pd.concat({"uncontrolled": before, "consistency": after}, axis="columns", join="inner")
        for model, group in merged.groupby("model", sort=False):
            rows.append({"model": model, "control": control, **group.mean(), "phenomena": len(group)})
    conditions = ["uncontrolled", "consistency"]
    return make_breakdown(rows, "Consistency under each control", "control", conditions, "selected in both halves (%)")


def _compute_mean_overlaps(sets: Mapping[str, Units], grouping: Grouping) -> dict[str, float]:
    overlap = Overlap(tuple(sets), tuple(sets.values()))
    try:
        table = agreement_overlap(overlap, grouping.members, agreement=grouping.agreement, permutations=0)
    except NotApplicableError:
        return {}
    return dict(table.averages().mean().items())
