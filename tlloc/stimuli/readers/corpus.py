"""Streams the texts of a corpus: a file, a table, a dataset or any iterable."""

import codecs
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

lazy import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from tlloc.core.errors import InputError, format_excerpt, format_name_list
from tlloc.stimuli.readers.cells import clean_texts, has_strings, is_blank
from tlloc.stimuli.readers.sources import SUFFIXES, get_class_names, read_file_tables, read_text
from tlloc.stimuli.readers.table import Table, normalize_header
from tlloc.stimuli.text_types import is_unicode

LINE_SUFFIXES = (".txt", ".text", ".md", ".raw", "")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_FILE_SUFFIXES = tuple(filter(None, dict.fromkeys((*SUFFIXES, *LINE_SUFFIXES, ".gz"))))
# A header of the first set takes precedence over those of the second.
TEXT_HEADERS = (
    frozenset(["text", "texts"]),
    frozenset("sentence sentences content document passage paragraph article stimulus".split()),
)
_SAMPLE_ROW_COUNT = 100  # from which the columns that hold strings are identified


def iterate_texts(source: Any, column: str | None = None, *, argument: str = "corpus") -> Iterator[str]:
    """Return an iterator over the non-blank texts of `source`.

    The first text is read at once, so a missing file, an ambiguous column or an empty source raises here. Text, JSON
    Lines and Parquet files, datasets and iterators are streamed. CSV, xlsx and JSON files are read whole.

    Args:
        source: A path, a DataFrame, a Series, a dict of columns, a `datasets` dataset, one text, or an iterable of
            texts, records or paths. A text file has one text on each line. `is_path` says which strings are paths.
        column: The column of texts. By default "text", a similar header, or the only column of strings.
        argument: The name of the caller's parameter, for error messages.
    """
    texts = _CorpusReader(column, argument).read_source(source)
    if (first_text := next(texts, None)) is None:
        raise InputError(f"{argument} is empty. Give at least one text.")
    return chain([first_text], texts)


def is_path(source: object) -> bool:
    """Whether `source` is a path. A string is one if it exists, has a known suffix, or looks like one."""
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    if not source.strip() or "\n" in source:
        return False
    looks_like_path = (source.isascii() and " " not in source) or re.match(r"[\w.~:-]*[/\\][\w.-]", source) is not None
    return looks_like_path or source.lower().endswith(_FILE_SUFFIXES) or os.path.exists(source)  # noqa: PTH110 (never raises)


