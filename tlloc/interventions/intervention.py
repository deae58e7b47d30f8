"""The specification of an ablation or a steering edit."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tlloc.core.errors import InputError, check_choice
from tlloc.core.protocol import FILLS
from tlloc.core.storage import storable
from tlloc.stimuli.positions import Positions, PositionsLike, normalize_positions
from tlloc.units.sites import normalize_sites

KeepOnly = bool | str | Iterable[str]


@storable
@dataclass(frozen=True)
class Intervention:
    """An ablation, which has a `fill`, or else steering: `scale` times the activation, plus `add`.

    Attributes:
        sites: Under `keep_only`, those at which all other units are ablated.
        spares_bos: Whether BOS is excluded from the edit when `positions` is None.
        redirected: Whether the controls are random directions of the same norm, in place of random units.
    """

    fill: str | None
    scale: float = 0.0
    add: float | tuple[float | tuple[float, ...], ...] = 0.0
    keep_only: bool = False
    positions: Positions = None
    sites: tuple[str, ...] = ()
    spares_bos: bool = False
    redirected: bool = False

    @classmethod
    def from_ablation(cls, fill: str, keep_only: KeepOnly = False, positions: PositionsLike = None) -> Intervention:
        check_choice("fill", fill, FILLS)
        sites = normalize_sites(keep_only) if isinstance(keep_only, Iterable) else ()
        return cls(fill, keep_only=bool(keep_only), positions=normalize_positions(positions), sites=sites)

    @classmethod
    def from_steering(cls, scale: float, add: Any, positions: PositionsLike = None) -> Intervention:
        try:
            scale, add = float(scale), _to_floats(add)
            amounts = np.hstack(add if isinstance(add, tuple) else [add])
        except TypeError, ValueError:
            raise InputError("scale must be a number, and add a number or an entry for each unit.") from None
        if not np.isfinite([scale, *amounts]).all():
            raise InputError("scale and add must be finite numbers.")
        if scale == 1 and not amounts.any():
            raise InputError("This steering would change nothing. Give a scale other than 1, or something to add.")
        return cls(None, scale, add, positions=normalize_positions(positions))


def _to_floats(value: Any) -> Any:
    """Convert `value` (a number, list, array or tensor) to a float or nested tuples of floats."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_to_floats, value)) if isinstance(value, list | tuple) else float(value)
