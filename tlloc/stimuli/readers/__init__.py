"""Reads pairs from files and in-memory tables.

`sources` opens a file as a `Table`, using `sheets`, `workbooks` or `records`. The headers determine the layout: `wide`
(one pair per row), `long` (one sentence per row), `word_cells`, or `exported` by `Pairs.to_csv`. `corpus` streams
single texts from the same sources.
`single` reads them as `Texts`.
"""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from tlloc.core.errors import InputError, format_excerpt, format_name_list, format_option
from tlloc.core.options import validate_options
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.readers.cells import is_blank
from tlloc.stimuli.readers.columns import POSSIBLE_PREFIX, Columns
from tlloc.stimuli.readers.exported import get_exported_layout, read_exported
from tlloc.stimuli.readers.long import find_labelled, read_long
from tlloc.stimuli.readers.sources import TableOpener
from tlloc.stimuli.readers.table import Column, Table, normalize_header
from tlloc.stimuli.readers.wide import find_sides, read_wide
from tlloc.stimuli.readers.word_cells import convert_to_labelled_sentences, has_word_cells


def read_pairs(
    source: Any,
    *,
    good: Column | None = None,
    bad: Column | None = None,
    answers: tuple[Column, Column] | Literal[False] | None = None,
    exact_answers: bool = False,
    token_ids: bool | None = None,
    prefix: Column | None = None,
    ending: Column | None = None,
    sentence: Column | None = None,
    label: Column | None = None,
    item: Column | tuple[Column, ...] | None = None,
    labels: tuple[object, object] | None = None,
    first: Literal["good", "bad"] | None = None,
    paired: bool = True,
    header: bool | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8",
) -> Pairs:
    """Read pairs from a CSV, TSV, xlsx, JSON, JSON Lines or Parquet file, a DataFrame or a Dataset.

    The usual column names are recognized. Name others by their header, or by their position from 0.
    Every other column is kept as metadata.

    Args:
        good: The column of good sentences, in a table with one pair in each row. `bad` names the other column.
        answers: For prompts, the columns of the right and the wrong answer. A cell may hold a list of answers. Texts
            whose header has "clean", "prompt", "prefix" or "problem" need answers or an `ending`; pass False if
            they are complete sentences.
        exact_answers: Take texts and answers exactly as they are, and put no space between them.
        token_ids: Whether answers that are integers are token ids or text. Needed if their header does not say.
        prefix: A column of text that goes before both sides. `ending` names one that goes after both.
        sentence: The column of sentences, in a table with one sentence in each row. `label` names the column that says
            which are good.
        item: The column or columns that link a sentence to its partner. By default, partners are in adjacent rows.
        labels: The labels of a good and a bad sentence, if they are not +/-, 1/0, true/false, good/bad or a star.
        first: Whether the "good" or the "bad" sentence comes first, for rows that alternate and have no labels.
        paired: Pass False for two independent lists, such as sentences and nonwords.
        header: Whether the first row names the columns. Needed only to pick columns by position.
        sheet: The sheet to read, if several sheets of a workbook hold stimuli.
        encoding: The encoding of a text file that has no byte-order mark.
    """
    options = {name: value for name, value in locals().items() if name != "source"}
    opener = make_opener(options)
    return extract_pairs(
        opener.open_table(source), opener.columns, Path(source).stem if isinstance(source, str | PathLike) else ""
    )


def make_opener(options: Mapping[str, Any], grouped_by: tuple[str, ...] = ()) -> TableOpener:
    """Make a `TableOpener` from the options of `read_pairs`."""
    validated_options = validate_options(read_pairs, options, "read_pairs")
    file_options = {name: validated_options.pop(name) for name in ("sheet", "encoding") if name in validated_options}
    return TableOpener(Columns(**validated_options, grouped_by=grouped_by), **file_options)


def extract_pairs(table: Table, columns: Columns, name: str) -> Pairs:
    if not table.rows:
        raise InputError(f"{table.source} has no rows of data. Add a row for each pair.")
    if layout := get_exported_layout(table, columns):
        return read_exported(table, layout, columns, name)
    if has_word_cells(table) and not columns.specified_columns:
        table, columns = convert_to_labelled_sentences(table, columns)
    if not table.has_header and any(isinstance(column, str) for column in columns.specified_columns):
        raise _make_unknown_columns_error(
            table, f"no row has the columns {format_name_list(columns.specified_columns)}"
        )

    if not columns.is_long and (sides := find_sides(table, columns)):
        if not table.has_header and columns.header is None and not table.source.startswith("The DataFrame"):
            raise table.make_row_error(
                0,
                f"cannot tell whether this is a header or a pair. Pass {format_option('header', True)} or "
                f"{format_option('header', False)}.",
            )
        return read_wide(table, *sides, columns, name)
    if not columns.is_wide and (long_columns := find_labelled(table, columns)):
        return read_long(table, *long_columns, columns, name)
    raise _make_unknown_columns_error(table, "cannot tell which sentences are good and which bad")


def _make_unknown_columns_error(table: Table, problem: str) -> InputError:
    if table.has_header:
        headers = list(table.names)
        description = f"Its columns are {format_name_list(headers)}."
    else:
        # The first row that fills most of the columns, since any above it are a title.
        nonblank_counts = [
            sum(not is_blank(cells[i]) for cells in table.columns) for i in range(min(len(table.rows), 50))
        ]
        row = next(i for i, count in enumerate(nonblank_counts) if count > max(nonblank_counts) / 2)
        headers = [str(cells[row]).strip() for cells in table.columns]
        description = (
            f"Row {table.rows[row]} has {format_name_list([format_excerpt(header, 40) for header in headers])}."
        )
    prefix = next((header for header in headers if normalize_header(header) in POSSIBLE_PREFIX), None)
    return InputError(
        f"{table.source}: {problem}. {description} For one pair per row, name the columns with "
        f"{format_option('good')} and {format_option('bad')}. If both continue another column, add "
        f"{format_option('prefix', prefix)}. If they are prompts, name the columns of the right and the wrong answer "
        f"with {format_option('answers')}. For one sentence per row, name the columns with "
        f"{format_option('sentence')} and {format_option('label')}; or, if good and bad alternate, say which comes "
        f"first with {format_option('first', 'good')} or {format_option('first', 'bad')}. They are never guessed from "
        "their order."
    )
