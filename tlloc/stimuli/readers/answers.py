"""Decides whether a table holds prompts, and reads their answers."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tlloc.core.errors import InputError, format_excerpt, format_name_list, format_option
from tlloc.stimuli.answers import Answer, add_leading_space, normalize_answer_pair
from tlloc.stimuli.readers import columns as known
from tlloc.stimuli.readers.cells import clean_texts, is_blank
from tlloc.stimuli.readers.columns import Columns
from tlloc.stimuli.readers.literals import parse_list, parse_structure
from tlloc.stimuli.readers.table import Table, normalize_header
from tlloc.stimuli.words import find_differing_words

_ROWS_COMPARED = 100
_INTEGER = re.compile(r"(0|[1-9][0-9]{0,8})(?:\.0+)?")  # pandas writes 4881.0 in a column that had a missing value
_WORD = re.compile(r"\w+")
_FINAL_WORD = re.compile(r"\w+\Z")
_MAX_WORD_LENGTH = 50
_BYTE_TOKEN_COUNT = 256  # vocabularies give their lowest ids to bytes and control tokens, not to words


def find_answers(table: Table, columns: Columns, sides: tuple[int, int]) -> tuple[int, int] | None:
    """Return the columns of the right and the wrong answer, if `columns` names them or their headers are known."""
    if columns.answers is False:
        return None
    if columns.answers:
        return table.resolve_column(columns.answers[0], "answers"), table.resolve_column(columns.answers[1], "answers")
    table_without_sides = replace(
        table, names=["" if index in sides else name for index, name in enumerate(table.names)]
    )
    names = set(map(normalize_header, table_without_sides.names))
    for headers in (*known.CERTAIN_ANSWERS, *known.POSSIBLE_ANSWERS):
        if not all(names & side for side in headers):
            continue
        right, wrong = (table_without_sides.resolve_column(min(names & side), "answers") for side in headers)
        if any(normalize_header(table.names[sides[0]]) in bad_names for _, bad_names in known.SIDES):
            raise InputError(
                f"{table.source}: {format_option('good', table.names[sides[0]])} names the bad texts, so the right "
                f"answer is ambiguous. To exchange the answers too, pass {_format_answers(table, wrong, right)}."
            )
        if headers in known.CERTAIN_ANSWERS or "answer" in normalize_header(table.names[right]):
            return right, wrong
        if find_prompt_header(table, sides) and not _are_differing_words(table, sides, (right, wrong)):
            return right, wrong
        raise InputError(
            f"{table.source}: the columns {table.names[right]!r} and {table.names[wrong]!r} could be the answers to "
            f"prompts, or could describe whole sentences. Pass {_format_answers(table, right, wrong)} for prompts, or "
            f"{format_option('answers', False)} for sentences."
        )
    return None


def find_prompt_header(table: Table, text_columns: Sequence[int]) -> str | None:
    """Return the first header of `text_columns` that marks its texts as prompts."""
    headers = (table.names[column] for column in text_columns)
    return next((header for header in headers if known.PROMPT_WORD.search(normalize_header(header))), None)


def check_sentences(table: Table, sides: tuple[int, int], shared_parts: Collection[str]) -> None:
    """Raise if texts that have no answers are headed as prompts, unless an ending completes them."""
    other_columns = [index for index, name in enumerate(table.names) if name and index not in sides]
    are_endings = "prefix" in shared_parts and known.ENDING_WORD.search(normalize_header(table.names[sides[0]]))
    prompt_header = None if "ending" in shared_parts or are_endings else find_prompt_header(table, sides)
    answer_headers = [name for name in table.names if normalize_header(name) in known.ANSWERS[0] | known.ANSWERS[1]]
    if prompt_header:
        problem = f"the header {prompt_header!r} marks its texts as prompts, and no columns are recognized as answers."
    elif answer_headers := [name for name in answer_headers if table.names.index(name) in other_columns]:
        problem = f"there is the column {answer_headers[0]!r}, but not the other answer under a recognized header."
    else:
        return
    advice = []
    if candidates := find_counterparts(table, other_columns):
        choices = " or ".join(_format_answers(table, *candidate) for candidate in candidates)
        advice.append(f"Name the columns of the right and the wrong answer, as in {choices}.")
    elif len(other_columns) > 1:
        names = format_name_list([table.names[index] for index in other_columns])
        advice.append(
            f"If two of the columns {names} are the right and the wrong answer, pass {format_option('answers')}."
        )
    elif other_columns and any(map(str.isalpha, str(table.columns[other_columns[0]][0]))):
        advice.append(
            f"If {table.names[other_columns[0]]!r} completes both texts, name it with {format_option('ending')}."
        )
    raise make_missing_answers_error(table, " ".join([problem, *advice]))


def make_missing_answers_error(table: Table, problem: str) -> InputError:
    return InputError(
        f"{table.source}: {problem} For answers that have no two columns, call tlloc.Pairs(good, bad, answers) with a "
        f"(right, wrong) for each pair. If the texts are complete sentences, pass {format_option('answers', False)}."
    )


def find_counterparts(table: Table, indices: Sequence[int]) -> list[tuple[int, int]]:
    """Return the column pairs whose headers differ only in a good or a bad adjective, as label and corrupted_label."""
    stems = {index: known.split_adjective(table.names[index]) for index in indices}
    return [
        (right, wrong)
        for right, (right_stem, right_is_bad) in stems.items()
        for wrong, (wrong_stem, wrong_is_bad) in stems.items()
        if right_stem == wrong_stem and wrong_is_bad and not right_is_bad
    ]


def read_answers(
    table: Table, answer_columns: tuple[int, int], prompts: Sequence[str], columns: Columns
) -> list[tuple[Answer, Answer]]:
    """Return each row's (right, wrong) answers from `answer_columns`."""
    cells = read_answer_cells(table, answer_columns, prompts, columns)
    rows = zip(table.rows, prompts, *cells, strict=True)
    answers = [
        normalize_answer_pair(f"{table.source}, row {row}", answer_pair, prompt, columns.exact_answers)
        for row, prompt, *answer_pair in rows
    ]
    if all(right == wrong for right, wrong in answers):
        raise InputError(
            f"{table.source}: the right answer equals the wrong one in every row. Name two different columns."
        )
    return answers


