"""Estimates every edge's effect from one backward pass: its source's change, times its target's gradient.

Gradients are taken at the heads' queries, keys and values, and backpropagated through the norm a few tokens at a
time. So the residual stream is never copied for each head.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from tlloc.engine.edges.nodes import (
    ByHead,
    Stage,
    Stream,
    get_head_output_matrices,
    get_input_matrices,
    get_input_norm,
    intercept_node_inputs,
)
from tlloc.engine.edited_batches import EditedBatch, map_edited_batches
from tlloc.engine.edits import Edit
from tlloc.engine.execution import execute_batch
from tlloc.engine.fast_paths.kernels import Forward
from tlloc.engine.fast_paths.matmul import apply_linear_uncached
from tlloc.engine.gradients import BACKWARD_BATCH_SCALE, compute_gradients
from tlloc.engine.linear import Norm
from tlloc.engine.readout import SpanReadout
from tlloc.engine.runner import Runner
from tlloc.engine.spans import ScoredSpans
from tlloc.models.model_adapter import HookLocation, ModelAdapter
from tlloc.models.numerics import promote_to_float32
from tlloc.units.edge import INPUTS, Node
from tlloc.units.edge_grid import EdgeGrid

_CHUNK_ELEMENTS = 2**23  # the limit on all sources' outputs for one chunk of tokens
_GPU_CHUNK_MULTIPLIER = 32  # a GPU is limited by kernel launches, not by cache size


@dataclass(frozen=True)
class EdgeScores:
    """Sums over one batch's tokens."""

    by_region: dict[int, Float[Tensor, "edge"]]
    by_neuron: dict[int, Float[Tensor, "neuron"]]


def iter_edge_scores(
    runner: Runner,
    scored: ScoredSpans,
    weights: Float[np.ndarray, "span"],
    edit: Edit,
    regions: Int[np.ndarray, "row"],
    grid: EdgeGrid,
    progress: tqdm,
) -> Iterator[EdgeScores]:
    """Yield each batch's edge scores, from the gradient of the spans' weighted scores under an embedding edit.

    Args:
        edit: Its tables hold each source's good output minus its bad one (for heads, `scale_head_outputs`), and the
            same difference for any neurons.
        regions: The region of each row of those tables. Rows with a negative region are excluded.
    """
    score_batch = partial(_score_batch, runner, scored, weights, regions, grid)
    return map_edited_batches(
        runner, score_batch, scored, [edit], progress, cached=False, batch_scale=BACKWARD_BATCH_SCALE
    )


