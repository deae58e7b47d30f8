"""Reads tables with one sentence per row."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from tlloc.core.errors import InputError, format_name_list, format_option
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.readers import columns as known
from tlloc.stimuli.readers.answers import find_prompt_header, make_missing_answers_error
from tlloc.stimuli.readers.columns import Columns
from tlloc.stimuli.readers.labels import count_leading_non_labels, find_label, read_labels
from tlloc.stimuli.readers.literals import parse_structure
from tlloc.stimuli.readers.table import Table, normalize_header
from tlloc.stimuli.readers.texts import check_some_differ, clean_paired_texts, clean_unpaired_texts

Partners = tuple[list[int], list[int]]  # the good rows, and the bad row of each


def find_labelled(table: Table, columns: Columns) -> tuple[int, int | None] | None:
    """Return the indices of the sentence and label columns, or None. Alternating rows need no label column."""
    label = None if columns.first else find_label(table, columns)
    sentence: int | None
    if columns.sentence is not None:
        sentence = table.resolve_column(columns.sentence, "sentence")
    elif table.has_header:
        sentence = table.find_column(known.SENTENCE, "sentence")
        if sentence is None and columns.label is not None and (candidates := _find_sentence_columns(table, label)):
            choices = " or ".join(format_option("sentence", table.names[index]) for index in candidates)
            raise InputError(f"{table.source}: no header is recognized as that of the sentences. Also pass {choices}.")
    else:
        candidates = _find_sentence_columns(table, label)
        sentence = 0 if len(table.columns) == 1 else candidates[0] if len(candidates) == 1 else None
    return None if sentence is None or (label is None and not columns.first) else (sentence, label)


def read_long(table: Table, sentence: int, label: int | None, columns: Columns, name: str) -> Pairs:
    if label is not None and not table.has_header and columns.header is None:
        _check_no_unrecognized_header(table, sentence, label, columns)
    if columns.paired and columns.answers is None and (header := find_prompt_header(table, [sentence])):
        raise make_missing_answers_error(
            table,
            f"the header {header!r} marks its texts as prompts, which need answers. For two independent lists of "
            f"prompts, pass {format_option('paired', False)}.",
        )
    texts = table.get_raw_texts(sentence, "Fill it in, or delete the row.")
    alternating = [(index % 2 == 0) == (columns.first == "good") for index in range(len(texts))]
    sides = alternating if label is None else read_labels(table, label, columns)
    metadata = table.get_metadata([sentence, label], columns.identifiers)
    if not columns.paired:
        good, bad = ([index for index, side in enumerate(sides) if side == is_good] for is_good in (True, False))
        ordered_metadata = {key: [cells[index] for index in good + bad] for key, cells in metadata.items()}
        unpaired_texts = clean_unpaired_texts([texts[i].strip() for i in good], [texts[i].strip() for i in bad])
        good_texts, bad_texts = (map(parse_structure, side) for side in unpaired_texts)
        return Pairs(good_texts, bad_texts, metadata=ordered_metadata, name=name, paired=False)

    items = _find_items(table, columns, (sentence, label))
    other_columns = [index for index in range(len(table.names)) if index not in (sentence, label, *items)]
    good, bad = (
        _pair_by_item(table, np.array(sides), items, other_columns) if items else _pair_by_adjacency(table, sides)
    )
    pair_metadata: dict[str, list[Any]] = {}
    for key, cells in metadata.items():
        good_values, bad_values = [cells[index] for index in good], [cells[index] for index in bad]
        # A cell that two rows share is often merged, and is then stored only in the upper row.
        if all(
            a == b or (b if g < h else a) is None for a, b, g, h in zip(good_values, bad_values, good, bad, strict=True)
        ):
            pair_metadata[key] = [cells[min(rows)] for rows in zip(good, bad, strict=True)]
        else:
            pair_metadata |= {f"{key}_good": good_values, f"{key}_bad": bad_values}
    paired_texts = [texts[i] for i in good], [texts[i] for i in bad]
    if not columns.exact_answers:
        paired_texts = clean_paired_texts(table, *paired_texts, good)
    check_some_differ(table, *paired_texts)
    good_texts, bad_texts = (map(parse_structure, side) for side in paired_texts)
    return Pairs(good_texts, bad_texts, metadata=pair_metadata, name=name)


def _check_no_unrecognized_header(table: Table, sentence: int, label: int, columns: Columns) -> None:
    """Raise if the last row above the first valid label could be a header, and name its columns."""
    index = count_leading_non_labels(table.columns[label], columns) - 1
    if index >= 0 and all(isinstance(name := table.columns[c][index], str) and name.strip() for c in (sentence, label)):
        sentence_header, label_header = (table.columns[column][index].strip() for column in (sentence, label))
        raise table.make_row_error(
            index,
            f"{label_header!r} is not a label. If this row is the header, pass "
            f"{format_option('sentence', sentence_header)} "
            f"and {format_option('label', label_header)}. Otherwise correct the label.",
        )


def _find_sentence_columns(table: Table, label: int | None) -> list[int]:
    return [index for index, cells in enumerate(table.columns) if index != label and _are_sentences(cells[:100])]


def _are_sentences(cells: Sequence[Any]) -> bool:
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    multiword_count = sum(" " in text or not text.isascii() for text in texts)
    return 2 * multiword_count > len(cells) and 4 * len(set(texts)) > len(cells)


def _find_items(table: Table, columns: Columns, used_columns: tuple[int, int | None]) -> list[int]:
    if columns.items:
        return [table.resolve_column(column, "item") for column in columns.items]
    if (item_column := table.find_column(known.ITEM, "item")) is not None:
        return [item_column]
    # An "id" column, or one without a header, identifies items if each of its values occurs twice.
    for index, (name, cells) in enumerate(zip(table.names, table.columns, strict=True)):
        is_eligible = index not in used_columns and (not table.has_header or normalize_header(name) == "id")
        if is_eligible and set(Counter(_forward_fill(cells)).values()) == {2}:
            return [index]
    return []


def _pair_by_adjacency(table: Table, sides: list[bool]) -> Partners:
    good, bad = [], []
    for first in range(0, len(sides), 2):
        if first + 1 == len(sides) or sides[first] == sides[first + 1]:
            raise table.make_row_error(
                first,
                f"this sentence has no partner, which would be a {'bad' if sides[first] else 'good'} one in the "
                f"next row. Add it, or name a column that links partners with {format_option('item')}. "
                f"{_format_unpaired_hint()}",
            )
        good.append(first + (not sides[first]))
        bad.append(first + sides[first])
    return good, bad


def _pair_by_item(table: Table, good: Bool[np.ndarray, "row"], items: list[int], other_columns: list[int]) -> Partners:
    """Pair the rows that agree in the `items` columns.

    In a factorial design an item has several pairs. Their sentences are then matched on the factors in `other_columns`.
    """

    def group_rows(columns: list[int]) -> tuple[Int[np.ndarray, "row"], Int[np.ndarray, "2 group"]]:
        group_by_key: dict[Any, int] = {}
        keys = zip(*(_forward_fill(table.columns[column]) for column in columns), strict=True)
        group_indices = np.array([group_by_key.setdefault(key, len(group_by_key)) for key in keys])
        return group_indices, np.array(
            [np.bincount(group_indices[side], minlength=len(group_by_key)) for side in (good, ~good)]
        )

    # Item numbers often restart with each phenomenon.
    keys = items + [index for index in other_columns if normalize_header(table.names[index]) in known.PHENOMENON]
    group_indices, counts = group_rows(keys)
    factors = [c for c in other_columns if np.equal(*group_rows([*keys, c])[1]).all()] if (counts != 1).any() else []
    if factors and ((refined_groups := group_rows(keys + factors))[1] == 1).all():
        group_indices, counts = refined_groups

    if (invalid_groups := np.flatnonzero((counts != 1).any(axis=0))).size:
        row = int(np.flatnonzero(group_indices == invalid_groups[0])[-1])
        (n_good, n_bad) = counts[:, invalid_groups[0]]
        item = format_name_list(
            [f"{table.names[column]} {_forward_fill(table.columns[column])[row]}" for column in items]
        )
        raise table.make_row_error(
            row,
            f"{item} has {n_good} good and {n_bad} bad sentences, so their partners are unclear. Give each item one of "
            f"each, or name the columns that partners agree in, as in {format_option('item', ('item', 'attractor'))}. "
            f"{_format_unpaired_hint()}",
        )
    sorted_rows = np.lexsort((~good, group_indices))
    return sorted_rows[0::2].tolist(), sorted_rows[1::2].tolist()


def _forward_fill(cells: Sequence[Any]) -> list[str]:
    """Replace each empty cell by the value above it, as a merged cell displays."""
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    return list(accumulate(texts, lambda above, text: text or above, initial=""))[1:]


def _format_unpaired_hint() -> str:
    return f"For sentences that are not pairs, pass {format_option('paired', False)}."
