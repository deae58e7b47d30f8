"""The properties other than grammar in which good and bad sentences may differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

lazy import pandas as pd

from tlloc.core.storage import storable
from tlloc.units.provenance import Measurement


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Covariates(Measurement):
    """For each covariate, its value on each good sentence and then on each bad one. Surprisals are in nats."""

    values: Mapping[str, tuple[Any, ...]]

    def to_frame(self) -> pd.DataFrame:
        """Return a table with a row for each sentence."""
        return self._make_sentence_frame().assign(**self.values)
