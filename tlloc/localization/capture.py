"""Captures every unit's activation on every sentence."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm import tqdm

from tlloc.core.model_lock import locks_model
from tlloc.core.progress import make_progress_bar
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.engine import Span, get_head_vectors_shape, read_units
from tlloc.localization.activations import TextActivations
from tlloc.localization.on_device import DeviceActivations
from tlloc.models.identity import Model
from tlloc.models.memory import check_fits_in_memory, get_free_bytes
from tlloc.models.numerics import check_finite, promote_to_float32
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pooling import select_pooled_items
from tlloc.stimuli.pairs import Pairs, StimuliLike, as_stimuli, check_pairs
from tlloc.stimuli.positions import Pooling
from tlloc.units.grid import Grid

CapturedTensors = tuple[Float[Tensor, "span layer unit"], Float[Tensor, "span layer head d"] | None]


@locks_model
def capture(
    model: Model,
    pairs: StimuliLike,
    site: Any = "resid",
    *,
    pooling: Pooling | None = None,
    protocol: Protocol | str = DEFAULT,
) -> Any:
    """Store every unit's activation on every sentence, so that further statistics need no model.

    `site` and `pooling` are as for `localize`. Takes four bytes for each unit and sentence, and for a
    head its whole vector too.

    Returns:
        `Activations` for `Pairs`, and `TextActivations` for `Texts`.
    """
    stimuli = as_stimuli(pairs)
    if isinstance(stimuli, Pairs):
        return capture_on_device(model, stimuli, site, pooling=pooling, protocol=protocol).on_host
    context = ModelContext(model, protocol)
    grid = context.make_grid(site)
    pooling = context.resolve_pooling(pooling)
    provenance, spans = select_pooled_items(context, stimuli, pooling)
    values, vectors = capture_spans(context, spans, grid, "Capture fewer texts or sites.")
    return TextActivations(
        provenance, grid.sites, pooling, values.cpu().numpy(), None if vectors is None else vectors.cpu().numpy()
    )


@locks_model
def capture_on_device(
    model: Model, pairs: Pairs, site: Any, *, pooling: Pooling | None, protocol: Protocol | str
) -> DeviceActivations:
    context = ModelContext(model, protocol)
    check_pairs(pairs)
    grid, pooling = context.make_grid(site), context.resolve_pooling(pooling)
    provenance, spans = select_pooled_items(context, pairs, pooling)
    activations, vectors = capture_spans(
        context, spans, grid, "Capture fewer pairs or sites, or use tlloc.localize, which keeps none."
    )
    good, bad = activations.tensor_split([len(provenance.pairs.good)])
    return DeviceActivations(
        provenance, grid.sites, pooling, good, bad, None if vectors is None else vectors.cpu().numpy()
    )


def capture_spans(context: ModelContext, spans: list[Span], grid: Grid, remedy: str) -> CapturedTensors:
    """Return the activations, and any heads' vectors. They stay on the model's device if they fit in its memory."""
    has_heads = "head" in grid.sites
    host = torch.device("cpu")
    vector_width = len(grid.layers) * context.adapter.get_feature_count("head") if has_heads else 0
    n_bytes = len(spans) * (grid.cell_count + vector_width) * promote_to_float32(context.adapter.dtype).itemsize
    check_fits_in_memory(n_bytes, host, "These activations", remedy)
    device = context.adapter.device if 4 * n_bytes < get_free_bytes(context.adapter.device) else host
    with make_progress_bar("Capturing", len(spans)) as progress:
        return gather_activations(context, spans, grid, progress, device, head_vectors=has_heads)


def gather_activations(
    context: ModelContext,
    spans: list[Span],
    grid: Grid,
    progress: tqdm,
    device: torch.device,
    *,
    head_vectors: bool = False,
) -> CapturedTensors:
    """Return every unit's activation on each of `spans`, stored on `device`."""
    adapter = context.adapter
    activations = torch.empty((len(spans), *grid.shape), dtype=promote_to_float32(adapter.dtype), device=device)
    vectors = activations.new_empty((len(spans), *get_head_vectors_shape(adapter, grid))) if head_vectors else None
    for pooled in read_units(context.runner, spans, grid, progress, head_vectors=head_vectors):
        members = adapter.to_tensor(pooled.members).to(device)
        rows = adapter.to_tensor(pooled.rows)
        activations[members] = pooled.values[rows].to(device)
        if vectors is not None and pooled.head_vectors is not None:
            vectors[members] = pooled.head_vectors[rows].to(device)
    check_finite(adapter, activations)
    return activations, vectors
