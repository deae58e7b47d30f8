"""All units of a model at each of some positions, laid out as an array."""

from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np
from jaxtyping import Bool, Int
lazy import pandas as pd

from tlloc.core.errors import check_choice
from tlloc.units.grid import Grid
from tlloc.units.unit import Unit


@dataclass(frozen=True, kw_only=True)
class PositionGrid(Grid):
    """A `Grid` for each of `positions`, stacked along a first axis. `shape` is that of one position."""

    positions: tuple[int | str, ...]

    @property
    def single(self) -> Grid:
        return Grid(self.model, self.sites)

    @property
    @override
    def size(self) -> int:
        return len(self.positions) * self.single.size

    @property
    @override
    def is_unit(self) -> Bool[np.ndarray, "position layer unit"]:
        return np.broadcast_to(self.single.is_unit, (len(self.positions), *self.shape))

    @override
    def get_units_at(self, flat_indices: Int[np.ndarray, "unit"]) -> list[Any]:
        rows, cells = np.divmod(flat_indices, self.cell_count)
        units = self.single.get_units_at(cells)
        return [replace(unit, position=self.positions[row]) for unit, row in zip(units, rows.tolist(), strict=True)]

    @override
    def describe_units(self, flat_indices: Int[np.ndarray, "unit"]) -> pd.DataFrame:
        rows, cells = np.divmod(flat_indices, self.cell_count)
        frame = self.single.describe_units(cells).assign(position=np.array(self.positions, dtype=object)[rows])
        return frame.assign(unit=frame["unit"] + "@" + frame["position"].astype(str))

    @override
    def get_flat_index(self, unit: Unit) -> int:
        check_choice("position", str(unit.position), labels := list(map(str, self.positions)))
        cell = self.single.get_flat_index(replace(unit, position=None))
        return labels.index(str(unit.position)) * self.cell_count + cell
