"""Edits to activations. Ablating, steering and patching all have one form: scale, then add other values."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from tlloc.engine.bases import Basis, CoordinateBasis, LocationActivations, Values
from tlloc.models.model_adapter import HookLocation, ModelAdapter
from tlloc.models.model_patcher import ModelPatcher

UNTOUCHED = -1

# For each step of some `ScoredSpans`, a row of the edit's tables (0 if it has none), or UNTOUCHED.
Rows = Int[np.ndarray, "step"]


@dataclass(frozen=True)
class Edit:
    """The values of each basis become `scale` times themselves, plus a constant or their values in another run.

    Attributes:
        constants: One for each basis. If None, the other run's activations are in `tables`.
        rows: Which tokens are edited, and the row of the tables that each takes. None for all from `start` on.
        strength: The fraction of the change that is applied.
    """

    bases: Sequence[Basis]
    constants: Sequence[Float[Tensor, "#value"]] | None = None
    tables: Mapping[HookLocation, Float[Tensor, "row feature"]] = field(default_factory=dict)
    scale: float = 0.0
    rows: Rows | None = None
    start: int = 0
    strength: float = 1.0

    shares_batches: ClassVar[bool] = True

    @property
    def last_clean_layer(self) -> int:
        """The last block that this edit does not affect; -1 if there is none."""
        return min(layer if site == "resid" else layer - 1 for site, layer in (basis.location for basis in self.bases))

    def select_basis(self, basis_index: int) -> Edit:
        """Return this edit restricted to `bases[basis_index]`."""
        selection = slice(basis_index, basis_index + 1)
        return replace(self, bases=self.bases[selection], constants=self.constants and self.constants[selection])

    def get_added_values(self, basis_index: int, rows: Int[Tensor, "slot"]) -> Values:
        basis = self.bases[basis_index]
        if self.constants is None:
            return basis.read(self.tables[basis.location], rows)
        return self.constants[basis_index].expand(len(rows), -1)

    def apply_to_basis(self, basis_index: int, activations: LocationActivations, placement: Placement) -> None:
        """Apply the edit of `bases[basis_index]` to `activations`, in place."""
        basis = self.bases[basis_index]
        values = self.get_added_values(basis_index, placement.rows).to(activations)
        if self.scale or self.strength != 1:
            current_values = basis.read(activations, placement.slots)
            values = self.strength * values + (1 - self.strength + self.strength * self.scale) * current_values
        basis.write(activations, placement.slots, values)

    def make_placements(
        self,
        adapter: ModelAdapter,
        slots: Int[np.ndarray, "slot"],
        rows: Int[np.ndarray, "slot"],
        covers_all_slots: bool,
    ) -> list[Placement]:
        """Position this edit at `slots` of a batch, whose tokens have these entries of `self.rows`."""
        return [Placement(self, adapter.to_tensor(slots), adapter.to_tensor(rows), covers_all_slots)]

    @staticmethod
    def install(adapter: ModelAdapter, placements: Sequence[Placement], patcher: ModelPatcher) -> None:
        """Register one hook per location, which applies all of the `placements` at that location."""
        by_location = defaultdict(list)
        for placement in placements:
            for basis_index, basis in enumerate(placement.edit.bases):
                by_location[basis.location].append((basis_index, placement))
        for location, location_parts in by_location.items():
            adapter.add_hook(*location, partial(apply_edits, location_parts), patcher)


@dataclass(frozen=True, kw_only=True)
class _CombinedEdit(Edit):
    """Several edits in one pass, each at its own tokens. An entry of `rows` is a column of `part_rows`."""

    parts: Sequence[Edit]
    part_rows: Int[np.ndarray, "part combination"]

    def make_placements(
        self,
        adapter: ModelAdapter,
        slots: Int[np.ndarray, "slot"],
        rows: Int[np.ndarray, "slot"],
        covers_all_slots: bool,
    ) -> list[Placement]:
        return [
            *part.make_placements(adapter, slots[is_edited], part_rows[is_edited], False)
            for part, part_rows in zip(self.parts, self.part_rows[:, rows], strict=True)
            if (is_edited := part_rows != UNTOUCHED).any()
        ]


def make_scaling_edit(adapter: ModelAdapter, location: HookLocation, scale: float, rows: Rows | None = None) -> Edit:
    """Make the edit that multiplies all activations at `location` by `scale`."""
    return Edit([CoordinateBasis(location, 1)], [adapter.to_tensor(np.zeros(1), adapter.dtype)], scale=scale, rows=rows)


def combine_edits(parts: Sequence[Edit]) -> Edit:
    """Return the edit that makes all of `parts`, which have `rows`."""
    if len(parts) == 1:
        return parts[0]
    part_rows, rows = np.unique(np.array([part.rows for part in parts]), axis=1, return_inverse=True)
    rows = np.where((part_rows == UNTOUCHED).all(axis=0)[rows], UNTOUCHED, rows).ravel()
    return _CombinedEdit([*part.bases for part in parts], rows=rows, parts=parts, part_rows=part_rows)


@dataclass(frozen=True)
class Placement:
    """The slots of a batch at which `edit` applies, and the row of its tables for each slot.

    Attributes:
        covers_all_slots: Whether `slots` are all the tokens that the batch computes.
    """

    edit: Edit
    slots: Int[Tensor, "slot"]
    rows: Int[Tensor, "slot"]
    covers_all_slots: bool = False


def apply_edits(
    parts: Iterable[tuple[int, Placement]], activations: Float[Tensor, "row column feature"]
) -> Float[Tensor, "row column feature"]:
    """Return an edited copy of `activations`. Each of `parts` is a basis index and a placement."""
    flat = activations.flatten(0, 1).clone()  # another hook may have cached the original
    for basis_index, placement in parts:
        placement.edit.apply_to_basis(basis_index, flat, placement)
    return flat.view(activations.shape)
