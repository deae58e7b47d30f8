"""The kinds of unit. Whatever depends on the kind of a set or a ranking is a member of its `UnitKind`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, override

import numpy as np
from jaxtyping import Float
lazy import pandas as pd

from tlloc.core.errors import InputError
from tlloc.stimuli.positions import LAST_TOKEN_SUFFIX, Position
from tlloc.units.direction import Direction
from tlloc.units.edge import Edge
from tlloc.units.edge_grid import EdgeGrid
from tlloc.units.grid import Grid
from tlloc.units.model_info import ModelInfo
from tlloc.units.sites import DIRECTION, EDGE, FEATURE, INDEXED_SITES, SITES
from tlloc.units.unit import Unit

Member = Unit | Edge | Direction


class UnitKind[M: Member](ABC):
    """The behaviour of one kind of unit, whose members are of type `M`. A set holds a single kind.

    Attributes:
        noun: What displays call a member.
        sites: The values of `site` that members have.
        display_package: The package whose `views` and `plots` show a set.
        has_activations: Whether members have values at a hook point, to read and to ablate. If not, they can only be
            patched, a ranking of them has no map, and it is ordered by absolute value.
        has_unit_controls: Whether other members of the same layers make a fair control. If not, a control is a change
            of the same norm in a random direction.
    """

    noun: ClassVar[str]
    sites: ClassVar[tuple[str, ...]]
    display_package: ClassVar[str] = "units"
    has_activations: ClassVar[bool] = True
    has_unit_controls: ClassVar[bool] = False

    @abstractmethod
    def check_in_model(self, member: M, model: ModelInfo) -> None:
        """Raise an error unless `model` has `member`."""

    @abstractmethod
    def make_grid(self, model: ModelInfo, sites: tuple[str, ...]) -> Grid | None:
        """Lay out all members that `model` has at `sites`. None if they cannot be listed."""

    @abstractmethod
    def to_frame(self, members: Sequence[M]) -> pd.DataFrame: ...

    def get_location(self, member: M) -> tuple[str, int]:
        """Return the site and the layer from whose values those of `member` are read."""
        raise InputError(f"{member} has no activation. To cut it, use CachedRun.patch(edges, direction='corrupt').")

    def get_vectors(self, member: M) -> Float[np.ndarray, "value feature"] | None:
        """Return the vectors along which `member` is read, unless it is a coordinate of its site."""
        return None

    def get_default_position(self, member: M) -> Position | None:
        """Return where `member` is edited if no `positions` are given; None for everywhere."""
        return None


class CoordinateKind(UnitKind[Unit]):
    """Neurons, heads and coordinates of the residual stream or of a sublayer's output."""

    noun = "unit"
    sites: ClassVar[tuple[str, ...]] = tuple(SITES)
    has_unit_controls: ClassVar[bool] = True

    @override
    def check_in_model(self, member: Unit, model: ModelInfo) -> None:
        description = INDEXED_SITES[member.site].description
        if not model.layer_sizes or member.layer >= model.n_layers:
            if member.layer >= model.n_layers or member.index >= model.get_site_width(member.site):
                raise InputError(
                    f"{model} has no unit {member}: it has {model.n_layers} layers of "
                    f"{model.get_site_width(member.site)} {description}, both counted from 0. Choose a unit in that "
                    "range."
                )
        elif not (width := model.get_site_width(member.site, member.layer)):
            layers = ", ".join(map(str, model.get_layers(member.site)))
            raise InputError(
                f"{model} has no unit {member}: layer {member.layer} has no {description}. The layers that do are "
                f"{layers}."
            )
        elif member.index >= width:
            raise InputError(
                f"{model} has no unit {member}: layer {member.layer} has {width} {description}, counted from 0."
            )

    @override
    def make_grid(self, model: ModelInfo, sites: tuple[str, ...]) -> Grid:
        return Grid(model, sites)

    @override
    def to_frame(self, members: Sequence[Unit]) -> pd.DataFrame:
        rows = [(str(unit), unit.site, unit.layer, unit.index) for unit in members]
        frame = pd.DataFrame(rows, columns=["unit", "site", "layer", "index"])
        positions = [unit.position for unit in members]
        return frame if set(positions) <= {None} else frame.assign(position=pd.Series(positions, dtype=object))

    @override
    def get_location(self, member: Unit) -> tuple[str, int]:
        return member.site, member.layer


