"""Error classes, argument validation and helpers for error messages."""

import difflib
from collections.abc import Callable, Collection
from contextvars import ContextVar
from numbers import Integral
from typing import Any

_MAX_LISTED_NAMES = 15


class InputError(ValueError):
    """Invalid input that the user can correct. The command line prints it without a traceback."""


class NotApplicableError(InputError):
    """The analysis does not apply to these stimuli, for example because there are too few. A study skips it."""


class ModelUnavailableError(InputError):
    """A result needs its model for a lazy computation, but the model has been released or modified."""


class OutOfMemoryError(MemoryError):
    """Even one text does not fit on the device. It is no `InputError`, so that no caller skips an analysis over it."""


class UnknownNameError(InputError, KeyError):
    """A name that is not among `choices`. The message suggests the closest matches."""

    def __init__(self, kind: str, name: object, choices: Collection[str]) -> None:
        super().__init__(kind, name, list(choices))

    def __str__(self) -> str:
        kind, name, choices = self.args
        message = f"Unknown {kind} {name!r}."
        if suggestions := find_nearest_names(str(name), choices):
            message += f" Did you mean {' or '.join(map(repr, suggestions))}?"
        return f"{message} Choose from: {format_name_list(choices)}."


def _format_keyword(name: str, value: object) -> str:
    return f"{name}={'' if value is None else repr(value)}"


# Formats an option in messages: as a keyword argument by default, as a flag on the command line.
OPTION_SPELLING: ContextVar[Callable[[str, Any], str]] = ContextVar("option_spelling", default=_format_keyword)


def format_option(name: str, value: object = None) -> str:
    """Format the option `name` and its `value` for a message, as a keyword argument or a command-line flag."""
    return OPTION_SPELLING.get()(name, value)


def find_nearest_names(name: str, choices: Collection[str]) -> list[str]:
    """Return up to three `choices` that are close to `name` or contain it, ignoring case."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    close_matches = difflib.get_close_matches(name.lower(), by_lowercase, n=3)
    substring_matches = [lowercase for lowercase in by_lowercase if name and name.lower() in lowercase]
    return [by_lowercase[lowercase] for lowercase in dict.fromkeys(close_matches + substring_matches)][:3]


def format_name_list(names: Collection[object]) -> str:
    """Join `names` with commas, truncating a long list."""
    text = ", ".join(map(str, list(names)[:_MAX_LISTED_NAMES]))
    n_omitted = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {n_omitted:,} more" if n_omitted > 0 else text or "(none)"


def format_excerpt(text: str, width: int = 60) -> str:
    """Return `text` quoted, and truncated to `width` characters."""
    return repr(text if len(text) <= width else text[: width - 3] + "...")


def format_missing_extra_message(purpose: str, extra: str) -> str:
    return f'{purpose} needs the extra `{extra}`. In a clone of tlloc, run: pip install ".[{extra}]"'


def check_choice(kind: str, name: object, choices: Collection[str]) -> None:
    if not isinstance(name, str) or name not in choices:
        raise UnknownNameError(kind, name, choices)


def check_count(argument: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{argument} must be a whole number, {minimum} or more, not {value!r}.")
