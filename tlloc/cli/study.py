"""`tlloc study`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import tlloc
lazy from tlloc.results.rendering import align_columns
lazy from tlloc.study.report import REPORT, group_failures


def run_study_command(
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG.toml]", help="By default, gpt2 on the built-in sample.")
    ] = None,
    out: Annotated[
        Path, Option(file_okay=False, help="The output directory, for the report, tables and stored results.")
    ] = Path("tlloc-study"),
    dry_run: Annotated[bool, Option("--dry-run", help="List the tasks without running them.")] = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the tasks on this Dask scheduler's workers.")
    ] = None,
    figures: Annotated[str | None, Option(metavar="FORMAT", help="Also write each figure as pdf, svg or png.")] = None,
) -> None:
    """Run the paper's analyses and tlloc's controls, and write one report. A rerun resumes."""
    if dry_run:
        raise typer.Exit(_print_plan(config, out))
    try:
        result = tlloc.run_study(config, out, scheduler=scheduler, figures=figures)
    except KeyboardInterrupt:
        print("Interrupted. The finished tasks are stored: run the same command to resume.", file=sys.stderr)
        raise typer.Exit(130) from None
    headlines = (finding.sentence for finding in result.findings if finding.headline)
    for sentence in result.conclusions.values() or headlines:
        print(f"{sentence}\n")
    print(f"Report: {out / REPORT}")
    for location, message in group_failures(result.failures):
        print(f"Failed: {location}: {message}", file=sys.stderr)
    raise typer.Exit(1 if result.failures else 0)


def _print_plan(config: Path | None, out: Path) -> int:
    plan = tlloc.plan_study(config, out)
    tasks = plan[plan["problem"] == ""].drop(columns="problem")
    cells = tasks.replace({"to_do": {"": "(nothing)"}}).astype(str)
    print("\n".join(align_columns([[name.replace("_", " ") for name in cells], *cells.itertuples(index=False)])))
    print(f"\n{(tasks['to_do'] != '').sum():,} of {len(tasks):,} tasks have work to do.")
    for problem in (problems := plan["problem"][plan["problem"] != ""]):
        print(f"Will fail: {problem}", file=sys.stderr)
    return 1 if len(problems) else 0
