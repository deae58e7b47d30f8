"""The overlap between sets of units."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
lazy import pandas as pd
lazy from scipy.sparse import csr_array

from tlloc.core.errors import check_choice
from tlloc.core.storage import storable
from tlloc.results.interface import Result
from tlloc.units.model_info import ModelInfo
from tlloc.units.selection import make_source_labels
from tlloc.units.sets import Units


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Overlap(Result):
    """The percentage of shared units, for each pair of several sets. `overlap["a", "b"]` returns one."""

    names: tuple[str, ...]
    sets: tuple[Units, ...]

    @property
    def model(self) -> ModelInfo | None:
        return self.sets[0].model

    @cached_property
    def counts(self) -> Int[np.ndarray, "set set"]:
        column_by_unit: dict[object, int] = {}
        columns = [column_by_unit.setdefault(unit, len(column_by_unit)) for units in self.sets for unit in units]
        rows = np.repeat(np.arange(len(self.sets)), [len(units) for units in self.sets])
        membership = csr_array((np.ones(len(rows), dtype=np.int64), (rows, columns)))
        return np.asarray((membership @ membership.T).toarray())

    @property
    def values(self) -> Float[np.ndarray, "set set"]:
        """The percentage of the row's units that the column has too; symmetric for sets of one size."""
        return 100 * self.counts / self.counts.diagonal()[:, None]

    @property
    def chance(self) -> Float[np.ndarray, "set"] | None:
        """For each column, the percentage expected of random units. None if the sets are from different sites."""
        grids = [units.grid for units in self.sets]
        if grids[0] is None or None in grids or len({units.sites for units in self.sets}) > 1:
            return None
        return 100 * self.counts.diagonal() / grids[0].size

    @property
    def layer_chance(self) -> Float[np.ndarray, "set set"] | None:
        """The mean `values` of random sets that have the same number of units in each layer as the real ones.

        Sets that favour the same layers overlap more than `chance`. None for edges, and without a model.
        """
        if (model := self.model) is None or not all(units.kind.has_unit_controls and units.grid for units in self.sets):
            return None
        profiles = [Counter((unit.site, unit.layer) for unit in units) for units in self.sets]
        locations = sorted(set().union(*profiles))
        counts = np.array([[profile[location] for location in locations] for profile in profiles])
        widths = np.array([model.get_site_width(site, layer) for site, layer in locations])
        return np.asarray(100 * (counts / widths) @ counts.T / counts.sum(axis=1, keepdims=True))

    def __getitem__(self, names: tuple[str, str]) -> float:
        for name in names:
            check_choice("set", name, self.names)
        row, column = map(self.names.index, names)
        return float(self.values[row, column])

    def to_frame(self) -> pd.DataFrame:
        """A row for each ordered pair of sets."""
        rows, columns = np.indices(self.counts.shape).reshape(2, -1)
        names = np.array(self.names, dtype=object)
        shared, percent = self.counts.reshape(-1), self.values.reshape(-1)
        return pd.DataFrame({"set": names[rows], "other": names[columns], "shared": shared, "percent": percent})

    def _get_header_labels(self) -> dict[str, str]:
        return make_source_labels(self.model, (selection for units in self.sets for selection in units.selections))
