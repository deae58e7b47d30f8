"""Consistency as a function of the number of pairs."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from tqdm import tqdm

from tlloc.aggregate.breakdown import ConsistencyCurve, get_frame_columns
from tlloc.controls.replication import make_folds
from tlloc.core.errors import InputError, check_count
from tlloc.core.protocol import DEFAULT
from tlloc.localization.activations import Activations, check_activations
from tlloc.localization.contrast import Contrast, StatisticLike
from tlloc.localization.ranking import Ranking
from tlloc.stimuli.folds import Fold


def consistency_curve(
    activations: Activations,
    sizes: Iterable[int] | None = None,
    percent: float | None = None,
    *,
    n: int | None = None,
    repeats: int = 5,
    statistic: StatisticLike = "welch_t",
    absolute: bool | None = None,
    tail: str = "good",
    seed: int = 0,
) -> ConsistencyCurve:
    """Measure how many top units two samples share at each sample size, to show how many pairs you need.

    Args:
        sizes: By default half of the pairs, a quarter, an eighth and so on, down to 5.
        repeats: How many seeded divisions to average over. The table has their lowest and highest too.
    """
    check_activations(activations, "consistency_curve")
    check_count("repeats", repeats, 1)
    contrast = Contrast(statistic, absolute, tail)
    pairs = activations.pairs
    rng = np.random.default_rng(seed)
    contrast.check_pairs(pairs)
    k = activations.grid.resolve_unit_count(percent, n)
    splits = [make_folds(pairs, 2, DEFAULT, seed + repeat) for repeat in range(repeats)]
    max_size = min(len(rows) for halves in splits for half in halves for rows in (half.good, half.bad))
    default_sizes = [
        max_size >> shift for shift in range(max_size.bit_length()) if max_size >> shift >= min(5, max_size)
    ]
    sizes = sorted(set(default_sizes if sizes is None else sizes))
    for size in sizes or [0]:
        check_count("Each size", size, 2)
    if sizes[-1] > max_size:
        raise InputError(f"Two samples of {sizes[-1]:,} pairs need more than there are. Keep sizes to {max_size:,}.")

    def select_units(half: Fold, size: int) -> set[object]:
        good, bad = (rng.permutation(rows)[:size] for rows in (half.good, half.bad))
        scored = activations.scored(contrast, Fold(good, good if pairs.paired else bad))
        return set(Ranking.from_contrast(activations.provenance, activations.sites, "", contrast, scored).top(n=k))

    rows = []
    for size in tqdm(sizes, desc="Sampling", unit=" sizes", delay=2, leave=False):
        overlaps = [100 * len(select_units(first, size) & select_units(second, size)) / k for first, second in splits]
        rows.append((str(activations.model), size, np.mean(overlaps), min(overlaps), max(overlaps)))
    frame = pd.DataFrame(rows, columns=["model", "pairs", "consistency", "lowest", "highest"])
    return ConsistencyCurve(
        title=f"Consistency of the top {k:,} units against the pairs in each sample",
        columns=get_frame_columns(frame.assign(chance=100 * k / activations.grid.size)),
        notes=(f"{pairs.name or 'These pairs'}; the mean of {repeats} divisions",),
        item="pairs",
        conditions=("consistency", "chance"),
        measure="units selected by both samples (%)",
        ordered=True,
    )
