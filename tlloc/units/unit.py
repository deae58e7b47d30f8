"""One unit and its name."""

import re
from dataclasses import dataclass
from functools import total_ordering
from numbers import Integral

from tlloc.core.errors import InputError, check_choice, check_count
from tlloc.core.storage import storable
from tlloc.units.sites import INDEXED_SITES

_SITE_BY_LETTER = {site.letter: name for name, site in INDEXED_SITES.items()}
_NAME = re.compile(rf"L([0-9]+)\.?([{''.join(_SITE_BY_LETTER)}])([0-9]+)(?:@(.+))?", re.IGNORECASE)


@storable
@total_ordering
@dataclass(frozen=True, repr=False)
class Unit:
    """A neuron, a head, or one coordinate of a block's output. Layers and indices count from 0.

    Attributes:
        position: The only token position or region at which the unit is edited, as in "L5.N1308@9". 0 is BOS.
    """

    site: str
    layer: int
    index: int
    position: int | str | None = None

    def __post_init__(self) -> None:
        check_choice("site", self.site, INDEXED_SITES)
        check_count("A unit's layer", self.layer, 0)
        check_count("A unit's index", self.index, 0)
        if isinstance(self.position, bool) or not isinstance(self.position, Integral | str | None):
            raise InputError(f"A unit's position must be a token position or a region's name, not {self.position!r}.")

    @classmethod
    def parse(cls, name: str) -> Unit:
        """The unit that prints as `name`, such as "L5.H1" or "L5.H1@subject"."""
        match = _NAME.fullmatch(name.strip()) if isinstance(name, str) else None
        if not match:
            letters = ", ".join(f"{site.letter} for {site.description}" for site in INDEXED_SITES.values())
            raise InputError(f"{name!r} is not a unit. Write it like L5.H1 or L5.H1@9, with {letters}.")
        position = int(match[4]) if re.fullmatch("-?[0-9]+", match[4] or "") else match[4]
        return cls(_SITE_BY_LETTER[match[2].upper()], int(match[1]), int(match[3]), position)

    def __lt__(self, other: Unit) -> bool:
        first, second = (
            (
                unit.site,
                unit.layer,
                unit.index,
                unit.position is not None,
                isinstance(unit.position, str),
                unit.position or 0,
            )
            for unit in (self, other)
        )
        return first < second

    def __repr__(self) -> str:
        return format_unit_name(self.site, self.layer, self.index, self.position)


def format_unit_name(site: str, layer: int, index: int, position: int | str | None = None) -> str:
    return f"L{layer}.{INDEXED_SITES[site].letter}{index}" + ("" if position is None else f"@{position}")
