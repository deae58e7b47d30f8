"""The result of activation patching."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
lazy import pandas as pd
lazy import xarray as xr

from tlloc.core.errors import InputError, NotApplicableError
from tlloc.core.storage import storable
from tlloc.scoring.metrics import FUNCTION, KL
from tlloc.scoring.scores import Scores
from tlloc.stats.intervals import compute_proportion_interval, compute_ratio_interval
from tlloc.stimuli.positions import LAST_TOKEN_SUFFIX, Positions
from tlloc.units.grid import Grid
from tlloc.units.position_grid import PositionGrid
from tlloc.units.provenance import Measurement
from tlloc.units.selection import Selection
from tlloc.units.sets import Units

PATCHED_SIDE_BY_DIRECTION = {"restore": 1, "corrupt": 0}  # the bad run, and the good one
RANDOM, WHOLE, ARBITRARY = "random direction", "whole vector", "arbitrary answers"


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Patching(Measurement):
    """The effect of patching one set of `units`, or each part of a `site` in turn.

    Attributes:
        columns: The token positions or the regions that were patched one at a time, if any.
        tokens: For each position, the first pair's token or, if its texts differ there, "good / bad". "…" follows
            if other pairs have other tokens.
        changes: How each pair's patched score moved. NaN where `Directions` have an empty cell.
        covered: For each column, the pairs in which its region is not empty. Its value is computed from those alone.
        unaffected: The number of pairs that differ only where no patch can affect the score. They count as no change.
        unequal: How many pairs have a region with more tokens on one side. Its tokens match from the end;
            for edges, the pair is left out.
        control_changes: For `Directions`, the `changes` under each control.
        is_last_token_only: Whether only the last token of each region in `columns` was patched.
    """

    units: Units | None
    site: str | None
    direction: str
    positions: Positions
    columns: tuple[int | str, ...]
    tokens: tuple[str, ...]
    intact: Scores
    changes: Float[np.ndarray, "*swept column pair"]
    covered: Bool[np.ndarray, "column pair"]
    unaffected: int
    unequal: int = 0
    control_changes: Mapping[str, Float[np.ndarray, "*swept column pair"]] = field(default_factory=dict)
    is_last_token_only: bool = False

    @property
    def axes(self) -> tuple[str, ...]:
        """What the dimensions of `values` are."""
        swept = ("layer", "head")[: self.changes.ndim - 2]
        return (*swept, "region" if isinstance(self.columns[0], str) else "position") if self.columns else swept

    @property
    def normalized(self) -> bool:
        return has_gap(self.intact)

    @property
    def values(self) -> Float[np.ndarray, "*axes"]:
        """The patches' effects. On prompts, 0 is no effect and 1 is the whole gap between good and bad.

        That value is the summed gain over the summed gap of the patched pairs. Sentences and KL divergences have no
        such scale, so their value is the mean change in nats.
        """
        return self._compute_ratio(self.changes, self._gaps)

    @property
    def interval(self) -> tuple[Float[np.ndarray, "*axes"], Float[np.ndarray, "*axes"]]:
        """The ends of each value's 95% interval over pairs, which allows for the gap's own variation."""
        return self._compute_interval(self.changes, self._gaps)

    @property
    def controls(self) -> dict[str, Float[np.ndarray, "*axes"]]:
        """For `Directions`, on the scale of `values`: a random direction, the whole vector, and arbitrary answers.

        The last is how far the same method moves two words that have nothing to do with the task.
        """
        return {name: self._compute_ratio(changes, self._gaps) for name, changes in self.control_changes.items()}

    @property
    def selectivity(self) -> Float[np.ndarray, "*axes"]:
        """`values` minus the values for arbitrary answers. Near 0, a direction merely writes an answer in."""
        if ARBITRARY not in self.control_changes:
            raise NotApplicableError(
                "Selectivity needs Directions with their controls, on prompts, by the default metric."
            )
        return self.values - self.controls[ARBITRARY]

    @property
    def error(self) -> Float[np.ndarray, "*axes"]:
        """The mean distance of the patched score from the whole model's good score, divided by the mean gap.

        Leaving out edges that work against the right answer can inflate a circuit's faithfulness, but not improve its
        error.
        """
        return self._compute_ratio(*self._distances)

    @property
    def error_interval(self) -> tuple[Float[np.ndarray, "*axes"], Float[np.ndarray, "*axes"]]:
        return self._compute_interval(*self._distances)

    @property
    def accuracy(self) -> Float[np.ndarray, "*axes"]:
        """The share of patched prompts that prefer the good prompt's answer."""
        return self._compute_ratio(self._correct, np.ones(len(self.pairs)))

    @property
    def accuracy_interval(self) -> tuple[Float[np.ndarray, "*axes"], Float[np.ndarray, "*axes"]]:
        is_correct = self._correct > 0
        intervals = [
            np.apply_along_axis(compute_proportion_interval, -1, is_correct[..., c, rows])
            for c, rows in enumerate(self._counted_pairs)
        ]
        bounds = np.moveaxis(np.stack(intervals, axis=-1), -2, 0)
        low, high = map(self._squeeze_columns, np.where(np.isnan(self.changes).any(axis=-1), np.nan, bounds))
        return low, high

    @property
    def leaked(self) -> int:
        """How many of these pairs share a sentence with those that selected the units."""
        return self.units.leaks_into(self.pairs) if self.units else 0

    @property
    def held_out(self) -> bool:
        return self.leaked == 0

    def top(self, percent: float | None = None, *, n: int | None = None, by_position: bool = False) -> Units:
        """Return the heads of a sweep that restore (or lose) the most, each judged by its best position or region.

        With `by_position`, each head at each of the sweep's positions or regions is a unit, such as "L9.H9@14".
        """
        if self.axes[:2] != ("layer", "head"):
            raise InputError(
                "Only a sweep over heads has a value for each unit. To rank neurons or other units, use "
                "tlloc.attribute(model, pairs, site, method='patching')."
            )
        if by_position and not self.columns:
            raise InputError("by_position=True needs a sweep that was made with by_position or by_region.")
        grid = Grid(self.model, ("head",))
        if by_position:
            positions = (
                tuple(f"{name}{LAST_TOKEN_SUFFIX}" for name in self.columns)
                if self.is_last_token_only
                else self.columns
            )
            grid = PositionGrid(self.model, grid.sites, positions=positions)
        is_negated = self.direction == "corrupt" and not self.normalized and self.intact.metric != KL
        if (count := grid.resolve_unit_count(percent, n)) > grid.size:
            raise InputError(f"Cannot select {count:,} of {grid.size:,} heads. Ask for fewer.")
        values = (-self.values if is_negated else self.values).reshape(grid.cell_count, -1)
        best = values.T.ravel() if by_position else values.max(axis=1)
        heads = grid.get_units_at(np.argsort(-best, kind="stable")[:count])
        return Units(heads, self.model, [Selection(self.pairs, self.protocol, grid.sites)])

    def to_xarray(self) -> xr.Dataset:
        """`value`, `low` and `high` on labelled axes, with the number of `pairs` behind each column."""
        arrays = dict(zip(("value", "low", "high"), (self.values, *self.interval), strict=True))
        arrays |= {name.replace(" ", "_"): values for name, values in self.controls.items()}
        arrays |= {"selectivity": self.selectivity} if ARBITRARY in self.control_changes else {}
        labels: dict[str, Any] = {axis: range(size) for axis, size in zip(self.axes, self.values.shape, strict=True)}
        if self.columns:
            axis = self.axes[-1]
            labels[axis] = list(self.columns)
            labels |= {"token": (axis, list(self.tokens))} if axis == "position" else {}
            labels["pairs"] = axis, self.covered.sum(axis=-1)
        return xr.Dataset({name: (self.axes, values) for name, values in arrays.items()}, labels)

    def to_frame(self) -> pd.DataFrame:
        """A row for each value."""
        table = self.to_xarray()
        frame = (table if self.axes else table.expand_dims("set")).to_dataframe().reset_index()
        if self.site and self.model.layer_sizes:  # a sweep has no row for the heads and layers that do not exist
            frame = frame.dropna(subset="value", ignore_index=True)
        return frame[[*self.axes, *(name for name in ("token", "pairs") if name in frame), *table.data_vars]]

    @property
    def _gaps(self) -> Float[np.ndarray, "pair"]:
        """Each pair's change if the patch closed its whole gap, or 1 if not `normalized`, so that values are means."""
        gaps = self.intact.difference
        return np.ones_like(gaps) if not self.normalized else gaps if self.direction == "restore" else -gaps

    @property
    def _patched_scores(self) -> Float[np.ndarray, "*swept column pair"]:
        if not self.normalized:
            raise NotApplicableError(
                "Only prompts with answers have an error and an accuracy under a patch. Use .values."
            )
        return self.changes + (self.intact.bad if self.direction == "restore" else self.intact.good)

    @property
    def _correct(self) -> Float[np.ndarray, "*swept column pair"]:
        """1 where the patched prompt prefers the good prompt's answer, 0 where it does not, NaN in an empty cell."""
        if self.intact.metric == FUNCTION:
            raise NotApplicableError(
                "A custom metric does not define whether a prediction is correct, so there is no accuracy. "
                "Use .values and .error, or the default metric."
            )
        return np.asarray(np.heaviside(self._patched_scores, 0))

    @property
    def _distances(self) -> tuple[Float[np.ndarray, "*swept column pair"], Float[np.ndarray, "pair"]]:
        return np.abs(self._patched_scores - self.intact.good), self.intact.difference * np.sign(
            self.intact.mean_difference
        )

    @property
    def _counted_pairs(self) -> list[Int[np.ndarray, "counted"]]:
        return [self._distinct_indices[is_covered[self._distinct_indices]] for is_covered in self.covered]

    def _compute_ratio(
        self, numerators: np.ndarray, denominators: Float[np.ndarray, "pair"]
    ) -> Float[np.ndarray, "*axes"]:
        return self._squeeze_columns(
            (numerators * self.covered).sum(axis=-1) / (denominators * self.covered).sum(axis=-1)
        )

    def _compute_interval(
        self, numerators: np.ndarray, denominators: Float[np.ndarray, "pair"]
    ) -> tuple[np.ndarray, np.ndarray]:
        intervals = [
            compute_ratio_interval(numerators[..., column, rows], denominators[rows])
            for column, rows in enumerate(self._counted_pairs)
        ]
        low, high = map(self._squeeze_columns, np.stack(intervals, axis=-1))
        return low, high

    def _squeeze_columns(self, by_column: Float[np.ndarray, "*swept column"]) -> Float[np.ndarray, "*axes"]:
        return by_column if self.columns else by_column[..., 0]


def has_gap(intact: Scores) -> bool:
    """Whether good and bad are scored on the same thing, so that a patch can take one's score to the other's."""
    return intact.metric == FUNCTION or (intact.pairs.answers is not None and intact.has_accuracy)
