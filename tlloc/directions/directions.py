"""A direction for each layer and region."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
lazy import pandas as pd

from tlloc.core.errors import InputError, NotApplicableError, check_choice, format_name_list
from tlloc.core.storage import storable
from tlloc.stimuli.pairs import Stimuli
from tlloc.units.direction import Direction
from tlloc.units.provenance import Measurement
from tlloc.units.selection import Selection


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Directions(Measurement):
    """A direction for each layer and region, as `find_directions` returns them.

    `directions[8, "subject"]` is one `Direction`, and `CachedRun.patch` tests them all. With a single region,
    `directions[8]` is enough.

    Attributes:
        space: The site in whose activations they lie.
        regions: The regions in which a direction could be fitted, in at least one layer. Unpaired texts without
            regions have the one column "last" ("mean" in a masked model), whose directions have no region.
        vectors: NaN in an empty cell: a layer and region whose activations have no difference to fit. A layer
            that is narrower than the widest is padded with zeros.
        control_vectors: For DAS, the same fits to arbitrary answers.
        axis: Divides pairs into two classes for that control, if they lack the `label`. None for unpaired texts.
        magnitudes: The distance between the two classes' means along each direction. NaN for an empty cell or a
            subspace, and None in a file of format version 1 to 3.
    """

    space: str
    method: str
    label: str | None
    regions: tuple[str, ...]
    vectors: Float[np.ndarray, "layer region rank width"]
    control_vectors: Float[np.ndarray, "layer region rank width"] | None
    axis: Direction | None
    seed: int
    magnitudes: Float[np.ndarray, "layer region"] | None = None

    @property
    def is_fitted(self) -> Bool[np.ndarray, "layer region"]:
        """Whether each cell has a direction."""
        return np.asarray(~np.isnan(self.vectors[:, :, 0, 0]))

    @property
    def points_to(self) -> str:
        """The class towards which the directions point."""
        if self.label is None:
            return "the good texts" if self.pairs.paired else "the first list"
        return f"{self.label}={get_label_classes(self.stimuli, self.label)[-1]!r}"

    def __getitem__(self, key: int | tuple[int, str]) -> Direction:
        layers = range(len(self.vectors))
        if isinstance(key, int | np.integer) and len(self.regions) == 1:
            key = int(key), self.regions[0]
        if not (isinstance(key, tuple) and len(key) == 2 and key[0] in range(-len(layers), len(layers))):
            raise InputError(f"Give a layer from 0 to {layers[-1]} and a region, as in [0, {self.regions[0]!r}].")
        check_choice("region", key[1], self.regions)
        layer = layers[key[0]]
        region = key[1]
        column = self.regions.index(region)
        if not (is_fitted := self.is_fitted[:, column])[layer]:
            raise NotApplicableError(
                f"Layer {layer} has no direction at {region!r}: its {self.space} activations there have no difference "
                f"to fit. The layers that have one are {format_name_list(np.flatnonzero(is_fitted).tolist())}."
            )
        vectors = self.vectors[layer, column, :, : self.model.count_features(self.space, layer)]
        return Direction(
            vectors,
            self.space,
            layer,
            region if region in self.stimuli.regions else None,
            self.model,
            Selection(self.stimuli, self.protocol, ()),
            None if self.magnitudes is None or len(vectors) > 1 else float(self.magnitudes[layer, column]),
            self.points_to,
        )

    __iter__ = None  # otherwise Python would iterate through __getitem__, whose error is no IndexError

    def to_frame(self) -> pd.DataFrame:
        """A row for each direction, with its angle in degrees to the previous layer's. Empty cells have no row."""
        is_fitted = self.is_fitted
        is_comparable = self.space not in ("head", "neuron")
        rows = []
        for layer, (column, region) in product(range(len(self.vectors)), enumerate(self.regions)):
            if is_fitted[layer, column]:
                has_angle = is_comparable and layer > 0 and is_fitted[layer - 1, column]
                angle = self[layer, region].angle(self[layer - 1, region]) if has_angle else np.nan
                rows.append(
                    (layer, region, angle, np.nan if self.magnitudes is None else self.magnitudes[layer, column])
                )
        return pd.DataFrame(rows, columns=["layer", "region", "angle_to_previous_layer", "magnitude"])

    @staticmethod
    def _migrate_fields(fields: dict[str, Any], version: int) -> dict[str, Any]:
        """Up to version 3, "mean_difference" without a label computed singular vectors."""
        is_svd = version <= 3 and fields["method"] == "mean_difference" and fields["label"] is None
        return fields | {"method": "svd"} if is_svd else fields


def get_label_classes(stimuli: Stimuli, label: str) -> list[Any]:
    """Return the distinct values of the metadata column `label`, sorted numerically if all are numbers."""
    classes = set(stimuli.metadata[label])
    return sorted(classes, key=None if all(isinstance(value, int | float) for value in classes) else str)
