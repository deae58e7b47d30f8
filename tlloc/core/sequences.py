"""Token sequences, and flat arrays that hold many of them."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

Tokens = tuple[int, ...]


def get_common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix."""
    for position, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return position
    return min(len(first), len(second))


def concatenate_ranges(starts: Int[np.ndarray, "range"], counts: Int[np.ndarray, "range"]) -> Int[np.ndarray, "step"]:
    """The numbers from each start on, one range after the other."""
    return np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
