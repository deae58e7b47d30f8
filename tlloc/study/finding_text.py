"""Formats the sentences that state a study's findings. Every evaluative word is selected by a computed value."""

import math
from collections.abc import Mapping

lazy import pandas as pd

from tlloc.aggregate.breakdown import Breakdown, Evidence
from tlloc.aggregate.views import describe_outcome
from tlloc.results.formatting import format_p, join_phrases
from tlloc.stats.intervals import Interval, compute_mean_interval

ALPHA = 0.05


def format_percents(values: Mapping[str, float], phrases: Mapping[str, str]) -> str:
    """List the available values in words, such as "40.3% within a kind and 6.8% with the rest"."""
    return join_phrases(
        f"{values[name]:.1f}% {phrase}" for name, phrase in phrases.items() if math.isfinite(values.get(name, math.nan))
    )


def format_verdict(test: Evidence, found: str, not_found: str) -> str:
    if test.p is None:
        return ""
    return f" {found if test.p < ALPHA else not_found} ({describe_outcome(test)})."


def describe_scope(table: Breakdown) -> str:
    """Describe the items and models that the means of `table` average over."""
    n_items = len(table.averages())
    noun = (
        table.item
        if n_items == 1
        else {"phenomenon": "phenomena", "category": "categories"}.get(table.item, f"{table.item}s")
    )
    return f"{n_items:,} {noun}" + (f" and {len(table.models)} models" if len(table.models) > 1 else "")


def format_mean_percents(table: Breakdown, phrases: Mapping[str, str]) -> str:
    """Like `format_percents`, for the means of `table`. A mean over only some items states their count."""
    counts = table.averages().count()
    total = len(table.averages())
    suffixes = {
        name: f" (in {counts[name]} of {describe_scope(table)})" for name in phrases if 0 < counts.get(name, 0) < total
    }
    return format_percents(table.means, {name: phrase + suffixes.get(name, "") for name, phrase in phrases.items()})


def format_estimate(table: Breakdown, values: pd.Series, unit: str = "%") -> tuple[str, Interval]:
    """Format the mean of `values` with its interval, such as "75.0% (95% CI 70.1 to 79.9, over 12 phenomena)"."""
    valid = values.dropna().to_numpy()
    low, high = interval = compute_mean_interval(valid)
    items = describe_scope(table) if len(valid) == len(values) else f"{len(valid)} of {describe_scope(table)}"
    interval_text = (
        f"95% CI {low:z.1f} to {high:z.1f}, over {items}" if len(valid) > 1 else f"in {items}, so with no interval"
    )
    return f"{valid.mean():z.1f}{unit} ({interval_text})", interval


def format_conclusion(test: Evidence, found: str, not_found: str, figure: str) -> str:
    return "" if test.p is None else f"{found if test.p < ALPHA else not_found} ({format_p(test.p)}): {figure}."
