"""When a phenomenon's units appear in training, and how stable they are."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from tlloc.aggregate.breakdown import Training, get_frame_columns
from tlloc.controls.replication import FoldRankings
from tlloc.core.errors import InputError, NotApplicableError
from tlloc.localization.ranking import Ranking
from tlloc.scoring.scores import Scores


def training(
    rankings: Mapping[str, Ranking],
    halves: Mapping[str, FoldRankings],
    scores: Mapping[str, Scores],
    percent: float | None = None,
    *,
    n: int | None = None,
    model: str | None = None,
) -> Training:
    """Make the result of `tlloc.across_training` from each checkpoint's results, in order."""
    if len(rankings) < 2:
        raise NotApplicableError("Following units through training needs at least two checkpoints.")
    last = list(rankings.values())[-1]
    for label, ranking in rankings.items():
        if (ranking.sites, ranking.values.shape) != (last.sites, last.values.shape):
            raise InputError(f"The checkpoint {label!r} has other units than the last. Give checkpoints of one model.")
    k = last.grid.resolve_unit_count(percent, n)
    # Compare by name, since `Units` rejects operations across models.
    top_sets = [set(ranking.top(n=k).names) for ranking in rankings.values()]
    rows = [
        {
            "model": model or str(last.model),
            "checkpoint": label,
            "shared_with_last": 100 * len(top & top_sets[-1]) / k,
            "shared_with_previous": 100 * len(top & top_sets[step - 1]) / k if step else np.nan,
            "consistency": halves[label].consistency(n=k).consistency if label in halves else np.nan,
            "accuracy": 100 * scores[label].accuracy if label in scores else np.nan,
            "chance": 100 * k / last.grid.size,
        }
        for step, (label, top) in enumerate(zip(rankings, top_sets, strict=True))
    ]
    frame = pd.DataFrame(rows).dropna(axis="columns", how="all")
    labels = list(rankings)
    appears = {
        unit: next(label for step, label in enumerate(labels) if all(unit in top for top in top_sets[step:]))
        for unit in last.top(n=k).names
    }
    return Training(
        title=f"The top {k:,} units over training",
        columns=get_frame_columns(frame),
        notes=(last.pairs.name,) if last.pairs.name else (),
        item="checkpoint",
        conditions=tuple(frame.columns[2:]),
        measure="%",
        ordered=True,
        appears=appears,
    )
