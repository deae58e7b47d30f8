"""Patches edges, in one pass over the good prompts.

1. Each source's output is compared with its output in the bad run, which is looked up in tables.
2. To *restore* edges, the residual stream is fixed to the bad run's, and each edge adds its source's change to
   its target's input. A node outside the circuit then has its bad output, and need not run.
3. To *corrupt* edges, the stream is computed normally, and each edge subtracts that change.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlloc.engine.edges.nodes import (
    ByHead,
    Stage,
    Stream,
    get_head_output_matrices,
    get_input_matrices,
    get_source_locations,
    intercept_node_inputs,
    scale_head_outputs,
)
from tlloc.engine.edits import Edit, Placement
from tlloc.engine.fast_paths import kernels
from tlloc.engine.linear import get_post_norm, get_weight_matrix
from tlloc.models.model_adapter import HookLocation, ModelAdapter
from tlloc.models.model_patcher import ModelPatcher
from tlloc.units.edge import INPUTS, Edge, Node


def get_table_locations(adapter: ModelAdapter) -> list[HookLocation]:
    return [*get_source_locations(adapter), *(("attn_out", layer) for layer in range(adapter.info.n_layers))]


@dataclass(frozen=True)
class _StageInputs:
    """The edges into one stage: `edges[i]` leads from `sources[columns[i]]` to `targets[rows[i]]`."""

    sources: list[Node]
    targets: list[Node]
    edges: Int[Tensor, "edge"]
    rows: Int[Tensor, "edge"]
    columns: Int[Tensor, "edge"]
    matrices: Float[Tensor, "target d_model d_head"] | None


class EdgeIndex:
    """The index tensors of `edges` for a pass, excluding the edges that cannot carry a change."""

    def __init__(self, adapter: ModelAdapter, edges: Sequence[Edge], corrupt: bool) -> None:
        self.corrupt = corrupt
        by_stage = defaultdict(list)
        for index in range(len(edges)) if corrupt else find_connected_edges(adapter, edges):
            by_stage[_get_stage(edges[index].target)].append(index)
        self.inputs = {
            stage: self._build_inputs(adapter, stage, edges, edge_indices) for stage, edge_indices in by_stage.items()
        }
        self.sources = {node for inputs in self.inputs.values() for node in inputs.sources}
        self.heads: dict[int, tuple[list[int], Tensor]] = {}
        for layer in {node.layer for node in self.sources if node.kind == "head"}:
            heads = sorted(node.head for node in self.sources if _get_stage(node) == ("head", layer))
            self.heads[layer] = heads, get_head_output_matrices(adapter, layer)[heads]

    @staticmethod
    def _build_inputs(
        adapter: ModelAdapter, stage: Stage, edges: Sequence[Edge], edge_indices: list[int]
    ) -> _StageInputs:
        sources = {node: i for i, node in enumerate(dict.fromkeys(edges[i].source for i in edge_indices))}
        sorted_targets = sorted({edges[i].target for i in edge_indices}, key=lambda node: (node.input, node.head))
        targets = {node: i for i, node in enumerate(sorted_targets)}
        matrices = None
        if stage[0] == "head":
            groups = {name: get_input_matrices(adapter, stage[1], name) for name in INPUTS}
            n_heads = adapter.info.n_heads
            matrices = torch.stack([groups[t.input][t.head * len(groups[t.input]) // n_heads] for t in targets])
        indices = np.array([(i, targets[edges[i].target], sources[edges[i].source]) for i in edge_indices]).T
        edge_ids, rows, columns = adapter.to_tensor(indices)
        return _StageInputs(list(sources), sorted_targets, edge_ids, rows, columns, matrices)


@dataclass(frozen=True, kw_only=True)
class EdgeEdit(Edit):
    """A step's entry of `rows` is twice its row in the bad run's `tables`, plus 1 if the edges act there.

    Attributes:
        weights: The fraction of its source's change that each edge carries.
    """

    edge_index: EdgeIndex
    weights: Float[Tensor, "edge"]
    bases: Sequence = field(default=())

    shares_batches: ClassVar[bool] = False

    @property
    def last_clean_layer(self) -> int:
        return -1

    @staticmethod
    def install(adapter: ModelAdapter, placements: Sequence[Placement], patcher: ModelPatcher) -> None:
        _EdgePass(adapter, *placements).install(patcher)


class _EdgePass:
    def __init__(self, adapter: ModelAdapter, placement: Placement) -> None:
        edit = placement.edit
        assert isinstance(edit, EdgeEdit)
        self._adapter = adapter
        self._edit = edit
        self._edge_index = edit.edge_index
        self._covers_all_slots = placement.covers_all_slots
        self._slots = placement.slots
        self._rows = placement.rows // 2
        self._signs = (placement.rows % 2)[:, None] * (-1 if edit.edge_index.corrupt else 1)
        self._changes: dict[Node, Stream] = {}
        self._projected: dict[int, Float[Tensor, "target slot d_head"]] = {}

    def install(self, patcher: ModelPatcher) -> None:
        adapter = self._adapter
        intercept_node_inputs(adapter, self._on_input, self._on_projection, patcher)
        for location in get_table_locations(adapter):
            adapter.add_hook(*location, partial(self._on_output, location), patcher)
        if self._covers_all_slots and adapter.allows_fast_paths and not self._edge_index.corrupt:
            for projection in self._iter_unused_projections():
                patcher.override_attribute(
                    projection, "forward", kernels.make_zero_forward(get_weight_matrix(projection).shape[1])
                )

    def _iter_unused_projections(self) -> Iterable[torch.nn.Module]:
        for layer in range(self._adapter.info.n_layers):
            is_used = {kind: (kind, layer) in self._edge_index.inputs for kind in ("head", "mlp")}
            yield from self._adapter.get_projections(layer, "attn", "o" if is_used["head"] else "q k v o")
            yield from self._adapter.get_projections(layer, "mlp", "" if is_used["mlp"] else "gate in out")

    def _on_output(self, location: HookLocation, activations: Float[Tensor, "row column feature"]) -> Tensor | None:
        (site, layer) = location
        flat = activations.flatten(0, 1)
        if site == "head" and layer not in self._edge_index.heads:
            return None
        slots = self._slots.to(flat.device)
        bad = self._edit.tables[location][self._rows.to(flat.device)]
        if site == "head":
            heads, matrices = self._edge_index.heads[layer]
            good_vectors = scale_head_outputs(self._adapter, layer, flat[slots])
            change = good_vectors - scale_head_outputs(self._adapter, layer, bad)
            outputs = (change[:, heads].transpose(0, 1) @ matrices).to(self._adapter.device)
            self._changes.update(zip((Node("head", layer, head) for head in heads), outputs, strict=True))
            return None
        if (node := {"embed": Node("embed"), "mlp_out": Node("mlp", layer)}.get(site)) in self._edge_index.sources:
            self._changes[node] = (flat[slots] - bad).to(self._adapter.device)
        # Detached, since nothing that the edges carry depends on what is written here.
        return None if self._edge_index.corrupt else flat.detach().index_copy(0, slots, bad)

    def _on_input(self, stage: Stage, x: Stream, normalize: kernels.Forward) -> Stream:
        if (inputs := self._edge_index.inputs.get(stage)) is None or (
            stage[0] == "head" and stage[1] in self._projected
        ):
            return x
        changes = torch.stack([self._changes[node] for node in inputs.sources])
        slots = self._slots.to(x.device)
        weights = changes.new_zeros(len(inputs.targets), len(inputs.sources))
        weights = weights.index_put((inputs.rows, inputs.columns), self._edit.weights[inputs.edges].to(weights))
        added = ((weights @ changes.flatten(1)).view(-1, *changes.shape[1:]) * self._signs).to(x.device)
        if inputs.matrices is None:
            return x.index_add(0, slots, added[0])
        original = x[slots][None]
        self._projected[stage[1]] = (normalize(original + added) - normalize(original)) @ inputs.matrices
        return x

    def _on_projection(self, layer: int, name: str, projection: ByHead) -> ByHead:
        targets = self._edge_index.inputs["head", layer].targets if layer in self._projected else []
        if not (target_indices := [index for index, node in enumerate(targets) if node.input == name]):
            return projection
        heads = self._adapter.to_tensor(np.array([targets[index].head for index in target_indices]))
        indices = self._slots.to(projection.device), heads[:, None].to(projection.device)
        return projection.index_put(
            indices, self._projected[layer][target_indices[0] : target_indices[-1] + 1], accumulate=True
        )


def _get_stage(node: Node) -> Stage:
    return node.kind, node.layer


def find_connected_edges(adapter: ModelAdapter, edges: Sequence[Edge]) -> list[int]:
    """Return the indices of the `edges` that lie on some path from the embedding to the logits."""

    def merge_node(node: Node) -> Node:
        """Merge a node's inputs and, with a norm after attention, a layer's heads, which that norm couples."""
        return replace(node, input="", head=0 if is_coupled else node.head)

    is_coupled = get_post_norm(adapter, "head", 0) is not None
    endpoints = [(merge_node(edge.source), merge_node(edge.target)) for edge in edges]
    reached, reaching = {Node("embed")}, {Node("logits")}
    for source, target in (ordered := sorted(endpoints, key=lambda pair: pair[1].depth)):
        reached |= {target} if source in reached else set()
    for source, target in reversed(ordered):
        reaching |= {source} if target in reaching else set()
    return [index for index, (source, target) in enumerate(endpoints) if source in reached and target in reaching]
