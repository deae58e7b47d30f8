"""A finished study."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import pandas as pd

from tlloc.aggregate.breakdown import Breakdown, Evidence
from tlloc.core import storage
from tlloc.core.errors import InputError, check_choice
from tlloc.core.files import PathLike
from tlloc.core.storage import storable
from tlloc.results.figures import export_figure_files
from tlloc.results.interface import Result, Tabular

STUDY_FILE, STORE = "study.safetensors", "store"
_MAX_CONCLUSIONS = 6


@storable
@dataclass(frozen=True)
class Finding:
    """One analysis of one benchmark.

    Attributes:
        name: Such as "blimp/consistency". Its table is tables/blimp_consistency.csv.
        sentence: A summary of the result.
        published: The paper's values, by item ("mean" for all) and condition.
        conclusion: For a headline finding, a non-technical summary with one estimate and its uncertainty.
    """

    name: str
    benchmark: str
    title: str
    sentence: str
    caption: str
    result: Result
    headline: bool
    published: Mapping[str, Mapping[str, float]]
    conclusion: str = ""

    @property
    def file_stem(self) -> str:
        return self.name.replace("/", "_")

    @property
    def tests(self) -> tuple[Evidence, ...]:
        over_models = self.result.over_models() if isinstance(self.result, Breakdown) else ()
        return (*getattr(self.result, "tests", ()), *over_models)


@storable(stored_name="Setback")
@dataclass(frozen=True)
class StudyFailure:
    """A failure, or an analysis that does not apply. The fields name the task in which it arose."""

    message: str
    part: str = ""
    model: str = ""
    benchmark: str = ""
    phenomenon: str = ""


@storable
@dataclass(frozen=True)
class Skipped:
    """A placeholder in the store for a part that does not apply."""

    reason: str


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Study(Tabular, Mapping[str, Any]):
    """Each analysis's result by name, as in `study["blimp/consistency"]`. The first benchmark's need no prefix.

    Attributes:
        config: The configuration, with every default filled in.
        models: Each model's revision, dtype and pooling.
        benchmarks: Each benchmark's size and credit.
        parts: The key of each stored part, by model, benchmark, phenomenon and part.
    """

    findings: tuple[Finding, ...]
    failures: tuple[StudyFailure, ...]
    skipped: tuple[StudyFailure, ...]
    config: Mapping[str, Any]
    models: Mapping[str, str]
    benchmarks: Mapping[str, str]
    versions: Mapping[str, str]
    parts: Mapping[str, Mapping[str, Mapping[str, Mapping[str, str]]]]
    folder: str = ""

    @property
    def conclusions(self) -> dict[str, str]:
        """At most six conclusions, by the name of their finding. Those of the first benchmarks come first."""
        findings = [finding for finding in self.findings if finding.conclusion][:_MAX_CONCLUSIONS]
        return {f.name: f"{f.benchmark}: " * (len(self.benchmarks) > 1) + f.conclusion for f in findings}

    def part(
        self, phenomenon: str, part: str = "ranking", *, model: str | None = None, benchmark: str | None = None
    ) -> Any:
        """Return a stored result: by default the `Ranking` for the first model and the first benchmark that match."""
        check_choice("model", model := model or next(iter(self.parts), ""), self.parts)
        by_benchmark = self.parts[model]
        default_benchmark = next(
            (name for name, phenomena in by_benchmark.items() if phenomenon in phenomena), next(iter(by_benchmark))
        )
        check_choice("benchmark", benchmark := benchmark or default_benchmark, by_benchmark)
        check_choice("phenomenon", phenomenon, by_benchmark[benchmark])
        check_choice("part", part, keys := by_benchmark[benchmark][phenomenon])
        result = storage.read(get_part_path(Path(self.folder), keys[part]))
        if isinstance(result, Skipped):
            raise InputError(f"The {part} of {phenomenon} was skipped. {result.reason}")
        return result

    def export_figures(self, folder: PathLike, format: str = "pdf") -> list[Path]:
        """Write every figure as "pdf", "svg" or "png". Needs the extra `figures`, and Chrome or Chromium."""
        figures = {finding.file_stem: finding.result.plot() for finding in self.findings}
        return list(export_figure_files(figures, Path(folder).expanduser(), format))

    def to_frame(self) -> pd.DataFrame:
        """Return a table with a row for each finding."""
        rows = [(finding.name, finding.title, finding.sentence) for finding in self.findings]
        return pd.DataFrame(rows, columns=["name", "title", "finding"])

    def tests(self) -> pd.DataFrame:
        """Return a row for each statistical test of each finding. The p-values are not corrected for multiple tests."""
        rows = [
            (finding.name, t.claim, t.statistic, t.value, t.p, t.n, t.method)
            for finding in self.findings
            for t in finding.tests
        ]
        return pd.DataFrame(rows, columns=["finding", "claim", "statistic", "value", "p", "n", "method"])

    def __getitem__(self, name: str) -> Any:
        results = {finding.name: finding.result for finding in self.findings}
        if isinstance(name, str) and "/" not in name and self.findings:
            name = f"{self.findings[0].name.partition('/')[0]}/{name}"
        check_choice("finding", name, results)
        return results[name]

    def __iter__(self) -> Iterator[str]:
        return (finding.name for finding in self.findings)

    def __len__(self) -> int:
        return len(self.findings)


def get_part_path(study_directory: Path, key: str) -> Path:
    return study_directory / STORE / f"{key}.safetensors"


def sanitize_file_name(text: str) -> str:
    """Convert `text` to a safe file name, also on case-insensitive file systems."""
    return re.sub(r"[^\w-]+", "_", text.lower()).strip("_")[:80]
