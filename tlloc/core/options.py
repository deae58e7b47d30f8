"""Validates options that a function receives from a configuration file or through `**options`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

lazy from pydantic import TypeAdapter, ValidationError

from tlloc.core.errors import InputError, check_choice


def validate_options(function: Callable[..., Any], options: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Validate `options` and convert them to the types of `function`'s keyword-only parameters."""
    keywords = {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind == parameter.KEYWORD_ONLY
    }
    validated = {}
    for name, value in options.items():
        check_choice(f"option of {owner}", name, keywords)
        if value is keywords[name].default:
            continue

        hint = get_type_hints(function)[name]
        try:
            validated[name] = TypeAdapter(hint).validate_python(value)
        except ValidationError:
            expected = inspect.formatannotation(hint)
            raise InputError(f"The option {name}= of {owner} cannot be {value!r}. Its type is {expected}.") from None
    return validated
