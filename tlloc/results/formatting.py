"""Formats numbers and lists for displays."""

import math
from collections.abc import Iterable


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_points(difference: float, interval: tuple[float, float]) -> str:
    return f"{100 * difference:z.1f} points  (95% CI {100 * interval[0]:z.1f} to {100 * interval[1]:z.1f})"


def format_number(value: object) -> str:
    """Format `value` for a table cell. None and NaN give an empty string."""
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return "" if math.isnan(value) else f"{value:z.1f}" if abs(value) >= 1 or not value else f"{value:.2g}"


def format_correlation(value: float | None) -> str:
    return "undefined" if value is None else f"{value:z.2f}"


def join_phrases(parts: Iterable[str]) -> str:
    *leading, last = list(parts) or [""]
    return f"{', '.join(leading)} and {last}" if leading else last


def format_p(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