def read_answer_cells(
    table: Table, answer_columns: tuple[int, ...], prompts: Sequence[str], columns: Columns
) -> list[list[Any]]:
    """Return the parsed cells of each of `answer_columns`.

    A cell holds one answer or a list of them. `_are_token_ids` decides whether integers are text or token ids.
    """
    exact = columns.exact_answers
    # Answers repeat, so each distinct cell is parsed once, at its first row. The key keeps 1 apart from True and 1.0.
    keys = [[cell if type(cell) is str else (repr(cell),) for cell in table.columns[c]] for c in answer_columns]
    values: dict[Any, Any] = {}
    untyped_cells: dict[Any, tuple[int, int]] = {}  # those in which Pairs.to_csv did not write JSON
    for column, column_keys in zip(answer_columns, keys, strict=True):
        for index, key in enumerate(column_keys):
            if key not in values:
                cell = table.columns[column][index]
                values[key] = parse_structure(cell)
                if values[key] is cell:
                    values[key] = _read_members(table, column, index, exact)
                    untyped_cells[key] = column, index
    texts = [text for key in untyped_cells for text in values[key]]
    are_ids = _are_token_ids(table, answer_columns, texts, prompts) if columns.token_ids is None else columns.token_ids
    for key, (column, index) in untyped_cells.items():
        members = [_parse_token_id(table, column, index, text) for text in values[key]] if are_ids else values[key]
        values[key] = members[0] if len(members) == 1 else members
    cells = [list(map(values.__getitem__, column_keys)) for column_keys in keys]
    if not (exact or are_ids or all(text.startswith(" ") for text in texts)):
        _check_no_word_endings(table, prompts, cells)
    return cells


def _check_no_word_endings(table: Table, prompts: Sequence[str], answers: Sequence[Sequence[Any]]) -> None:
    """Raise if most answers complete their prompt's last word to a word that occurs elsewhere in the row."""
    examples = []
    for index, prompt in enumerate(prompts := prompts[:_ROWS_COMPARED]):
        row_words = set(_WORD.findall(" ".join(str(cells[index]) for cells in table.columns)))
        if stem := _FINAL_WORD.search(prompt[-_MAX_WORD_LENGTH:]):
            endings = [member for cells in answers for member in _to_list(cells[index]) if isinstance(member, str)]
            examples += [
                (stem[0], ending)
                for ending in endings
                if stem[0] + ending in row_words and add_leading_space(prompt, ending) != ending
            ][:1]
    if 2 * len(examples) > len(prompts):
        stem_text, ending = examples[0]
        raise InputError(
            f"{table.source}: the answers seem to continue a word, as {ending!r} continues {stem_text!r}. Pass "
            f"{format_option('exact_answers', True)} to append them without a space. If they are words of their own, "
            "begin each with a space, inside quotation marks in a CSV file."
        )


