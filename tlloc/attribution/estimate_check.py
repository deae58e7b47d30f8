"""Attribution's estimates, compared with the measured effects."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
lazy import pandas as pd

from tlloc.core.storage import storable
from tlloc.stats.correlation import compute_correlation
from tlloc.units.provenance import Measurement
from tlloc.units.sets import Units


@storable
@dataclass(frozen=True, eq=False, repr=False)
class EstimateCheck(Measurement):
    """For each unit, by how many nats its removal alone was estimated to lower the good-bad difference, and did."""

    units: Units
    statistic: str
    estimated: Float[np.ndarray, "unit"]
    actual: Float[np.ndarray, "unit"]

    @property
    def correlation(self) -> float | None:
        """Pearson's r; None if there is no variation to correlate."""
        return compute_correlation(self.estimated, self.actual)

    def to_frame(self) -> pd.DataFrame:
        return self.units.to_frame().assign(estimated=self.estimated, actual=self.actual)
