"""The summary of an `EstimateCheck`, for display."""

from tlloc.attribution.estimate_check import EstimateCheck
from tlloc.localization.statistics import get_statistic
from tlloc.results.formatting import format_correlation, format_count
from tlloc.results.rendering import MAX_DISPLAY_ROWS, Summary, summarize
from tlloc.units.views import describe_source


def format_estimate_check_title(check: EstimateCheck) -> str:
    unit_count = format_count(len(check.units), "unit")
    return f"{get_statistic(check.statistic).title} against real interventions, on {unit_count}"


@summarize.register
def _summarize_estimate_check(check: EstimateCheck) -> Summary:
    displayed_rows = zip(check.units[:MAX_DISPLAY_ROWS], check.estimated, check.actual, strict=False)
    rows = [[str(unit), f"{estimated:z.3f}", f"{actual:z.3f}"] for unit, estimated, actual in displayed_rows]
    facts = [("from", describe_source(check)), ("Pearson's r", format_correlation(check.correlation))]
    header = ["unit", "estimated (nats)", "actual (nats)"]
    return Summary(format_estimate_check_title(check), facts, header, rows, len(check.units) - len(rows))
