"""The kinds of unit. A basis reads some units' values from the activations at one location, and writes them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional as F

from tlloc.engine.autoencoders import Transform, get_decoder_rows, make_decoder_scale, make_sae_encoder
from tlloc.models.model_adapter import HookLocation, ModelAdapter
from tlloc.models.numerics import promote_to_float32
from tlloc.units.grid import Grid
from tlloc.units.sets import Units
from tlloc.units.sites import FEATURE

LocationActivations = Float[Tensor, "slot feature"]
Values = Float[Tensor, "slot value"]
Slots = Int[Tensor, "slot"]

_SLOTS_PER_ENCODE = 512


@dataclass(frozen=True, eq=False)
class Basis(ABC):
    """Reads and writes a set of units at `location`. Most units have one value each; a head has a vector."""

    location: HookLocation

    @abstractmethod
    def read(self, activations: LocationActivations, slots: Slots) -> Values: ...

    @abstractmethod
    def write(self, activations: LocationActivations, slots: Slots, values: Values) -> None:
        """Set the units to `values` at `slots`, in place. The rest of `activations` is unchanged."""

    @abstractmethod
    def project_gradient(self, gradient: LocationActivations, activations: LocationActivations, slots: Slots) -> Values:
        """Return the gradient with respect to the `values` of `write`, given that of `activations` at `slots`."""

    @abstractmethod
    def select(self, site_values: Float[Tensor, "all_values"]) -> Float[Tensor, "value"]:
        """Select these units' values from `site_values`, a vector over the whole site, such as its means."""

    def compute_magnitudes(self, values: Values) -> Float[Tensor, "slot unit"]:
        """Reduce `values` to one activation per unit."""
        return values

    def sum_per_unit(self, values: Values) -> Float[Tensor, "slot unit"]:
        """Sum a per-value quantity, such as an effect, over each unit's values."""
        return values


@dataclass(frozen=True, eq=False)
class CoordinateBasis(Basis):
    """Neurons, coordinates of a vector, or heads, which are `size` coordinates each. `indices=None` selects all."""

    size: int
    indices: Int[Tensor, "value"] | None = None

    def read(self, activations: LocationActivations, slots: Slots) -> Values:
        return activations[self._build_index(slots, activations)]

    def write(self, activations: LocationActivations, slots: Slots, values: Values) -> None:
        activations[self._build_index(slots, activations)] = values

    def project_gradient(self, gradient: LocationActivations, activations: LocationActivations, slots: Slots) -> Values:
        return self.select(gradient)

    def select(self, site_values: Tensor) -> Tensor:
        return site_values if self.indices is None else site_values[..., self.indices.to(site_values.device)]

    def compute_magnitudes(self, values: Values) -> Float[Tensor, "slot unit"]:
        return values.unflatten(1, (-1, self.size)).norm(dim=-1) if self.location[0] == "head" else values

    def sum_per_unit(self, values: Values) -> Float[Tensor, "slot unit"]:
        return values.unflatten(1, (-1, self.size)).sum(dim=-1) if self.size > 1 else values

    def _build_index(self, slots: Slots, activations: LocationActivations) -> tuple[Tensor, ...]:
        slots = slots.to(activations.device)
        return (slots,) if self.indices is None else (slots[:, None], self.indices.to(activations.device))


@dataclass(frozen=True, eq=False)
class DictionaryBasis(Basis):
    """Units that each add their value times a vector. A write preserves the reconstruction error."""

    vectors: Float[Tensor, "value feature"]

    def write(self, activations: LocationActivations, slots: Slots, values: Values) -> None:
        delta = (values - self.read(activations, slots)).to(self.vectors) @ self.vectors
        activations.index_add_(0, slots.to(activations.device), delta.to(activations))

    def project_gradient(self, gradient: LocationActivations, activations: LocationActivations, slots: Slots) -> Values:
        return (gradient.to(self.vectors) @ self.vectors.T).to(gradient.device)


@dataclass(frozen=True, eq=False)
class SubspaceBasis(DictionaryBasis):
    """Directions. `dual` reads their coefficients; for orthonormal ones it is their transpose."""

    dual: Float[Tensor, "feature value"]

    def read(self, activations: LocationActivations, slots: Slots) -> Values:
        return self.select(activations[slots.to(activations.device)])

    def select(self, site_values: Tensor) -> Tensor:
        return (site_values.to(self.dual) @ self.dual).to(site_values)


