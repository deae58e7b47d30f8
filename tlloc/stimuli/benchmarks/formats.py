"""Readers for the benchmarks whose files do not contain both sentences in full."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from tlloc.core.errors import InputError, check_choice
from tlloc.core.protocol import POOLINGS
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.readers.sheets import read_delimited_table
from tlloc.stimuli.readers.sources import read_text
from tlloc.stimuli.regions import deduplicate_names


def read_syntaxgym(path: Path, contrasts: Iterable[tuple[str, str]]) -> Pairs:
    """Read every item of the suite at `path`, once for each (good condition, bad condition) in `contrasts`."""
    with _translate_format_errors(path, "a SyntaxGym suite"):
        suite = json.loads(read_text(path))
        items = {
            item["item_number"]: {
                condition["condition_name"]: _build_regions(condition["regions"], suite)
                for condition in item["conditions"]
            }
            for item in suite["items"]
        }
    rows = [(item_number, good, bad) for good, bad in contrasts for item_number in items]
    for item_number, *conditions in rows:
        for condition in conditions:
            check_choice(f"condition of {path.stem}", condition, items[item_number])
    item_numbers, good_conditions, bad_conditions = zip(*rows, strict=True)
    return Pairs.from_regions(
        [items[item_number][good] for item_number, good, _ in rows],
        [items[item_number][bad] for item_number, _, bad in rows],
        metadata={"item": item_numbers, "good_condition": good_conditions, "bad_condition": bad_conditions},
    )


def _build_regions(regions: Sequence[dict[str, Any]], suite: dict[str, Any]) -> dict[str, str]:
    """Map region names to text. As in the paper, a full stop is appended, so the differing word is never last."""
    contents = {
        str(region.get("region_number", index)): region["content"] for index, region in enumerate(regions, start=1)
    }
    titles = suite.get("region_meta", {})
    region_ids = sorted({*titles, *contents}, key=int)
    names = deduplicate_names(
        [*POOLINGS, *(titles.get(region_id) or f"region_{region_id}" for region_id in region_ids), "full_stop"]
    )
    prefixes = list(accumulate(contents.get(region_id, "").split() for region_id in region_ids))
    text = _detokenize(prefixes[-1])
    text += "" if text.endswith((".", "?", "!")) else "."
    bounds = pairwise([0, *(len(_detokenize(words)) for words in prefixes), len(text)])
    return {name: text[start:end] for name, (start, end) in zip(list(names)[len(POOLINGS) :], bounds, strict=True)}


def read_gulordava(path: Path, kind: str) -> Pairs:
    """Read the sentences of `kind`, "original" or "generated", substituting the correct and the wrong form."""
    table = read_delimited_table(read_text(path), str(path), lambda cells: "len_prefix" in cells)
    with _translate_format_errors(path, "Gulordava's generated.tab"):
        columns = table.get_metadata(())
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        correct, wrong = (
            [row for row in rows if (row["class"], row["type"]) == (label, kind)] for label in ("correct", "wrong")
        )
        if [(row["sent"], row["len_prefix"]) for row in correct] != [(row["sent"], row["len_prefix"]) for row in wrong]:
            raise ValueError("its correct and wrong rows do not pair up")
        good, bad = (
            [_detokenize(_substitute_form(row["sent"], row["len_prefix"], row["form"])) for row in side]
            for side in (correct, wrong)
        )
        metadata_columns = ("pattern", "constr_id", "sent_id", "correct_number", "n_attr", "len_context")
        return Pairs(good, bad, metadata={key: [row[key] for row in correct] for key in metadata_columns})


def read_linzen_gold(gold: Path) -> Pairs:
    """Read the verb positions and forms in `gold`, and the sentences in the `.text` file of the same name."""
    good, bad, attractors = [], [], []
    with _translate_format_errors(gold, "a .gold file with a line for each line of its .text file"):
        for text, line in zip(_read_lines(gold.with_suffix(".text")), _read_lines(gold), strict=True):
            position, right, wrong, n_attractors = line.split("\t")
            # A few forms are capitalized, although the text is not.
            good.append(_detokenize(_substitute_form(text, int(position), right.lower())))
            bad.append(_detokenize(_substitute_form(text, int(position), wrong.lower())))
            attractors.append(int(n_attractors))
    return Pairs(good, bad, metadata={"attractors": attractors})


def read_linzen_lgd(path: Path) -> Pairs:
    """Read Goldberg's unquoted columns: attractors, sentence, masked sentence, correct form, wrong form."""
    good, bad, attractors = [], [], []
    with _translate_format_errors(path, "lgd_dataset.tsv, with five tab-separated columns"):
        for line in _read_lines(path):
            n_attractors, _, masked, right, wrong = line.split("\t")
            position = masked.split().index("***mask***")
            good.append(_detokenize(_substitute_form(masked, position, right)))
            bad.append(_detokenize(_substitute_form(masked, position, wrong)))
            attractors.append(int(n_attractors))
    return Pairs(good, bad, metadata={"attractors": attractors})


def _read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def _substitute_form(sentence: str, position: int, form: str) -> list[str]:
    words = sentence.removesuffix("<eos>").split()
    words[position] = form
    return words


def _detokenize(words: Iterable[str]) -> str:
    """Join treebank tokens, with no space before punctuation and English clitics."""
    return re.sub(r"(?<=\() | (?=[.,;:!?)](?: |$)|(?:n't|'s|'d|'m|'ll|'re|'ve)\b)", "", " ".join(words))


@contextmanager
def _translate_format_errors(path: Path, expected_format: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not {expected_format} ({type(error).__name__}: {error}). Copy it again from its source."
        ) from error