class FeatureKind(CoordinateKind):
    """Features of sparse autoencoders. Most are silent, so removing random ones would test nothing."""

    noun = "feature"
    sites = (FEATURE,)
    has_unit_controls = False

    @override
    def check_in_model(self, member: Unit, model: ModelInfo) -> None:
        if member.index >= (sae := model.get_autoencoder(member.layer)).width:
            raise InputError(
                f"{model} has no unit {member}: {sae.name} has {sae.width} features, counted from 0. Choose a unit in "
                "that range."
            )


class DirectionKind(UnitKind[Direction]):
    """Directions and subspaces."""

    noun = "direction"
    sites = (DIRECTION,)

    @override
    def check_in_model(self, member: Direction, model: ModelInfo) -> None:
        member.check_model(model)

    @override
    def make_grid(self, model: ModelInfo, sites: tuple[str, ...]) -> None:
        return None

    @override
    def to_frame(self, members: Sequence[Direction]) -> pd.DataFrame:
        rows = [(str(direction), direction.site, direction.layer, None) for direction in members]
        return pd.DataFrame(rows, columns=["unit", "site", "layer", "index"])

    @override
    def get_location(self, member: Direction) -> tuple[str, int]:
        return member.space, member.layer

    @override
    def get_vectors(self, member: Direction) -> Float[np.ndarray, "value feature"]:
        return member.vectors

    @override
    def get_default_position(self, member: Direction) -> Position | None:
        return member.region + LAST_TOKEN_SUFFIX if member.region else None


class EdgeKind(UnitKind[Edge]):
    """Edges between heads and MLPs. A set of them is a circuit."""

    noun = "edge"
    sites = (EDGE,)
    display_package = "circuits"
    has_activations = False

    @override
    def check_in_model(self, member: Edge, model: ModelInfo) -> None:
        source, target = member.source, member.target
        if max(source.layer, target.layer) >= model.n_layers or max(source.head, target.head) >= model.n_heads:
            raise InputError(
                f"{model} has no edge {member}: it has {model.n_layers} layers of {model.n_heads} heads, counted "
                "from 0."
            )
        if model.parallel and source.kind == "head" and target.depth == source.depth + 1:
            raise InputError(
                f"{model} has no edge {member}: its MLPs run beside their own block's heads, not after them."
            )

    @override
    def make_grid(self, model: ModelInfo, sites: tuple[str, ...]) -> EdgeGrid:
        return EdgeGrid(model, sites)

    @override
    def to_frame(self, members: Sequence[Edge]) -> pd.DataFrame:
        rows = [(str(edge), str(edge.source), str(edge.target), edge.score, edge.region) for edge in members]
        return pd.DataFrame(rows, columns=["unit", "source", "target", "score", "region"])


KINDS: tuple[UnitKind, ...] = (CoordinateKind(), FeatureKind(), EdgeKind(), DirectionKind())
KIND_BY_SITE = {site: kind for kind in KINDS for site in kind.sites}


def get_kind(sites: Iterable[str]) -> UnitKind:
    """Return the kind of the units at `sites`; without any, that of coordinates."""
    return next((KIND_BY_SITE[site] for site in sites), KINDS[0])


def make_grid(model: ModelInfo, sites: Sequence[str]) -> Grid:
    grid = get_kind(sites).make_grid(model, tuple(sites))
    assert grid is not None
    return grid