@dataclass(frozen=True)
class _CorpusReader:
    column: str | None
    argument: str

    def read_source(self, source: Any) -> Iterator[str]:
        class_names = get_class_names(source)
        if is_path(source):
            return self._read_file(Path(source).expanduser())
        if class_names & {"DatasetDict", "IterableDatasetDict"}:
            if len(source) != 1:
                raise InputError(
                    f"{self.argument} has the splits {format_name_list(source)}. Select one, as in "
                    f"{self.argument}=dataset[{str(next(iter(source), 'train'))!r}]."
                )
            return self.read_source(next(iter(source.values())))
        if "DataFrame" in class_names and hasattr(source, "iloc"):
            columns = [source.iloc[:, index] for index in range(source.shape[1])]
            return self._read_columns(list(map(str, source.columns)), columns, self.argument)
        if isinstance(source, Mapping):
            if any(isinstance(cells, str | Mapping) or not hasattr(cells, "__len__") for cells in source.values()):
                raise InputError(
                    f"{self.argument} is a {type(source).__name__} whose values are not columns. Give a list of texts, "
                    "such as list(mapping.values()), or {'text': [...]}."
                )
            return self._read_columns(list(map(str, source)), list(source.values()), self.argument)
        if class_names & {"Dataset", "IterableDataset"} and hasattr(source, "with_format"):
            return self._read_items(source.with_format(None))
        if isinstance(source, bytes) or not isinstance(source, Iterable):
            raise InputError(
                f"{self.argument} must be texts, a table, a dataset or a path, not {type(source).__name__}."
            )
        return self._read_items([source] if isinstance(source, str) else source)

    def _read_items(self, source: Iterable[Any]) -> Iterator[str]:
        items = iter(source)
        head = list(islice(items, 1))
        if head and isinstance(head[0], Mapping):
            return self._read_records(enumerate(chain(head, items)), self.argument)
        if head and _is_listed_path(head[0]):
            return chain.from_iterable(self._read_file(Path(path).expanduser()) for path in chain(head, items))
        return _validate_texts(enumerate(chain(head, items)), self.argument)

    def _read_records(self, records: Iterator[tuple[int, Any]], source_name: str) -> Iterator[str]:
        def check_record(row: int, record: Any) -> tuple[int, Mapping[Any, Any]]:
            if not isinstance(record, Mapping):
                raise InputError(f'{source_name}, row {row}: expected a record, such as {{"text": ...}}.')
            return row, record

        checked_records = (check_record(*numbered_record) for numbered_record in records)
        if not (sample := list(islice(checked_records, _SAMPLE_ROW_COUNT))):
            return iter(())
        keys = list(dict.fromkeys(key for _, record in sample for key in record))
        columns = [[record.get(key) for _, record in sample] for key in keys]
        key = keys[self._select_column(list(map(str, keys)), columns, source_name)]

        def get_cell(row: int, record: Mapping[Any, Any]) -> tuple[int, Any]:
            if key not in record:
                raise InputError(f"{source_name}, row {row}: there is no field {key!r}. Add it, or remove the row.")
            return row, record[key]

        return _validate_texts(
            (get_cell(*numbered_record) for numbered_record in chain(sample, checked_records)), source_name
        )

    def _read_columns(self, names: Sequence[str], columns: Sequence[Iterable[Any]], source_name: str) -> Iterator[str]:
        return _validate_texts(enumerate(columns[self._select_column(names, columns, source_name)]), source_name)

    def _select_column(self, names: Sequence[str], columns: Sequence[Iterable[Any]], source_name: str) -> int:
        if self.column is not None:
            return Table(source_name, names, [], []).resolve_column(self.column, "column")
        candidates = find_text_columns(names, columns, TEXT_HEADERS)
        if len(candidates) == 1:
            return candidates[0]
        raise self._make_column_error(source_name, names, names[candidates[0]] if candidates else "name")

    def _make_column_error(self, source_name: str, names: Sequence[str], example: str) -> InputError:
        return InputError(
            f"{source_name}: cannot tell which of the columns {format_name_list(names)} holds the texts. Give one "
            "column the "
            f"header 'text', or load the table and pass one column, as in {self.argument}=table[{example!r}]."
        )

    def _read_file(self, path: Path) -> Iterator[str]:
        """Stream the texts of `path`, with the cleaning that `read_pairs` applies."""
        texts = (clean_texts([text])[0].strip() for text in self._read_raw_file(path))
        return filter(None, texts)

    def _read_raw_file(self, path: Path) -> Iterator[str]:
        if path.is_dir():
            raise InputError(
                f"{self.argument} is the directory {path}. Pass a file, or a list of files such as "
                f"sorted(Path({str(path)!r}).glob('*.txt'))."
            )
        if not path.exists():
            raise FileNotFoundError(
                f"{self.argument}: there is no file {path}. Check the name and the working directory. For a dataset on "
                "the hub, pass the result of datasets.load_dataset. For a literal text, pass it in a list."
            )
        suffix, is_compressed = split_compression(path)
        if suffix in JSON_LINES_SUFFIXES or (is_compressed and suffix == ".json"):
            return self._read_records(parse_json_values(path), str(path))
        if suffix in LINE_SUFFIXES and self.column is None and not self._has_tab_separated_header(path):
            return (line for _, line in read_lines(path))
        if suffix == ".json" and (strings := parse_json_strings(path)) is not None:
            return _validate_texts(enumerate(strings, start=1), str(path))
        if suffix == ".parquet" and not is_compressed:
            return self._read_parquet(path)
        return self._read_table_file(path)

    def _is_header(self, cells: Sequence[Any]) -> bool:
        headers = frozenset().union(*TEXT_HEADERS) if self.column is None else {normalize_header(self.column)}
        return any(isinstance(cell, str) and normalize_header(cell) in headers for cell in cells)

    def _has_tab_separated_header(self, path: Path) -> bool:
        """Whether `path` starts with a tab-separated header. Spreadsheets save such tables as .txt."""
        cells = next((line for _, line in read_lines(path)), "").split("\t")
        return len(cells) > 1 and self._is_header(cells)

    def _read_table_file(self, path: Path) -> Iterator[str]:
        table, *other_tables = read_file_tables(path, self._is_header, one_column=True).values()
        if other_tables:
            raise InputError(f"{path} has several sheets of texts. Save one as CSV, or pass it as a DataFrame.")
        if not table.has_header:
            raise InputError(
                f"{path} has no column {self.column or 'text'!r}: its first row is "
                f"{format_name_list([format_excerpt(str(cells[0]), 40) for cells in table.columns])}. Give the column "
                "of texts that "
                "header, pass that column of a DataFrame, or save a .txt file with one text on each line."
            )
        cells = table.columns[self._select_column(table.names, table.columns, table.source)]
        return _validate_texts(zip(table.rows, cells, strict=True), table.source)

    def _read_parquet(self, path: Path) -> Iterator[str]:
        try:
            with pq.ParquetFile(path) as file:
                if (sample := next(file.iter_batches(_SAMPLE_ROW_COUNT), None)) is None:
                    return
                columns = [column.to_pylist() for column in sample.columns]
                name = sample.column_names[self._select_column(sample.column_names, columns, str(path))]
                batches = (batch.column(0).to_pylist() for batch in file.iter_batches(1024, columns=[name]))
                yield from _validate_texts(enumerate(chain.from_iterable(batches)), str(path))
        except pa.ArrowException as error:
            raise InputError(f"{path} is not a Parquet file, or is damaged ({error}). Save it again.") from error


