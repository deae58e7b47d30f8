"""Tables of metrics for several phenomena or settings, from one or more models."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

lazy import pandas as pd
lazy from scipy.stats import sem, ttest_1samp

from tlloc.core.storage import storable
from tlloc.results.interface import Result


@storable
@dataclass(frozen=True)
class Evidence:
    """The outcome of a statistical test.

    Attributes:
        value: The value of the `statistic`. Like `p`, it is None if the test cannot be made.
        n: The number of items that were permuted, or treated as independent.
        given: The covariates that a partial test controls for.
    """

    claim: str
    statistic: str
    value: float | None
    p: float | None
    n: int
    method: str
    given: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Table(Result):
    """A result that is a table, with the tests that were made on it."""

    title: str
    columns: Mapping[str, tuple[Any, ...]]
    tests: tuple[Evidence, ...] = ()
    notes: tuple[str, ...] = ()

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(dict(self.columns))

    def _get_header_labels(self) -> dict[str, str]:
        return {"model": " ".join(dict.fromkeys(self.columns.get("model", ())))}


def get_frame_columns(frame: pd.DataFrame) -> dict[str, tuple[Any, ...]]:
    return {str(name): tuple(frame[name].tolist()) for name in frame}


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Breakdown(Table):
    """A row for each model and item, such as a phenomenon, with a column for each condition.

    Attributes:
        item: The column that names the items.
        conditions: The columns that are compared, all in the units of `measure`.
        ordered: Whether the items lie along an axis, as depths do.
    """

    item: str
    conditions: tuple[str, ...]
    measure: str
    ordered: bool = False

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(self.columns["model"]))

    @property
    def has_mean(self) -> bool:
        """Whether a mean over the items is meaningful. A mean over depths or over controls is not."""
        return self.item in ("phenomenon", "category", "comparison")

    def averages(self) -> pd.DataFrame:
        """Return a table of item by numeric column, averaged over models."""
        return self.to_frame().groupby(self.item, sort=False).mean(numeric_only=True)

    def standard_errors(self) -> pd.DataFrame:
        """Return the standard errors of the `averages`. With one model they are NaN."""
        return self.to_frame().groupby(self.item, sort=False)[list(self.conditions)].sem()

    def by_model(self, complete_only: bool = True) -> pd.DataFrame:
        """Return each model's means, over the items that have every condition or else over all available items."""
        frame = self.to_frame()
        # a mean of bounds is not an interval
        bounds = [name for name in frame if name.endswith(("_low", "_high"))]
        complete = frame.dropna(
            subset=[name for name in self.conditions if complete_only and frame[name].notna().any()]
        )
        values = (complete if len(complete) else frame).drop(columns=[self.item, *bounds])
        return values.groupby("model", sort=False).mean(numeric_only=True)

    @property
    def means(self) -> dict[str, float]:
        """Each numeric column's mean over the items that have it. These are means of the plotted `averages`."""
        means = self.averages().mean()
        return {name: mean for name, mean in means.items() if not name.endswith(("_low", "_high"))}

    def over_models(self) -> tuple[Evidence, ...]:
        """Return paired t-tests over models of each condition's mean against the next one's. Empty for one model."""
        if len(self.models) < 2 or not self.has_mean:
            return ()

        tests = []
        means = self.by_model()
        for first, second in zip(self.conditions, self.conditions[1:], strict=False):
            differences = (means[first] - means[second]).dropna().to_numpy()
            if len(differences) > 1:
                p = float(ttest_1samp(differences, 0).pvalue) if sem(differences) > 1e-12 else None
                claim = f"{first} differs from {second}".replace("_", " ").capitalize()
                tests.append(
                    Evidence(
                        claim, "difference", float(differences.mean()), p, len(differences), "paired t over models"
                    )
                )
        return tuple(tests)


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Relation(Table):
    """Two measures of the same items. The first of `tests` is their correlation.

    Attributes:
        item: The column that names the items. `x` and `y` name the columns of the two measures.
    """

    item: str
    x: str
    y: str
    x_measure: str
    y_measure: str

    @property
    def correlation(self) -> float | None:
        return self.tests[0].value


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ConsistencyCurve(Breakdown):
    """Consistency between two disjoint samples of pairs, against the size of each."""

    def pairs_needed(self, consistency: float = 80) -> int | None:
        """Return the smallest size from which the mean consistency stays at this percentage or above, or None."""
        is_reached = self.averages()["consistency"] >= consistency
        return next((int(size) for start, size in enumerate(is_reached.index) if is_reached.iloc[start:].all()), None)


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Training(Breakdown):
    """A phenomenon's units over the checkpoints of a model.

    Attributes:
        appears: For each unit of the last checkpoint, by name, the checkpoint from which on it is always selected.
    """

    appears: Mapping[str, str]
