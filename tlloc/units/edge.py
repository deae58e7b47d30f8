"""An edge of a model's computational graph, and its name."""

import math
import re
from dataclasses import dataclass, field
from typing import ClassVar

from tlloc.core.errors import InputError
from tlloc.core.storage import storable
from tlloc.units.sites import EDGE

INPUTS = ("q", "k", "v")
ARROW = re.compile(r"\s*(?:->|→)\s*")
_NODE = re.compile(r"(embed|logits)|l([0-9]+)\.(?:mlp|h([0-9]+)(?:\.([qkv]))?)")


@storable
@dataclass(frozen=True, repr=False)
class Node:
    """The "embed", a "head", an "mlp" or the "logits". A head that is a target has an `input`: "q", "k" or "v".

    Attributes:
        neurons: Of an MLP in a ranked edge, those with the largest estimated effect.
    """

    kind: str
    layer: int = 0
    head: int = 0
    input: str = ""
    neurons: tuple[int, ...] = field(default=(), compare=False)

    @classmethod
    def parse(cls, name: str | Node) -> Node:
        if isinstance(name, Node):
            return name
        if not (match := _NODE.fullmatch(str(name).strip().lower())):
            raise InputError(f"{name!r} is not a node. Write it like embed, L7.H4, L7.H4.q, L9.MLP or logits.")
        terminal, layer, head, input_name = match.groups()
        return (
            cls(terminal) if terminal else cls("head" if head else "mlp", int(layer), int(head or 0), input_name or "")
        )

    @property
    def depth(self) -> float:
        """The node's index in the order of computation."""
        return {"embed": -1, "head": 2 * self.layer, "mlp": 2 * self.layer + 1, "logits": math.inf}[self.kind]

    def __repr__(self) -> str:
        if self.kind == "head":
            return f"L{self.layer}.H{self.head}" + f".{self.input}" * bool(self.input)
        return f"L{self.layer}.MLP" if self.kind == "mlp" else self.kind


@storable
@dataclass(frozen=True, repr=False)
class Edge:
    """What one node's output adds to a later node's input.

    Attributes:
        score: If it comes from a ranking, its estimated effect on the metric.
        region: If it comes from a ranking, the region in which most of that effect arises.
    """

    source: Node
    target: Node
    score: float | None = field(default=None, compare=False)
    region: str = field(default="", compare=False)

    site: ClassVar[str] = EDGE

    def __post_init__(self) -> None:
        if self.source.depth >= self.target.depth:
            raise InputError(f"The edge {self} runs backwards: its source must be computed before its target.")
        if self.source.input or (self.target.kind == "head" and not self.target.input):
            raise InputError(
                f"The edge {self} must lead from a whole head, and into a head's q, k or v, as L7.H4->L9.H9.q does."
            )

    @classmethod
    def parse(cls, name: str | tuple[str, str]) -> Edge:
        """Parse "L7.H4->logits" or ("L7.H4", "logits")."""
        endpoints = ARROW.split(name) if isinstance(name, str) else name
        if len(endpoints) != 2:
            raise InputError(f"{name!r} is not an edge. Give one source and one target, as in 'L7.H4->logits'.")
        return cls(Node.parse(endpoints[0]), Node.parse(endpoints[1]))

    def __repr__(self) -> str:
        return f"{self.source}->{self.target}"
