"""A direction, or a subspace, of one layer's activations."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
lazy import pandas as pd

from tlloc.core.errors import InputError, check_choice, check_count, format_excerpt
from tlloc.core.storage import storable
from tlloc.results.interface import Result
from tlloc.units.model_info import ModelInfo
from tlloc.units.selection import Selection, make_source_labels
from tlloc.units.sites import DIRECTION, SITES


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Direction(Result):
    """A direction or a subspace of one layer's activations, which can be used wherever a unit can.

    Unless `positions` is given, it is edited at its region's last token or, without a region, everywhere but at BOS.

    Attributes:
        vectors: Orthonormal vectors, one for each dimension of the subspace.
        space: The site in whose activations it lies.
        model: None for a direction from `from_vector`, as is `selection`.
        magnitude: The norm of what `sweep_steering` adds at strength 1: the distance between the two classes' means
            along the direction, or the norm of the vector that `from_vector` was given. None for a subspace, and in
            a file of format version 1 to 3.
        points_to: The class towards which it points, such as "number='plural'". None if it was not fitted by
            `find_directions`, and in a file of format version 1 to 3.
    """

    vectors: Float[np.ndarray, "rank width"]
    space: str
    layer: int
    region: str | None
    model: ModelInfo | None
    selection: Selection | None
    magnitude: float | None = None
    points_to: str | None = None

    site: ClassVar[str] = DIRECTION

    @classmethod
    def from_vector(cls, vector: ArrayLike, layer: int, site: str = "resid") -> Direction:
        """Make the direction of `vector` (a list, an array or a tensor), for any model of that width.

        It has unit norm, as any direction does; the norm of `vector` becomes its `magnitude`.

        Args:
            layer: The block in which it lies. For "resid", that is the block's output.
            site: For "head", the vector is all heads' vectors, concatenated.
        """
        check_count("layer", layer, 0)
        check_choice("site", site, SITES)
        try:
            values = np.array(vector.tolist() if hasattr(vector, "tolist") else vector, dtype=np.float64)
        except TypeError, ValueError:
            raise InputError(f"vector must consist of real numbers, not {format_excerpt(str(vector))}.") from None
        if values.ndim != 1:
            raise InputError(f"vector must have one axis, and has the shape {values.shape}.")
        if len(indices := np.flatnonzero(~np.isfinite(values))):
            raise InputError(f"vector must be finite, and vector[{indices[0]}] is {values[indices[0]]}.")
        if not 0 < (norm := float(np.linalg.norm(values))) < np.inf:
            raise InputError(f"vector has the norm {norm}, so it has no direction.")
        return cls((values / norm).astype(np.float32)[None], site, int(layer), None, None, None, norm)

    @property
    def vector(self) -> Float[np.ndarray, "width"]:
        if len(self.vectors) > 1:
            raise InputError(f"This is a subspace of rank {len(self.vectors)}. Use .vectors.")
        return np.asarray(self.vectors[0])

    def angle(self, other: Direction) -> float:
        """Return the angle in degrees, from 0 to 90; for subspaces, the smallest. Unrelated directions are near 90."""
        if self.model and other.model:
            self.model.check_same_model(other.model)
        is_same_space = self.space == other.space and self.vectors.shape[1] == other.vectors.shape[1]
        if not is_same_space or (self.layer != other.layer and self.space in ("head", "neuron")):
            raise InputError(
                f"{self} (width {self.vectors.shape[1]:,}) and {other} (width {other.vectors.shape[1]:,}) lie in "
                "different spaces, so they have no angle. They need the same site and width and, for heads and "
                "neurons, the same layer."
            )
        return float(np.degrees(np.arccos(np.linalg.norm(self.vectors @ other.vectors.T, 2).clip(max=1))))

    def check_model(self, model: ModelInfo) -> None:
        """Raise an error if the direction was fitted on another model, or if `model` lacks its layer."""
        if self.model:
            self.model.check_same_model(model)
        elif self.layer not in (layers := model.get_layers(self.space)):
            raise InputError(
                f"layer={self.layer} is not among the layers of {model} that have the site {self.space!r}: "
                f"{', '.join(map(str, layers))}."
            )

    def check_width(self, model: ModelInfo, width: int) -> None:
        """Raise an error unless the direction has `width` coordinates, as its site has in `model`."""
        if self.vectors.shape[1] != width:
            raise InputError(
                f"vector has the width {self.vectors.shape[1]:,}, but the site {self.space!r} in layer {self.layer} of "
                f"{model} has the width {width:,}."
            )

    def to_frame(self) -> pd.DataFrame:
        """A row for each coordinate."""
        columns = {f"vector_{index}": vector for index, vector in enumerate(self.vectors, start=1)}
        return pd.DataFrame({"index": range(self.vectors.shape[1]), **columns})

    def __str__(self) -> str:
        return f"L{self.layer}.{self.space} direction" + (f" at {self.region}" if self.region else "")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Direction) and str(self) == str(other) and np.array_equal(self.vectors, other.vectors)

    def __hash__(self) -> int:
        return hash(str(self))

    def _get_header_labels(self) -> dict[str, str]:
        return make_source_labels(self.model, [self.selection] if self.selection else [])
