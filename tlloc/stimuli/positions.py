"""Position specifications, shared by capture, attribution, editing and patching."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Bool

from tlloc.core.errors import InputError, check_choice, format_name_list
from tlloc.core.protocol import POOLINGS
from tlloc.stimuli.regions import DEFAULT_REGIONS
lazy from tlloc.stimuli.pairs import Stimuli

# A token's index from the start (0 is BOS) or the end, a region's name, or a name of POOLINGS.
Position = int | str
Positions = tuple[Position, ...] | slice | str | None
PositionsLike = Position | Iterable[Position] | slice | None
TokenPositions = tuple[int, ...] | slice
Pooling = Position | slice

LAST_TOKEN_SUFFIX = ":last"  # after a region's name, for its last token alone


def normalize_positions(positions: PositionsLike) -> Positions:
    if positions is None or isinstance(positions, str):
        return positions
    is_slice = isinstance(positions, slice)
    value: Any = positions
    items = (
        [n for n in (value.start, value.stop, value.step) if n is not None]
        if is_slice
        else list(value)
        if isinstance(value, Iterable)
        else [value]
    )
    allowed_types = Integral if is_slice else Integral | str
    if (
        not (items or is_slice)
        or not all(isinstance(n, allowed_types) and not isinstance(n, bool) for n in items)
        or (is_slice and value.step == 0)
    ):
        raise InputError(
            f"positions must be a region's name, a token position, several of either or a slice, not {positions!r}."
        )
    return value if is_slice else tuple(item if isinstance(item, str) else int(item) for item in items)


def select_positions(
    positions: TokenPositions, prompt_length: int, length: int, *, is_generating: bool = False
) -> Bool[np.ndarray, "position"]:
    """Mark `positions` among the first `length` tokens of a prompt and of the tokens that follow it.

    Negative positions count from the prompt's end. An appended answer is never selected. Generated tokens are selected
    if the prompt's last token is, or by their own non-negative positions; a slice with no negative bound decides alone.
    """
    indices = np.arange(max(length, prompt_length))
    is_selected = np.zeros(len(indices), dtype=bool)
    if isinstance(positions, slice):
        is_absolute = all(bound is None or bound >= 0 for bound in (positions.start, positions.stop, positions.step))
        is_selected[: None if is_absolute else prompt_length][positions] = True
    else:
        is_absolute = False
        is_selected = np.isin(indices, [position + prompt_length * (position < 0) for position in positions])
    if not is_generating:
        is_selected[prompt_length:] = False
    elif not is_absolute:
        is_selected[prompt_length:] |= is_selected[prompt_length - 1]
    return is_selected[:length]


def get_position_names(positions: Positions) -> list[str]:
    return [item for item in (positions if isinstance(positions, tuple) else [positions]) if isinstance(item, str)]


def check_names(pairs: Stimuli, positions: Positions, argument: str = "positions") -> None:
    """Validate the region and pooling names in `positions`. This needs no model, so a misspelling raises early."""
    for name in get_position_names(positions):
        region = name.removesuffix(LAST_TOKEN_SUFFIX)
        kind = "region" if "position" in argument else "pooling or region"
        builtin_names = (*POOLINGS, *DEFAULT_REGIONS)
        choices = [*pairs.regions, *(builtin_names if getattr(pairs, "paired", False) else ("last", "mean"))]
        if region not in choices and region in builtin_names:
            pairs.check_paired(f"{argument}={name!r}")
        if region not in choices and not pairs.regions:
            raise InputError(
                f"Unknown {kind} {region!r}: these texts have no regions. Use a token position, 'last' or 'mean', or "
                f"define regions with tlloc.{type(pairs).__name__}.from_regions."
            )
        check_choice(kind, region, dict.fromkeys(choices))


def describe_positions(positions: Positions) -> str:
    """Describe positions in a phrase that follows a title, such as ", at subject"."""
    if isinstance(positions, slice):
        if positions.start is not None and positions == slice(positions.start, None):
            return f", from position {positions.start} on"
        bounds = (positions.start, positions.stop, *([positions.step] if positions.step else []))
        return ", at positions " + ":".join("" if bound is None else str(bound) for bound in bounds)
    items = positions if isinstance(positions, tuple) else () if positions is None else (positions,)
    noun = "" if get_position_names(positions) else f"position{'s' * (len(items) > 1)} "
    return f", at {noun}{format_name_list([repr(item) for item in items])}" if items else ""
