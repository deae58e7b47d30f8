"""What all fits share: two classes of texts, and a direction between their activations."""

import numpy as np
from jaxtyping import Bool, Float
lazy from sklearn.linear_model import LogisticRegression

from tlloc.core.errors import InputError, check_choice, format_name_list
from tlloc.directions.directions import get_label_classes
from tlloc.stimuli.pairs import Stimuli
lazy from tlloc.scoring.model_context import ModelContext

# The activations of the class to which a direction points, and those of the other class.
Groups = tuple[Float[np.ndarray, "positive width"], Float[np.ndarray, "negative width"]]

_ROUNDING_TOLERANCE = 1e-5  # relative to the largest activation


def get_positive_mask(stimuli: Stimuli, label: str) -> Bool[np.ndarray, "row"]:
    """Mark the rows whose `label` is the class that sorts last. There must be two classes."""
    check_choice("metadata column", label, stimuli.metadata)
    if len(classes := get_label_classes(stimuli, label)) != 2:
        raise InputError(
            f"The label {label!r} must have two classes, and has {len(classes)}: {format_name_list(classes)}. Select "
            "two classes with .where(), or use another label."
        )
    return np.array([value == classes[-1] for value in stimuli.metadata[label]])


def flatten_features(
    context: ModelContext, site: str, activations: np.ndarray
) -> Float[np.ndarray, "*batch layer width"]:
    """Flatten heads' vectors. A narrower layer is padded with zeros, and one without the site is NaN."""
    by_unit = activations if site == "head" else activations[..., None]
    flat = by_unit.reshape(*by_unit.shape[:-2], -1)
    if not context.info.layer_sizes:
        return flat
    padded = np.full_like(flat, np.nan)
    for layer in context.info.get_layers(site):
        unit_count = context.info.get_site_width(site, layer)
        unit_width = context.adapter.get_unit_width(site, layer)
        padded[..., layer, :] = 0
        padded[..., layer, : unit_count * unit_width] = by_unit[..., layer, :unit_count, :unit_width].reshape(
            *flat.shape[:-2], -1
        )
    return padded


def is_rounding_error(differences: Float[np.ndarray, "row width"], activations: np.ndarray) -> bool:
    return bool(np.abs(differences).max() <= _ROUNDING_TOLERANCE * np.abs(activations).max())


def compute_mean_difference(groups: Groups) -> Float[np.ndarray, "1 width"]:
    positive, negative = groups
    return np.asarray((positive.mean(axis=0) - negative.mean(axis=0))[None])


def compute_class_distance(vector: Float[np.ndarray, "width"], groups: Groups) -> float:
    """Return the distance between the groups' means along the unit `vector`."""
    return float(np.abs(compute_mean_difference(groups)[0] @ vector))


def fit_class_direction(method: str, groups: Groups) -> Float[np.ndarray, "1 width"]:
    """Fit a "mean_difference" or a "probe". The result is NaN if the means are equal, where both would be zero."""
    if is_rounding_error(difference := compute_mean_difference(groups), np.vstack(groups)):
        return np.full_like(difference, np.nan)
    return orient_vectors(_fit_probe(groups) if method == "probe" else difference, groups)


def orient_vectors(vectors: Float[np.ndarray, "rank width"], groups: Groups) -> Float[np.ndarray, "rank width"]:
    """Give each vector unit norm, and the sign that points to the positive class."""
    signs = np.where(vectors @ compute_mean_difference(groups).T < 0, -1, 1)
    return np.asarray(signs * vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30))


def _fit_probe(groups: Groups) -> Float[np.ndarray, "1 width"]:
    """Fit a probe with one scale for all coordinates, so that its weights are a direction in the model's space."""
    activations = np.vstack(groups)
    centred = activations - activations.mean(axis=0)
    probe = LogisticRegression(max_iter=1000).fit(centred / centred.std(), np.arange(len(centred)) < len(groups[0]))
    return np.asarray(probe.coef_)
