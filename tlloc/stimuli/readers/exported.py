"""The CSV format of `Pairs.to_csv` and `Texts.to_csv`, which is read back without cleaning or column detection.

Pairs that the general reader would alter get the column `tlloc_layout`, which selects `read_exported`.
"""

import json
import re
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

lazy import pandas as pd

from tlloc.core.errors import InputError, format_name_list
from tlloc.stimuli.answers import Answer, get_answer_members
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.readers import columns as known
from tlloc.stimuli.readers.cells import clean_texts, is_blank
from tlloc.stimuli.readers.columns import Columns
from tlloc.stimuli.readers.labels import read_labels
from tlloc.stimuli.readers.literals import STRUCTURE_PREFIXES, parse_structure
from tlloc.stimuli.readers.table import Column, Table, normalize_header
from tlloc.stimuli.regions import Layout
from tlloc.stimuli.text_types import Chat, TokenIds
from tlloc.stimuli.texts import Texts

LAYOUT_COLUMN = "tlloc_layout"
EXACT_ANSWERS_COLUMN = "exact_answers"
_ANSWER_COLUMNS = ("right_answer", "wrong_answer")
_RESERVED_COLUMNS = (LAYOUT_COLUMN, EXACT_ANSWERS_COLUMN, "good_regions", "bad_regions", "sentence_regions")
# The answer columns of each layout of `Texts`.
_TEXT_LAYOUTS = {"texts": (), "texts_with_answers": ("answer",), "texts_with_two_answers": ("answer", "wrong_answer")}
_POSITIONS_COLUMN = "score_positions"
_RESERVED_TEXT_COLUMNS = (LAYOUT_COLUMN, EXACT_ANSWERS_COLUMN, "text_regions", _POSITIONS_COLUMN)
_PLAIN_ANSWER = re.compile(r" ?[^\W\d_]+")


def make_export_frame(pairs: Pairs) -> pd.DataFrame:
    """Return `pairs.to_frame()` with chats, token ids, answer sets and regions encoded as JSON."""
    frame = pairs.to_frame().rename(columns={name: f"{name}_metadata" for name in _RESERVED_COLUMNS})
    text_columns = {"good": pairs.good, "bad": pairs.bad} if pairs.paired else {"sentence": pairs.good + pairs.bad}
    is_plain = _is_plain(pairs)
    layouts = iter(pairs.layouts or ())
    for name, texts in text_columns.items():
        if not is_plain:
            frame[name] = list(map(_encode_text, texts))
        if pairs.layouts:
            frame[f"{name}_regions"] = list(map(_encode_regions, texts, islice(layouts, len(texts)), strict=True))
    if pairs.answers:
        for name, answers in zip(_ANSWER_COLUMNS, zip(*pairs.answers, strict=True), strict=True):
            frame[name] = list(map(_encode_answer, answers))
    if pairs.exact_answers:
        frame[EXACT_ANSWERS_COLUMN] = True
    if not is_plain:
        frame[LAYOUT_COLUMN] = "unpaired" if not pairs.paired else "prompts" if pairs.answers else "sentences"
    return frame


def get_exported_layout(table: Table, columns: Columns) -> str | None:
    """Return the value of `LAYOUT_COLUMN`, unless `columns` asks for another layout."""
    if columns.prefix is not None or columns.ending is not None:
        return None
    if (layout := _get_layout(table)) == "unpaired":
        return None if columns.is_wide or columns.items or columns.first else layout
    return layout if layout in ("prompts", "sentences") and columns.paired and not columns.is_long else None