def find_text_columns(
    names: Sequence[str], columns: Sequence[Iterable[Any]], header_sets: Sequence[frozenset[str]]
) -> list[int]:
    """Return the columns that match the first matching set of headers or, if none does, those that hold strings."""
    string_columns = [index for index, cells in enumerate(columns) if has_strings(islice(cells, _SAMPLE_ROW_COUNT))]
    by_header = ([i for i, name in enumerate(names) if normalize_header(name) in headers] for headers in header_sets)
    return next(filter(None, by_header), string_columns)


def split_compression(path: Path) -> tuple[str, bool]:
    """Return the lowercase suffix before any .gz, and whether there is one."""
    is_compressed = path.suffix.lower() == ".gz"
    return (path.with_suffix("") if is_compressed else path).suffix.lower(), is_compressed


def _is_listed_path(item: object) -> bool:
    """Stricter than `is_path`, since a list is how a literal text is passed."""
    if not isinstance(item, str):
        return is_path(item)
    return item.lower().endswith(_FILE_SUFFIXES) and (" " not in item or os.path.isfile(item))  # noqa: PTH113 (never raises)


def _validate_texts(cells: Iterable[tuple[int, Any]], source_name: str) -> Iterator[str]:
    """Skip blank and missing cells, and raise on any other cell that is not text."""
    for row, cell in cells:
        if is_blank(cell) or (not isinstance(cell, str) and pd.isna(cell) is True):
            continue
        if not isinstance(cell, str):
            raise InputError(
                f"{source_name}, row {row}: {format_excerpt(str(cell))} is not text. Give one string per row."
            )
        if not is_unicode(cell):
            raise InputError(f"{source_name}, row {row}: {format_excerpt(cell)} contains a lone surrogate. Remove it.")
        yield cell if type(cell).__module__ != "numpy" else str(cell)


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[tuple[int, str]]:
    """Yield each non-blank line with its number. A byte-order mark takes precedence over `encoding`."""
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rb") as file:
            start = file.read(3)
        has_utf16_mark = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if has_utf16_mark else "utf-8-sig" if start == codecs.BOM_UTF8 else encoding
        with open_file(path, "rt", encoding=encoding) as file:
            yield from ((row, line) for row, line in enumerate(file, start=1) if line.strip())
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding.upper()} text ({error}). Save it as UTF-8.") from None
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}. Use a name such as 'utf-8' or 'cp1252'.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a gzip file, or is truncated ({error}). Copy it again.") from None


def parse_json_strings(path: Path, encoding: str = "utf-8") -> list[Any] | None:
    """Return the items of a JSON array that starts with a string, token ids or a chat, or None for other files."""
    if re.match(r'\s*\[\s*(?:"|\[\s*[\d{])', text := read_text(path, encoding)):
        with suppress(ValueError, RecursionError):  # read_file_tables reports the syntax error
            return list(json.loads(text))
    return None


def parse_json_values(path: Path, encoding: str = "utf-8") -> Iterator[tuple[int, Any]]:
    for line_number, line in read_lines(path, encoding):
        try:
            value = json.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}, line {line_number}: not valid JSON ({error}). Write one object on each line, or give a "
                "file of multi-line JSON the suffix .json."
            ) from None
        yield line_number, {"text": value} if isinstance(value, str) else value
