"""Finds and parses the column that labels sentences as good or bad."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tlloc.core.errors import InputError, format_excerpt, format_name_list, format_option
from tlloc.stimuli.readers import columns as known
from tlloc.stimuli.readers.cells import is_blank
from tlloc.stimuli.readers.columns import Columns
from tlloc.stimuli.readers.table import Table, normalize_header

_GOOD = "+ 1 1.0 +1 true yes ok ✓ good grammatical gram acceptable clean correct".split()
_BAD = "- -- − – 0 0.0 -1 false no bad ungrammatical ungram unacceptable corrupt corrupted incorrect wrong".split()
_STARS = "* ** *? ?* ∗".split()
_DEFAULT_LABELS = dict.fromkeys(_GOOD, True) | dict.fromkeys(_BAD + _STARS, False)
_MAX_SEARCH_ROWS = 2000


def find_label(table: Table, columns: Columns) -> int | None:
    """Return the index of the label column. Raise if another two-valued column has an equally specific header."""
    if columns.label is not None:
        return table.resolve_column(columns.label, "label")
    label_columns = [i for i, cells in enumerate(table.columns) if _are_labels(cells[:_MAX_SEARCH_ROWS], columns)]
    if not table.has_header:
        return label_columns[0] if len(label_columns) == 1 else None
    ranks = {
        i: rank
        for rank, names in enumerate(known.LABEL_RANKS)
        for i, name in enumerate(table.names)
        if normalize_header(name) in names
    }
    if not (label_columns := [index for index in label_columns if index in ranks]):
        return table.find_column(known.LABEL, "label")
    two_valued = [
        i
        for i in ranks
        if len(set(map(_normalize_label, table.columns[i]))) == 2 and ranks[i] <= ranks[label_columns[0]]
    ]
    if len(candidates := sorted({*label_columns, *two_valued})) > 1:
        raise InputError(
            f"{table.source}: the columns {format_name_list([table.names[index] for index in candidates])} could each "
            f"be the label column. Say which with {format_option('label')}, and name its values with "
            f"{format_option('labels', ('good', 'bad'))} if they are your own."
        )
    return label_columns[0]


def read_labels(table: Table, label: int, columns: Columns) -> list[bool]:
    """Return whether each row is good, according to column `label`."""
    cells = table.columns[label]
    sides = _parse_labels(cells, columns)
    if None in sides:
        index = sides.index(None)
        description = "empty" if is_blank(cells[index]) else format_excerpt(str(cells[index]), 100)
        raise table.make_row_error(
            index,
            f"the label in column {table.names[label]!r} is {description}. Use +/-, 1/0, true/false or good/bad, "
            f"name your own with {format_option('labels', ('good', 'bad'))}, or name another column with "
            f"{format_option('label')}.",
        )
    return list(map(bool, sides))


def count_leading_non_labels(cells: Sequence[Any], columns: Columns) -> int:
    return next(
        (index for index, side in enumerate(_parse_labels(cells[:_MAX_SEARCH_ROWS], columns)) if side is not None), 0
    )


def _parse_labels(cells: Sequence[Any], columns: Columns) -> list[bool | None]:
    keys = list(map(_normalize_label, cells))
    if columns.labels is not None:
        side_by_label = dict(zip(map(_normalize_label, columns.labels), (True, False), strict=True))
    else:  # where stars mark the bad sentences, the good ones are unmarked
        side_by_label = _DEFAULT_LABELS | ({} if set(keys).isdisjoint(_STARS) else {"": True})
    return list(map(side_by_label.get, keys))


def _are_labels(cells: Sequence[Any], columns: Columns) -> bool:
    """Whether most cells are labels, so that a mistyped label is not reported as a missing column."""
    sides = Counter(_parse_labels(cells, columns))
    return sides[True] > 0 and sides[False] > 0 and sides[None] <= max(len(cells) // 4, 1)


def _normalize_label(cell: object) -> str:
    return "" if cell is None else str(cell).strip().casefold()
