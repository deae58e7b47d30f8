"""Reads tables with one pair per row."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from tlloc.core.errors import InputError, format_option
from tlloc.stimuli.answers import add_leading_space
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.readers import columns as known
from tlloc.stimuli.readers.answers import (
    check_sentences,
    find_answers,
    find_counterparts,
    find_prompt_header,
    read_answers,
)
from tlloc.stimuli.readers.cells import is_blank
from tlloc.stimuli.readers.columns import Columns
from tlloc.stimuli.readers.exported import EXACT_ANSWERS_COLUMN, has_exact_answers
from tlloc.stimuli.readers.literals import parse_structure
from tlloc.stimuli.readers.table import Column, Table, normalize_header
from tlloc.stimuli.readers.texts import (
    check_some_differ,
    clean_paired_texts,
    clean_unpaired_texts,
    parse_structured_column,
)
from tlloc.stimuli.text_types import normalize_texts


def find_sides(table: Table, columns: Columns) -> tuple[int, int] | None:
    """Return the indices of the good and the bad column, or None unless `table` has both."""
    names = set(map(normalize_header, table.names))
    benchmark_sides = [
        (frozenset(headers[:1]), frozenset(headers[1:2]))
        for headers in known.BENCHMARK_COLUMNS
        if names.issuperset(headers)
    ]
    good_headers, bad_headers = zip(*benchmark_sides, *known.SIDES, strict=True)

    def find_side(given: Column | None, argument: str, choices: tuple[frozenset[str], ...]) -> int | None:
        if given is not None:
            return table.resolve_column(given, argument)
        return next((index for names in choices if (index := table.find_column(names, argument)) is not None), None)

    # Without a bad column, a header such as "grammatical" marks a label column.
    if (bad := find_side(columns.bad, "bad", bad_headers)) is None or (
        good := find_side(columns.good, "good", good_headers)
    ) is None:
        return None
    if good == bad:
        raise InputError(
            f"{table.source}: {format_option('good')} and {format_option('bad')} are the same column. Name two "
            "different ones."
        )
    return good, bad


def read_wide(table: Table, good: int, bad: int, columns: Columns, name: str) -> Pairs:
    if not columns.paired:
        return _read_two_lists(table, good, bad, columns, name)
    answer_columns = find_answers(table, columns, (good, bad))
    shared = _find_shared_parts(table, columns, (good, bad), answer_columns)
    if not answer_columns and columns.answers is None:
        check_sentences(table, (good, bad), shared)
    columns = replace(columns, exact_answers=columns.exact_answers or has_exact_answers(table))
    exact = columns.exact_answers

    sides: Any = parse_structured_column(table, good), parse_structured_column(table, bad)
    remedy = f"Fill it in or delete the row. For two lists that are not pairs, pass {format_option('paired', False)}."
    if None in sides and any(isinstance(side[0], dict) for side in sides if side):
        sides = None, None  # get_raw_texts reports the dict
    if sides == (None, None):
        sides = [table.get_raw_texts(side, remedy, clean=not exact) for side in (good, bad)]
        if not exact:
            sides = clean_paired_texts(table, sides[0], sides[1], range(len(table.rows)), prompts=bool(answer_columns))
        if shared:
            sides = [_join_shared_parts(table, texts, shared) for texts in sides]
        elif columns.answers is not False and not answer_columns:
            _check_no_unused_prefix(table, (good, bad), sides, is_detected=columns.good is None)
    elif shared:
        raise InputError(
            f"{table.source}: the column {table.names[min(shared.values())]!r} cannot be joined to chats or regions. "
            "Add its text to them, and delete the column."
        )
    else:
        sides = [texts or table.get_texts(side, remedy) for texts, side in zip(sides, (good, bad), strict=True)]
    has_regions = isinstance(sides[0][0], dict)
    answers = None
    if answer_columns:
        prompts = normalize_texts(
            "good", ["".join(regions.values()) for regions in sides[0]] if has_regions else sides[0]
        )
        answers = read_answers(table, answer_columns, prompts, columns)
    else:
        check_some_differ(table, *sides)
    exact_column = table.find_column([normalize_header(EXACT_ANSWERS_COLUMN)], EXACT_ANSWERS_COLUMN)
    metadata = table.get_metadata(
        [good, bad, exact_column, *shared.values(), *(answer_columns or ())], columns.identifiers
    )
    constructor: Any = Pairs.from_regions if has_regions else Pairs
    pairs: Pairs = constructor(*sides, answers, metadata=metadata, name=name, exact_answers=exact)
    return pairs


def _find_shared_parts(
    table: Table, columns: Columns, sides: tuple[int, int], answer_columns: tuple[int, int] | None
) -> dict[str, int]:
    """Return the columns that go before and after both sides. They are detected if the sides are headed as parts."""
    header = normalize_header(table.names[sides[0]])
    lacks_answers = not answer_columns and columns.answers is None and find_prompt_header(table, sides)
    needs_ending = header in known.BEGINNINGS[0] or lacks_answers
    parts = {}
    if columns.prefix is not None:
        parts["prefix"] = table.resolve_column(columns.prefix, "prefix")
    elif header in known.ENDS[0] and (prefix := table.find_column(known.PREFIX, "prefix")) is not None:
        parts["prefix"] = prefix
    elif header in known.ENDS[0] and columns.good is None:
        raise InputError(
            f"{table.source}: the column {table.names[sides[0]]!r} seems to continue another. Name that one with "
            f"{format_option('prefix')}, or confirm with {format_option('good')} and {format_option('bad')} that "
            "these are whole sentences."
        )
    if columns.ending is not None:
        parts["ending"] = table.resolve_column(columns.ending, "ending")
    elif needs_ending and (ending := table.find_column(known.ENDING, "ending")) is not None:
        # With a counterpart, as in completion and corrupted_completion, the column is not shared by both sides.
        counterparts = find_counterparts(table, range(len(table.names)))
        if ending not in chain(answer_columns or (), *counterparts):
            parts["ending"] = ending
    return parts


def _join_shared_parts(table: Table, texts: list[str], shared: dict[str, int]) -> list[dict[str, str]]:
    """Join `texts` and the `shared` columns as regions. Each gets a leading space where an answer would get one."""
    parts = {part: table.get_texts(column) for part, column in shared.items()} | {"difference": texts}
    order = [part for part in ("prefix", "difference", "ending") if part in parts]
    regions = []
    for first_part, *later_parts in zip(*map(parts.__getitem__, order), strict=True):
        pieces = [first_part]
        for later_part in later_parts:
            pieces.append(add_leading_space(pieces[-1], later_part))
        regions.append(dict(zip(order, pieces, strict=True)))
    return regions


def _check_no_unused_prefix(
    table: Table, sides: tuple[int, int], texts: Sequence[list[str]], *, is_detected: bool
) -> None:
    """Raise if the sides seem to be words that continue a much longer column, or labels of it.

    Args:
        is_detected: Whether the sides were recognized by their headers, and not named by the user.
    """
    headers = known.POSSIBLE_PREFIX | (known.SENTENCE if is_detected else frozenset())
    if " " in texts[0][0].strip():
        headers -= {"context"}  # beside whole sentences, a context is a separate stimulus
    are_options = not is_detected and len(texts[0]) > 1 and set(texts[0]) == set(texts[1])  # such as (A) and (B)
    side_length = sum(map(len, texts[0]))
    for index, (header, cells) in enumerate(zip(table.names, table.columns, strict=True)):
        if index in sides or not (are_options or normalize_header(header) in headers):
            continue
        if 2 * side_length < sum(len(cell) for cell in cells if isinstance(cell, str)):
            raise InputError(
                f"{table.source}: the column {table.names[sides[0]]!r} seems to hold words or labels for {header!r}, "
                f"not sentences. If they continue it, pass {format_option('prefix', header)}. If they are labels, "
                f"name one with {format_option('label')}. If they are complete sentences, pass "
                f"{format_option('answers', False)}."
            )


def _read_two_lists(table: Table, good: int, bad: int, columns: Columns, name: str) -> Pairs:
    rows = [[i for i, cell in enumerate(table.columns[side]) if not is_blank(cell)] for side in (good, bad)]
    texts = clean_unpaired_texts(table.select_rows(rows[0]).get_texts(good), table.select_rows(rows[1]).get_texts(bad))
    metadata = table.select_rows(rows[0] + rows[1]).get_metadata([good, bad], columns.identifiers)
    good_texts, bad_texts = (map(parse_structure, side) for side in texts)
    return Pairs(good_texts, bad_texts, metadata=metadata, name=name, paired=False)
