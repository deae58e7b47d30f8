"""A format-independent table of stimuli, which records each row's number in its source."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tlloc.core.errors import InputError, format_excerpt, format_name_list, format_option
from tlloc.stimuli.readers.cells import UnreadableCell, clean_texts, is_blank, parse_cells

MAX_BYTES = 2**30
MAX_ROWS = 4_000_000

_NON_ALPHANUMERIC = re.compile(r"[\W_]+")

Column = str | int  # a header or a zero-based index


@dataclass(frozen=True)
class Table:
    """Columns of cells. A missing cell is None or blank text.

    Attributes:
        source: The file's name, or the type of the source object.
        rows: Each row's number as the user sees it, in an editor or a spreadsheet.
        has_header: If False, `names` are generated, and columns can be selected only by index.
        typed: Whether cells keep their types. In a text file or a workbook, numbers are their displayed text.
    """

    source: str
    names: Sequence[str]
    columns: Sequence[Sequence[Any]]
    rows: Sequence[int]
    has_header: bool = True
    typed: bool = True

    def make_row_error(self, index: int, problem: str) -> InputError:
        return InputError(f"{self.source}, row {self.rows[index]}: {problem}")

    def find_column(self, known_headers: Iterable[str], argument: str) -> int | None:
        """Return the index of the only column whose normalized header is in `known_headers`, if there is one."""
        headers = set(known_headers)
        matches = [
            index for index, name in enumerate(self.names) if self.has_header and normalize_header(name) in headers
        ]
        if len(matches) > 1:
            raise InputError(
                f"{self.source}: the columns {format_name_list([self.names[index] for index in matches])} could each "
                f"be the {argument} column. Say which with {format_option(argument)}, by name or by position from 0."
            )
        return matches[0] if matches else None

    def resolve_column(self, column: Column, argument: str) -> int:
        """Return the index of `column`, the value of the user's option `argument`."""
        index: int | None
        if isinstance(column, int):
            index = column if 0 <= column < len(self.names) else None
        elif self.names.count(column) == 1:
            index = self.names.index(column)
        else:
            index = self.find_column([normalize_header(column)], argument)
        if index is None:
            raise InputError(
                f"{self.source} has no column {column!r}. Set {format_option(argument)} to one of: "
                f"{format_name_list(self.names)}."
            )
        return index

    def get_texts(self, column: int, remedy: str = "Fill it in, or delete the row.") -> list[str]:
        """Return the stripped cells of `column`. Raise if one is empty or is not text."""
        return list(map(str.strip, self.get_raw_texts(column, remedy)))

    def get_raw_texts(self, column: int, remedy: str, *, clean: bool = True) -> list[str]:
        texts = list(self.columns[column])
        if set(map(type, texts)) - {str}:
            texts = [self.get_cell_text(column, index) for index in range(len(texts))]
        texts = clean_texts(texts) if clean else texts
        if not all(map(str.strip, texts)):
            index = list(map(str.strip, texts)).index("")
            raise self.make_row_error(index, f"the cell in column {self.names[column]!r} is empty. {remedy}")
        return texts

    def get_cell_text(self, column: int, index: int) -> str:
        cell = self.columns[column][index]
        name = self.names[column]
        if isinstance(cell, str | None):
            return cell or ""
        if type(cell) is int:
            return str(cell)
        if isinstance(cell, UnreadableCell):
            raise self.make_row_error(index, f"the cell in column {name!r} holds {cell.cause}")
        raise self.make_row_error(
            index, f"column {name!r} holds {format_excerpt(str(cell))}, which is not text. Store it as text."
        )

    def select_rows(self, indices: Sequence[int]) -> Table:
        columns = [[cells[index] for index in indices] for cells in self.columns]
        return Table(self.source, self.names, columns, [self.rows[i] for i in indices], self.has_header, self.typed)

    def get_metadata(self, used: Iterable[int | None], identifiers: Collection[str] = ()) -> dict[str, Sequence[Any]]:
        """Return the columns not in `used`, by name. Numbers are parsed, but `identifiers` such as 2.10 stay text."""
        metadata: dict[str, Sequence[Any]] = {}
        for index in sorted(set(range(len(self.names))).difference(used)):
            name, cells = self.names[index], self.columns[index]
            if not name and all(map(is_blank, cells)):
                continue
            name = f"{name or 'column'}_{index}" if not name or name in metadata else name
            metadata[name] = cells if self.typed else parse_cells(cells, is_name=normalize_header(name) in identifiers)
        return metadata


def normalize_header(name: object) -> str:
    """Normalize `name` for comparison, so that "Sentence Good", "sentence_good" and "sentenceGood" are equal."""
    return _NON_ALPHANUMERIC.sub("", str(name)).casefold()


def check_size(source: str, n_bytes: int = 0, n_rows: int = 0) -> None:
    if n_bytes > MAX_BYTES or n_rows > MAX_ROWS:
        raise InputError(
            f"{source} is too large: the limit is {MAX_BYTES / 2**30:g} GiB and {MAX_ROWS:,} rows. "
            "Split it, or take a sample; a few thousand pairs give a stable ranking."
        )
