"""`tlloc benchmarks`."""

import json
from typing import Annotated

import typer
lazy import pandas as pd

import tlloc
lazy from tlloc.results.rendering import align_columns
lazy from tlloc.stimuli.benchmarks import CATALOG
lazy from tlloc.stimuli.benchmarks.files import find_local_directory


def run_benchmarks_command(
    name: Annotated[str | None, typer.Argument(help="A benchmark, directory or file whose phenomena to list.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the benchmarks, or the phenomena of one."""
    table = pd.DataFrame(_list_catalog()) if name is None else tlloc.load_benchmark(name).to_frame()
    if as_json:
        print(json.dumps(json.loads(table.to_json(orient="records")), indent=2))
        return
    cells = table.drop(columns=["citation", "licence"], errors="ignore").fillna("").astype(str)
    print("\n".join(align_columns([list(cells.columns), *cells.itertuples(index=False)])))


def _list_catalog() -> list[dict[str, str | None]]:
    rows = []
    for name, declaration in CATALOG.items():
        about = declaration.about
        is_local = find_local_directory(declaration.directory or name)
        source = "built in" if declaration.remote is None else "local" if is_local else "download"
        rows.append({"name": name, "language": about.language, "source": source, "description": about.description})
        rows[-1] |= {"citation": about.citation, "licence": about.licence}
    return rows
