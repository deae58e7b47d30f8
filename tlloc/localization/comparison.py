"""Two rankings of the same units."""

from dataclasses import dataclass
from functools import cached_property

lazy import pandas as pd

from tlloc.core.storage import storable
from tlloc.localization.ranking import Ranking
from tlloc.results.interface import Result
from tlloc.stats.correlation import compute_rank_correlation
from tlloc.units.model_info import ModelInfo
from tlloc.units.selection import make_source_labels
from tlloc.units.sets import Units


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """The agreement between two rankings, over all units and in their top `k`."""

    first: Ranking
    second: Ranking
    k: int

    @property
    def model(self) -> ModelInfo:
        return self.first.model

    @cached_property
    def shared(self) -> Units:
        """The units in the top of both."""
        return self.first.top(n=self.k) & self.second.top(n=self.k)

    @cached_property
    def correlation(self) -> float | None:
        """Spearman's rho over the units that are constant in neither."""
        is_varying = ~(self.first.constant | self.second.constant)
        return compute_rank_correlation(self.first.values[is_varying], self.second.values[is_varying])

    def to_frame(self) -> pd.DataFrame:
        """A row for each unit."""
        flat_indices = self.first.grid.flat_indices
        frame = self.first.grid.describe_units(flat_indices)
        return frame.assign(first=self.first.values.flat[flat_indices], second=self.second.values.flat[flat_indices])

    def _get_header_labels(self) -> dict[str, str]:
        return make_source_labels(self.model, self.shared.selections)
