"""Synthetic activations, rankings and unit sets with known effects. They need no model."""

import numpy as np

import tlloc
from tlloc.units.model_info import ModelInfo
from tlloc.units.provenance import Provenance


def make_model_info(n_layers=2, width=100, name="planted"):
    return ModelInfo(name, None, name, False, "float32", n_layers, width, width, width)


def make_numbered_pairs(n, **options):
    return tlloc.Pairs([f"Good {i} is here" for i in range(n)], [f"Good {i} are here" for i in range(n)], **options)


def make_activations(good, bad, pairs=None, site="resid", vectors=None, name="planted"):
    """Build activations from arrays of shape (sentence, layer, unit)."""
    provenance = Provenance(
        make_model_info(*good.shape[1:], name), tlloc.DEFAULT, pairs or make_numbered_pairs(len(good))
    )
    return tlloc.Activations(provenance, (site,), "last", np.float32(good), np.float32(bad), vectors)


def make_noise(n, seed=0, shape=(2, 100), shared=1.0):
    """Return good and bad activations with no effect. `shared` scales a component common to both sides of a pair."""
    rng = np.random.default_rng(seed)
    return 10 + shared * rng.normal(size=(n, *shape)) + rng.normal(size=(2, n, *shape))


def make_units(indices, layer=0, model=None):
    return tlloc.Units([tlloc.Unit("resid", layer, int(i)) for i in indices], model or make_model_info())
