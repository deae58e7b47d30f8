"""How reliably each unit is among the top units."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
lazy import pandas as pd

from tlloc.core.errors import InputError
from tlloc.core.storage import storable
from tlloc.localization.ranking import Ranking
from tlloc.units.provenance import Measurement
from tlloc.units.sets import Units


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Stability(Measurement):
    """A ranking under resampling of its pairs.

    Attributes:
        values: The share of resamples in which each unit is among the top `k`.
        low: The lower end of a 95% percentile interval for each unit's statistic. `high` is the upper end.
    """

    ranking: Ranking
    k: int
    resamples: int
    values: Float[np.ndarray, "layer unit"]
    low: Float[np.ndarray, "layer unit"]
    high: Float[np.ndarray, "layer unit"]

    def stable(self, at_least: float = 0.8) -> Units:
        """Return the units that are in the top `k` in at least the fraction `at_least` of resamples, best first."""
        if not 0 < at_least <= 1:
            raise InputError(f"at_least is a share, above 0 and at most 1, not {at_least!r}.")
        order = self.ranking.order
        return self.ranking.units_at(order[self.values.flat[order] >= at_least])

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each non-constant unit, best first."""
        order = self.ranking.order
        columns = {
            self.ranking.statistic: self.ranking.values,
            "low": self.low,
            "high": self.high,
            "stability": self.values,
        }
        return self.ranking.grid.describe_units(order).assign(
            **{name: values.flat[order] for name, values in columns.items()}
        )