def read_exported(table: Table, layout: str, columns: Columns, name: str) -> Pairs:
    used_columns = [index for index, header in enumerate(table.names) if header in _RESERVED_COLUMNS]

    def select_column(column: Column | None, argument: str) -> int:
        used_columns.append(table.resolve_column(argument if column is None else column, argument))
        return used_columns[-1]

    answers = None
    if layout == "unpaired":
        is_good = read_labels(table, select_column(columns.label, "label"), columns)
        table = table.select_rows(sorted(range(len(is_good)), key=lambda index: not is_good[index]))
        texts, layouts = _read_texts(table, select_column(columns.sentence, "sentence"))
        good, bad = texts[: sum(is_good)], texts[sum(is_good) :]
    else:
        good, good_layouts = _read_texts(table, select_column(columns.good, "good"))
        bad, bad_layouts = _read_texts(table, select_column(columns.bad, "bad"))
        layouts = good_layouts + bad_layouts
        if columns.answers or (layout == "prompts" and columns.answers is None):
            indices = [select_column(column, "answers") for column in columns.answers or _ANSWER_COLUMNS]
            answers = list(zip(*(map(parse_structure, table.columns[index]) for index in indices), strict=True))
    try:
        return Pairs(
            good,
            bad,
            answers,
            metadata=table.get_metadata(used_columns, columns.identifiers),
            name=name,
            paired=layout != "unpaired",
            exact_answers=columns.exact_answers or has_exact_answers(table),
            layouts=layouts,
        )
    except InputError as error:
        raise InputError(f"{table.source}: {error}") from None


def make_texts_export_frame(texts: Texts) -> pd.DataFrame:
    """Return `texts.to_frame()` with the encodings of `make_export_frame`, and with `score_positions` as JSON."""
    frame = texts.to_frame().rename(columns={name: f"{name}_metadata" for name in _RESERVED_TEXT_COLUMNS})
    frame["text"] = list(map(_encode_text, texts))
    layout = list(_TEXT_LAYOUTS)[bool(texts.answers) + texts.has_wrong_answers]
    for name, answers in zip(_TEXT_LAYOUTS[layout], zip(*texts.answer_groups, strict=True), strict=True):
        frame[name] = list(map(_encode_answer, answers))
    if texts.layouts:
        frame["text_regions"] = list(map(_encode_regions, texts, texts.layouts, strict=True))
    if isinstance(positions := texts.score_positions, slice):
        bounds = (positions.start, positions.stop, positions.step)
        frame[_POSITIONS_COLUMN] = _to_json({"slice": [None if bound is None else int(bound) for bound in bounds]})
    elif positions is not None:
        frame[_POSITIONS_COLUMN] = _to_json(positions)
    if texts.exact_answers:
        frame[EXACT_ANSWERS_COLUMN] = True
    return frame.assign(**{LAYOUT_COLUMN: layout})


def is_exported_texts(table: Table, text: Column | None, answer_columns: tuple[Column, ...]) -> bool:
    """Whether `Texts.to_csv` wrote `table`, and the arguments of `read_texts` name no other columns than its own."""
    stored_columns = _TEXT_LAYOUTS.get(_get_layout(table))
    return stored_columns is not None and text in (None, "text") and answer_columns in ((), stored_columns)


def read_exported_texts(table: Table, columns: Columns, name: str) -> Texts:
    text_column = table.resolve_column("text", "text")
    texts, layouts = _read_texts(table, text_column)
    answer_columns = [table.resolve_column(header, "answer") for header in _TEXT_LAYOUTS[_get_layout(table)]]
    answers = list(zip(*(map(parse_structure, table.columns[index]) for index in answer_columns), strict=True))
    reserved_columns = [index for index, header in enumerate(table.names) if header in _RESERVED_TEXT_COLUMNS]
    try:
        return Texts(
            texts,
            answers or None,
            score_positions=_read_score_positions(table),
            metadata=table.get_metadata([text_column, *answer_columns, *reserved_columns], columns.identifiers),
            name=name,
            exact_answers=columns.exact_answers or has_exact_answers(table),
            layouts=layouts,
        )
    except InputError as error:
        raise InputError(f"{table.source}: {error}") from None


def _get_layout(table: Table) -> str:
    """Return the value that all filled cells of `LAYOUT_COLUMN` have, or an empty string."""
    return values.pop() if len(values := _get_distinct_cells(table, LAYOUT_COLUMN)) == 1 else ""


