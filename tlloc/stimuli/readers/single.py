"""Reads `Texts` from a table with one text in each row, or from a file with one on each line."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from tlloc.core.errors import InputError, format_excerpt, format_name_list
from tlloc.core.options import validate_options
from tlloc.stimuli.readers import corpus, records
from tlloc.stimuli.readers.answers import read_answer_cells, read_answers
from tlloc.stimuli.readers.cells import has_strings, is_blank
from tlloc.stimuli.readers.columns import Columns, is_token_id_header
from tlloc.stimuli.readers.exported import is_exported_texts, read_exported_texts
from tlloc.stimuli.readers.literals import parse_list
from tlloc.stimuli.readers.sources import TableOpener
from tlloc.stimuli.readers.table import MAX_ROWS, Column, Table, check_size, normalize_header
from tlloc.stimuli.readers.texts import parse_structured_column
from tlloc.stimuli.texts import Texts

_TEXT_HEADERS = (*corpus.TEXT_HEADERS, frozenset(["prompt", "prompts", "messages"]))


def read_texts(
    source: Any,
    text: Column | None = None,
    answer: Column | tuple[Column, Column] | None = None,
    *,
    exact_answers: bool = False,
    token_ids: bool | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8",
) -> Texts:
    """Read texts from a table that `read_pairs` opens, a text file, a list of records or a dict of columns.

    Name a column by its header or by its position from 0, and a nested JSON field as in "rewrite.prompt". Every other
    column is kept as metadata. The keyword-only arguments are those of `read_pairs`.

    Args:
        text: The column of strings, chats, token ids or dicts of regions. By default "text", a similar header, or the
            only column of strings. Without `answer`, rows in which it is blank are skipped.
        answer: The column of answers, or the columns `(right, wrong)`. A cell may hold a list of answers.
    """
    options = {name: value for name, value in locals().items() if name not in ("source", "text", "answer")}
    options = validate_options(read_texts, options, "read_texts")
    file_options = {name: options.pop(name) for name in ("sheet", "encoding") if name in options}
    answer_columns = () if answer is None else tuple(answer) if isinstance(answer, tuple | list) else (answer,)
    if len(answer_columns) > 2 or not all(type(column) in (str, int) for column in answer_columns):
        raise InputError(f"answer must be a column or a tuple of two, (right, wrong), not {answer!r}.")
    if text is not None and type(text) not in (str, int):
        raise InputError(f"text must be a column's header or position, not {text!r}.")
    columns = _TextColumns(text=text, answer_columns=answer_columns, **options)
    table = _open_table(source, TableOpener(columns, **file_options), columns)
    if not table.rows:
        raise InputError(f"{table.source} has no rows of data. Add a row for each text.")
    name = Path(source).stem if isinstance(source, str | PathLike) else ""
    if is_exported_texts(table, text, answer_columns):
        return read_exported_texts(table, columns, name)
    return _extract_texts(_flatten_fields(table, text), columns, name)


@dataclass(frozen=True)
class _TextColumns(Columns):
    """The arguments of `read_texts` that select columns."""

    text: Column | None = None
    answer_columns: tuple[Column, ...] = ()

    @property
    def may_have_one_column(self) -> bool | None:
        if self.answer_columns or isinstance(self.text, int):
            return False
        return True if self.header is None else None

    def matches_header(self, cells: Iterable[object]) -> bool:
        names = {normalize_header(cell) for cell in cells if isinstance(cell, str)}
        if isinstance(self.text, str):
            return normalize_header(self.text) in names
        return any(names & headers for headers in _TEXT_HEADERS)


def _open_table(source: Any, opener: TableOpener, columns: _TextColumns) -> Table:
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser()
        return _read_non_tabular_file(path, opener, columns) or _read_tabular_file(path, opener, columns)
    if isinstance(source, Mapping) and all(isinstance(cells, list | tuple) for cells in source.values()):
        return records.make_table_from_columns({str(key): list(cells) for key, cells in source.items()}, "The dict")
    if isinstance(source, list | tuple):
        return _convert_values(enumerate(source), "The list")
    if hasattr(source, "take") and hasattr(source, "features") and not hasattr(source, "__len__"):
        raise InputError("source is a streamed dataset, which may be endless. Pass list(source.take(1000)).")
    return opener.open_table(source)


def _read_tabular_file(path: Path, opener: TableOpener, columns: _TextColumns) -> Table:
    """Open `path`. A first row without a known header is a header if it has a string above a column of numbers."""
    table = opener.open_table(path)
    if table.has_header or columns.header is not None:
        return table
    table = replace(opener, columns=replace(columns, header=False)).open_table(path)
    if any(has_strings(cells) and not has_strings(cells[1:]) and any(cells[1:]) for cells in table.columns):
        return replace(opener, columns=replace(columns, header=True)).open_table(path)
    return table


def _read_non_tabular_file(path: Path, opener: TableOpener, columns: _TextColumns) -> Table | None:
    """Read lines, bare JSON strings or gzipped JSON Lines. Returns None for any other file."""
    if not path.is_file():
        return None
    suffix, is_compressed = corpus.split_compression(path)
    if suffix in corpus.LINE_SUFFIXES and columns.may_have_one_column and columns.text is None:
        lines = list(islice(corpus.read_lines(path, opener.encoding), MAX_ROWS + 1))
        cells = re.split(r"\t|[,;](?! )", lines[0][1]) if lines else []
        # A word such as "sentence" is a header only above sentences.
        if columns.matches_header(cells) and (len(cells) > 1 or any(" " in line for _, line in lines[1:2])):
            return None
        return replace(_convert_values(lines, str(path)), typed=False)
    if suffix == ".json" and not is_compressed:
        strings = corpus.parse_json_strings(path, opener.encoding)
        return None if strings is None else _convert_values(enumerate(strings, start=1), str(path))
    if suffix in (*corpus.JSON_LINES_SUFFIXES, ".json"):
        _, first_line = next(corpus.read_lines(path, opener.encoding), (0, ""))
        if is_compressed or re.match(r'\s*(?:"|\[\s*\d)', first_line):
            return _convert_values(corpus.parse_json_values(path, opener.encoding), str(path))
    return None


def _convert_values(numbered_values: Iterable[tuple[int, Any]], source: str) -> Table:
    """Make a table of records. Any other value is the text of its row."""
    numbered_values = list(islice(numbered_values, MAX_ROWS + 1))
    check_size(source, n_rows=len(numbered_values))
    values = [dict(value) if isinstance(value, Mapping) else {"text": value} for _, value in numbered_values]
    return records.convert_records(values, [row for row, _ in numbered_values], source)


def _flatten_fields(table: Table, text: Column | None) -> Table:
    """Replace each column of dicts by a column for each key. Dicts of strings that `text` selects are regions."""

    def flatten_column(name: str, cells: Sequence[Any], is_text: bool) -> Iterator[tuple[str, Sequence[Any]]]:
        if is_text or not any(cells) or not all(isinstance(cell, Mapping | None) for cell in cells):
            yield name, cells
            return
        for key in dict.fromkeys(key for cell in cells for key in cell or ()):
            yield from flatten_column(
                field := f"{name}.{key}", [(cell or {}).get(key) for cell in cells], field == text
            )

    columns: list[tuple[str, Sequence[Any]]] = []
    for name, cells in zip(table.names, table.columns, strict=True):
        columns += flatten_column(name, cells, name == ("text" if text is None else text))
    return replace(table, names=[name for name, _ in columns], columns=[cells for _, cells in columns])


def _extract_texts(table: Table, columns: _TextColumns, name: str) -> Texts:
    text_column = _select_text_column(table, columns)
    answer_columns = tuple(table.resolve_column(column, "answer") for column in columns.answer_columns)
    if len({text_column, *answer_columns}) <= len(answer_columns):
        raise InputError(f"{table.source}: text and answer name the same column twice. Name different ones.")
    if not answer_columns:
        table = table.select_rows([i for i, cell in enumerate(table.columns[text_column]) if not is_blank(cell)])
        if not table.rows:
            raise InputError(f"{table.source}: the column {table.names[text_column]!r} is empty. Name another as text.")
    values = _read_text_column(table, text_column, columns)
    metadata = table.get_metadata([text_column, *answer_columns], columns.identifiers)
    make_texts = Texts.from_regions if isinstance(values[0], Mapping) else Texts
    try:
        texts = make_texts(values, metadata=metadata, name=name, exact_answers=columns.exact_answers)
    except InputError as error:
        raise InputError(f"{table.source}: {error}") from None
    answers: Any = None
    match answer_columns:
        case (right, wrong):
            answers = read_answers(table, (right, wrong), texts.texts, columns)
        case (_,):
            (answers,) = read_answer_cells(table, answer_columns, texts.texts, columns)
    return texts if answers is None else replace(texts, answers=answers)


def _select_text_column(table: Table, columns: _TextColumns) -> int:
    if not table.has_header and columns.header is None and not table.typed:
        first_row = format_name_list([format_excerpt(str(cells[0]), 40) for cells in table.columns])
        raise InputError(
            f"{table.source}: no row has the column {columns.text if isinstance(columns.text, str) else 'text'!r}. Row "
            f"{table.rows[0]} has {first_row}. Pass header=True if that row is a header, or header=False if it is "
            "data. If several columns hold strings, also select one with text=, by name or by position from 0."
        )
    if columns.text is not None:
        return table.resolve_column(columns.text, "text")
    candidates = corpus.find_text_columns(table.names, table.columns, _TEXT_HEADERS)
    if len(candidates := candidates or list(range(len(table.names)))) != 1:
        raise InputError(
            f"{table.source}: cannot tell which of the columns {format_name_list(table.names)} holds the texts. Name "
            "it with text=, and any answers with answer=."
        )
    return candidates[0]


def _read_text_column(table: Table, column: int, columns: _TextColumns) -> list[Any]:
    """Return strings, chats, lists of token ids or dicts of regions."""
    cells = table.columns[column]
    if is_token_id_header(table.names[column]):
        cells = [_parse_token_ids(cell) if isinstance(cell, str) else cell for cell in cells]
    if all(isinstance(cell, list | tuple) and all(type(item) is int for item in cell) for cell in cells):
        return list(cells)
    if (values := parse_structured_column(table, column)) is not None:
        return values
    texts = table.get_raw_texts(column, "Fill it in, or delete the row.", clean=not columns.exact_answers)
    if not columns.exact_answers:
        # A line break that ends a prompt is part of it. In typed tables, so is a space on one side alone.
        texts = [
            text.lstrip().rstrip(" " if columns.answer_columns and text[-1] == "\n" else None)
            if not table.typed or text[0] == text[-1] == " "
            else text
            for text in texts
        ]
    return _fill_subjects(table, column, texts)


def _parse_token_ids(cell: str) -> list[int] | str:
    members = parse_list(cell)
    return list(map(int, members)) if members and all(map(str.isdecimal, members)) else cell


def _fill_subjects(table: Table, column: int, texts: list[str]) -> list[Any]:
    """Fill in templates such as CounterFact's "{} is located in" from the field "subject" beside them, as a region."""
    parent, separator, _ = table.names[column].rpartition(".")
    if (subject_name := f"{parent}{separator}subject") not in table.names or any(t.count("{}") != 1 for t in texts):
        return texts
    parts = zip(texts, table.get_texts(table.names.index(subject_name)), strict=True)
    return [
        {"before": template.partition("{}")[0], "subject": subject, "after": template.partition("{}")[2]}
        for template, subject in parts
    ]