def _read_members(table: Table, column: int, index: int, exact: bool) -> list[str]:
    cell = table.columns[column][index]
    is_bracketed = isinstance(cell, str) and cell.lstrip().startswith(("[", "(", "{"))
    if is_bracketed and not _is_option_label(table, column, cell):
        if (parsed_members := parse_list(cell)) is None and re.fullmatch(r"\[\]|\[.*,.*\]", cell.strip()):
            raise table.make_row_error(
                index,
                f"{format_excerpt(cell)} in column {table.names[column]!r} is not a list of quoted answers. Write it "
                "as in "
                """['bird', 'birds'], or as ["[a, b]"] if the brackets are part of the answer.""",
            )
        cell = parsed_members or cell
    return [_read_member(table, column, index, member, exact) for member in _to_list(cell)]


def _is_option_label(table: Table, column: int, cell: str) -> bool:
    """Whether `cell` is a label such as [1], and not a list of one integer in a column of lists or of token ids."""
    return (
        re.fullmatch(r"\[\d{1,2}\]", cell.strip()) is not None
        and not known.is_token_id_header(table.names[column])
        and not any("," in str(other) for other in table.columns[column][:_ROWS_COMPARED])
    )


def _read_member(table: Table, column: int, index: int, member: Any, exact: bool) -> str:
    if is_blank(member) and not (exact and member):
        raise table.make_row_error(
            index, f"the cell in column {table.names[column]!r} is empty. Fill it in, or delete the row."
        )
    if not isinstance(member, str | int | float):
        table.get_cell_text(column, index)  # raises, and describes the cell
    text = f"{member:.15g}" if type(member) is float else str(member)
    # A leading space is significant, unless the cell is padded on both sides.
    return text if exact else " " * (text[0] == " " != text[-1]) + clean_texts([text])[0].strip()


def _to_list(cell: Any) -> Sequence[Any]:
    return cell if isinstance(cell, list | tuple) else [cell]


def _are_token_ids(table: Table, answer_columns: tuple[int, ...], texts: list[str], prompts: Sequence[str]) -> bool:
    """Return whether the answers are token ids, which the headers determine.

    Integers are ambiguous and raise, unless their header marks them as text answers and they are plausible numbers.
    """
    headers = [table.names[column] for column in answer_columns]
    if any(map(known.is_token_id_header, headers)):
        return True
    if not texts or not all(map(_INTEGER.fullmatch, texts)):
        return False
    are_plausible = max(map(float, texts)) < _BYTE_TOKEN_COUNT or all(re.search(r"\d", prompt) for prompt in prompts)
    if are_plausible and known.TEXT_ANSWER_WORD.search(normalize_header(headers[0])):
        return False
    names = " and ".join(map(repr, headers))
    subject = f"the columns {names} hold" if len(headers) > 1 else f"the column {names} holds"
    raise InputError(
        f"{table.source}: {subject} only integers, such as {texts[0]}. Pass "
        f"{format_option('token_ids', True)} if they are token ids, or {format_option('token_ids', False)} to score "
        "them as text."
    )


def _parse_token_id(table: Table, column: int, index: int, text: str) -> int:
    if not (match := _INTEGER.fullmatch(text.strip())):
        raise table.make_row_error(
            index,
            f"{text!r} in column {table.names[column]!r} is not a token id. Correct it, or pass "
            f"{format_option('token_ids', False)} if the answers are text.",
        )
    return int(match[1])


def _format_answers(table: Table, right: int, wrong: int) -> str:
    return format_option("answers", (table.names[right], table.names[wrong]))


def _are_differing_words(table: Table, sides: tuple[int, int], answers: tuple[int, int]) -> bool:
    """Whether the `answers` columns mostly repeat the words in which `sides` differ, and so annotate sentences."""
    rows = zip(*(map(str, table.columns[column][:_ROWS_COMPARED]) for column in (*sides, *answers)), strict=True)
    matches = [
        right.strip().lower() in " ".join(find_differing_words(good, bad))
        and wrong.strip().lower() in " ".join(find_differing_words(bad, good))
        for good, bad, right, wrong in rows
    ]
    return 2 * sum(matches) > len(matches)