def _get_distinct_cells(table: Table, header: str) -> set[str]:
    cells = table.columns[table.names.index(header)] if header in table.names else ()
    return {str(cell).strip() for cell in cells if not is_blank(cell)}


def _read_score_positions(table: Table) -> Any:
    if not (values := _get_distinct_cells(table, _POSITIONS_COLUMN)):
        return None
    try:
        (positions,) = map(json.loads, values)
        return slice(*positions["slice"]) if isinstance(positions, dict) else positions
    except KeyError, TypeError, ValueError:
        raise InputError(
            f"the column {_POSITIONS_COLUMN!r} has {format_name_list(sorted(values))}. Give every row the same JSON "
            "value, such as [-2, -1], or delete the column."
        ) from None


def has_exact_answers(table: Table) -> bool:
    column = table.find_column([normalize_header(EXACT_ANSWERS_COLUMN)], EXACT_ANSWERS_COLUMN)
    return column is not None and all(normalize_header(cell) in ("true", "1") for cell in table.columns[column])


def _read_texts(table: Table, column: int) -> tuple[list[str], list[Layout]]:
    texts = list(map(parse_structure, table.get_raw_texts(column, "Fill it in, or delete the row.", clean=False)))
    if (regions_header := f"{table.names[column]}_regions") not in table.names:
        return texts, []
    layouts = list(map(_decode_regions, texts, table.columns[table.names.index(regions_header)], strict=True))
    if () in layouts:
        raise table.make_row_error(
            layouts.index(()),
            f"the regions in column {regions_header!r} do not join to the text in column {table.names[column]!r}. "
            "Edit both alike, or delete the columns of regions.",
        )
    return texts, layouts


def _encode_text(text: str) -> str:
    if isinstance(text, TokenIds):
        return _to_json({"token_ids": text.ids})
    if isinstance(text, Chat):
        return _to_json({"messages": text.messages, "options": text.options} if text.options else text.messages)
    return _to_json({"literal": text}) if text.lstrip().startswith(STRUCTURE_PREFIXES) else text


def _encode_answer(answer: Answer) -> str:
    return _encode_text(answer) if isinstance(answer, str) else _to_json({"answers": get_answer_members(answer)})


def _encode_regions(text: str, layout: Layout) -> str:
    """Encode `layout` as a JSON list of [name, text], since a name may repeat."""
    return _to_json([(name, text[start:end]) for (_, start), (name, end) in pairwise([("", 0), *layout])])


def _decode_regions(text: str, cell: Any) -> Layout:
    """Return an empty layout if `cell` is malformed, or if its regions do not join to `text`."""
    try:
        names, parts = zip(*json.loads(cell), strict=True)
        if "".join(parts) == text:
            return tuple(zip(map(str, names), accumulate(map(len, parts)), strict=True))
    except TypeError, ValueError, RecursionError:
        pass
    return ()


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_plain(pairs: Pairs) -> bool:
    """Whether the general reader returns `pairs` unchanged. False negatives cost only the layout column."""
    text_answers = [answer for answer_pair in pairs.answers or () for answer in answer_pair if isinstance(answer, str)]
    return (
        pairs.paired
        and not (pairs.layouts or pairs.exact_answers or pairs.good[:1] == pairs.bad[:1])
        and not any(map(known.is_meaningful_header, pairs.metadata))
        and all(map(_are_plain_texts, (pairs.good, pairs.bad)))
        and all(_PLAIN_ANSWER.fullmatch(answer) and clean_texts([answer]) == [answer] for answer in set(text_answers))
        and not (pairs.answers and all(right == wrong for right, wrong in pairs.answers))
    )


def _are_plain_texts(texts: Sequence[str]) -> bool:
    return clean_texts(list(texts)) == list(texts) and all(
        (text[0].isalnum() or text[0] in "'\"=+-@")
        and not text[-1].isspace()
        and not isinstance(text, Chat)
        and (text.count(" ") > 2 or text[-1] in ".?!" or normalize_header(text) not in known.SENTENCE_COLUMNS)
        for text in texts
    )
