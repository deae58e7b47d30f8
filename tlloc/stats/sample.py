"""Stored activations, processed in blocks of units so that temporary arrays fit in the CPU cache."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from tlloc.stats.moments import ContrastMoments, Moments
from tlloc.stats.rectifier import Rectifier

Block = Float[np.ndarray, "sentence few_units"]
# Receives copies of the good and bad blocks, which it may overwrite, and the block's slice of the unit axis.
BlockFunction = Callable[[Block, Block, slice], Float[np.ndarray, "... few_units"]]

_BLOCK_ELEMENTS = 2**17
_MIN_BLOCK_WIDTH = 64
_PRODUCT_WIDTH = 512
_MAX_THREADS = 8


@dataclass(frozen=True)
class Sample:
    """Selected rows of two arrays. If `paired`, `good_rows[i]` and `bad_rows[i]` form a pair."""

    good: Float[np.ndarray, "sentence layer unit"]
    bad: Float[np.ndarray, "sentence layer unit"]
    good_rows: Int[np.ndarray, "good"]
    bad_rows: Int[np.ndarray, "bad"]
    rectifier: Rectifier
    paired: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.good.shape[1:]

    def map_blocks(self, function: BlockFunction, *, uses_matmul: bool = False) -> list[np.ndarray]:
        """Apply `function` to each block of units.

        With `uses_matmul`, blocks are wider and run sequentially, since matrix products are already multithreaded.
        """
        good, bad = (side.reshape(len(side), -1) for side in (self.good, self.bad))
        width = _PRODUCT_WIDTH if uses_matmul else max(_BLOCK_ELEMENTS // len(self.good_rows), _MIN_BLOCK_WIDTH)

        def process_block(start: int) -> np.ndarray:
            columns = slice(start, start + width)
            sides = good[self.good_rows, columns], bad[self.bad_rows, columns]
            for side in sides:
                self.rectifier.apply_to_block(side, start, self.shape[-1])
            return function(*sides, columns)

        starts = range(0, good.shape[1], width)
        if uses_matmul or len(starts) == 1:
            return list(map(process_block, starts))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as executor:
            return list(executor.map(process_block, starts))

    def map(self, function: BlockFunction, *, uses_matmul: bool = False) -> Float[np.ndarray, "... layer unit"]:
        values = np.concatenate(self.map_blocks(function, uses_matmul=uses_matmul), axis=-1)
        return values.reshape(*values.shape[:-1], *self.shape)

    @cached_property
    def moments(self) -> ContrastMoments:
        def compute_block_moments(good: Block, bad: Block, columns: slice) -> Float[np.ndarray, "side 2 few_units"]:
            return np.stack(
                [_compute_mean_and_squares(side) for side in ((good, bad, good - bad) if self.paired else (good, bad))]
            )

        counts = len(self.good_rows), len(self.bad_rows), len(self.good_rows)
        return ContrastMoments(
            *(Moments(count, *moments) for count, moments in zip(counts, self.map(compute_block_moments), strict=False))
        )


def _compute_mean_and_squares(block: Block) -> Float[np.ndarray, "2 few_units"]:
    """Compute the same mean and squares as `Moments.from_sample` in float64, in fewer passes over memory."""
    deviations = block.astype(np.float64)
    mean = deviations.mean(0)
    deviations -= mean
    return np.stack([mean, np.einsum("su,su->u", deviations, deviations)])
