"""AUROC: the probability that a good sentence's activation exceeds a bad one's, with ties counted as one half."""

import numpy as np
from jaxtyping import Float, Int

from tlloc.stats.sample import Block, Sample


def compute_auroc(sample: Sample) -> Float[np.ndarray, "layer unit"]:
    return sample.map(_compute_block_auroc)


def compute_auroc_z(areas: Float[np.ndarray, "..."], n_good: int, n_bad: int) -> Float[np.ndarray, "..."]:
    """Return the Mann-Whitney z of `areas`. It omits the tie correction, and is therefore conservative."""
    return (areas - 0.5) * np.sqrt(12 * n_good * n_bad / (n_good + n_bad + 1))


def _compute_block_auroc(good: Block, bad: Block, columns: slice) -> Float[np.ndarray, "few_units"]:
    """Compute the AUROC of each unit in a block.

    The class label is stored in each key's lowest bit, so that a sort yields the ranks. That is faster than an argsort.
    """
    keys = _to_sort_keys(np.concatenate([good, bad]).astype(np.float32, copy=False))
    keys[: len(good)] |= 1
    keys = np.ascontiguousarray(keys.T)
    keys.sort()
    rank_sums = _sum_ranks(keys & 1)

    # These ranks resolve every tie in favour of the good sentence. For units with ties, average both tie orders.
    has_ties = ((keys[:, 1:] ^ keys[:, :-1]) == 1).any(axis=1)
    rank_sums[has_ties] = (rank_sums[has_ties] + _sum_ranks(~np.sort(keys[has_ties] ^ 1) & 1)) / 2
    return (rank_sums - len(good) * (len(good) - 1) / 2) / (len(good) * len(bad))


def _to_sort_keys(values: Block) -> Int[np.ndarray, "sentence few_units"]:
    """Map `values` to even integers, preserving their order. Non-negative values need only 32 bits."""
    magnitudes = values.view(np.uint32) << 1
    return magnitudes if values.min() >= 0 else np.where(values < 0, -magnitudes.astype(np.int64), magnitudes)


def _sum_ranks(is_good: Int[np.ndarray, "few_units rank"]) -> Float[np.ndarray, "few_units"]:
    return np.einsum("ur,r->u", is_good, np.arange(is_good.shape[1], dtype=np.float64))
