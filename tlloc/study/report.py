"""Writes a study's page, its tables and its saved file."""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from tlloc.aggregate.breakdown import Breakdown, Relation
from tlloc.aggregate.cross_ablation import CrossAblation
from tlloc.aggregate.views import describe_condition, describe_outcome
from tlloc.core import storage
from tlloc.core.errors import format_name_list
from tlloc.core.files import format_csv_prefix, write_csv
from tlloc.core.output import OutputDirectory
from tlloc.interventions.dose_response import DoseCurve
from tlloc.results.figures import FORMATS, render_plot_scripts
from tlloc.results.formatting import format_correlation, format_number
from tlloc.results.interface import Result
from tlloc.results.rendering import render_template
from tlloc.study.result import STUDY_FILE, Finding, Study, StudyFailure, sanitize_file_name

REPORT, TABLES, FIGURES = "report.html", "tables", "figures"
_SUMMARY_TABLES = ("findings", "tests", "failures", "skipped")
# The last digits vary with the number of threads, and so would differ after a resumed or a distributed run.
_DECIMALS = 3


def make_output_directory(directory: Path, benchmarks: Iterable[str], figures: str | None) -> OutputDirectory:
    """Return the study's output directory. Each benchmark reserves a file prefix, as findings are not known yet."""
    prefixes = [f"{sanitize_file_name(label)}_*" for label in benchmarks]
    patterns = [STUDY_FILE, REPORT, *(f"{TABLES}/{name}.csv" for name in (*prefixes, *_SUMMARY_TABLES))]
    patterns += [f"{FIGURES}/{prefix}.{figures}" for prefix in prefixes if figures]
    return OutputDirectory(directory, patterns, _list_saved_files)


def write_study(study: Study, output: OutputDirectory, figures: str | None) -> None:
    output.write(STUDY_FILE, lambda file: storage.write(study, file, {"model": " ".join(study.models)}))
    for name, frame in _build_tables(study).items():
        output.write(f"{TABLES}/{name}.csv", partial(write_csv, _round_frame(frame)))
    output.write(REPORT, lambda file: file.write_text(render_report(study), encoding="utf-8"))
    if figures:
        with tempfile.TemporaryDirectory() as staging_directory:
            for figure in study.export_figures(staging_directory, figures):
                output.write(f"{FIGURES}/{figure.name}", figure.rename)
    output.remove_outdated()


def _build_tables(study: Study) -> dict[str, pd.DataFrame]:
    tables = {finding.file_stem: _to_percent_frame(finding.result) for finding in study.findings}
    tables |= {"findings": study.to_frame(), "tests": study.tests()}
    failures = {"failures": study.failures, "skipped": study.skipped}
    return tables | {name: pd.DataFrame(map(asdict, entries)) for name, entries in failures.items() if entries}


def _to_percent_frame(result: Result) -> pd.DataFrame:
    """Return `result` as a table, with accuracies converted to percentages as in all of a study's tables."""
    frame = result.to_frame()
    if not isinstance(result, CrossAblation | DoseCurve):
        return frame
    fractions = frame.filter(regex="^(accuracy|drop|intact|ablated|random|bottom)(_low|_high)?$")
    return frame.assign(**(100 * fractions.astype(float)))


def _list_saved_files(directory: Path) -> dict[str, str]:
    study = storage.read_if_valid(directory / STUDY_FILE)
    if not isinstance(study, Study):
        return {}
    files = {f"{FIGURES}/{finding.file_stem}.{format}": "" for finding in study.findings for format in FORMATS}
    files |= {
        f"{TABLES}/{name}.csv": format_csv_prefix(frame.columns[:2]) for name, frame in _build_tables(study).items()
    }
    return files | {STUDY_FILE: "", REPORT: '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">'}


def render_report(study: Study) -> str:
    figures = {f"figure-{index}": finding.result.plot() for index, finding in enumerate(study.findings, start=1)}
    by_benchmark: dict[str, list[_Section]] = {}
    for index, finding in enumerate(study.findings, start=1):
        by_benchmark.setdefault(finding.benchmark, []).append(_Section(index, finding, _compare_with_paper(finding)))
    body = render_template(
        "study/report.html",
        study=study,
        title=f"{format_name_list(study.models or ['No model'])} on {format_name_list(study.benchmarks)}",
        by_benchmark=by_benchmark,
        failures=group_failures(study.failures),
        skipped=group_failures(study.skipped),
        config=json.dumps(study.config, indent=2, ensure_ascii=False),
        outcome=describe_outcome,
    )
    return body + render_plot_scripts(figures)


def group_failures(failures: Iterable[StudyFailure]) -> list[tuple[str, str]]:
    """Group failures by message, and return (locations, message) tuples. One cause often fails hundreds of parts."""
    by_message: dict[str, list[StudyFailure]] = {}
    for failure in failures:
        by_message.setdefault(failure.message, []).append(failure)
    lines = []
    for message, group in by_message.items():
        locations = (
            {getattr(s, key): None for s in group if getattr(s, key)}
            for key in ("model", "benchmark", "phenomenon", "part")
        )
        lines.append((" · ".join(format_name_list(names) for names in locations if names), message))
    return lines


@dataclass(frozen=True)
class _Section:
    """A finding on the page. `comparison` has a header, and rows of a label and (measured, published) values."""

    number: int
    finding: Finding
    comparison: tuple[list[str], list[tuple[str, list[tuple[str, str]]]]] | None


def _compare_with_paper(finding: Finding) -> tuple[list[str], list[tuple[str, list[tuple[str, str]]]]] | None:
    result = finding.result
    measured = {}
    if isinstance(result, Breakdown):
        measured = {"mean": result.means} | result.averages().to_dict("index")
    elif isinstance(result, Relation):
        measured = {"mean": {"correlation": result.correlation}}
    published = {item: values for item, values in finding.published.items() if item in measured}
    if not (
        columns := list(
            dict.fromkeys(name for item, values in published.items() for name in values if name in measured[item])
        )
    ):
        return None

    def format_value(values: dict, name: str) -> str:
        return format_correlation(values.get(name)) if name == "correlation" else format_number(values.get(name)) or "–"

    rows = [
        (
            "" if isinstance(result, Relation) else describe_condition(item),
            [(format_value(measured[item], name), format_value(dict(values), name)) for name in columns],
        )
        for item, values in published.items()
    ]
    return list(map(describe_condition, columns)), rows


def _round_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Round the floats in `frame`. P-values and chance levels can be very small, so they keep 3 significant digits."""
    small_columns = [name for name in ("p", "chance") if name in frame]
    floats = frame.select_dtypes("float").drop(columns=small_columns, errors="ignore")
    rounded = {name: floats[name].round(_DECIMALS) + 0.0 for name in floats}
    return frame.assign(
        **rounded, **{name: frame[name].map(lambda x: float(f"{x:.3g}"), na_action="ignore") for name in small_columns}
    )
