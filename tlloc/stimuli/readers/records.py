"""Makes a table of data whose columns are already named: JSON, Parquet, DataFrames and Datasets."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from tlloc.core.errors import InputError, format_name_list
from tlloc.stimuli.readers.table import Table, check_size
from tlloc.stimuli.text_types import is_chat, is_unicode


def read_json_table(text: str, source: str) -> Table:
    """Read `text` as JSON Lines or as one JSON document, depending on its content."""
    values, lines = _parse_json_values(text, source)
    is_document = len(values) == 1 and _is_document(values[0])
    table = _convert_document(values[0], source) if is_document else convert_records(values, lines, source)
    if re.search(r"\\u[dD][89a-fA-F]", text):
        for index, row in enumerate(zip(*table.columns, strict=True)):
            if not is_unicode(json.dumps([table.names, row], ensure_ascii=False)):
                raise table.make_row_error(
                    index, "an escape such as \\ud83d is half of a character (a lone surrogate). Remove it."
                )
    return table


def _parse_json_values(text: str, source: str) -> tuple[list[Any], Sequence[int]]:
    """Return the consecutive JSON values in `text`, and the line number at which each starts."""
    # The common case, one value per line, parses twice as fast when joined into one array.
    lines = text.rstrip().split("\n")
    try:
        values = json.loads(f"[{','.join(lines)}]")
        if len(values) == len(lines):
            return values, range(1, len(lines) + 1)
    except ValueError, RecursionError:
        pass

    decode = json.JSONDecoder().raw_decode
    values = []
    line_numbers = []
    position = 0
    line = 1
    counted_position = 0
    try:
        while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
            line = line + text.count("\n", counted_position, position)
            counted_position = position
            value, position = decode(text, position)
            values.append(value)
            line_numbers.append(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{source}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). Fix or delete it."
        ) from None
    except RecursionError, ValueError:
        raise InputError(
            f"{source}, line {line}: nested too deeply, or a number is too long. Write one flat object for each pair."
        ) from None
    return values, line_numbers


def _is_document(value: Any) -> bool:
    """Whether `value` is a whole JSON document, and not the only record of a JSON Lines file."""
    if not isinstance(value, dict):
        return True
    if any(map(is_chat, value.values())):
        return False
    return bool(_find_record_lists(value)) or all(isinstance(item, list | dict) for item in value.values())


def _find_record_lists(document: Mapping[str, Any]) -> list[str]:
    return [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]


def _convert_document(document: Any, source: str) -> Table:
    if isinstance(document, list):
        return convert_records(document, range(1, len(document) + 1), source)
    if not isinstance(document, dict):
        raise InputError(f'{source} holds no table. Write a list of objects, such as [{{"good": ..., "bad": ...}}].')
    if {"items", "predictions", "region_meta"} <= document.keys():
        raise InputError(f"{source} is a SyntaxGym suite. Open it with tlloc.load_benchmark('syntaxgym').")
    if len(keys := _find_record_lists(document)) > 1:
        raise InputError(
            f"{source} holds several lists of records ({format_name_list(keys)}). Save each in its own file."
        )
    if keys:
        return _convert_document(document[keys[0]], source)
    if all(isinstance(column, dict) for column in document.values()):  # pandas' default, by column and row
        rows = list(dict.fromkeys(chain.from_iterable(document.values())))
        document = {name: [column.get(row) for row in rows] for name, column in document.items()}
    return make_table_from_columns(
        {name: cells for name, cells in document.items() if isinstance(cells, list)}, source, 1
    )


def convert_records(records: list[Any], rows: Sequence[int], source: str) -> Table:
    if set(map(type, records)) - {dict}:
        row = next(row for row, record in zip(rows, records, strict=True) if not isinstance(record, dict))
        raise InputError(
            f'{source}, row {row}: expected an object with named fields, such as {{"good": ..., "bad": ...}}. '
            "Good and bad are never guessed from their order."
        )
    names = list(records[0]) if records else []
    try:
        if set(map(len, records)) <= {len(names)}:
            return Table(source, names, [tuple(map(itemgetter(name), records)) for name in names], rows)
    except KeyError:
        pass
    names = list(dict.fromkeys(chain.from_iterable(records)))
    return Table(source, names, [[record.get(name) for record in records] for name in names], rows)


def make_table_from_columns(columns: Mapping[str, list[Any]], source: str, first_row: int = 0) -> Table:
    n_rows = max(map(len, columns.values()), default=0)
    padded = [cells + [None] * (n_rows - len(cells)) for cells in columns.values()]
    return Table(source, list(columns), padded, range(first_row, first_row + n_rows))


def read_parquet_table(path: Path) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(str(path), sum(group.total_byte_size for group in groups), file.metadata.num_rows)
            return make_table_from_columns(file.read().to_pydict(), str(path))
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file, or is damaged ({error}). Save it again.") from error


def convert_frame_to_table(frame: Any) -> Table:
    check_size("The DataFrame", n_rows=len(frame))
    columns = []
    for _, column in frame.items():
        cells = column.astype(object).where(column.notna(), None).tolist()
        columns.append([cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells])
    has_header = not all(isinstance(name, int) for name in frame.columns)
    return Table("The DataFrame", list(map(str, frame.columns)), columns, range(len(frame)), has_header)


def convert_dataset_to_table(dataset: Any) -> Table:
    check_size("The Dataset", n_rows=len(dataset))
    columns = dataset.with_format(None)[:]
    for name, feature in dataset.features.items():
        # A class label's integer is arbitrary. Its name identifies the good side.
        if type(feature).__name__ == "ClassLabel":
            columns[name] = [
                None if class_index is None or class_index < 0 else feature.names[class_index]
                for class_index in columns[name]
            ]
    return make_table_from_columns(columns, "The Dataset")
