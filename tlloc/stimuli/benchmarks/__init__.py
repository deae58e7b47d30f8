"""Loads published benchmarks from the `catalog`, and user-supplied ones from files and tables."""

import json
from importlib.resources import files as package_files
from os import PathLike
from pathlib import Path
from typing import Any

from tlloc.core.errors import InputError, UnknownNameError, format_name_list
from tlloc.core.options import validate_options
from tlloc.stimuli.benchmarks.benchmark import Benchmark, BenchmarkInfo
from tlloc.stimuli.benchmarks.catalog import CATALOG, Declaration, find_declaration
from tlloc.stimuli.benchmarks.custom import iter_directory_phenomena, iter_source_phenomena
from tlloc.stimuli.benchmarks.files import Files, find_local_directory
from tlloc.stimuli.readers.sources import SUFFIXES

__all__ = ["CATALOG", "Benchmark", "load_benchmark"]


def load_benchmark(source: Any, **options: Any) -> Benchmark:
    """Load a published benchmark by name, or your own from a directory or a table.

    A name is looked up in `$TLLOC_DATA/<name>` first, and otherwise downloaded and cached.

    Args:
        source: "sample" (built in), "blimp", "rublimp", "sling", "multiblimp", "syntaxgym", "causalgym",
            "linzen", "gulordava", "langloc" or "lexical-control"; a directory with a file for each phenomenon; a
            workbook with a sheet for each; or a file, DataFrame or Dataset with a phenomenon column.
        options: For "multiblimp", `language` and `phenomenon`. For "syntaxgym", `suite`, `good` and
            `bad`. For "causalgym", `split`. For "sling", `everything`. For "langloc", `lowercase`. For your own,
            those of `read_pairs`, the column `category` and, for a table, the column `phenomenon`.
    """
    if not isinstance(source, str | PathLike):
        return Benchmark(BenchmarkInfo("pairs"), iter_source_phenomena(source, "pairs", **options))
    if isinstance(source, str) and (declaration := find_declaration(source.lower())):
        directory = find_local_directory(declaration.directory or declaration.about.name)
        return _require_nonempty(_load_declared(declaration, directory, options), directory)

    path = Path(source).expanduser()
    if path.is_file():
        return Benchmark(BenchmarkInfo(path.stem), iter_source_phenomena(path, path.stem, **options))
    directory = path if path.is_dir() else find_local_directory(str(source))
    if directory is None:
        if path.suffix or len(path.parts) > 1:
            raise FileNotFoundError(f"There is no file or directory {path}. Check the name and the working directory.")
        raise UnknownNameError("benchmark or directory", str(source), CATALOG)
    name = directory.resolve().name
    # A directory with the name and the files of a published benchmark is loaded as a local copy of it.
    if (
        name != "sample"
        and (declaration := find_declaration(name))
        and (local_copy := _load_declared(declaration, directory, options))
    ):
        return local_copy
    return _require_nonempty(
        Benchmark(BenchmarkInfo(name), iter_directory_phenomena(Files(name, directory), **options)), directory
    )


def _load_declared(declaration: Declaration, directory: Path | None, options: dict[str, Any]) -> Benchmark:
    name = declaration.about.name
    options = validate_options(declaration.phenomena, options, name)
    manifest = json.loads(package_files(__name__).joinpath("published.json").read_bytes()).get(name, {})
    files = Files(declaration.directory or name, directory, declaration.remote, manifest.get("files", {}))
    phenomena = declaration.phenomena(files, manifest.get("categories", {}), **options)
    return Benchmark(declaration.about, phenomena)


def _require_nonempty(benchmark: Benchmark, directory: Path | None) -> Benchmark:
    if not benchmark:
        raise InputError(
            f"{directory} holds no files of {benchmark.name}. Put them there ({format_name_list(SUFFIXES)}). "
            "A published benchmark is downloaded only if it has no local directory."
        )
    return benchmark
