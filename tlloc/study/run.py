"""Runs a study, from reading its configuration to writing its report."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from tlloc.core.errors import InputError
from tlloc.core.files import PathLike
from tlloc.core.output import OutputDirectory
from tlloc.results.figures import check_exportable
from tlloc.stimuli.benchmarks import CATALOG
from tlloc.stimuli.languages import language_similarity
from tlloc.study.config import Config, read_config
from tlloc.study.execute import execute_tasks
from tlloc.study.findings import build_study
from tlloc.study.plan import make_plan
from tlloc.study.report import FIGURES, TABLES, make_output_directory, write_study
from tlloc.study.result import STORE, Study
from tlloc.study.stimuli import Stimuli, read_stimuli
from tlloc.study.store import Store

Configuration = PathLike | Mapping[str, Any] | None


def run_study(
    config: Configuration = None, out: PathLike = "tlloc-study", *, scheduler: Any = None, figures: str | None = None
) -> Study:
    """Run every analysis that applies, and write report.html and tables/ to `out`.

    Whatever `out` already holds for the same inputs is reused, so a run that was stopped resumes. A task
    that fails does not stop the others: see the result's `failures`. If the study would replace a file
    that tlloc did not write, or another command is writing to `out`, it is refused before any work.

    Args:
        config: A TOML file, or a dict with the same keys. By default, gpt2 on the built-in sample.
        scheduler: The address of a Dask scheduler, or a cluster, whose workers are to perform the tasks.
        figures: "pdf", "svg" or "png", to write each figure to figures/ too.
    """
    directory = Path(out).expanduser()
    if figures:
        check_exportable(figures)
    settings, stimuli, output = _prepare_inputs(config, directory, figures)
    with output.lock([STORE, TABLES, *([FIGURES] if figures else [])]):
        store = Store(directory)
        plan = make_plan(settings, stimuli, store, remember=True)
        failures = execute_tasks(remaining, store, scheduler) if (remaining := plan.get_remaining_tasks(store)) else []
        study = build_study(plan, store, failures)
        write_study(study, output, figures)
    return replace(study, folder=str(directory.resolve()))


def plan_study(config: Configuration = None, out: PathLike = "tlloc-study") -> pd.DataFrame:
    """List the tasks of `run_study`, with the parts that are stored and those left. It loads and writes nothing."""
    directory = Path(out).expanduser()
    settings, stimuli, output = _prepare_inputs(config, directory, None)
    output.check_conflicts()
    store = Store(directory)
    plan = make_plan(settings, stimuli, store, remember=False)
    rows = [(f.model, f.benchmark, f.phenomenon, 0, 0, "", f.message) for f in plan.failures]
    for task in plan.tasks:
        pending = [part.name for part in task.parts if not store.has(task.compute_key(part))]
        n_pairs = sum(map(len, task.stimuli.values()))
        rows.append(
            (
                task.spec.label,
                task.benchmark,
                task.phenomenon,
                n_pairs,
                len(task.parts) - len(pending),
                ", ".join(pending),
                "",
            )
        )
    return pd.DataFrame(rows, columns=["model", "benchmark", "phenomenon", "pairs", "stored", "to_do", "problem"])


def _prepare_inputs(
    source: Configuration, directory: Path, figures: str | None
) -> tuple[Config, tuple[Stimuli, ...], OutputDirectory]:
    config = read_config(source)
    benchmark_paths = [benchmark.name for benchmark in config.benchmarks if benchmark.name.lower() not in CATALOG]
    for name in [model.name for model in config.models] + benchmark_paths:
        # Otherwise the output would be mistaken for the model, or its tables for stimuli.
        if directory.resolve().is_relative_to(Path(name).expanduser().resolve()):
            raise InputError(f"The study's directory {directory} is, or is within, its input {name!r}. Choose another.")
    output = make_output_directory(directory, [benchmark.display_name for benchmark in config.benchmarks], figures)
    known_languages: set[str] = set()
    if config.languages.similarity.lower() != "uriel":
        table = language_similarity(table=config.languages.similarity)
        known_languages = {*table["language"], *table["other"]}
    return config, tuple(read_stimuli(config, known_languages)), output
