"""User-supplied benchmarks: a directory with one file per phenomenon, a workbook with one sheet each, or a table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tlloc.core.errors import InputError, format_name_list
from tlloc.stimuli.benchmarks.benchmark import Phenomenon
from tlloc.stimuli.benchmarks.files import Files
from tlloc.stimuli.folds import Fold
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.readers import extract_pairs, make_opener
from tlloc.stimuli.readers.cells import is_blank
from tlloc.stimuli.readers.columns import CATEGORY, PHENOMENON
from tlloc.stimuli.readers.table import normalize_header


def iter_directory_phenomena(files: Files, category: str | None = None, **options: Any) -> Iterator[Phenomenon]:
    """Yield a phenomenon for each file, named after it. The category is its subdirectory, or else a column's value."""
    opener = make_opener(options, _validate_column_names(category))
    paths = [PurePosixPath(file) for file in files.list()]
    stem_counts = Counter(path.stem for path in paths)

    def read_file(file: Path) -> Pairs:
        return extract_pairs(opener.open_table(file), opener.columns, file.stem)

    def read_category(file: Path) -> str | None:
        try:
            pairs = read_cached(file)
        except InputError, OSError:
            return None  # the error is raised when these pairs are accessed
        return _infer_category(pairs, str(file), category)

    read_cached = cache(read_file)
    for path in paths:
        name = path.stem if stem_counts[path.stem] == 1 else str(path.with_suffix(""))
        file = files.open(str(path))
        in_subdirectory = bool(path.parent.name) and category is None
        yield Phenomenon(
            name, str(path.parent) if in_subdirectory else partial(read_category, file), partial(read_cached, file)
        )


def iter_source_phenomena(
    source: Any, name: str, phenomenon: str | None = None, category: str | None = None, **options: Any
) -> Iterator[Phenomenon]:
    """Yield a phenomenon for each sheet of `source` or, for a single table, for each value of a column."""
    opener = make_opener(options, _validate_column_names(phenomenon, category))
    tables = opener.open_tables(source)
    for title, table in tables.items():
        pairs = extract_pairs(table, opener.columns, title if len(tables) > 1 else name)
        groups = (
            list(iter_table_phenomena(pairs, table.source, phenomenon, category))
            if len(tables) == 1 or phenomenon
            else []
        )
        yield from groups or [
            Phenomenon(title, _infer_category(pairs, table.source, category), partial(pairs.__getitem__, slice(None)))
        ]


def iter_table_phenomena(
    pairs: Pairs, source: str, phenomenon: str | None = None, category: str | None = None
) -> Iterator[Phenomenon]:
    """Group `pairs` by the metadata column `phenomenon`, or a detected one. Without either, yield one phenomenon."""
    key = _require_column(pairs, source, "phenomenon", phenomenon) if phenomenon else _detect_phenomenon_column(pairs)
    if key is None:
        yield Phenomenon(pairs.name, _infer_category(pairs, source, category), lambda: pairs)
        return
    category = (
        _require_column(pairs, source, "category", category)
        if category
        else _find_column(pairs, CATEGORY, excluded=key)
    )

    rows_by_name: dict[str, list[int]] = {}
    for index, value in enumerate(pairs.metadata[key]):
        if is_blank(value):
            text = (pairs.good + pairs.bad)[index]
            raise InputError(f"{source}: the row with {text!r} has no {key}. Fill it in, or change phenomenon=.")
        rows_by_name.setdefault(str(value).strip(), []).append(index)
    for name, row_indices in rows_by_name.items():
        cells = [pairs.metadata[category][index] for index in row_indices] if category else []
        yield Phenomenon(name, _get_single_category(cells, source, name), partial(_select_rows, pairs, row_indices))


def _infer_category(pairs: Pairs, source: str, category_column: str | None) -> str | None:
    """Return the category of all `pairs`, from the column `category_column` or a detected one.

    A detected column is used only if it has a single value that is not merely the phenomenon's name.
    """
    if category_column:
        return _get_single_category(
            pairs.metadata[_require_column(pairs, source, "category", category_column)], source, pairs.name
        )
    categories = _list_distinct_values(pairs.metadata[column]) if (column := _find_column(pairs, CATEGORY)) else []
    return (
        categories[0]
        if len(categories) == 1 and (categories[0] != pairs.name or normalize_header(column) == "category")
        else None
    )


def _get_single_category(cells: Sequence[Any], source: str, phenomenon: str) -> str | None:
    if len(values := _list_distinct_values(cells)) > 1:
        raise InputError(
            f"{source}: {phenomenon!r} has several categories ({format_name_list(values)}). Give it one, or change "
            "category=."
        )
    return values[0] if values else None


def _list_distinct_values(cells: Sequence[Any]) -> list[str]:
    return sorted({str(cell).strip() for cell in cells if not is_blank(cell)})


def _validate_column_names(*columns: str | None) -> tuple[str, ...]:
    if not all(isinstance(column, str | None) for column in columns):
        raise InputError("phenomenon= and category= each take the name of a column.")
    return tuple(filter(None, columns))


def _detect_phenomenon_column(pairs: Pairs) -> str | None:
    """Detect the phenomenon column. Outside the BLiMP and RuBLiMP layouts, UID and PID are identifiers."""
    names = set(map(normalize_header, pairs.metadata))
    is_phenomenon_id = {
        "uid": "linguisticsterm" in names or {"pairid", "phenomenon"} <= names,
        "pid": {"phenomenon", "sourceword"} <= names,
    }
    return _find_column(pairs, [name for name in PHENOMENON if is_phenomenon_id.get(name, True)])


def _find_column(pairs: Pairs, names: Sequence[str], excluded: str | None = None) -> str | None:
    return next(
        (key for name in names for key in pairs.metadata if normalize_header(key) == name and key != excluded), None
    )


def _require_column(pairs: Pairs, source: str, argument: str, name: str) -> str:
    if column := _find_column(pairs, [normalize_header(name)]):
        return column
    raise InputError(f"{source} has no column {name!r}. Set {argument}= to one of: {format_name_list(pairs.metadata)}.")


def _select_rows(pairs: Pairs, row_indices: list[int]) -> Pairs:
    rows = np.array(row_indices)
    n_good = len(pairs.good)
    return pairs.take(Fold(rows, rows) if pairs.paired else Fold(rows[rows < n_good], rows[rows >= n_good] - n_good))
