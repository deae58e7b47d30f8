"""The effect of ablating each set of units on each phenomenon."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
lazy import pandas as pd

from tlloc.aggregate.breakdown import Evidence
from tlloc.core.storage import storable
from tlloc.results.interface import Result
from tlloc.stats.mantel import compute_block_means, run_interaction_test
from tlloc.units.model_info import ModelInfo

SHARED, RANDOM = "shared by kinds of agreement", "random"


@storable
@dataclass(frozen=True, eq=False, repr=False)
class CrossAblation(Result):
    """Each set of units (a row) ablated on each phenomenon's held-out pairs (a column).

    Attributes:
        categories: The category of each phenomenon, or its own name if it has none.
        agreement: The categories that are kinds of agreement.
        intact: The accuracies of the intact model, from 0 to 1. `ablated` has those under each ablation.
        difference_drop: The fall in the log-probability difference between good and bad, in nats.
        damage: For each set, the rise in loss on unrelated text, in nats per token.
        leaked: How many tested pairs share a sentence with those that selected the row's units.
        excluded: The phenomena that `blocks` and `tests` leave out: lexical controls, and `sample`'s prompt sets.
    """

    model: ModelInfo
    sets: tuple[str, ...]
    sizes: tuple[int, ...]
    phenomena: tuple[str, ...]
    n_pairs: tuple[int, ...]
    categories: tuple[str, ...]
    agreement: tuple[str, ...]
    intact: Float[np.ndarray, "phenomenon"]
    ablated: Float[np.ndarray, "set phenomenon"]
    difference_drop: Float[np.ndarray, "set phenomenon"]
    damage: Float[np.ndarray, "set"]
    leaked: Int[np.ndarray, "set phenomenon"]
    excluded: tuple[str, ...] = ()

    @property
    def drop(self) -> Float[np.ndarray, "set phenomenon"]:
        return self.intact - self.ablated

    @cached_property
    def tests(self) -> tuple[Evidence, ...]:
        """Test whether agreement units harm other agreement categories more than the rest, relative to other units.

        The interaction is computed on a category matrix without its diagonal. Whole categories are permuted, since the
        phenomena within one are correlated. It needs two agreement categories and two others.
        """
        tests = []
        for statistic, values in (("points", 100 * self.drop), ("nats", self.difference_drop)):
            if pooled := self._pool_categories(values):
                value, p = run_interaction_test(*pooled)
                claim = (
                    f"Ablation is specific to agreement ({'accuracy' if statistic == 'points' else 'log-probability'})"
                )
                tests.append(Evidence(claim, statistic, value, p, len(pooled[1]), "permuting categories, one-sided"))
        return tuple(tests)

    def blocks(self) -> pd.DataFrame:
        """Return the mean drop in points, by group of ablated units and of tested pairs, with the units' mean damage.

        The first two rows leave out each category's effect on itself, which is given as `own_category`.
        """
        points = 100 * self.drop
        rows = {}
        if pooled := self._pool_categories(points):
            matrix, is_agreement = pooled
            damage = self._get_category_weights() @ self.damage[self._phenomenon_rows]
            masks = {"agreement units": is_agreement, "other units": ~is_agreement}
            for (name, mask), means in zip(masks.items(), compute_block_means(matrix, is_agreement), strict=True):
                rows[name] = [*means, matrix.diagonal()[mask].mean(), damage[mask].mean()]
            for row in (row for row, name in enumerate(self.sets) if name not in self.phenomena):
                by_category = self._get_category_weights() @ points[row]
                rows[self.sets[row]] = [
                    *(by_category[mask].mean() for mask in masks.values()),
                    np.nan,
                    self.damage[row],
                ]
        return pd.DataFrame.from_dict(rows, "index", columns=["on_agreement", "on_other", "own_category", "damage"])

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each set and tested phenomenon."""
        by_set = pd.DataFrame({"units": self.sets, "k": self.sizes, "damage": self.damage})
        by_phenomenon = pd.DataFrame({"tested_on": self.phenomena, "pairs": self.n_pairs, "intact": self.intact})
        cells = {name: getattr(self, name).ravel() for name in ("ablated", "drop", "difference_drop", "leaked")}
        return by_set.merge(by_phenomenon, how="cross").assign(**cells)

    @property
    def _phenomenon_rows(self) -> list[int]:
        return [self.sets.index(name) for name in self.phenomena]

    @property
    def _counted_categories(self) -> list[str]:
        labelled = zip(self.phenomena, self.categories, strict=True)
        return list(dict.fromkeys(category for name, category in labelled if name not in self.excluded))

    def _get_category_weights(self) -> Float[np.ndarray, "category phenomenon"]:
        membership = np.array(self._counted_categories)[:, None] == np.array(self.categories)
        return np.asarray(membership / membership.sum(axis=1, keepdims=True))

    def _pool_categories(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        is_agreement = np.array([category in self.agreement for category in self._counted_categories], bool)
        if min(is_agreement.sum(), (~is_agreement).sum()) < 2 or not set(self.phenomena) <= set(self.sets):
            return None
        weights = self._get_category_weights()
        return weights @ values[self._phenomenon_rows] @ weights.T, is_agreement

    def _get_header_labels(self) -> dict[str, str]:
        return {"model": str(self.model), "revision": self.model.revision or ""}
