"""All edges of a model, laid out as an array."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Int
lazy import pandas as pd

from tlloc.core.storage import storable
from tlloc.units.edge import INPUTS, Edge, Node
from tlloc.units.grid import Grid


@dataclass(frozen=True)
class EdgeGrid(Grid):
    """A single row of edges, grouped by target. Nodes are in computation order, so a target's sources are a prefix."""

    @cached_property
    def sources(self) -> list[Node]:
        heads = range(self.model.n_heads)
        blocks = ([*(Node("head", layer, h) for h in heads), Node("mlp", layer)] for layer in self.layers)
        return [Node("embed"), *(node for block in blocks for node in block)]

    @cached_property
    def targets(self) -> list[Node]:
        inputs = [(head, name) for name in INPUTS for head in range(self.model.n_heads)]
        blocks = (
            [*(Node("head", layer, *head_input) for head_input in inputs), Node("mlp", layer)] for layer in self.layers
        )
        return [*(node for block in blocks for node in block), Node("logits")]

    @cached_property
    def starts(self) -> Int[np.ndarray, "target_and_end"]:
        """The index of each target's first edge."""
        return np.cumsum([0, *map(self.count_sources, self.targets)])

    @property
    def shape(self) -> tuple[int, int]:
        return 1, int(self.starts[-1])

    def count_sources(self, target: Node) -> int:
        if target.kind == "logits":
            return len(self.sources)
        sees_own_heads = target.kind == "mlp" and not self.model.parallel
        return 1 + target.layer * (self.model.n_heads + 1) + sees_own_heads * self.model.n_heads

    def get_units_at(self, flat_indices: Int[np.ndarray, "unit"]) -> list[Any]:
        endpoints = zip(*(indices.tolist() for indices in self._get_endpoints(flat_indices)), strict=True)
        return [Edge(self.sources[source], self.targets[target]) for source, target in endpoints]

    def describe_units(self, flat_indices: Int[np.ndarray, "unit"]) -> pd.DataFrame:
        names = (np.array(list(map(str, nodes)), dtype=object) for nodes in (self.sources, self.targets))
        sources, targets = (
            node_names[indices] for node_names, indices in zip(names, self._get_endpoints(flat_indices), strict=True)
        )
        return pd.DataFrame({"unit": sources + "->" + targets, "source": sources, "target": targets})

    def get_flat_index(self, unit: Any) -> int:
        sources, targets = self._node_indices
        return int(self.starts[targets[unit.target]]) + sources[unit.source]

    @cached_property
    def _node_indices(self) -> list[dict[Node, int]]:
        return [{node: index for index, node in enumerate(nodes)} for nodes in (self.sources, self.targets)]

    def _get_endpoints(
        self, flat_indices: Int[np.ndarray, "unit"]
    ) -> tuple[Int[np.ndarray, "unit"], Int[np.ndarray, "unit"]]:
        targets = np.searchsorted(self.starts, flat_indices, side="right") - 1
        return flat_indices - self.starts[targets], np.asarray(targets)


@storable
@dataclass(frozen=True, eq=False)
class EdgeNotes:
    """For a ranking of edges: each edge's main region, as an index of `names`, and each MLP's main neurons."""

    names: tuple[str, ...]
    regions: Int[np.ndarray, "edge"]
    neurons: tuple[tuple[int, ...], ...]

    def annotate_edge(self, edge: Edge, flat_index: int, score: float) -> Edge:
        source, target = (
            replace(node, neurons=self.neurons[node.layer]) if node.kind == "mlp" else node
            for node in (edge.source, edge.target)
        )
        return Edge(source, target, score, self.names[self.regions[flat_index]])
