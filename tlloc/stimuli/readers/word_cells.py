"""The paper's table layout: an item number, then one word per cell, then a label in the last non-blank cell."""

from dataclasses import replace

from tlloc.stimuli.readers.cells import is_blank
from tlloc.stimuli.readers.columns import Columns
from tlloc.stimuli.readers.table import Table, normalize_header


def has_word_cells(table: Table) -> bool:
    return {"stim1", "stim2"} <= set(map(normalize_header, table.names))


def convert_to_labelled_sentences(table: Table, columns: Columns) -> tuple[Table, Columns]:
    """Return `table` with one labelled sentence per row, and the `Columns` with which to read it."""
    stimulus_columns = sorted(
        (int(name[4:]), index)
        for index, name in enumerate(map(normalize_header, table.names))
        if name.startswith("stim") and name[4:].isdecimal()
    )
    item_numbers, *cells = (table.columns[index] for _, index in stimulus_columns)
    rows = [[str(cell).strip() for cell in row if not is_blank(cell)] or [""] for row in zip(*cells, strict=True)]
    sentences = [" ".join(row[:-1]) for row in rows]
    labels = [row[-1] for row in rows]
    if columns.labels is None and set(labels) <= {"S", "N"}:  # the language localizer's sentences and nonwords
        columns = replace(columns, labels=("S", "N"), paired=False)

    other_columns = sorted(set(range(len(table.names))) - {index for _, index in stimulus_columns})
    names = ["sentence", "label", "stim1", *(table.names[index] for index in other_columns)]
    return replace(
        table, names=names, columns=[sentences, labels, item_numbers, *(table.columns[i] for i in other_columns)]
    ), columns