@dataclass(frozen=True, eq=False)
class SparseFeatureBasis(DictionaryBasis):
    """Features of an SAE. They are computed from the activations when needed, and are never stored.

    Attributes:
        scale: For an SAE that normalizes its input, returns each token's factor on the `vectors`.
        padding: The number of zeros that follow the features, to fill a row of the grid.
    """

    encode: Transform
    indices: Int[Tensor, "value"] | None
    scale: Transform | None = None
    padding: int = 0

    def read(self, activations: LocationActivations, slots: Slots) -> Values:
        chunks = activations.detach()[slots.to(activations.device)].split(_SLOTS_PER_ENCODE)
        return self._pad(torch.cat([self.select(self.encode(chunk)) for chunk in chunks]).to(activations))

    def write(self, activations: LocationActivations, slots: Slots, values: Values) -> None:
        slots = slots.to(activations.device)
        delta = (values - self.read(activations, slots))[:, : len(self.vectors)].to(self.vectors) @ self.vectors
        delta = delta.to(activations.device)
        if self.scale:
            delta = delta * self.scale(activations[slots])
        activations.index_add_(0, slots, delta.to(activations))

    def project_gradient(self, gradient: LocationActivations, activations: LocationActivations, slots: Slots) -> Values:
        if self.scale:
            gradient = gradient * self.scale(activations[slots.to(activations.device)]).to(gradient.device)
        return self._pad(super().project_gradient(gradient, activations, slots))

    def _pad(self, values: Values) -> Values:
        return F.pad(values, (0, self.padding)) if self.padding else values

    def select(self, site_values: Tensor) -> Tensor:
        return site_values if self.indices is None else site_values[..., self.indices.to(site_values.device)]


@dataclass(frozen=True, eq=False)
class RedirectedBasis(Basis):
    """A control that moves the activations along the unit vector `direction`, by the norm of `steered`'s change."""

    steered: Basis
    direction: Float[Tensor, "feature"]

    def read(self, activations: LocationActivations, slots: Slots) -> Values:
        return self.steered.read(activations, slots)

    def write(self, activations: LocationActivations, slots: Slots, values: Values) -> None:
        slots = slots.to(activations.device)
        original = activations[slots]
        self.steered.write(edited := original.clone(), torch.arange(len(slots), device=slots.device), values)
        activations[slots] = original + (edited - original).norm(dim=1, keepdim=True) * self.direction.to(original)

    def project_gradient(self, gradient: LocationActivations, activations: LocationActivations, slots: Slots) -> Values:
        raise NotImplementedError("A control is never differentiated.")

    def select(self, site_values: Tensor) -> Tensor:
        return self.steered.select(site_values)


def make_basis(
    adapter: ModelAdapter, site: str, layer: int, indices: Sequence[int] | np.ndarray | None = None
) -> Basis:
    """Make the basis of the units with these indices, in their order; by default, of all units."""
    if site == FEATURE:
        sae = adapter.info.get_autoencoder(layer)
        # A mask over the grid may select the padding of a narrower SAE.
        feature_indices = (
            None if indices is None else torch.tensor([i for i in indices if i < sae.width], dtype=torch.long)
        )
        rows, scale = get_decoder_rows(sae, feature_indices), make_decoder_scale(adapter, sae)
        padding = adapter.info.get_site_width(FEATURE) - sae.width if indices is None else 0
        return SparseFeatureBasis(sae.location, rows, make_sae_encoder(adapter, sae), feature_indices, scale, padding)
    size = adapter.get_unit_width(site, layer)
    if indices is None:
        return CoordinateBasis((site, layer), size)
    return CoordinateBasis(
        (site, layer), size, adapter.to_tensor((np.array(indices)[:, None] * size + np.arange(size)).ravel())
    )


def make_grid_bases(adapter: ModelAdapter, grid: Grid) -> dict[tuple[str, int], Basis]:
    """Make a basis for each site and layer of `grid`, in the model's execution order."""
    return {(site, layer): make_basis(adapter, site, layer) for site, layer in grid.site_layers}


def group_units_by_basis(adapter: ModelAdapter, units: Units) -> list[tuple[list[Any], Basis]]:
    """Return `units` in groups that one basis serves, by layer.

    Two SAEs can share an activation, and then the later one must encode what the earlier one's edit leaves.
    """
    kind = units.kind
    groups = defaultdict(list)
    for unit in units:
        groups[kind.get_location(unit)].append(unit)

    def make_group_basis(location: HookLocation, group: list[Any]) -> Basis:
        if vectors := [matrix for unit in group if (matrix := kind.get_vectors(unit)) is not None]:
            for unit in group:
                unit.check_width(adapter.info, adapter.get_feature_count(*location))
            return make_subspace_basis(adapter, location, np.vstack(vectors))
        return make_basis(adapter, *location, [unit.index for unit in group])

    return [(group, make_group_basis(location, group)) for location, group in sorted(groups.items())]


def make_subspace_basis(
    adapter: ModelAdapter, location: HookLocation, vectors: Float[np.ndarray, "value feature"]
) -> SubspaceBasis:
    dtype = promote_to_float32(adapter.dtype)
    return SubspaceBasis(
        location, adapter.to_tensor(vectors.copy(), dtype), adapter.to_tensor(np.linalg.pinv(vectors), dtype)
    )
