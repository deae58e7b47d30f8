"""All units of a model at some sites, laid out as an array."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
lazy import pandas as pd

from tlloc.core.errors import InputError, check_count
from tlloc.units.autoencoder import Autoencoder
from tlloc.units.model_info import ModelInfo
from tlloc.units.sites import FEATURE, SITES
from tlloc.units.unit import Unit, format_unit_name


@dataclass(frozen=True)
class Grid:
    """A row for each layer and a column for each unit, with the sites side by side.

    A site has as many columns as its widest layer or SAE. The cells that a row does not use are padding, whose
    activations are 0.
    """

    model: ModelInfo
    sites: tuple[str, ...]
    only_layer: int | None = None

    @cached_property
    def columns(self) -> dict[str, slice]:
        columns = {}
        start = 0
        for site in self.sites:
            columns[site] = slice(start, start := start + self.model.get_site_width(site, self.only_layer))
        return columns

    @property
    def layers(self) -> Sequence[int]:
        if self.only_layer is not None:
            return [self.only_layer]
        return [sae.layer for sae in self.model.autoencoders] if FEATURE in self.sites else range(self.model.n_layers)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.layers), self.columns[self.sites[-1]].stop

    @property
    def size(self) -> int:
        """The number of units, without padding."""
        return int(self.is_unit.sum()) if self._autoencoders or self._has_unequal_layers else self.cell_count

    @property
    def cell_count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_unit(self) -> Bool[np.ndarray, "layer unit"]:
        """False where a row is padded."""
        if self._has_unequal_layers:
            mask = np.zeros(self.shape, dtype=bool)
            for site, layer in self.site_layers:
                mask[self.get_cells(site, layer)] = True
            return mask
        widths = [sae.width for sae in self._autoencoders] or [self.shape[1]] * self.shape[0]
        return np.arange(self.shape[1]) < np.array(widths)[:, None]

    @property
    def flat_indices(self) -> Int[np.ndarray, "unit"]:
        """Every unit's index in the flattened array."""
        return np.flatnonzero(self.is_unit)

    @cached_property
    def site_layers(self) -> list[tuple[str, int]]:
        """Each site and layer that has units, in the order in which the model computes them."""
        layers = {site: self.model.get_layers(site) for site in self.sites}
        return [(site, layer) for layer in self.layers for site in self.sites if layer in layers[site]]

    def get_cells(self, site: str, layer: int) -> tuple[int, slice]:
        """Return the row and the columns of one layer's units at `site`."""
        start = self.columns[site].start
        return self.layers.index(layer), slice(start, start + self.model.get_site_width(site, layer))

    @property
    def _has_unequal_layers(self) -> bool:
        return bool(self.model.layer_sizes) and set(self.sites) <= set(SITES)

    @property
    def _autoencoders(self) -> list[Autoencoder]:
        return list(map(self.model.get_autoencoder, self.layers)) if FEATURE in self.sites else []

    def get_units_at(self, flat_indices: Int[np.ndarray, "unit"]) -> list[Any]:
        return list(map(Unit, *self._locate(flat_indices), strict=True))

    def describe_units(self, flat_indices: Int[np.ndarray, "unit"]) -> pd.DataFrame:
        """Return the name, site, layer and index of each of `flat_indices`, without creating `Unit` objects."""
        sites, layers, indices = self._locate(flat_indices)
        names = list(map(format_unit_name, sites, layers, indices, strict=True))
        return pd.DataFrame({"unit": names, "site": sites, "layer": layers, "index": indices})

    def get_flat_index(self, unit: Unit) -> int:
        if unit.position is not None:
            raise InputError(f"{unit} is at one position, and these values are not. Leave out @{unit.position}.")
        return self.layers.index(unit.layer) * self.shape[1] + self.columns[unit.site].start + unit.index

    def get_unit_mask(self, units: Iterable[Unit]) -> Bool[np.ndarray, "layer unit"]:
        mask = np.zeros(self.shape, dtype=bool)
        mask.flat[[self.get_flat_index(unit) for unit in units]] = True
        return mask

    def count_from_percent(self, percent: float) -> int:
        """Return the number of units in `percent` of all, rounded down."""
        check_percent(percent)
        # Through a decimal string, since in floating point 0.29 * 100 is under 29.
        count = math.floor(Fraction(str(percent)) * self.size / 100)
        if count == 0:
            min_percent = math.ceil(1e5 / self.size) / 1e3
            raise InputError(
                f"{percent:g}% of {self.size:,} units selects no unit. Raise percent to at least {min_percent:g}."
            )
        return count

    def resolve_unit_count(self, percent: float | None, n: int | None) -> int:
        """Return the number of units that `percent` or `n` specifies; by default 1%."""
        if percent is not None and n is not None:
            raise InputError("Give percent or n, not both.")
        n = self.count_from_percent(1 if percent is None else percent) if n is None else n
        check_count("n", n, 1)
        return n

    def _locate(self, flat_indices: Int[np.ndarray, "unit"]) -> tuple[list[str], list[int], list[int]]:
        rows, columns = np.divmod(flat_indices, self.shape[1])
        starts = np.array([columns.start for columns in self.columns.values()])
        site_indices = np.searchsorted(starts, columns, side="right") - 1
        return (
            np.array(self.sites)[site_indices].tolist(),
            np.array(self.layers)[rows].tolist(),
            (columns - starts[site_indices]).tolist(),
        )


def check_percent(percent: float) -> None:
    if isinstance(percent, bool) or not isinstance(percent, Real) or not 0 < percent <= 100:
        raise InputError(f"percent must be above 0 and at most 100 (1 means 1%), not {percent!r}.")