def _score_batch(
    runner: Runner,
    scored: ScoredSpans,
    weights: Float[np.ndarray, "span"],
    regions: Int[np.ndarray, "row"],
    grid: EdgeGrid,
    edited: EditedBatch,
) -> EdgeScores:
    adapter, (placement,) = runner.adapter, edited.placements
    tables = placement.edit.tables
    tracked = dict[Any, Tensor]()
    streams = dict[int, Stream]()

    def on_input(stage: Stage, x: Stream, normalize: Forward) -> Stream:
        if stage[0] == "head":
            streams[stage[1]] = x.detach()
            return x
        tracked[stage] = x.view_as(x)  # a view has the gradient of this reader alone
        return tracked[stage]

    def on_projection(layer: int, name: str, projection: ByHead) -> ByHead:
        tracked[name, layer] = projection
        return projection

    neuron_locations = [location for location in tables if location[0] == "neuron"]
    reads: Any = [(location, partial(tracked.setdefault, location)) for location in neuron_locations]
    reads.append((("embed", 0), lambda x: x.detach().requires_grad_()))
    readout = SpanReadout(adapter, scored, edited.batch, edited.spans)
    prepare = partial(intercept_node_inputs, adapter, on_input, on_projection)
    scores = execute_batch(
        runner,
        edited.batch,
        placements=[placement],
        reads=reads,
        readout=readout,
        needed_slots=readout.slots,
        gradients=True,
        prepare=prepare,
    )
    score_weights = adapter.to_tensor(weights[edited.spans[readout.members]], scores.dtype)
    gradients = dict(zip(tracked, compute_gradients(scores, score_weights, list(tracked.values())), strict=True))
    tracked.clear()

    edge_scores = EdgeScores({}, {})
    slot_regions = regions[placement.rows.cpu().numpy()]
    n_elements = _CHUNK_ELEMENTS * (1 if adapter.device.type == "cpu" else _GPU_CHUNK_MULTIPLIER)
    chunk_size = max(n_elements // (len(grid.sources) * adapter.info.d_model), 1)
    with torch.no_grad():
        for region in np.unique(slot_regions[slot_regions >= 0]).tolist():
            for chunk in adapter.to_tensor(np.flatnonzero(slot_regions == region)).split(chunk_size):
                slots, rows = placement.slots[chunk], placement.rows[chunk]
                slot_gradients = {key: _gather_rows(gradient, slots) for key, gradient in gradients.items()}
                outputs = _compute_source_outputs(
                    adapter, {location: _gather_rows(table, rows) for location, table in tables.items()}, grid
                )
                products = _compute_edge_products(
                    adapter,
                    grid,
                    outputs,
                    slot_gradients,
                    [_gather_rows(streams[layer], slots) for layer in grid.layers],
                )
                edge_scores.by_region[region] = edge_scores.by_region.get(region, 0) + products
                for location in neuron_locations:
                    effects = (
                        (slot_gradients[location] * _gather_rows(tables[location], rows)).sum(0).to(adapter.device)
                    )
                    edge_scores.by_neuron[location[1]] = edge_scores.by_neuron.get(location[1], 0) + effects
    return edge_scores


def _gather_rows(table: Tensor, rows: Int[Tensor, "slot"]) -> Tensor:
    return table[rows.to(table.device)].to(promote_to_float32(table.dtype))


def _compute_source_outputs(
    adapter: ModelAdapter, changes: dict[HookLocation, Tensor], grid: EdgeGrid
) -> Float[Tensor, "source slot d_model"]:
    embedded = changes["embed", 0]
    n_heads = adapter.info.n_heads
    outputs = embedded.new_empty(len(grid.sources), *embedded.shape)
    outputs[0] = embedded
    for layer, block in enumerate(outputs[1:].split(n_heads + 1)):
        vectors = rearrange(changes["head", layer], "slot (head d_head) -> head slot d_head", head=n_heads).to(outputs)
        torch.bmm(vectors, get_head_output_matrices(adapter, layer).to(outputs), out=block[:-1])
        block[-1] = changes["mlp_out", layer]
    return outputs


def _compute_edge_products(
    adapter: ModelAdapter,
    grid: EdgeGrid,
    outputs: Float[Tensor, "source slot d_model"],
    gradients: dict[Any, Tensor],
    streams: Sequence[Stream],
) -> Float[Tensor, "edge"]:
    def score_edges_into(target: Node, input_gradients: Float[Tensor, "target slot d_model"]) -> Tensor:
        sources = outputs[: grid.count_sources(target)].flatten(1)
        return apply_linear_uncached(sources, input_gradients.to(outputs).flatten(1)).T.flatten()

    products = []
    for layer, stream in enumerate(streams):
        products.append(score_edges_into(Node("head", layer), _backpropagate_norm(adapter, layer, stream, gradients)))
        products.append(score_edges_into(Node("mlp", layer), gradients["mlp", layer][None]))
    return torch.cat([*products, score_edges_into(Node("logits"), gradients["logits", 0][None])])


def _backpropagate_norm(
    adapter: ModelAdapter, layer: int, stream: Stream, gradients: dict[Any, Tensor]
) -> Float[Tensor, "target slot d_model"]:
    """Return the gradient at each head's three inputs, before the norm."""
    norm = Norm.from_module(get_input_norm(adapter, ("head", layer)), stream.to(adapter.dtype))
    factor = norm.compute_scale_factor(stream.to(adapter.dtype)).to(stream)
    n_heads = adapter.info.n_heads
    input_gradients = stream.new_empty(len(INPUTS), n_heads, *stream.shape)
    for output, name in zip(input_gradients, INPUTS, strict=True):
        matrices = get_input_matrices(adapter, layer, name).to(stream)
        scaled = gradients[name, layer] * factor[:, None]
        by_group = rearrange(scaled, "slot (group head) d_head -> group (head slot) d_head", group=len(matrices))
        torch.bmm(by_group, matrices.mT, out=output.view(len(matrices), -1, stream.shape[-1]))
    input_gradients = input_gradients.flatten(0, 1).mul_(norm.gain)
    # A norm cancels any change along its own input and, if it centres, along the constant vector.
    normalized = norm.centre(stream) * factor
    input_gradients.addcmul_(
        torch.einsum("tsd,sd->ts", input_gradients, normalized)[..., None], normalized, value=-1 / stream.shape[-1]
    )
    return input_gradients.sub_(norm.centring * input_gradients.mean(-1, keepdim=True))
