"""Reads the pairs that a user pastes into the explorer."""

import tempfile
from dataclasses import replace
from pathlib import Path

from tlloc.core.errors import InputError, format_excerpt
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.readers import read_pairs

_MAX_LINES = 5000


def parse_pasted_pairs(text: str, name: str) -> Pairs:
    """Read a spreadsheet's cells (with a header, or good and then bad), or lines of "good | bad"."""
    lines = [line if "\t" in line.strip() else line.replace("|", "\t") for line in text.splitlines()]
    nonblank_lines = {line_number: line for line_number, line in enumerate(lines, start=1) if line.strip()}
    if not 0 < len(nonblank_lines) <= _MAX_LINES:
        raise InputError(f"Paste 1 to {_MAX_LINES:,} lines, each with a good sentence, a | and a bad one.")
    tab_count = max(next(iter(nonblank_lines.values())).count("\t"), 1)
    for line_number, line in nonblank_lines.items():
        cells = [cell.strip() for cell in line.split("\t")]
        if len(cells) != tab_count + 1 or (tab_count == 1 and (not all(cells) or cells[0] == cells[1])):
            excerpt = format_excerpt(line.replace("\t", "|"))
            raise InputError(
                f"Line {line_number}, {excerpt}, is not two different sentences. Put a | or a tab between them."
            )
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "pasted.tsv")).write_text("\n".join(lines), encoding="utf-8", errors="replace")
        try:
            return replace(_read_pasted_file(file, may_lack_header=tab_count == 1), name=name)
        except InputError as error:
            raise InputError(str(error).replace(str(file), "The pasted text")) from None


def _read_pasted_file(file: Path, may_lack_header: bool) -> Pairs:
    try:
        return read_pairs(file)
    except InputError:
        if not may_lack_header:
            raise
    return read_pairs(file, good=0, bad=1, header=False)
