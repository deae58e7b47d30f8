"""Pairwise similarity of phenomena, by one or more measures, in one or more models."""

import warnings
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
lazy import pandas as pd

from tlloc.core.errors import check_choice
from tlloc.core.storage import storable
from tlloc.results.interface import Result

MEASURES = {
    "overlap": "units shared (%)",
    "layer_chance": "expected from the layer profiles (%)",
    "corrected": "corrected for reliability (%)",
    "equal_pairs": "with equal numbers of pairs (%)",
    "correlation": "correlation of all units' scores (× 100)",
}


@storable
@dataclass(frozen=True, eq=False, repr=False)
class OverlapMatrix(Result):
    """A square matrix for each measure and model. NaN marks a cell that cannot be measured.

    Attributes:
        categories: The category of each phenomenon, or "" if it has none.
    """

    names: tuple[str, ...]
    categories: tuple[str, ...]
    models: tuple[str, ...]
    measures: tuple[str, ...]
    values: Float[np.ndarray, "measure model phenomenon phenomenon"]

    def by_model(self, measure: str = "overlap") -> dict[str, pd.DataFrame]:
        check_choice("measure", measure, self.measures)
        matrices = self.values[self.measures.index(measure)]
        return {
            m: pd.DataFrame(v, list(self.names), list(self.names)) for m, v in zip(self.models, matrices, strict=True)
        }

    def average(self, measure: str = "overlap") -> pd.DataFrame:
        """Return one measure's matrix, averaged over models."""
        # cells that are NaN in every model
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            mean = np.nanmean(list(self.by_model(measure).values()), axis=0)
        return pd.DataFrame(mean, list(self.names), list(self.names))

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each model and pair of phenomena, with a column for each measure."""
        mask = np.triu(np.ones(self.values.shape[1:], dtype=bool), 1)
        models, rows, columns = np.nonzero(mask)
        names, categories = np.array(self.names, dtype=object), np.array(self.categories, dtype=object)
        frame = pd.DataFrame({"model": np.array(self.models, dtype=object)[models]})
        frame = frame.assign(phenomenon=names[rows], other=names[columns])
        if any(self.categories):
            frame = frame.assign(category=categories[rows], other_category=categories[columns])
        return frame.assign(**{measure: v[mask] for measure, v in zip(self.measures, self.values, strict=True)})

    def _get_header_labels(self) -> dict[str, str]:
        return {"model": " ".join(self.models)}
