"""Fits directions on minimal pairs."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float
from tqdm import tqdm
lazy from sklearn.utils.extmath import randomized_svd

from tlloc.core.errors import InputError, NotApplicableError
from tlloc.decoding.decode import read_activations
from tlloc.directions.classes import (
    Groups,
    compute_class_distance,
    fit_class_direction,
    flatten_features,
    get_positive_mask,
    is_rounding_error,
    orient_vectors,
)
from tlloc.directions.das import fit_das
from tlloc.directions.directions import Directions
from tlloc.directions.patch import assign_arbitrary_answers
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pairs import TokenizedPairs
from tlloc.stats.sign_flip import compute_sign_flip_test
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.positions import LAST_TOKEN_SUFFIX
from tlloc.units.direction import Direction
from tlloc.units.selection import Selection

Sides = Float[np.ndarray, "side pair width"]
Classes = Bool[np.ndarray, "pair"] | None  # whether each good text is of the class that sorts last

_MIN_PAIR_COUNT = 4
_SVD_METHODS = ("svd", "das")  # DAS starts from the singular vectors


def fit_paired_directions(
    context: ModelContext,
    pairs: Pairs,
    site: str,
    method: str,
    label: str | None,
    rank: int,
    steps: int,
    controls: bool,
    seed: int,
) -> Directions:
    """See `find_directions`."""
    classes = None if label is None else get_positive_mask(pairs, label)
    _check_can_fit(pairs, method, rank, context.adapter.get_feature_count(site))
    TokenizedPairs(context, pairs).check_meaningful()

    activations = read_activations(
        context, pairs, site, ["difference", *(name + LAST_TOKEN_SUFFIX for name in pairs.regions)]
    )
    at_difference, *by_region = np.moveaxis(flatten_features(context, site, activations.values), (2, 3), (0, 1))
    if method not in _SVD_METHODS and label is None:
        _check_mean_difference(pairs, by_region, seed)
    fits = [
        [_fit_cell(method, rank, sides, classes) for sides in layers]
        for layers in tqdm(by_region, "Fitting", delay=2, leave=False)
    ]
    vectors = np.array(fits, np.float32).swapaxes(0, 1)
    columns = np.flatnonzero(~np.isnan(vectors).all(axis=(0, 2, 3)))
    if not columns.size:
        raise NotApplicableError(
            f"No region has at least {max(_MIN_PAIR_COUNT, rank)} pairs whose activations differ as the fit needs. Use "
            "more pairs, of both classes, and leave out no region on one side."
        )
    regions = tuple(pairs.regions[column] for column in columns)
    vectors = np.ascontiguousarray(vectors[:, columns])
    first_layer = context.info.get_layers(site)[0]
    first_sides = at_difference[first_layer][..., : context.adapter.get_feature_count(site, first_layer)]
    axis_vectors = orient_vectors(_compute_singular_vectors(1, first_sides), _split_groups(first_sides, classes))
    selection = Selection(pairs, context.protocol, ())
    axis = Direction(axis_vectors, site, first_layer, "difference", context.info, selection)
    control_vectors = None
    if method == "das":
        if controls:
            control_pairs = assign_arbitrary_answers(context, pairs, label, pairs, axis)
            control_vectors = fit_das(context, control_pairs, site, regions, vectors, steps, seed)
        vectors = fit_das(context, pairs, site, regions, vectors, steps, seed)
    magnitudes = np.full(vectors.shape[:2], np.nan)
    for layer, index in np.argwhere(~np.isnan(vectors[:, :, 0, 0])):
        sides, present_classes = _drop_empty_pairs(by_region[columns[index]][layer], classes)
        if method == "das":
            vectors[layer, index] = orient_vectors(vectors[layer, index], _split_groups(sides, present_classes))
        if rank == 1:
            magnitudes[layer, index] = _compute_magnitude(method, vectors[layer, index, 0], sides, present_classes)
    return Directions(
        context.make_provenance(pairs), site, method, label, regions, vectors, control_vectors, axis, seed, magnitudes
    )


def _check_can_fit(pairs: Pairs, method: str, rank: int, width: int) -> None:
    if rank > width:
        raise InputError(f"rank is {rank:,}, but this site has only {width:,} dimensions. Lower it.")
    if rank > 1 and method not in _SVD_METHODS:
        raise InputError(f'method="{method}" gives one direction. For rank={rank}, use method="svd" or method="das".')
    if len(pairs) < max(_MIN_PAIR_COUNT, rank):
        raise NotApplicableError(f"Too few pairs: this fit needs {max(_MIN_PAIR_COUNT, rank)}, and has {len(pairs)}.")
    if method == "das" and pairs.answers is None:
        raise InputError(
            "DAS learns to change an answer, and these pairs have none. Use prompts with answers, such as "
            "load_benchmark('sample')['subject_verb_prompts'], or another method."
        )


def _drop_empty_pairs(sides: Sides, classes: Classes) -> tuple[Sides, Classes]:
    """Drop the pairs in which the region is empty."""
    is_present = ~np.isnan(sides[..., 0]).any(axis=0)
    return sides[:, is_present], None if classes is None else classes[is_present]


def _check_mean_difference(
    pairs: Pairs, by_region: Sequence[Float[np.ndarray, "layer side pair width"]], seed: int
) -> None:
    """Raise an error unless good minus bad has a nonzero mean in some cell. A repeated pair counts once."""
    distinct = list({pair: index for index, pair in enumerate(pairs)}.values())
    cells = (
        sides
        for layers in by_region
        for sides in layers
        if _can_fit(*_drop_empty_pairs(sides, None), needs_change=True)
    )
    test = compute_sign_flip_test((np.nan_to_num((good - bad)[distinct], copy=False) for good, bad in cells), seed)
    if test is not None and not test.is_significant:
        raise NotApplicableError(
            f"The mean of good minus bad is indistinguishable from zero in every layer and region (p = "
            f"{test.p_value:.2f} on {len(distinct):,} distinct pairs), as happens when each form is the good one "
            "equally often. Pass label= with a metadata column that names each good text's class, or use "
            'method="svd" for the axis along which the two sides differ most.'
        )


def _can_fit(sides: Sides, classes: Classes, needs_change: bool) -> bool:
    """Whether a cell has enough pairs, both classes, and variation: within pairs if `needs_change`, else among them."""
    if sides.shape[1] < _MIN_PAIR_COUNT or (classes is not None and classes.std() == 0):
        return False
    return not is_rounding_error(sides[0] - (sides[1] if needs_change else sides[0, 0]), sides)


def _fit_cell(method: str, rank: int, sides: Sides, classes: Classes) -> Float[np.ndarray, "rank width"]:
    """Fit one layer and region; for DAS, its starting point. The result is NaN if there is nothing to fit."""
    sides, classes = _drop_empty_pairs(sides, classes)
    if not _can_fit(sides, classes, needs_change=method in _SVD_METHODS or classes is None):
        return np.full((rank, sides.shape[-1]), np.nan)
    if method in _SVD_METHODS:
        return orient_vectors(_compute_singular_vectors(rank, sides), _split_groups(sides, classes))
    return fit_class_direction(method, _split_groups(sides, classes))


def _split_groups(sides: Sides, classes: Classes) -> Groups:
    return (sides[0], sides[1]) if classes is None else (sides[0, classes], sides[0, ~classes])


def _compute_singular_vectors(rank: int, sides: Sides) -> Float[np.ndarray, "rank width"]:
    """Return the top singular vectors of the pairs' differences, which do not depend on which side is good."""
    if sides.shape[1] < rank:
        raise NotApplicableError(f"Too few pairs: a region is in only {sides.shape[1]}, and rank is {rank}.")
    return np.asarray(randomized_svd(sides[0] - sides[1], rank, random_state=0)[2])


def _compute_magnitude(method: str, vector: Float[np.ndarray, "width"], sides: Sides, classes: Classes) -> float:
    """Return the distance between the classes' means along `vector`."""
    if classes is None and method in _SVD_METHODS:
        # These fits ignore which side is good, so the classes are each pair's higher and lower side along `vector`.
        return float(np.abs((sides[0] - sides[1]) @ vector).mean())
    return compute_class_distance(vector, _split_groups(sides, classes))
