"""Renders a value for a terminal or a notebook.

Each package registers its classes' displays in its `views` module, and their figures in its `plots` module.
These are imported on first use, since plotly is slow to import and a computation needs neither.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, singledispatch
from importlib import import_module
from importlib.resources import files

from jinja2 import Environment, FunctionLoader
from markupsafe import Markup, escape
lazy from plotly.graph_objects import Figure

Cell = str | Sequence[tuple[str, bool]]  # text, or (segment, is_highlighted) tuples
MAX_DISPLAY_ROWS = 5


@dataclass(frozen=True)
class Summary:
    title: str
    facts: list[tuple[str, str]] = field(default_factory=list)
    header: Sequence[str] = ()
    rows: Sequence[Sequence[Cell]] = ()
    more: int = 0  # the number of omitted rows
    warnings: Sequence[str] = ()


@singledispatch
def summarize(value: object) -> Summary:
    raise TypeError(f"No summary of {type(value).__name__}")


@singledispatch
def render_page(value: object) -> str:
    return render_template("results/summary.html", summary=summarize(value))


@singledispatch
def plot(result: object) -> Figure:
    raise TypeError(f"No plot of {type(result).__name__}")


def make_figure(result: object) -> Figure:
    _import_sibling_module(result, "plots")
    return plot(result)


def render_html(value: object) -> str:
    _import_sibling_module(value, "views")
    return render_page(value)


def render_text(value: object) -> str:
    _import_sibling_module(value, "views")
    summary = summarize(value)
    lines = [summary.title, *align_columns(summary.facts, "  ")]
    if summary.rows:
        lines += align_columns([summary.header, *([_format_cell(cell) for cell in row] for row in summary.rows)], "  ")
    if summary.more:
        lines.append(f"  ... and {summary.more:,} more")
    return "\n".join(lines + [f"  Warning: {warning}" for warning in summary.warnings])


def render_template(template: str, **context: object) -> str:
    return _get_environment().get_template(template).render(**context)


def align_columns(rows: list, indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows]


def _format_cell(cell: Cell) -> str:
    text = cell if isinstance(cell, str) else "".join(f"[{part}]" if is_marked else part for part, is_marked in cell)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _escape_text(text: object) -> Markup:
    """HTML-escape `text`, and wrap each $ in a span so that notebooks do not parse it as a formula."""
    return escape(text).replace("$", Markup("<span>$</span>"))


def _import_sibling_module(value: object, module: str) -> None:
    tlloc_class = next(cls for cls in type(value).__mro__ if cls.__module__.startswith("tlloc."))
    import_module(f"tlloc.{tlloc_class.__module__.split('.')[1]}.{module}")
    if package := getattr(value, "display_package", None):  # a set of units is shown according to its kind
        import_module(f"tlloc.{package}.{module}")


@cache
def _get_environment() -> Environment:
    loader = FunctionLoader(lambda name: files("tlloc").joinpath(name).read_text(encoding="utf-8"))
    return Environment(loader=loader, autoescape=True, finalize=_escape_text, trim_blocks=True, lstrip_blocks=True)
