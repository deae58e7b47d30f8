"""Parses the lists and chats that JSON, pandas or NumPy wrote into a text cell."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from tlloc.stimuli.text_types import Chat, TokenIds, is_chat

_MEMBER = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+""")
_NUMPY_SCALAR = re.compile(rf"np\.(?:str_|u?int\d+)\(({_MEMBER.pattern})\)")
# NumPy separates members with spaces alone, so ast.literal_eval would concatenate its strings.
_MEMBERS = rf"\s*(?:{_MEMBER.pattern})(?:[\s,]+(?:{_MEMBER.pattern}))*[\s,]*"
# "(1)", "[1]" and "{1}" are option labels, unless the caller determines otherwise.
_LIST = re.compile(rf"""\[{_MEMBERS}\]|(?=.*['"])(?:\({_MEMBERS}\)|\{{{_MEMBERS}\}})""", re.DOTALL)

STRUCTURE_PREFIXES = ("[{", "['<|", '["<|', '{"')


def parse_list(cell: str) -> list[str] | None:
    """Return the members of a list of strings or integers, as strings, or None if `cell` is not such a list."""
    if not _LIST.fullmatch(text := _NUMPY_SCALAR.sub(r"\1", cell.strip())):
        return None
    members = [member if member.isdecimal() else _parse_literal(member) for member in _MEMBER.findall(text)]
    return None if None in members else members


def parse_structure(cell: Any) -> Any:
    """Decode a chat, CausalGym's list of regions, or an object from `Pairs.to_csv`. Other cells are unchanged."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(STRUCTURE_PREFIXES):
        return cell
    if text[1] in "'\"" and text[0] == "[":
        return parse_list(text) or cell
    match _parse_literal(text):
        case {"answers": list(answers), **extra} if not extra:
            return answers
        case {"token_ids": [int(), *_] as ids, **extra} if not extra and all(type(i) is int and i >= 0 for i in ids):
            return TokenIds(ids)
        case {"literal": str(literal), **extra} if not extra:
            return literal
        case {"messages": messages, "options": dict(options), **extra} if not extra and is_chat(messages):
            return Chat(messages, options)
        case messages if is_chat(messages):
            return Chat(messages)
    return cell


def _parse_literal(text: str) -> Any:
    """Parse JSON or a Python literal, without running code. Returns None if `text` is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with (
        suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError),
        warnings.catch_warnings(action="ignore", category=SyntaxWarning),
    ):
        return ast.literal_eval(text)
    return None
