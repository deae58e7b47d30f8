"""Functional localization.

1. Read every unit's activation on each good and each bad sentence.
2. For each unit, compare the absolute activations of the two groups by Welch's t; in an ungated MLP, the positive part.
3. A phenomenon's units are those with the largest t, over all layers at once.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from tqdm import tqdm

from tlloc.core.errors import InputError
from tlloc.core.model_lock import locks_model
from tlloc.core.progress import make_progress_bar
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.engine import Span
from tlloc.localization.capture import gather_activations
from tlloc.localization.contrast import Contrast
from tlloc.localization.on_device import compute_device_moments
from tlloc.localization.ranking import Ranking
from tlloc.models.identity import Model
from tlloc.models.memory import get_free_bytes
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pooling import select_pooled_items
from tlloc.stats.contrast import MIN_SENTENCES
from tlloc.stats.moments import ContrastMoments
from tlloc.stats.rectifier import Rectifier
from tlloc.stimuli.folds import Fold
from tlloc.stimuli.pairs import Pairs, check_pairs
from tlloc.stimuli.positions import Pooling
from tlloc.units.grid import Grid

# `localize` holds the activations of a few pairs at a time, since partners may run in different batches.
_PART_ELEMENTS = 2**25
_MIN_PART_PAIRS = 128
_GPU_PART_PAIRS = 4096


@locks_model
def localize(
    model: Model,
    pairs: Pairs,
    site: Any = "resid",
    *,
    pooling: Pooling | None = None,
    statistic: str = "welch_t",
    absolute: bool | None = None,
    tail: str = "good",
    protocol: Protocol | str = DEFAULT,
) -> Ranking:
    """Rank every unit by how much more strongly it responds to good sentences than to bad ones.

    Keeps running moments only, so memory does not grow with the number of pairs.

    Args:
        site: The kind of unit: "resid", "attn_out", "mlp_out", "neuron" or "head". A list of sites gives one joint
            ranking. To rank sparse features, pass an SAE from SAELens, or a list with at most one SAE for each layer.
        pooling: Where in each text to read the units. "last" is the last token, and "mean" the mean over all but
            special tokens. "difference" is the last token of the first differing word, and "after_difference" the token
            after it. A region's name means its last token, and an integer a token position. The default is "last",
            or "mean" in a masked language model.
        statistic: "welch_t", "paired_t" or "cohens_d". See `Activations.contrast` for more statistics, and for
            `absolute` and `tail`.
    """
    context = ModelContext(model, protocol)
    contrast = Contrast(statistic, absolute, tail)
    if not contrast.kind.compute_from_moments:
        raise InputError("This statistic needs every activation. Use tlloc.capture(model, pairs).contrast(statistic).")
    check_pairs(pairs, function="localize")
    grid, pooling = context.make_grid(site), context.resolve_pooling(pooling)
    provenance, spans = select_pooled_items(context, pairs, pooling)
    contrast.check_pairs(pairs := provenance.pairs)

    distinct = pairs.without_repeats()
    all_rows = pairs.locate(slice(None))
    repeats = Fold(np.setdiff1d(all_rows.good, distinct.good), np.setdiff1d(all_rows.bad, distinct.bad))
    rectifier = contrast.get_rectifier(provenance, grid.sites)
    with make_progress_bar("Localizing", len(spans)) as progress:
        moments, distinct_sums = _stream_moments(context, pairs, spans, distinct, grid, rectifier, progress)
        repeated_moments, repeated_sums = _stream_moments(context, pairs, spans, repeats, grid, rectifier, progress)
    means = distinct_sums + repeated_sums
    means /= np.array([len(pairs.good), len(pairs.bad)])[:, None, None]
    scored = contrast.compute_from_moments(moments + repeated_moments, grid)
    if repeated_moments.good.count or repeated_moments.bad.count:
        is_testable = min(moments.good.count, moments.bad.count) >= MIN_SENTENCES
        scored = scored.replace_tests(contrast.compute_from_moments(moments, grid) if is_testable else None)
    return Ranking.from_contrast(provenance, grid.sites, pooling, contrast, scored, means)


def _stream_moments(
    context: ModelContext, pairs: Pairs, spans: list[Span], fold: Fold, grid: Grid, rectifier: Rectifier, progress: tqdm
) -> tuple[ContrastMoments, Float[np.ndarray, "side layer unit"]]:
    """Return the moments of a fold's rectified activations, and the sums of its signed ones."""
    moments = ContrastMoments()
    sums = torch.zeros((2, *grid.shape), dtype=torch.float32, device=context.adapter.device)
    for good_spans, bad_spans in _iter_parts(pairs, fold, _get_part_size(context, grid)):
        activations, _ = gather_activations(
            context, [spans[i] for i in (*good_spans, *bad_spans)], grid, progress, context.adapter.device
        )
        good, bad = activations.tensor_split([len(good_spans)])
        sums += torch.stack([good.sum(0), bad.sum(0)])
        moments += compute_device_moments(
            good, bad, Fold(np.arange(len(good)), np.arange(len(bad))), rectifier, pairs.paired
        )
    return moments.map(lambda values: values.cpu().numpy()), sums.cpu().numpy()


def _get_part_size(context: ModelContext, grid: Grid) -> int:
    """Return the pairs per part. On a GPU, enough to fill its batches, within a quarter of its free memory."""
    n_elements = _PART_ELEMENTS
    device = context.adapter.device
    if device.type == "cuda":
        n_elements = min(2 * _GPU_PART_PAIRS * grid.cell_count, get_free_bytes(device) // 4 // torch.float32.itemsize)
    return max(n_elements // (2 * grid.cell_count), _MIN_PART_PAIRS)


def _iter_parts(
    pairs: Pairs, fold: Fold, size: int
) -> Iterator[tuple[Int[np.ndarray, "good"], Int[np.ndarray, "bad"]]]:
    """Yield the spans of up to `size` pairs at a time, sorted so that a part's sentences share prefixes."""
    keys: Any = (list(pairs),) * 2 if pairs.paired else (pairs.good, pairs.bad)
    good = np.array(sorted(fold.good, key=keys[0].__getitem__), np.int64)
    bad = np.array(sorted(fold.bad, key=keys[1].__getitem__), np.int64)
    if n_parts := math.ceil(max(len(good), len(bad)) / size):
        yield from zip(np.array_split(good, n_parts), np.array_split(len(pairs.good) + bad, n_parts), strict=True)
