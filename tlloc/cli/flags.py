"""Makes the library's messages name command-line flags instead of Python arguments."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tlloc.core.errors import OPTION_SPELLING

_SWITCHES = {("paired", False): "--unpaired"}


@contextmanager
def use_flag_spelling() -> Iterator[None]:
    token = OPTION_SPELLING.set(_format_flag)
    try:
        yield
    finally:
        OPTION_SPELLING.reset(token)


def _format_flag(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return _SWITCHES.get((name, value), f"--{flag}" if value else f"--no-{flag}")
    arguments = [
        shlex.quote(str(argument))
        for argument in (value if isinstance(value, tuple) else () if value is None else [value])
    ]
    return (
        " ".join(f"--item {argument}" for argument in arguments)
        if name == "item" and arguments
        else " ".join([f"--{flag}", *arguments])
    )
