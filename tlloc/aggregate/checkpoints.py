"""Follows a phenomenon's units through the checkpoints of a model."""

import gc
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tlloc.aggregate.breakdown import Training
from tlloc.aggregate.training import training
from tlloc.controls.cross_validate import rank_folds
from tlloc.core.errors import InputError
from tlloc.core.files import PathLike
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.localization.capture import capture
from tlloc.localization.contrast import StatisticLike
from tlloc.localization.ranking import Ranking
from tlloc.models.loading import load_model
from tlloc.models.sources import ModelSource
from tlloc.scoring.score import score
from tlloc.stimuli.pairs import Pairs, check_pairs
from tlloc.stimuli.positions import Pooling
from tlloc.units.model_info import check_checkpoints_differ


def across_training(
    checkpoints: Iterable[PathLike],
    pairs: Pairs,
    site: str | Iterable[str] = "resid",
    *,
    model: str | None = None,
    percent: float | None = None,
    n: int | None = None,
    pooling: Pooling | None = None,
    statistic: StatisticLike = "welch_t",
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
    **loading: Any,
) -> Training:
    """Localize at each checkpoint, to see when the final units appear and how stable they are.

    Only one checkpoint is in memory at a time.

    Args:
        checkpoints: Directories in the order of training or, with `model`, its revisions, such as "step1000".
        model: A hub name.
        loading: Arguments of `load_model`, such as `device`.
    """
    check_pairs(pairs, function="across_training")
    checkpoint_list = [] if isinstance(checkpoints, str | Path) else list(checkpoints)
    if len(set(checkpoint_list)) < max(len(checkpoint_list), 2):
        raise InputError("checkpoints must list at least two different directories or revisions, in training order.")
    sources = [(checkpoint, None) if model is None else (model, str(checkpoint)) for checkpoint in checkpoint_list]
    for source in sources:
        ModelSource.resolve(*source)  # validate every name before any computation
    names = [Path(checkpoint).name for checkpoint in checkpoint_list]
    labels = names if len(set(names)) == len(names) else list(map(str, checkpoint_list))

    rankings: dict[str, Ranking] = {}
    halves, scores = {}, {}
    for label, (name, revision) in zip(tqdm(labels, unit=" checkpoints", delay=2, leave=False), sources, strict=True):
        loaded_model = load_model(name, revision=revision, **loading)
        activations = capture(loaded_model, pairs, site, pooling=pooling, protocol=protocol)
        check_checkpoints_differ(
            {**{previous: ranking.model for previous, ranking in rankings.items()}, label: activations.model}
        )
        rankings[label] = activations.contrast(statistic).without_activations()
        halves[label] = rank_folds(activations, statistic=statistic, seed=seed)
        if pairs.paired:
            scores[label] = score(loaded_model, pairs, protocol=protocol)
        del loaded_model, activations
        gc.collect()  # a bridge's modules refer to each other
    return training(rankings, halves, scores, percent, n=n, model=model)
