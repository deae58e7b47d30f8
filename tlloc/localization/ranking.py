"""A score for every unit."""

import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
lazy import pandas as pd
lazy from scipy.special import stdtr
lazy from scipy.stats import false_discovery_control

from tlloc.core.errors import InputError, check_choice, check_count
from tlloc.core.storage import make_transient_field, storable
from tlloc.localization.contrast import Contrast, ContrastScores
from tlloc.localization.statistics import ATTRIBUTIONS, get_statistic
from tlloc.stimuli.positions import Pooling
from tlloc.units.edge_grid import EdgeNotes
from tlloc.units.grid import Grid
from tlloc.units.kinds import UnitKind, get_kind, make_grid
from tlloc.units.position_grid import PositionGrid
from tlloc.units.provenance import Measurement, Provenance
from tlloc.units.selection import Selection
from tlloc.units.sets import Units


class Permutable(typing.Protocol):
    def compute_null_maxima(self, permutations: int, seed: int) -> Float[np.ndarray, "swap"]: ...


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Measurement):
    """A score for every unit, from a contrast or from `attribute`. Higher is better.

    Attributes:
        values: The scores, as layer by unit. Several sites are concatenated, and `ranking["neuron"]` selects one. A
            ranking of edges has a single row. With `by_position`, they are position by layer by unit.
        constant: Units that do not vary, or have no effect at all. They are never selected. If a model's layers
            differ, the cells that hold no unit count as constant too.
        settings: The options of an attribution, or those of a contrast that are not the default. "positive_part" says
            that neurons were contrasted by their positive part.
        t_tests: The t and the degrees of freedom of each test behind `p_values`.
        means: For a contrast of all the pairs, each unit's mean signed activation on the good and on the bad texts.
        positions: With `by_position`, the token positions or the regions along the first axis of `values`.
        tokens: The token at each of `positions`, or "" unless all texts have the same one there.
        swaps: The activations behind a contrast, for a permutation test. Not saved.
        model_handle: For an attribution, a weak reference to its model, which `cross_validate` uses. It is not saved.
    """

    sites: tuple[str, ...]
    pooling: Pooling
    statistic: str
    values: Float[np.ndarray, "*position layer unit"]
    constant: Bool[np.ndarray, "*position layer unit"]
    settings: Mapping[str, Any] = field(default_factory=dict)
    t_tests: Float[np.ndarray, "test 2 layer unit"] | None = None
    edge_notes: EdgeNotes | None = None
    means: Float[np.ndarray, "side layer unit"] | None = None
    positions: tuple[int | str, ...] = ()
    tokens: tuple[str, ...] = ()
    swaps: Permutable | None = make_transient_field()
    model_handle: Any = make_transient_field()

    @classmethod
    def from_contrast(
        cls,
        provenance: Provenance,
        sites: tuple[str, ...],
        pooling: Pooling,
        contrast: Contrast,
        scored: ContrastScores,
        means: Float[np.ndarray, "side layer unit"] | None = None,
    ) -> Ranking:
        settings = contrast.get_settings(provenance, sites)
        return cls(
            provenance,
            sites,
            pooling,
            contrast.name,
            scored.values,
            scored.constant,
            settings,
            scored.t_tests,
            means=means,
        )

    @cached_property
    def grid(self) -> Grid:
        if self.positions:
            return PositionGrid(self.model, self.sites, positions=self.positions)
        return make_grid(self.model, self.sites)

    @property
    def kind(self) -> UnitKind:
        return get_kind(self.sites)

    @property
    def is_attribution(self) -> bool:
        return self.statistic in ATTRIBUTIONS

    @property
    def neutral(self) -> float:
        """The value of a unit that does not separate good from bad."""
        return get_statistic(self.statistic).neutral

    @cached_property
    def order(self) -> Int[np.ndarray, "rank"]:
        """Indices into the flattened `values`, best first, without constant units. Ties go to the lower index.

        Edges are ordered by absolute value, since a circuit needs edges with effects of either sign.
        """
        order = np.argsort(
            -(self.values if self.kind.has_activations else np.abs(self.values)), axis=None, kind="stable"
        )
        return order[~self.constant.reshape(-1)[order]]

    def top(self, percent: float | None = None, *, n: int | None = None) -> Units:
        """Return the best units over all layers, best first: `percent` of all units (by default 1), or `n` units."""
        return self.units_at(self.order[: self._resolve_count(percent, n)])

    def bottom(self, percent: float | None = None, *, n: int | None = None) -> Units:
        """Return the lowest-ranked units, worst first."""
        return self.units_at(self.order[::-1][: self._resolve_count(percent, n)])

    @cached_property
    def p_values(self) -> Float[np.ndarray, "layer unit"]:
        """Uncorrected p-values in the ranking's tail. On paired stimuli, none is below that of the paired t-test."""
        if self.t_tests is None:
            raise InputError(
                "This ranking has no p-values: it is an attribution, has your own statistic, or was saved without "
                "them. Use a named statistic of capture(...).contrast(), or significant(method='permutation')."
            )
        tail = self.settings.get("tail", "good")
        t = Contrast(tail=tail).apply_tail(self.t_tests[:, 0])
        degrees = self.t_tests[:, 1]
        return np.where(self.constant, 1, stdtr(degrees, -t).max(axis=0) * (2 if tail == "both" else 1))

    def significant(
        self, alpha: float = 0.05, *, method: str = "fdr", permutations: int = 1000, seed: int = 0
    ) -> Units:
        """Return the units that are significant after correction for multiple comparisons, best first.

        Args:
            method: "fdr" is Benjamini and Hochberg's procedure: on average, at most `alpha` of the units
                found are false. "permutation" swaps good and bad at random, and compares each unit with
                the largest value of any unit: the chance of even one false unit is at most `alpha`.
                It needs a ranking from `Activations.contrast`.
        """
        check_choice("method", method, ("fdr", "permutation"))
        if not isinstance(alpha, Real) or not 0 < alpha < 1:
            raise InputError(f"alpha must be between 0 and 1, such as 0.05, not {alpha!r}.")
        if method == "fdr":
            return self.units_at(self.order[false_discovery_control(self.p_values.flat[self.order]) <= alpha])

        check_count("permutations", permutations, int(np.ceil(1 / alpha)) - 1)
        check_count("seed", seed, 0)
        if "controlled_for" in self.settings:
            raise InputError("Swapping good and bad would undo the control. Use method='fdr'.")
        if self.swaps is None:
            raise InputError(
                "A permutation test needs the activations. Use acts = tlloc.capture(model, pairs), then "
                "acts.contrast().significant(method='permutation')."
            )
        maxima = np.sort(self.swaps.compute_null_maxima(permutations, seed))
        values = self.values.flat[self.order]
        # Subtract a margin, so that rounding cannot make a tie count as exceeding a null maximum.
        n_at_least = permutations - np.searchsorted(maxima, values - 1e-4 * np.abs(values))
        return self.units_at(self.order[(1 + n_at_least) / (1 + permutations) <= alpha])

    def without_activations(self) -> Ranking:
        """Return a copy that holds no activations, so that they can be freed. It has no permutation test."""
        return replace(self, swaps=None)

    def __getitem__(self, site: str) -> Ranking:
        check_choice("site", site, self.sites)
        if len(self.sites) == 1:
            return self
        columns = self.grid.columns[site]
        tests = None if self.t_tests is None else self.t_tests[..., columns]
        values, constant = self.values[..., columns], self.constant[..., columns]
        means = None if self.means is None else self.means[..., columns]
        settings = {key: value for key, value in self.settings.items() if key != "positive_part" or site == "neuron"}
        return replace(
            self,
            sites=(site,),
            values=values,
            constant=constant,
            settings=settings,
            t_tests=tests,
            means=means,
            swaps=None,
        )

    def to_frame(self) -> pd.DataFrame:
        """A row for each unit, best first, with the constant ones last."""
        flat = np.concatenate([self.order, np.flatnonzero(self.constant & self.grid.is_unit)])
        frame = self.grid.describe_units(flat)
        columns = {self.statistic: self.values, "constant": self.constant}
        if self.means is not None:
            columns |= {"mean_good": self.means[0], "mean_bad": self.means[1]}
        return frame.assign(**{name: values.flat[flat] for name, values in columns.items()})

    def _resolve_count(self, percent: float | None, n: int | None) -> int:
        n = self.grid.resolve_unit_count(percent, n)
        if n > self.grid.size and not self.kind.has_activations:
            raise InputError(f"Cannot select {n:,} edges: {self.model} has {self.grid.size:,}. Ask for fewer.")
        if n > len(self.order) and "positive_part" in self.settings:
            raise InputError(
                f"Cannot select {n:,} units: {len(self.order):,} of the {self.grid.size:,} vary over these sentences. "
                "A constant unit is never selected, nor a neuron that is never positive. Ask for fewer, use more "
                "varied pairs, or pass absolute=True."
            )
        if n > len(self.order):
            raise InputError(
                f"Cannot select {n:,} units: {len(self.order):,} of the {self.grid.size:,} vary over these "
                "sentences, and a constant unit is never selected. Ask for fewer, or use more varied pairs."
            )
        if (self.values == self.neutral).all():
            raise InputError(
                f"Every unit scores {self.neutral:g}, so none is best. Check that the good and bad sentences differ, "
                "also as tokens: a tokenizer may not know their script."
            )
        return n

    def units_at(self, flat_indices: Int[np.ndarray, "unit"] | Sequence[int]) -> Units:
        """Return the units at these indices into the flattened `values`, as a set selected on these pairs."""
        selection = Selection(self.stimuli, self.protocol, self.sites, self.settings.get("text", ()))
        flat = np.asarray(flat_indices, dtype=np.int64)
        units: Iterable[Any] = self.grid.get_units_at(flat)
        if self.edge_notes:
            units = map(
                self.edge_notes.annotate_edge, units, flat.tolist(), self.values.flat[flat].tolist(), strict=True
            )
        return Units(units, self.model, [selection])


def check_ranking(ranking: object) -> None:
    if not isinstance(ranking, Ranking):
        raise InputError(f"Expected a ranking, not {type(ranking).__name__}. Pass what localize or attribute returns.")
