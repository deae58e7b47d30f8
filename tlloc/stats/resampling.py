"""Moments under many swaps or resamples of the sentences, computed as matrix products."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from tlloc.stats.moments import ContrastMoments, Moments
from tlloc.stats.sample import Block

Groups = Sequence[Sequence[int]]  # rows that are swapped or drawn together


def sample_signs(groups: Groups, count: int, rng: np.random.Generator) -> Float[np.ndarray, "swap row"]:
    return _broadcast_to_rows(groups, rng.choice([-1, 1], (count, len(groups))))


def sample_bootstrap_counts(groups: Groups, count: int, rng: np.random.Generator) -> Float[np.ndarray, "resample row"]:
    return _broadcast_to_rows(groups, rng.multinomial(len(groups), np.full(len(groups), 1 / len(groups)), count))


def compute_swapped_moments(
    good: Block, bad: Block, signs: Float[np.ndarray, "swap pair"], *, of_differences: bool
) -> ContrastMoments:
    """Return the moments of both sides, or of their differences, with pairs swapped where `signs` is -1."""
    n_pairs = len(good)
    difference = good - bad
    shift = signs @ difference / n_pairs
    if of_differences:
        return ContrastMoments(
            difference=Moments(n_pairs, shift, np.maximum(np.square(difference).sum(0) - n_pairs * shift**2, 0))
        )
    centre = (good.mean(0) + bad.mean(0)) / 2
    good_squares, bad_squares = np.square(good - centre), np.square(bad - centre)
    mean_squares = (good_squares + bad_squares).sum(0) / 2 - n_pairs * (shift / 2) ** 2
    half_difference = signs @ (good_squares - bad_squares) / 2
    return ContrastMoments(
        *(Moments(n_pairs, sign * shift / 2, np.maximum(mean_squares + sign * half_difference, 0)) for sign in (1, -1))
    )


def compute_weighted_moments(block: Block, counts: Float[np.ndarray, "resample row"]) -> Moments:
    """Return the moments of each resample of `block`, in which row i occurs `counts[:, i]` times."""
    centre = block.mean(0, dtype=np.float64)
    deviations = block - centre
    n_rows = counts.sum(1, keepdims=True)
    shift = counts @ deviations / n_rows
    return Moments(n_rows, centre + shift, np.maximum(counts @ np.square(deviations) - n_rows * shift**2, 0))


def _broadcast_to_rows(groups: Groups, values: np.ndarray) -> Float[np.ndarray, "draw row"]:
    group_indices = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return values[:, group_indices[np.argsort(np.concatenate(groups))]].astype(np.float32)
