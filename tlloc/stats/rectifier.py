"""The nonlinearity that is applied to activations before they are contrasted."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float


@dataclass(frozen=True)
class Rectifier:
    """Takes the positive part of each layer's `positive_columns` and, if `absolute`, the others' absolute values."""

    absolute: bool
    positive_columns: slice | None = None

    def apply_to_block(self, block: Float[np.ndarray, "row few_units"], start: int, layer_width: int) -> None:
        """Rectify `block` in place. Its first column is at index `start` of the flattened layer-by-unit grid."""
        if (positive := self.positive_columns) is not None:
            if positive.stop - positive.start == layer_width:
                np.maximum(block, 0, out=block)
                return
            columns = np.arange(start, start + block.shape[1]) % layer_width
            is_positive = (columns >= positive.start) & (columns < positive.stop)
            np.maximum(block, np.where(is_positive, 0, -np.inf).astype(block.dtype), out=block)
        if self.absolute:
            np.abs(block, out=block)

    def apply_to_tensor(self, activations: Float[Any, "row layer unit"]) -> None:
        """Rectify a torch tensor in place."""
        if self.positive_columns is not None:
            activations[..., self.positive_columns].clamp_(min=0)
        if self.absolute and self.positive_columns != slice(0, activations.shape[-1]):
            activations.abs_()
