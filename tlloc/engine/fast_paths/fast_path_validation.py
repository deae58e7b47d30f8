"""Validates the fast paths on a model of an unlisted family, by comparing them with plain passes at every site."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from jaxtyping import Float
from tqdm import tqdm

from tlloc.engine.edits import UNTOUCHED, make_scaling_edit
from tlloc.engine.execution import execute_batch
from tlloc.engine.packing import pack_batches
from tlloc.engine.persistent import PersistentEdit
from tlloc.engine.runner import Runner
from tlloc.engine.spans import ScoredSpans, Span
from tlloc.engine.trace import stream_scores
from tlloc.models.identity import Model
from tlloc.models.model_adapter import HookLocation, MissingSiteError, ModelAdapter
from tlloc.units.sites import FAST_PATHS, SITES

# The texts share prefixes and differ in length, to expose any state that leaks between sequences.
_TEXTS = ((11, 52, 23, 94, 35, 76, 47), (11, 52, 23, 68, 29, 80, 31, 62, 43), (11, 84, 55, 16, 97))
_MIN_TOLERANCE = 3e-4  # in nats, as a root mean square
_NOISE_MULTIPLE = 3


def make_validated_adapter(model: Model) -> ModelAdapter:
    """Make the model's `ModelAdapter`.

    An unlisted family is validated first, in some passes over a few hundred tokens.
    """
    adapter = ModelAdapter(model)
    if not adapter.enabled_fast_paths and not adapter.info.masked and adapter.state_allows_fast_paths:
        adapter.enabled_fast_paths = adapter.cache.get_or_compute(
            "fast paths", None, lambda: _find_valid_fast_paths(model)
        )
    return adapter


def _find_valid_fast_paths(model: Model) -> tuple[str, ...]:
    """Return the longest prefix of `FAST_PATHS` that gives the plain scores, up to the model's own rounding noise.

    That noise depends on the dtype and the weights. It is measured by changing the embeddings in their last bit.
    """
    with _ignore_failure():
        runner = _make_runner(model, ())
        layer_count = runner.adapter.info.n_layers
        locations = [_find_locations(runner, first_layer) for first_layer in ((layer_count - 1) // 2, layer_count - 1)]
        expected = _score_edits(runner, locations)
        perturbation = make_scaling_edit(runner.adapter, ("embed", 0), 1 + torch.finfo(runner.adapter.dtype).eps)
        runner.persistent_edits = (PersistentEdit(perturbation, None),)
        tolerance = max(_MIN_TOLERANCE, _NOISE_MULTIPLE * _compute_rms(_score_edits(runner, locations) - expected))
        for count in range(len(FAST_PATHS), 0, -1):
            with _ignore_failure():
                actual = _score_edits(_make_runner(model, FAST_PATHS[:count]), locations)
                if _compute_rms(actual - expected) < tolerance:
                    return FAST_PATHS[:count]
    return ()


@contextmanager
def _ignore_failure() -> Iterator[None]:
    """Suppress any exception except out-of-memory errors, which do not show that a fast path is invalid."""
    try:
        yield
    except MemoryError, torch.OutOfMemoryError:
        raise
    except Exception:
        return


def _make_runner(model: Model, fast_paths: tuple[str, ...]) -> Runner:
    adapter = ModelAdapter(model)
    adapter.enabled_fast_paths = fast_paths
    runner = Runner(adapter)
    runner.persistent_edits = ()
    return runner


def _find_locations(runner: Runner, first_layer: int) -> list[HookLocation]:
    """Return each site at the first layer that has it, searching down from `first_layer`."""
    (batch,) = pack_batches([_TEXTS[0][:2]], 2)
    locations = []
    for site in SITES:
        for layer in range(first_layer, max(first_layer - 4, -1), -1):
            with suppress(MissingSiteError):
                execute_batch(runner, batch, reads=[((site, layer), lambda activations: None)])
                locations.append((site, layer))
                break
    return locations


def _score_edits(runner: Runner, locations: list[list[HookLocation]]) -> Float[np.ndarray, "score"]:
    """Score all tokens under an edit at each of `locations[0]`, and last tokens likewise for `locations[1]`."""
    all_tokens = [Span(text, 1, len(text)) for text in _TEXTS]
    last_tokens = [Span(text, len(text) - 1, len(text)) for text in _TEXTS]
    scores = []
    for spans, edited_locations in zip((all_tokens, last_tokens), locations, strict=True):
        scored = ScoredSpans(runner, spans)
        rows = np.where(scored.positions >= 3, 0, UNTOUCHED)
        edits = [make_scaling_edit(runner.adapter, location, 0.5, rows) for location in edited_locations]
        scores.append(stream_scores(runner, scored, edits, tqdm(disable=True)).ravel())
    return np.concatenate(scores)


def _compute_rms(values: Float[np.ndarray, "score"]) -> float:
    return float(np.sqrt(np.mean(values**2)))
