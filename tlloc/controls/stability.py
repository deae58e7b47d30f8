"""Bootstraps a ranking, to measure its dependence on the sampled pairs."""

import numpy as np
from jaxtyping import Float

from tlloc.controls.resampled import Stability
from tlloc.core.errors import NotApplicableError, check_choice, check_count
from tlloc.localization.activations import Activations, check_activations
from tlloc.localization.contrast import Contrast
from tlloc.localization.statistics import STATISTICS
from tlloc.stats.contrast import estimate_rounding_noise
from tlloc.stats.moments import ContrastMoments
from tlloc.stats.resampling import compute_weighted_moments, sample_bootstrap_counts
from tlloc.stats.sample import Block
from tlloc.stimuli.folds import group_by_shared_text

_MIN_GROUPS = 5


def stability(
    activations: Activations,
    percent: float | None = None,
    *,
    n: int | None = None,
    resamples: int = 200,
    statistic: str = "welch_t",
    absolute: bool | None = None,
    tail: str = "good",
    seed: int = 0,
) -> Stability:
    """Bootstrap the pairs, and count how often each unit is among the top units.

    Pairs that share a sentence are drawn together. `statistic` is "welch_t", "paired_t" or "cohens_d".
    """
    check_activations(activations, "stability")
    check_choice("statistic", statistic, [name for name, kind in STATISTICS.items() if kind.compute_from_moments])
    check_count("resamples", resamples, 2)
    check_count("seed", seed, 0)
    contrast = Contrast(statistic, absolute, tail)
    ranking = activations.contrast(statistic, absolute=absolute, tail=tail)
    k = len(ranking.top(percent, n=n))
    pairs = activations.pairs
    rng = np.random.default_rng(seed)
    items = [list(pairs)] if pairs.paired else [[(text,) for text in side] for side in (pairs.good, pairs.bad)]
    groups = list(map(group_by_shared_text, items))
    if min(map(len, groups)) < _MIN_GROUPS:
        raise NotApplicableError(f"Too few pairs: resampling needs {_MIN_GROUPS} that share no sentence. Add pairs.")
    counts = [sample_bootstrap_counts(side, resamples, rng).astype(np.float64) for side in groups]
    sample = activations.sample(contrast)
    noise = estimate_rounding_noise(sample.moments, ranking.grid.columns.values()).ravel()

    def score_resamples(good: Block, bad: Block, columns: slice) -> Float[np.ndarray, "resample few_units"]:
        if contrast.kind.needs_pairs:
            sides = ContrastMoments(difference=compute_weighted_moments(good - bad, counts[0]))
        else:
            sides = ContrastMoments(
                compute_weighted_moments(good, counts[0]), compute_weighted_moments(bad, counts[-1])
            )
        assert contrast.kind.compute_from_moments
        return contrast.apply_tail(contrast.kind.compute_from_moments(sides, noise[columns])[0]).astype(np.float32)

    values = sample.map(score_resamples, uses_matmul=True)
    low, high = np.quantile(values, [0.025, 0.975], axis=0)
    values[:, ranking.constant] = -np.inf
    selected = np.concatenate([np.argpartition(-resample, k - 1, axis=None)[:k] for resample in values])
    frequencies = np.bincount(selected, minlength=ranking.values.size).reshape(ranking.grid.shape) / resamples
    return Stability(activations.provenance, ranking.without_activations(), k, resamples, frequencies, low, high)
