"""Cleans the text of cells, and parses locale-formatted numbers."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

# Invisible characters that pasting and exporting introduce. They change a sentence's tokenization.
_INVISIBLE_CHARACTERS = str.maketrans({"\xa0": " ", "\0": None, "\ufeff": None})
_MISSING_VALUES = frozenset("na n/a #n/a nan null none - – . ?".split())


def _compile_number_pattern(decimal_mark: str, thousands: str) -> re.Pattern[str]:
    """Compile the pattern of a number. It rejects leading zeros, so that "007" stays text."""
    grouped = rf"|[1-9][0-9]{{0,2}}(?:[{thousands}][0-9]{{3}})+" if thousands else ""
    integer_part = rf"(?:0|[1-9][0-9]{{0,17}}{grouped})"
    return re.compile(
        rf"[-−+]?(?:{integer_part}(?:[{decimal_mark}][0-9]+)?|[{decimal_mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    )


_PLAIN_NUMBER = _compile_number_pattern(".", "")
_LOCALE_NUMBERS = {
    ".": _compile_number_pattern(".", ", \xa0\u202f'"),
    ",": _compile_number_pattern(",", ". \xa0\u202f'"),
}  # by decimal mark


@dataclass(frozen=True)
class UnreadableCell:
    """A spreadsheet cell that has no value, such as an error or an uncomputed formula."""

    cause: str

    def __str__(self) -> str:
        return self.cause


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def clean_texts(texts: list[str]) -> list[str]:
    joined = "".join(texts)
    if any(chr(code) in joined for code in _INVISIBLE_CHARACTERS):
        texts = [text.translate(_INVISIBLE_CHARACTERS) for text in texts]
    # Decomposed accents (NFD) tokenize differently, so compose them. Other text is not normalized.
    if unicodedata.is_normalized("NFD", joined) and not unicodedata.is_normalized("NFC", joined):
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    return texts


def is_numeric_text(text: str) -> bool:
    return any(pattern.fullmatch(text.strip(" %<>")) for pattern in _LOCALE_NUMBERS.values())


def has_strings(cells: Iterable[Any]) -> bool:
    """Whether any of `cells` is a string that does not encode a number, a boolean or a missing value."""
    values = parse_cells([cell for cell in cells if isinstance(cell, str)], is_name=False)
    return any(isinstance(value, str) and not value.isdecimal() for value in values)


def parse_cells(cells: Sequence[Any], *, is_name: bool) -> list[Any]:
    """Convert `cells` to numbers or booleans, if all of them parse as such.

    Args:
        is_name: Whether the cells are identifiers, for which 2.1 and 2.10 are distinct.
    """
    values = {
        c: c.strip() or None if isinstance(c, str) else None if isinstance(c, UnreadableCell) else c for c in cells
    }
    texts = {value for value in values.values() if value is not None}
    parsed_values: dict[Any, Any] = {}
    if all(isinstance(text, str) for text in texts):
        parsed_values = _parse_numbers(texts)
        if is_name and any(str(number) != text for text, number in parsed_values.items()):
            parsed_values = {}
        if all(text.lower() in ("true", "false") for text in texts):
            parsed_values = {text: text.lower() == "true" for text in texts}
    values = {cell: parsed_values.get(value, value) for cell, value in values.items()}
    return list(map(values.__getitem__, cells))


def _parse_numbers(texts: set[str]) -> dict[str, Any]:
    """Map each of `texts` to its number.

    The result is empty if a text is not numeric, or if the decimal mark is ambiguous, as in 1,234 and 2,500.
    """
    present_texts = [text for text in texts if text.casefold() not in _MISSING_VALUES]
    decimal_marks = (
        ["."]
        if all(map(_PLAIN_NUMBER.fullmatch, present_texts))
        else [mark for mark in _LOCALE_NUMBERS if all(map(_LOCALE_NUMBERS[mark].fullmatch, present_texts))]
    )
    normalizations = [
        [re.sub(rf"[^0-9eE+\-{mark}]", "", text.replace("−", "-")).replace(",", ".") for text in present_texts]
        for mark in decimal_marks
    ]
    if not present_texts or not normalizations or normalizations[0] != normalizations[-1]:
        return {}
    number_type = int if all(text.lstrip("+-").isdigit() for text in normalizations[0]) else float
    return dict.fromkeys(texts) | dict(zip(present_texts, map(number_type, normalizations[0]), strict=True))
