"""The displays of results that span phenomena, languages or checkpoints."""

from collections.abc import Iterable

import pandas as pd

from tlloc.aggregate.breakdown import Breakdown, Evidence, Relation
from tlloc.aggregate.cross_ablation import CrossAblation
from tlloc.aggregate.matrix import MEASURES, OverlapMatrix
from tlloc.core.errors import format_name_list
from tlloc.localization.statistics import STATISTICS
from tlloc.results.formatting import format_count, format_number, format_p
from tlloc.results.rendering import Summary, summarize
from tlloc.units.sites import SITES

_MAX_ITEMS_SHOWN = 12
_CONDITION_LABELS = {
    "non_agreement": "non-agreement",
    "english_agreement": "English agreement",
    "english_non_agreement": "English non-agreement",
    "uncontrolled_other_agreement": "other agreement, no control",
    "uncontrolled": "no control",
    "random": "random units ablated",
    "ablated": "own units ablated",
    "within_first": "within the first",
    "within_second": "within the second",
    "of_them_agreement": "of them, agreement",
}


def describe_outcome(test: Evidence) -> str:
    if test.value is None:
        return "cannot be tested on these data"
    p = "" if test.p is None else f", {format_p(test.p)}"
    return f"{test.statistic} {test.value:z.2f}{p}"


def describe_condition(name: str) -> str:
    """Return the display label of the column `name`."""
    return (_CONDITION_LABELS | {key: statistic.title for key, statistic in STATISTICS.items()}).get(name) or (
        SITES[name].description if name in SITES else name.replace("_", " ")
    )


def get_cross_leak_warnings(matrix: CrossAblation) -> list[str]:
    cells = format_count(int((matrix.leaked > 0).sum()), "cell")
    return [f"Not held out: in {cells}, tested pairs share a sentence with the selecting ones."] * bool(
        matrix.leaked.any()
    )


@summarize.register
def _summarize_breakdown(table: Breakdown) -> Summary:
    averages = table.averages()[list(table.conditions)]
    facts = [("from", " · ".join([format_name_list(table.models), *table.notes])), ("in", table.measure)]
    header, rows = _format_table(averages.head(_MAX_ITEMS_SHOWN), table.item)
    n_omitted = len(averages) - len(rows)
    if table.has_mean and len(averages) > 1:
        rows.insert(0, ["(mean)", *(format_number(table.means[name]) for name in table.conditions)])
    return Summary(table.title, facts + _format_tests((*table.tests, *table.over_models())), header, rows, n_omitted)


@summarize.register
def _summarize_relation(relation: Relation) -> Summary:
    return Summary(relation.title, [("note", note) for note in relation.notes] + _format_tests(relation.tests))


@summarize.register
def _summarize_overlap_matrix(matrix: OverlapMatrix) -> Summary:
    frame = matrix.to_frame()
    rows = [
        [MEASURES[m], *(format_number(float(x)) for x in (frame[m].mean(), frame[m].max()))] for m in matrix.measures
    ]
    title = f"Overlap of {len(matrix.names):,} phenomena"
    return Summary(title, [("from", format_name_list(matrix.models))], ["over each two", "mean", "largest"], rows)


@summarize.register
def _summarize_cross_ablation(matrix: CrossAblation) -> Summary:
    blocks = matrix.blocks()
    if blocks.empty:
        blocks = blocks.reindex(matrix.sets, columns=[]).assign(
            on_all=100 * matrix.drop.mean(axis=1), damage=matrix.damage
        )
    title = f"Ablation of {format_count(len(matrix.sets), 'set')} on {len(matrix.phenomena):,} phenomena"
    facts = [
        ("from", str(matrix.model)),
        ("in", "points of accuracy lost; damage is the rise in loss on unrelated text, in nats per token"),
        *_format_tests(matrix.tests),
    ]
    if matrix.excluded and matrix.tests:
        facts.append(("left out of the means and tests", format_name_list(matrix.excluded)))
    return Summary(title, facts, *_format_table(blocks, "ablated"), warnings=get_cross_leak_warnings(matrix))


def _format_tests(tests: Iterable[Evidence]) -> list[tuple[str, str]]:
    return [("test", f"{test.claim}: {describe_outcome(test)} ({test.method})") for test in tests]


def _format_table(frame: pd.DataFrame, index_label: str) -> tuple[list[str], list[list[str]]]:
    rows = [list(map(format_number, row)) for row in frame.astype(float).itertuples()]
    return [index_label, *map(describe_condition, frame.columns)], rows
