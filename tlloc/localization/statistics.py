"""The statistics that rank units. To add one, write its functions and add an entry to `STATISTICS`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
lazy from scipy.stats import rankdata

from tlloc.core.errors import InputError
from tlloc.stats import contrast, multivariate
from tlloc.stats.auroc import compute_auroc, compute_auroc_z
from tlloc.stats.contrast import Noise, Standardized, Test, estimate_rounding_noise
from tlloc.stats.moments import ContrastMoments
from tlloc.stats.sample import Block, Sample

Signs = Float[np.ndarray, "swap pair"]


@dataclass(frozen=True)
class StatisticValues:
    """A statistic minus its neutral value, which units are constant, and the tests behind its p-values."""

    values: Float[np.ndarray, "layer unit"]
    constant: Bool[np.ndarray, "layer unit"]
    tests: list[Test] | None


@dataclass(frozen=True)
class Statistic:
    """A way to rank units. One that uses only means and variances needs just `compute_from_moments`, and is streamed.

    Attributes:
        symbol: The label of a colour bar.
        compute_from_sample: For any other kind. It gets all activations, and the columns of each site.
        compute_swapped: With `compute_from_sample`, a block's values when the pairs whose sign is -1 are swapped.
        neutral: Its value for a unit that does not separate good from bad.
        uses_head_vectors: Whether it takes the heads' whole vectors.
    """

    title: str
    symbol: str
    compute_from_moments: Callable[[ContrastMoments, Noise], Standardized] | None = None
    compute_from_sample: Callable[[Sample, Iterable[slice]], StatisticValues] | None = None
    compute_swapped: Callable[[Block, Block, Signs], Float[np.ndarray, "swap few_units"]] | None = None
    neutral: float = 0.0
    needs_pairs: bool = False
    uses_head_vectors: bool = False


def add_paired_test(tests: list[Test], sides: ContrastMoments, noise: Noise) -> list[Test]:
    """Add the paired test. A test of independent sides is anticonservative if partners anticorrelate."""
    return [*tests, contrast.run_paired_test(sides, noise)] if sides.difference.count else tests


def iter_layer_vectors(sample: Sample) -> Iterator[tuple[multivariate.Vectors, multivariate.Vectors]]:
    return ((sample.good[sample.good_rows, i], sample.bad[sample.bad_rows, i]) for i in range(sample.shape[0]))


def make_custom_statistic(function: Callable[..., Any]) -> Statistic:
    """Wrap a user's function of the good and the bad activations (sentence by unit) as a statistic."""

    def evaluate(good: Block, bad: Block, columns: object = None) -> Float[np.ndarray, "few_units"]:
        result = function(good, bad)
        values = np.asarray(getattr(result, "statistic", result), dtype=np.float64)  # as scipy's tests return it
        if values.shape != good.shape[1:]:
            raise InputError(
                f"The statistic gave shape {values.shape} for {good.shape[1]} units. It gets two arrays, sentence "
                "by unit, and must give a number for each unit: reduce over axis 0."
            )
        return values

    def compute_from_sample(sample: Sample, sites: Iterable[slice]) -> StatisticValues:
        values = sample.map(evaluate, uses_matmul=True)
        noise = estimate_rounding_noise(sample.moments, sites)
        constant = contrast.compute_welch_t(sample.moments, noise)[1] | np.isnan(values)
        return StatisticValues(np.where(constant, 0, values), constant, None)

    def compute_swapped(good: Block, bad: Block, signs: Signs) -> np.ndarray:
        return np.stack(
            [evaluate(np.where(keep, good, bad), np.where(keep, bad, good)) for keep in signs[:, :, None] > 0]
        )

    return replace(CUSTOM, compute_from_sample=compute_from_sample, compute_swapped=compute_swapped)


def _compute_auroc(sample: Sample, sites: Iterable[slice]) -> StatisticValues:
    sides = sample.moments
    noise = estimate_rounding_noise(sample.moments, sites)
    _, constant = contrast.compute_welch_t(sides, noise)
    areas = np.where(constant, 0.5, compute_auroc(sample))
    z = compute_auroc_z(areas, sides.good.count, sides.bad.count)
    return StatisticValues(
        areas - 0.5, constant, add_paired_test([np.stack([z, np.full_like(z, np.inf)])], sides, noise)
    )


def _compute_swapped_auroc(good: Block, bad: Block, signs: Signs) -> np.ndarray:
    ranks = np.split(rankdata(np.concatenate([good, bad]).T.copy(), axis=1).astype(np.float32), 2, axis=1)
    return np.asarray(signs @ (ranks[0] - ranks[1]).T / (2 * len(good) ** 2))


def _compute_multivariate(sample: Sample, sites: Iterable[slice]) -> StatisticValues:
    by_layer = [multivariate.compute_multivariate_z(*layer) for layer in iter_layer_vectors(sample)]
    z, deviate, constant = map(np.stack, zip(*by_layer, strict=True))
    return StatisticValues(z, constant, [np.stack([deviate, np.full_like(z, np.inf)])])


STATISTICS = {
    "welch_t": Statistic("Welch's t", "t", contrast.compute_welch_t),
    "paired_t": Statistic("Paired t", "t", contrast.compute_paired_t, needs_pairs=True),
    "cohens_d": Statistic("Cohen's d", "d", contrast.compute_cohens_d),
    "auroc": Statistic("AUROC", "AUROC", None, _compute_auroc, _compute_swapped_auroc, neutral=0.5),
    "multivariate": Statistic(
        "Multivariate z", "z", None, _compute_multivariate, multivariate.compute_swapped_z, 0.0, True, True
    ),
}
CUSTOM = Statistic("Your statistic", "")
ATTRIBUTIONS = {
    "gradient": Statistic("Activation × gradient", "nats"),
    "patching": Statistic("Attribution patching", "nats"),
    "integrated_gradients": Statistic("Integrated gradients", "nats"),
}


def get_statistic(name: str) -> Statistic:
    """Look up the statistic for any name that a ranking may hold."""
    return (STATISTICS | ATTRIBUTIONS).get(name, CUSTOM)
