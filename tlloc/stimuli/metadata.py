"""Columns of metadata, with a value for each text or pair."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from tlloc.core.errors import InputError, check_choice, format_name_list

Metadata = Mapping[str, tuple[Any, ...]]


def parse_metadata(metadata: Mapping[str, Iterable[Any]] | None, row_count: int) -> Metadata:
    columns = {}
    for name, values in {} if metadata is None else metadata.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise InputError(
                f"metadata[{name!r}] must be a list with one value per row, not a {type(values).__name__}."
            )
        columns[str(name)] = column = tuple(values)
        if len(column) != row_count:
            raise InputError(f"The metadata column {name!r} has {len(column):,} values; give it {row_count:,}.")
    return columns


def match_metadata(
    metadata: Metadata, conditions: Mapping[str, Any], row_count: int, noun: str
) -> Bool[np.ndarray, "row"]:
    """Mark the rows that meet all `conditions`. It is an error if none does; `noun` says what a row is."""
    is_match = np.ones(row_count, dtype=bool)
    for column, condition in conditions.items():
        check_choice("metadata column", column, metadata)
        is_match &= np.fromiter(map(_make_predicate(condition), metadata[column]), dtype=bool)
    if not is_match.any():
        values = "; ".join(
            f"{name} has {format_name_list(dict.fromkeys(map(str, metadata[name])))}" for name in conditions
        )
        raise InputError(f"No {noun} meets these conditions. In the metadata, {values}.")
    return is_match


def _make_predicate(condition: Any) -> Callable[[Any], bool]:
    if callable(condition):
        return lambda value: value is not None and bool(condition(value))
    allowed_values = list(condition) if isinstance(condition, list | tuple | set | range) else [condition]
    # Also as text, since one file format has the number 3 where another has "3".
    allowed_strings = set(map(str, allowed_values))
    return lambda value: str(value) in allowed_strings or value in allowed_values
