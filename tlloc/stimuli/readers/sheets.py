"""Finds the table in rows of cells, and splits delimited text into such rows."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from tlloc.core.errors import InputError
from tlloc.core.files import unescape_formula
from tlloc.stimuli.readers.cells import is_blank
from tlloc.stimuli.readers.table import Table, normalize_header

Row = tuple[int, Sequence[Any]]  # the row number and the cells
HeaderTest = Callable[[Sequence[Any]], bool]

_SEPARATORS = "\t,;|"
MAX_HEADER_SEARCH_ROWS = 50
_MAX_PREVIEW_LENGTH = 100_000  # below the csv module's field size limit


def read_delimited_table(
    text: str, source: str, is_header: HeaderTest, header: bool | None = None, *, one_column: bool | None = False
) -> Table:
    """Read `text` with the separator that yields a header or, failing that, rows of equal width.

    Args:
        one_column: Without a header, treat separators other than tabs as part of the sentences. None does so
            unless the separator occurs in the first row or, if `header` is False, in every row.
    """
    previews = {separator: _preview_rows(text[:_MAX_PREVIEW_LENGTH], separator) for separator in _SEPARATORS}

    def score_separator(separator: str) -> tuple[bool, bool, float]:
        rows = previews[separator]
        widths = [len(cells) for cells in rows]
        equal_width_count = max((widths.count(width) for width in set(widths) - {1}), default=0)
        return any(map(is_header, rows)), equal_width_count == len(rows), equal_width_count

    separator = max(_SEPARATORS, key=score_separator)
    rows = previews[separator]
    if one_column is None:
        one_column = any(len(cells) == 1 for cells in rows[: 1 if header else None])
    if one_column and not any(is_header(cells) and len(cells) > 1 for cells in rows):
        separator = "\t"
    table = make_table_from_rows(_split_rows(text, source, separator), source, is_header, header, delimited=True)
    if "'" not in text:
        return table
    columns = [[unescape_formula(cell) if cell[:1] == "'" else cell for cell in cells] for cells in table.columns]
    return replace(table, columns=columns)


def _split_rows(text: str, source: str, separator: str) -> list[Row]:
    """Return the non-empty rows of `text`, each with the number of its first line."""
    try:
        rows = _split_quoted(text, source, separator)
        if separator != "\t" or '"' not in text or not any("\t" in c and "\n" in c for _, cells in rows for c in cells):
            return rows
    except InputError:
        if separator != "\t":
            raise
    # Spreadsheets quote the cells of tab-separated text, and scripts mostly do not. If the quotation
    # marks do not parse as quoting, or would enclose whole rows, they are part of the sentences.
    return list(_parse_rows(text, source, separator, csv.QUOTE_NONE))


def _split_quoted(text: str, source: str, separator: str) -> list[Row]:
    try:
        return list(_parse_rows(text, source, separator, csv.QUOTE_MINIMAL))
    except InputError:
        # The csv module skips spaces before a quoted cell, but not after one.
        trimmed = re.sub(rf'(?<!")((?:"")*") +(?=[{separator}\r\n]|$)', r"\1", text)
        return list(_parse_rows(trimmed, source, separator, csv.QUOTE_MINIMAL))


def _parse_rows(text: str, source: str, separator: str, quoting: Any) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, tuple(cells)  # the garbage collector untracks a tuple, unlike a list
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{source}, row {line}: a cell is longer than the limit of {csv.field_size_limit():,} characters. "
                "Shorten it or, if it is not that long, close the quotation mark that it opens with."
            ) from None
        raise InputError(
            f"{source}, row {line}: the quotation marks do not pair up ({error}). Wrap a cell that "
            'holds one in quotation marks and double the inner ones, as in "She said ""no"".".'
        ) from None


def _preview_rows(text: str, separator: str) -> list[list[str]]:
    lines = islice(filter(str.strip, text.splitlines()), MAX_HEADER_SEARCH_ROWS)
    return [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]


def make_table_from_rows(
    rows: list[Row], source: str, is_header: HeaderTest, header: bool | None, *, delimited: bool
) -> Table:
    """Make a table of `rows`. Rows above the header are a title, and are dropped. Without a header, all are data."""
    if not rows:
        raise InputError(f"{source} is empty. Give it a header row, and a row for each text or pair.")
    detected_index = next((i for i, (_, cells) in enumerate(rows[:MAX_HEADER_SEARCH_ROWS]) if is_header(cells)), None)
    header_index = None if header is False else 0 if header and detected_index is None else detected_index
    if header_index is None:
        names = [f"column_{index}" for index in range(max(len(cells) for _, cells in rows))]
    else:
        names = ["" if cell is None else str(cell).strip() for cell in rows[header_index][1]]
        rows = list(_drop_repeated_headers(rows[header_index + 1 :], names))
        if delimited:
            _check_widths(rows, names, source)

    names += [""] * (max((len(cells) for _, cells in rows), default=0) - len(names))
    columns = [[cells[i] if i < len(cells) else "" for _, cells in rows] for i in range(len(names))]
    return Table(source, names, columns, [row_number for row_number, _ in rows], header_index is not None, typed=False)


def _drop_repeated_headers(rows: list[Row], names: list[str]) -> Iterator[Row]:
    """Drop the repeated headers of concatenated files, and reorder each file's columns to match `names`."""
    headers = [normalize_header(name) for name in names]
    sorted_headers = sorted(filter(None, headers))
    first_column = next((i for i, name in enumerate(headers) if name), 0)
    max_spaces = 2 + max(name.count(" ") for name in names)
    column_order = None
    for row_number, cells in rows:
        cell = cells[first_column] if first_column < len(cells) else None
        if isinstance(cell, str) and cell.count(" ") <= max_spaces and normalize_header(cell) in headers:
            row_headers = ["" if is_blank(cell) else normalize_header(cell) for cell in cells]
            if sorted(filter(None, row_headers)) == sorted_headers:
                column_indices = [row_headers.index(name) if name else index for index, name in enumerate(headers)]
                column_order = None if row_headers[: len(headers)] == headers else column_indices
                continue
        if column_order:
            cells = (*(cells[i] if i < len(cells) else "" for i in column_order), *cells[len(column_order) :])
        yield row_number, cells


def _check_widths(rows: list[Row], names: list[str], source: str) -> None:
    """Raise if a row is wider than `names`, which means that a separator in a sentence has shifted its cells."""
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for row_number, cells in rows:
        if len(cells) > width and any(map(str.strip, cells[width:])):
            raise InputError(
                f"{source}, row {row_number}: there are more cells than the header's {width}. Put quotation "
                "marks around a sentence that contains the separator, or give each column a name in one header row."
            )
