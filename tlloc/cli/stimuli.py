"""Finds the pairs that a command's argument names."""

from pathlib import Path
from typing import Any

from tlloc.core.errors import InputError, UnknownNameError, format_name_list
from tlloc.stimuli.benchmarks import CATALOG, Benchmark, load_benchmark
from tlloc.stimuli.benchmarks.files import find_local_directory
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.readers.sources import SUFFIXES

# The benchmarks whose phenomenon names are available without a download.
_SEARCHED_BENCHMARKS = [name for name in CATALOG if name != "multiblimp"]


def find_pairs(name: str, **options: Any) -> Pairs:
    """Load the pairs of `name`: a file, a phenomenon, or BENCHMARK/PHENOMENON, where BENCHMARK may be a path."""
    path = Path(name).expanduser()
    if name.lower() == "sample":
        return next(iter(load_benchmark("sample", **options).values()))
    if name.lower() in CATALOG or path.exists() or find_local_directory(name):
        return _get_only_phenomenon(load_benchmark(name, **options), name)

    source, _, phenomenon = name.rpartition("/")
    if path.suffix.lower() in SUFFIXES:
        raise FileNotFoundError(f"There is no file {path}. Check the name and the working directory.")
    if source.lower() == "multiblimp":
        options["language"] = phenomenon.partition("_")[0]  # or every language would be downloaded
    if source:
        return load_benchmark(source, **options)[phenomenon]

    known_names = list(CATALOG)
    for benchmark in map(load_benchmark, _SEARCHED_BENCHMARKS):
        known_names += benchmark
        if name in benchmark:
            return load_benchmark(benchmark.name, **options)[name]
    raise UnknownNameError("file, benchmark or phenomenon", name, known_names)


def _get_only_phenomenon(benchmark: Benchmark, name: str) -> Pairs:
    if len(benchmark) > 1:
        raise InputError(
            f"{name} has {len(benchmark)} phenomena: {format_name_list(benchmark)}. "
            f"Choose one, as in '{name.rstrip('/')}/{next(iter(benchmark))}'."
        )
    return next(iter(benchmark.values()))
