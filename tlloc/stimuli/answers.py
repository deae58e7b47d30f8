"""The right and the wrong answer to a prompt, and the space that goes before them."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any, Literal, cast

from tlloc.core.errors import InputError, format_name_list
from tlloc.stimuli.text_types import is_unicode
from tlloc.stimuli.words import UNSPACED

Member = str | int  # text, or a token id
Answer = Member | tuple[Member, ...]  # a tuple is a set of answers, any of which counts
# What the end of a prompt implies for its answer: always a space, never one, or one before a new word. After a digit,
# another digit is not a new word.
Ending = Literal["space", "open", "word", "digit"]

# Thai, Lao, Tibetan, Burmese and Khmer are written without spaces too, though a character is not a word in them.
_UNSPACED_SCRIPTS = f"{UNSPACED}\u0e00-\u109f\u1780-\u17ff\u3000-\u303f\uff00-\uffef"
_CLITIC = r"['’](?:s|d|m|ll|re|ve)\b|n['’]t\b"
_WORD_START = re.compile(rf"(?!{_CLITIC})(?:[-−+$£€#@(\[{{¿¡«“„‘\"']*(?![{_UNSPACED_SCRIPTS}])[^\W_])")
# A prompt is open if it ends in a space, in a script without spaces, in an opening mark, in an elision such as
# l', or in a symbol that is written against the word before it, as in 3+4= and well-.
_OPEN_ENDING = re.compile(
    rf"(?:[\s{_UNSPACED_SCRIPTS}(\[{{¿¡«“„‘$£€#@]|(?:^|[\s(=])[\"']|[^\Ws]['’]|[^\s=<>+*/^_|\\-][=<>+*/^_|\\-]+)\Z"
)


class ParsedAnswers(tuple[Member | tuple[Answer, ...], ...]):
    """`Texts.answers`, with one entry for each text. Unlike a plain tuple, it never means `(right, wrong)`."""

    __slots__ = ()


def classify_ending(prompt: str) -> Ending:
    if prompt.endswith(" "):
        return "space"
    if prompt[-1].isdecimal():
        return "digit"
    return "open" if _OPEN_ENDING.search(prompt, max(len(prompt) - 8, 0)) else "word"


def strip_trailing_space(prompt: str) -> str:
    """Remove the space that belongs to the next token. Of an indentation, that is only the last space."""
    stripped = prompt.rstrip(" ")
    return prompt.removesuffix(" ") if stripped.endswith("\n") else stripped


def add_leading_space(prompt: str, answer: str) -> str:
    """Return `answer` with one leading space if it begins a new word and `prompt` does not end in a space."""
    if (ending := classify_ending(prompt)) == "space":
        return answer.lstrip(" ")
    return f" {answer}" if needs_space(ending, answer) else answer


def respace_answer(answer: str, stored_ending: Ending, ending: Ending) -> str:
    """Return `answer` as it follows a prompt with `ending`, once that has lost its trailing space.

    Args:
        answer: As `add_leading_space` gave it for a prompt with `stored_ending`.
    """
    if answer.startswith(" ") and needs_space(stored_ending, answer[1:]):
        answer = answer[1:]
    if ending == "space":
        return f" {answer.lstrip(' ')}"
    return f" {answer}" if needs_space(ending, answer) else answer


def needs_space(ending: Ending, answer: str) -> bool:
    """Whether `answer` begins a new word, and a prompt with `ending` needs a space before it."""
    is_closed = ending == "word" or (ending == "digit" and not answer[:1].isdecimal())
    return is_closed and _WORD_START.match(answer) is not None


def get_answer_members(answer: Answer) -> tuple[Member, ...]:
    return answer if isinstance(answer, tuple) else (answer,)


def normalize_answers(answers: Iterable[Any], prompts: Sequence[str], exact: bool) -> tuple[tuple[Answer, Answer], ...]:
    if isinstance(answers, str) or not isinstance(answers, Iterable):
        raise InputError("answers must be a list with a (right, wrong) for each pair, as in [(' are', ' is')].")
    answer_pairs = list(answers)
    normalized_answers = tuple(
        normalize_answer_pair(f"answers[{index}]", answer_pair, prompt, exact)
        for index, (answer_pair, prompt) in enumerate(zip(answer_pairs, prompts, strict=False))
    )
    if len(answer_pairs) != len(prompts):
        raise InputError(f"There are {len(prompts):,} pairs but {len(answer_pairs):,} answers. Give each pair its own.")
    return normalized_answers


def parse_text_answers(answers: Any, prompts: Sequence[str], exact: bool) -> ParsedAnswers:
    """Return, for each of `prompts`, one answer, a set of answers in a tuple of its own, or `(right, wrong)`."""
    if isinstance(answers, str | Mapping | Set) or not isinstance(answers, Iterable):
        raise InputError(f"answers is {answers!r}. Give a list with an answer for each text, as in [' Paris'].")
    is_plain_tuple = isinstance(answers, tuple) and not isinstance(answers, ParsedAnswers)
    answers = list(answers)
    is_flat_pair = len(answers) == 2 and not any(isinstance(answer, tuple) for answer in answers)
    pair_advice = f"For the same (right, wrong) for every text, pass [{tuple(answers[:2])!r}] * {len(prompts)}."
    if len(answers) != len(prompts):
        raise InputError(
            f"answers has {len(answers):,} entries for {len(prompts):,} texts. "
            + (
                f"{pair_advice} For a set of answers, any of which counts, pass [{answers!r}] * {len(prompts)}."
                if is_flat_pair
                else "Give each text its own, with a set of answers in a list of its own, as in [[' Rome', ' Roma']]."
            )
        )
    if is_flat_pair and is_plain_tuple:
        raise InputError(
            f"answers={tuple(answers)!r} is ambiguous for 2 texts. For one answer each, pass the list {answers!r}. "
            f"{pair_advice}"
        )
    parsed: list[Member | tuple[Answer, ...]] = []
    for index, (answer, prompt) in enumerate(zip(answers, prompts, strict=True)):
        where = f"answers[{index}]"
        if isinstance(answer, tuple) and len(answer) != 1:
            parsed.append(normalize_answer_pair(where, answer, prompt, exact))
        else:
            right = _parse_answer(where, answer[0] if isinstance(answer, tuple) else answer, prompt, exact)
            parsed.append((right,) if isinstance(right, tuple) else right)
    has_wrong = [isinstance(answer, tuple) and len(answer) == 2 for answer in parsed]
    if any(has_wrong) and not all(has_wrong):
        index = has_wrong.index(not has_wrong[0])
        raise InputError(
            f"answers[0] is {answers[0]!r} and answers[{index}] is {answers[index]!r}, whose scores cannot be "
            "compared. Give every text a tuple (right, wrong), or none."
        )
    return ParsedAnswers(parsed)


def transfer_answer(answer: Answer, prompt: str, other_prompt: str) -> Answer:
    """Return `answer`, which `add_leading_space` gave for `prompt`, as it would give it for `other_prompt`."""
    if isinstance(answer, tuple):
        return tuple(cast(Member, transfer_answer(member, prompt, other_prompt)) for member in answer)
    if isinstance(answer, int):
        return answer
    return add_leading_space(
        other_prompt, respace_answer(answer, classify_ending(prompt), classify_ending(other_prompt))
    )


def normalize_answer_pair(where: str, answer_pair: Any, prompt: str, exact: bool) -> tuple[Answer, Answer]:
    if (
        isinstance(answer_pair, str | Set | Mapping)
        or not isinstance(answer_pair, Iterable)
        or len(answer_pair := tuple(answer_pair)) != 2
    ):
        raise InputError(
            f"{where} is {answer_pair!r}. Give a right and a different wrong answer, as in [(' are', ' is')]."
        )
    right, wrong = (_parse_answer(where, answer, prompt, exact) for answer in answer_pair)
    if common_members := set(get_answer_members(right)).intersection(get_answer_members(wrong)):
        if len(common_members) == len(get_answer_members(right)) == len(get_answer_members(wrong)):
            return right, right  # a tie, as a pair of identical sentences is
        raise InputError(
            f"{where} has {format_name_list(sorted(map(repr, common_members)))} as both a right and a wrong answer. "
            "Give two different answers, or two sets that do not overlap."
        )
    return right, wrong


def _parse_answer(where: str, answer: Any, prompt: str, exact: bool) -> Answer:
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if isinstance(answer, str) or not isinstance(answer, Iterable):
        return _parse_member(where, answer, prompt, exact)
    ordered_members = sorted(answer, key=str) if isinstance(answer, Set) else answer
    if not (members := tuple(dict.fromkeys(_parse_member(where, member, prompt, exact) for member in ordered_members))):
        raise InputError(f"{where} has an empty set of answers. Give at least one answer.")
    return members if len(members) > 1 else members[0]


def _parse_member(where: str, member: Any, prompt: str, exact: bool) -> Member:
    if isinstance(member, str) and member.strip(" ") and is_unicode(member):
        return str(member) if exact else add_leading_space(prompt, str(member))
    if isinstance(member, Integral) and not isinstance(member, bool) and int(member) >= 0:
        return int(member)
    raise InputError(f"{where} has {member!r}, which is neither text nor a token id. Give a string that is not blank.")
