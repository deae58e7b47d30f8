"""Ordinary English prose, on which damage is measured. A language model wrote it for tlloc.

There are two disjoint texts, so that units can be selected for low damage on one and evaluated on the other.
"""

from importlib.resources import files
from typing import Any, Literal

from tlloc.core.errors import InputError
from tlloc.stimuli.readers.corpus import is_path, iterate_texts
from tlloc.stimuli.text_types import is_chat, normalize_texts
from tlloc.stimuli.texts import Texts


def get_unrelated_text(text: Any, purpose: Literal["selecting", "reporting"]) -> tuple[str, ...]:
    """Return the passages of `text` (a corpus, or the lines of one string), or the bundled ones if it is None."""
    if text is None:
        text = files(__name__).joinpath(f"{purpose}.txt").read_text(encoding="utf-8")
    if isinstance(text, str) and not is_path(text):
        text = [line.strip() for line in text.splitlines() if line.strip()]
    elif not isinstance(text, Texts) and not (isinstance(text, list | tuple) and any(map(is_chat, text))):
        text = iterate_texts(text, argument="text")
    if not (passages := normalize_texts("text", text)):
        raise InputError("text is empty. Give at least one passage, or leave it out for the bundled text.")
    return passages


def is_bundled(passages: tuple[str, ...]) -> bool:
    return passages in (get_unrelated_text(None, "selecting"), get_unrelated_text(None, "reporting"))
