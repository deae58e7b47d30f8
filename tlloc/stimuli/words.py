"""Finds the words in which two sentences differ."""

import difflib
import re
import unicodedata

# Scripts written without spaces, in which each character counts as a word.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
PUNCTUATION = "!-/:-@\\[-^`{-~¡«»¿،؛؟।॥\u2010-\u205e\u3001-\u303f\uff01-\uff0f\uff1a-\uff20"

# Not \w, which leaves out the combining vowel signs of Indic and Semitic scripts.
_LETTERS = f"[^\\s{UNSPACED}{PUNCTUATION}]+"
_WORD = re.compile(f"{_LETTERS}(?:['’-]{_LETTERS})*|\\S")

Characters = tuple[int, int]  # start and stop, within a sentence


def split_words(text: str) -> list[str]:
    """Split `text` into words and punctuation marks."""
    return _WORD.findall(text)


def canonicalize_text(text: str) -> str:
    """Normalize `text` for comparison, ignoring whitespace, letter case and Unicode composition."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def find_first_difference(good: str, bad: str) -> tuple[Characters | None, Characters | None]:
    """Return the character span of the first differing word in `good` and in `bad`; None if that text has ended."""
    good_words, bad_words = list(_WORD.finditer(good)), list(_WORD.finditer(bad))
    index = 0
    while index < min(len(good_words), len(bad_words)) and good_words[index][0] == bad_words[index][0]:
        index += 1
    good_span, bad_span = (words[index].span() if index < len(words) else None for words in (good_words, bad_words))
    return good_span, bad_span


def is_word_extension(good: str, bad: str) -> bool:
    """Return whether the first differing word of one sentence is a prefix of the other's."""
    words = [
        text[slice(*span)] for text, span in zip((good, bad), find_first_difference(good, bad), strict=True) if span
    ]
    return len(words) == 2 and max(words, key=len).startswith(min(words, key=len))


def find_differing_words(text: str, other: str) -> list[str]:
    """Return the words of `text` that differ from `other`, in lower case."""
    return [
        word
        for segment, differs in mark_differences(text.lower(), other.lower())
        if differs
        for word in split_words(segment)
    ]


def mark_differences(text: str, other: str) -> list[tuple[str, bool]]:
    """Split `text` into (segment, differs) tuples, where `differs` is relative to `other`."""
    words = list(_WORD.finditer(text))
    matcher = difflib.SequenceMatcher(None, [word[0] for word in words], split_words(other), autojunk=False)
    segments = []
    offset = 0
    for opcode, first, stop, _, _ in matcher.get_opcodes():
        if opcode != "equal" and first < stop:
            start = words[first].start()
            end = words[stop - 1].end()
            segments += [(text[offset:start], False), (text[start:end], True)]
            offset = end
    return [segment for segment in (*segments, (text[offset:], False)) if segment[0]]
