"""Fits directions between two classes of texts that have no partners."""

import numpy as np
from jaxtyping import Bool, Float
from tqdm import tqdm

from tlloc.core.errors import InputError, NotApplicableError
from tlloc.directions.classes import (
    compute_class_distance,
    fit_class_direction,
    flatten_features,
    get_positive_mask,
    is_rounding_error,
)
from tlloc.directions.directions import Directions
from tlloc.localization.capture import capture_spans
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pooling import get_pooling_spans
from tlloc.scoring.texts import TokenizedTexts
from tlloc.stats.sign_flip import MIN_CLASS_SIZE, compute_two_sample_test
from tlloc.stimuli.pairs import Pairs, Stimuli


def fit_unpaired_directions(
    context: ModelContext, stimuli: Stimuli, site: str, method: str, label: str | None, rank: int, seed: int
) -> Directions:
    """See `find_directions`."""
    if method not in ("mean_difference", "probe") or rank > 1:
        raise NotApplicableError(
            f"{'rank=' + str(rank) if rank > 1 else f'method={method!r}'} needs minimal pairs, and these texts are "
            'unpaired. Use method="mean_difference" or method="probe", with rank=1.'
        )
    is_positive = _get_classes(stimuli, label)
    texts = TokenizedTexts(context, stimuli.to_texts() if isinstance(stimuli, Pairs) else stimuli)
    texts.check_meaningful()
    # A repeated text is no further evidence.
    distinct = list({key: index for index, key in enumerate(zip(texts.tokens, is_positive, strict=True))}.values())
    if (smaller_size := _count_smaller_class(is_positive[distinct])) < MIN_CLASS_SIZE:
        raise NotApplicableError(
            f"Too few texts: each class needs {MIN_CLASS_SIZE} distinct ones, and one has {smaller_size}. Add texts, "
            "or subtract their activations yourself and use Direction.from_vector."
        )
    regions = stimuli.regions or (str(context.resolve_pooling(None)),)
    activations = _read_regions(texts, site, regions)
    cells = [
        cell
        for cell in np.ndindex(activations.shape[:2])
        if _can_fit(activations[cell][distinct], is_positive[distinct])
    ]
    test = compute_two_sample_test((activations[cell][distinct] for cell in cells), is_positive[distinct], seed)
    if test is None:
        raise NotApplicableError(
            f"No region has {MIN_CLASS_SIZE} texts of each class whose activations vary. Use more texts, and give both "
            "classes the same regions."
        )
    if not test.is_significant:
        raise NotApplicableError(
            f"The two classes' means are indistinguishable in every layer and region (p = {test.p_value:.2f} on "
            f"{len(distinct):,} distinct texts), so a direction between them would be noise. Use more texts, or "
            "classes that differ more."
        )

    vectors = np.full((*activations.shape[:2], 1, activations.shape[-1]), np.nan, np.float32)
    magnitudes = np.full(activations.shape[:2], np.nan)
    for cell in tqdm(cells, "Fitting", delay=2, leave=False):
        is_present = ~np.isnan(activations[cell][:, 0])
        groups = activations[cell][is_present & is_positive], activations[cell][is_present & ~is_positive]
        vectors[cell] = fit_class_direction(method, groups)
        magnitudes[cell] = compute_class_distance(vectors[cell][0], groups)
    columns = np.flatnonzero(~np.isnan(magnitudes).all(axis=0))
    return Directions(
        context.make_provenance(stimuli),
        site,
        method,
        label,
        tuple(regions[column] for column in columns),
        vectors[:, columns],
        control_vectors=None,
        axis=None,
        seed=seed,
        magnitudes=magnitudes[:, columns],
    )


def _get_classes(stimuli: Stimuli, label: str | None) -> Bool[np.ndarray, "text"]:
    """Mark the texts of the class to which the direction points."""
    if label is not None:
        return get_positive_mask(stimuli, label)
    if not isinstance(stimuli, Pairs):
        raise InputError(
            "The argument pairs is Texts, and label is None, so there are no classes. Pass label= with a metadata "
            "column of two classes, or two lists as tlloc.Pairs(first, second, paired=False)."
        )
    return np.arange(len(stimuli.strings)) < len(stimuli.good)


def _read_regions(
    texts: TokenizedTexts, site: str, regions: tuple[str, ...]
) -> Float[np.ndarray, "layer region text width"]:
    """Read each region at its last token. A text in which it is empty gets NaN."""
    context = texts.context
    spans = [span for region in regions for span in get_pooling_spans(texts, region)]
    if not len(present := np.flatnonzero([span.start < span.stop for span in spans])):
        raise texts.make_empty_region_error(regions)
    units, head_vectors = capture_spans(
        context, [spans[index] for index in present], context.make_grid(site), "Use fewer texts."
    )
    features = flatten_features(context, site, (units if head_vectors is None else head_vectors).cpu().numpy())
    activations = np.full((len(spans), *features.shape[1:]), np.nan, features.dtype)
    activations[present] = features
    return np.moveaxis(activations.reshape(len(regions), -1, *features.shape[1:]), 2, 0)


def _count_smaller_class(is_positive: Bool[np.ndarray, "text"]) -> int:
    return int(min(is_positive.sum(), (~is_positive).sum()))


def _can_fit(activations: Float[np.ndarray, "text width"], is_positive: Bool[np.ndarray, "text"]) -> bool:
    """Whether a cell has enough texts of both classes, and their activations vary."""
    is_present = ~np.isnan(activations[:, 0])
    present = activations[is_present]
    has_enough_texts = _count_smaller_class(is_positive[is_present]) >= MIN_CLASS_SIZE
    return has_enough_texts and not is_rounding_error(present - present[0], present)
