"""The overlap of the top units that different folds select."""

import operator
from dataclasses import dataclass
from functools import reduce

lazy import pandas as pd

from tlloc.core.storage import storable
from tlloc.stimuli.positions import Pooling
from tlloc.units.kinds import make_grid
from tlloc.units.provenance import Measurement
from tlloc.units.sets import Units


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Consistency(Measurement):
    """How many of the top units every fold selects. All figures are percentages of `k`.

    Attributes:
        folds: Each fold's top units.
        control_folds: The top units under the null hypothesis. For a contrast, the fold's good sentences are
            labelled good and bad alternately. For an attribution, good and bad are swapped in every other pair.
    """

    sites: tuple[str, ...]
    pooling: Pooling
    statistic: str
    seed: int
    folds: tuple[Units, ...]
    control_folds: tuple[Units, ...]
    disjoint_words: bool = False

    @property
    def k(self) -> int:
        """The number of units that each fold selects."""
        return len(self.folds[0])

    @property
    def shared(self) -> Units:
        """The units that every fold selects."""
        return reduce(operator.and_, self.folds)

    @property
    def consistency(self) -> float:
        return 100 * len(self.shared) / self.k

    @property
    def control(self) -> float:
        return 100 * len(reduce(operator.and_, self.control_folds)) / self.k

    @property
    def chance(self) -> float:
        """The consistency expected if each fold drew its units at random."""
        return 100 * (self.k / make_grid(self.model, self.sites).size) ** (len(self.folds) - 1)

    def figures(self) -> dict[str, float]:
        """Return the main metrics, as a row of a table."""
        percents = {"consistency": self.consistency, "control": self.control, "chance": self.chance}
        return percents | {"k": self.k, "pairs": len(self.pairs)}

    def to_frame(self) -> pd.DataFrame:
        measures = ["consistency", "control", "chance"]
        return pd.DataFrame({"measure": measures, "percent": [getattr(self, name) for name in measures], "k": self.k})
