"""Reads the sheets of an xlsx workbook, with each cell as the spreadsheet displays it."""

import re
import warnings
import zipfile
from functools import cache, partial
from pathlib import Path
from typing import Any

lazy import openpyxl

from tlloc.core.errors import InputError, format_name_list, format_option
from tlloc.stimuli.readers.cells import UnreadableCell, is_blank
from tlloc.stimuli.readers.sheets import MAX_HEADER_SEARCH_ROWS, HeaderTest, Row, make_table_from_rows
from tlloc.stimuli.readers.table import Table, check_size

_MAX_CELLS = 20_000_000
_UNCOMPUTED = UnreadableCell(
    "a formula that was never computed. Open the workbook in a spreadsheet program, and save it."
)


def read_workbook_tables(path: Path, sheet: str | None, is_header: HeaderTest, header: bool | None) -> dict[str, Table]:
    """Return a table for `sheet`, or by default for each visible sheet that holds stimuli."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            with zipfile.ZipFile(file) as archive:
                check_size(str(path), sum(member.file_size for member in archive.infolist()))
            grids, titles = _read_grids(file, path, sheet)
        except InputError:
            raise
        except Exception as error:  # zipfile, zlib, the XML parser and openpyxl have no error class in common
            raise InputError(
                f"{path} is not an xlsx workbook, or is damaged ({error}). Save it again as xlsx or CSV."
            ) from error
    if not grids:
        raise InputError(f"{path} has the sheets {format_name_list(titles)}. Choose one with {format_option('sheet')}.")
    nonempty_titles = [title for title, rows in grids.items() if rows] or list(grids)[:1]
    titles_with_header = [
        title
        for title in nonempty_titles
        if any(is_header(cells) for _, cells in grids[title][:MAX_HEADER_SEARCH_ROWS])
    ]
    sources = {
        title: f"{path}, sheet {title!r}" if len(nonempty_titles) > 1 else str(path)
        for title in titles_with_header or nonempty_titles
    }
    return {
        title: make_table_from_rows(grids[title], name, is_header, header, delimited=False)
        for title, name in sources.items()
    }


def _read_grids(file: Any, path: Path, sheet: str | None) -> tuple[dict[str, list[Row]], list[str]]:
    workbook = openpyxl.load_workbook(file, keep_links=False)
    # openpyxl gives either the formulas or their values.
    load_values = cache(partial(openpyxl.load_workbook, file, keep_links=False, data_only=True))
    grids: dict[str, Any] = {}
    for worksheet in workbook.worksheets:
        if worksheet.title == sheet or (sheet is None and worksheet.sheet_state == "visible"):
            if worksheet.max_row * worksheet.max_column > _MAX_CELLS:
                raise InputError(
                    f"{path}, sheet {worksheet.title!r} spans more than the limit of {_MAX_CELLS:,} cells. Delete the "
                    "rows and columns beyond the table, or save it as CSV."
                )
            cells = [
                [
                    _format_cell(load_values()[worksheet.title][c.coordinate], True)
                    if c.data_type == "f"
                    else _format_cell(c, False)
                    for c in row
                ]
                for row in worksheet.iter_rows()
            ]
            rows = [(row_number, row) for row_number, row in enumerate(cells, start=1) if not all(map(is_blank, row))]
            for merged_range in worksheet.merged_cells.ranges:
                for row in cells[merged_range.min_row : merged_range.max_row]:
                    row[merged_range.min_col - 1] = cells[merged_range.min_row - 1][merged_range.min_col - 1]
            grids[worksheet.title] = rows
    return grids, workbook.sheetnames


def _format_cell(cell: Any, is_formula: bool) -> Any:
    value = cell.value
    if cell.data_type == "e":  # such as #NAME?, which a spreadsheet makes of a sentence that starts with = or -
        return UnreadableCell(f"the error {value}. Type the text again, with an apostrophe before it.")
    if value is None:
        return _UNCOMPUTED if is_formula and cell.data_type == "n" else ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        # Keep the trailing zeros of the number format, as in 2.10, but never round.
        decimals = re.fullmatch(r"0\.(0+)", cell.number_format)
        formatted = f"{value:.{len(decimals[1])}f}" if decimals else ""
        return (
            formatted
            if formatted and float(formatted) == value
            else str(value)
            if type(value) is int
            else f"{value:.15g}"
        )
    return value
