"""Validates the user's texts, and defines texts that are chat messages or token ids."""

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime
from numbers import Integral
from os import PathLike
from typing import Any

from tlloc.core.errors import InputError, format_excerpt
from tlloc.core.storage import storable

# Arguments of apply_chat_template that control tokenization, and so are not template variables.
_TOKENIZATION_ARGUMENTS = frozenset({
    "conversation", "tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict",
    "return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens",
})  # fmt: skip


@storable
@dataclass(frozen=True, init=False, eq=False, repr=False)
class Chat(str):
    """Chat messages, which a model sees through its own chat template. As a string, this is their transcript.

    Args:
        messages: Dicts with a "role" and a "content". A final assistant message is continued.
        options: Variables of the chat template, such as `{"enable_thinking": False}`. Templates that write today's
            date get 2024-07-26, or the ISO date in the option "date".
    """

    messages: tuple[Mapping[str, str], ...]
    options: Mapping[str, Any]

    def __new__(cls, messages: Sequence[Mapping[str, str]], options: Mapping[str, Any] | None = None) -> Chat:
        if not is_chat(messages):
            raise InputError(
                f"messages is {format_excerpt(repr(messages))}. Give a list of dicts, each with a string for 'role' "
                "and for 'content'."
            )
        options = _validate_options({} if options is None else options)
        # The options are in the transcript so that equality, hashes and digests depend on them.
        lines = [f"options: {json.dumps(options, ensure_ascii=False, sort_keys=True)}"] if options else []
        lines += [f"{message['role']}: {message['content']}" for message in messages]
        if messages[-1]["role"] != "assistant":
            lines.append("assistant:\n")
        chat = super().__new__(cls, "\n".join(lines))
        vars(chat).update(messages=tuple(map(dict, messages)), options=options)
        return chat

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.messages, self.options


def _validate_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy of `options` that holds only JSON values, so that it is the same after saving."""
    if not isinstance(options, Mapping):
        raise InputError(f"options is {options!r}. Give a dict, as in {{'enable_thinking': False}}.")
    if reserved := _TOKENIZATION_ARGUMENTS.intersection(options):
        raise InputError(f"options has {min(reserved)!r}, which is not a template variable. Remove it.")
    try:
        copied: dict[str, Any] = json.loads(json.dumps(dict(options)))
        if "date" in copied:
            datetime.fromisoformat(copied["date"])
    except (TypeError, ValueError) as error:
        raise InputError(
            f"options is {format_excerpt(repr(options))}: {error}. Give JSON values, and a date as in '2025-01-31'."
        ) from error
    return copied


@storable
@dataclass(frozen=True, init=False, eq=False, repr=False)
class TokenIds(str):
    """A text that is given as token ids, and is never tokenized. As a string, this is their list."""

    ids: tuple[int, ...]

    def __new__(cls, ids: Iterable[int]) -> TokenIds:
        ids = tuple(map(int, ids))
        text = super().__new__(cls, list(ids))
        vars(text)["ids"] = ids
        return text

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.ids,)


def is_single_text(value: object) -> bool:
    """Whether `value` is one text, and not a list of texts."""
    return isinstance(value, str) or is_chat(value) or _is_token_ids(value)


def _is_token_ids(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, Integral) and not isinstance(item, bool) for item in value)


def is_chat(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(m, Mapping) and all(isinstance(m.get(k), str) for k in ("role", "content")) for m in value)
    )


def normalize_texts(argument: str, texts: Iterable[Any]) -> tuple[str, ...]:
    # Iterating over a DataFrame, a dict of columns or a DatasetDict would yield its keys.
    if isinstance(texts, Mapping | PathLike) or hasattr(texts, "columns") or hasattr(texts, "column_names"):
        raise InputError(
            f"{argument} must be a list of sentences, not a {type(texts).__name__}. Pass one column, as in "
            f"table[{argument!r}], or read a table or a file with tlloc.read_pairs or tlloc.read_texts."
        )
    if isinstance(texts, str | Set) or not isinstance(texts, Iterable):
        raise InputError(f"{argument} must be a list of sentences, not a {type(texts).__name__}.")
    texts = tuple(texts)
    if set(map(type, texts)) <= {str} and all(map(str.strip, texts)) and is_unicode("".join(texts)):
        return texts
    return tuple(_parse_text(f"{argument}[{index}]", text) for index, text in enumerate(texts))


def normalize_text_input(argument: str, value: Any) -> tuple[str, ...]:
    """Return `value`, which is one text or a list of texts, as a tuple. Errors name `argument`."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return (_parse_text(argument, value),) if is_single_text(value) else normalize_texts(argument, value)


def is_unicode(text: str) -> bool:
    """Return False if `text` has a lone surrogate, as JSON truncated within an emoji does. Tokenizers reject it."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _parse_text(where: str, text: Any) -> str:
    text = text.tolist() if hasattr(text, "tolist") else text
    if _is_token_ids(text):
        if min(text) < 0:
            raise InputError(
                f"{where} has the token id {min(text)}, which is outside the vocabulary. Ids count from 0."
            )
        return TokenIds(text)
    text = Chat(text) if is_chat(text) else text
    if isinstance(text, Mapping):
        raise InputError(
            f"{where} is a dict. For regions, use from_regions. For a chat, give each prompt as a list of "
            "messages, each with a role and a content."
        )
    if not isinstance(text, str) or not text.strip():
        problem = f"an empty sentence, {text!r}" if isinstance(text, str) else f"{text!r}, which is not text"
        raise InputError(f"{where} is {problem}. Fill it in, or remove it.")
    if not is_unicode(text):
        raise InputError(f"{where}, {format_excerpt(text)}, holds half of a character (a lone surrogate). Remove it.")
    return text if isinstance(text, Chat | TokenIds) else str(text)
