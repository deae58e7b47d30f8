"""Converts two columns of cells to the good and the bad texts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tlloc.core.errors import InputError, format_excerpt, format_option
from tlloc.stimuli.readers import columns as known
from tlloc.stimuli.readers.literals import STRUCTURE_PREFIXES, parse_structure
from tlloc.stimuli.readers.table import Table, normalize_header
from tlloc.stimuli.regions import is_regions
from tlloc.stimuli.text_types import is_chat

_ASTERISKS = "*∗＊"
# Acceptability marks, as in "*The keys is here" and "?? The keys is".
_MARKS = re.compile(rf"\s*(?:[{_ASTERISKS}?#%✓]+\s*)?")


def clean_paired_texts(
    table: Table, good: list[str], bad: list[str], rows: Sequence[int], *, prompts: bool = False
) -> tuple[list[str], list[str]]:
    """Strip acceptability marks and surrounding whitespace, except a prefix that both texts of a pair share.

    A line break that ends both prompts is also preserved. `rows` are the good texts' row indices in `table`.
    """
    _check_no_header(table, good, bad, rows)
    boundary_characters = "".join(
        {text[0] for side in (good, bad) for text in side} | {t[-1] for side in (good, bad) for t in side}
    )
    if not re.search(rf"[\s{_ASTERISKS}?#%✓]", boundary_characters):
        return good, bad
    cleaned_pairs = []
    for row, pair in zip(rows, zip(good, bad, strict=True), strict=True):
        good_marks, bad_marks = marks = [
            text.removesuffix(text.lstrip()) if prompts else _get_leading_marks(text) for text in pair
        ]
        if _is_starred(good_marks) and not _is_starred(bad_marks):
            raise table.make_row_error(
                row,
                f"the good sentence {format_excerpt(pair[0])} is starred, and the bad one is not. Swap them, or pass "
                f"{format_option('exact_answers', True)} if the star is text.",
            )
        is_padded = not good_marks.strip() and all(text.endswith(" ") for text in pair)
        if good_marks != bad_marks or is_padded:
            pair = pair[0].removeprefix(marks[0]), pair[1].removeprefix(marks[1])
        trailing_characters = " " if prompts and all(text.endswith("\n") for text in pair) else None
        cleaned_pairs.append([text.rstrip(trailing_characters) for text in pair])
    return [text for text, _ in cleaned_pairs], [text for _, text in cleaned_pairs]


def clean_unpaired_texts(good: list[str], bad: list[str]) -> tuple[list[str], list[str]]:
    """Strip the stars from `bad`, unless a sentence in `good` is starred too, so that stars are text."""
    if not any(_is_starred(_get_leading_marks(text)) for text in good):
        bad = [
            text.removeprefix(_get_leading_marks(text)) if _is_starred(_get_leading_marks(text)) else text
            for text in bad
        ]
    return good, bad


def parse_structured_column(table: Table, column: int) -> list[Any] | None:
    """Parse `column` as chats or as dicts of regions. Return None if it holds plain text."""
    cells = table.columns[column]
    if set(map(type, cells)) == {str} and not any(map("".join(cells).__contains__, STRUCTURE_PREFIXES)):
        return None
    values = [_convert_spans(value) if _is_spans(value) else value for value in map(parse_structure, cells)]
    is_unchanged = all(value is cell for value, cell in zip(values, cells, strict=True))
    if is_unchanged and not any(isinstance(cell, list | tuple | Mapping) for cell in cells):
        return None
    return values if all(map(is_regions, values)) or all(is_chat(v) or isinstance(v, str) for v in values) else None


def check_some_differ(table: Table, good: Sequence[object], bad: Sequence[object]) -> None:
    if good == bad:
        raise InputError(
            f"{table.source}: no pair differs; each bad sentence equals its good one. Check that these are the right "
            f"columns, and name others with {format_option('good')} and {format_option('bad')}. A published benchmark "
            "whose sentences must be constructed, such as Gulordava's, opens with tlloc.load_benchmark and its name."
        )


def _get_leading_marks(text: str) -> str:
    return _MARKS.match(text)[0]  # type: ignore[index]


def _is_starred(marks: str) -> bool:
    return any(asterisk in marks for asterisk in _ASTERISKS)


def _is_spans(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and len(cell) > 0 and all(isinstance(span, str) for span in cell)


def _convert_spans(spans: Sequence[str]) -> str | dict[str, str]:
    """Join a list of words, or name CausalGym's regions, of which the first is BOS and any fixed text after it."""
    if not spans[0].startswith("<|endoftext|>") and all(span == span.strip() for span in spans):
        return " ".join(spans)
    first_region = {"" if spans[0].startswith("<|endoftext|>") else "region_0": spans[0].removeprefix("<|endoftext|>")}
    return first_region | {f"region_{index}": span for index, span in enumerate(spans[1:], start=1)}


def _check_no_header(table: Table, good: list[str], bad: list[str], rows: Sequence[int]) -> None:
    """Raise if a pair is a second header row, or the differing header of a concatenated file."""
    for index, (row, good_text, bad_text) in enumerate(zip(rows, good, bad, strict=True)):
        if good_text.count(" ") > 2 or good_text[-1] in ".?!":
            continue
        is_subheading = (
            index == 0 and good_text == bad_text and good_text.strip().isalpha() and len(good) > 1 and good[1] != bad[1]
        )
        if is_subheading or (
            normalize_header(good_text) in known.SENTENCE_COLUMNS
            and normalize_header(bad_text) in known.SENTENCE_COLUMNS
        ):
            raise table.make_row_error(
                row,
                f"{good_text.strip()!r} and {bad_text.strip()!r} look like a header, not a pair. Give the table "
                "one header row, with a name for each column, and delete this row.",
            )
