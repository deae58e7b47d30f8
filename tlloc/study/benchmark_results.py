"""One benchmark's stored results, in the forms that several analyses share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from tlloc import aggregate
from tlloc.aggregate.breakdown import Breakdown
from tlloc.core.errors import NotApplicableError
from tlloc.results.interface import Result
from tlloc.study.plan import format_ablation_name
from tlloc.study.stimuli import Stimuli
from tlloc.study.stored_results import SetsByModel, StoredResults


@dataclass(frozen=True)
class FindingDraft:
    """A finding that has not been added to a study yet. `name` lacks the benchmark prefix."""

    name: str
    title: str
    result: Result
    sentence: str
    caption: str
    headline: bool = False
    conclusion: str = ""


class BenchmarkResults:
    def __init__(self, stored: StoredResults, stimuli: Stimuli) -> None:
        self.stored = stored
        self.stimuli = stimuli
        self.config = stored.config
        self.categories = stimuli.categories
        self.top = f"top {self.config.percent:g}%"

    @property
    def kinds(self) -> dict[str, Any]:
        """The keyword arguments `categories` and `agreement` of the aggregate functions."""
        return {"categories": self.categories, "agreement": self.stimuli.agreement}

    @cached_property
    def reference(self) -> Stimuli:
        """The benchmark that the others are compared with: the first in English, or else the first."""
        benchmarks = [stimuli for stimuli in self.stored.stimuli if stimuli.phenomena]
        return next((stimuli for stimuli in benchmarks if stimuli.languages == {"eng"}), benchmarks[0])

    @cached_property
    def overlaps(self) -> dict[str, pd.DataFrame]:
        return self.stored.compute_overlaps(self.stimuli)

    @cached_property
    def consistency(self) -> Breakdown:
        return self.get_consistency("2 folds")

    @cached_property
    def similarity(self) -> dict[str, pd.DataFrame]:
        """The similarity of the stimuli. It includes surprisal if every phenomenon has an ablation."""
        names = self.stimuli.phenomena
        fills = self.config.ablation.fills
        rows = (
            self.stored.get_metric_table(self.stimuli, format_ablation_name(fills[0], self.config.percent))
            if fills
            else pd.DataFrame()
        )
        surprisals = dict(rows.groupby("phenomenon")["difference"].mean()) if len(rows) else {}
        return aggregate.stimulus_similarity(
            {n: self.stimuli.pairs[n] for n in names}, surprisals if len(surprisals) == len(names) else None
        )

    def get_consistency(self, part: str, percent: float | None = None) -> Breakdown:
        return aggregate.consistency(
            _require_rows(self.stored.get_consistency_table(self.stimuli, part, percent)), self.categories
        )

    def get_ablation(self, fill: str, percent: float | None = None) -> Breakdown:
        rows = self.stored.get_metric_table(self.stimuli, format_ablation_name(fill, percent or self.config.percent))
        return aggregate.ablation(_require_rows(rows), self.categories)

    def get_unit_sets(self, part: str = "ranking", **options: Any) -> SetsByModel:
        """Return each phenomenon's top units, without the lexical controls."""
        phenomena = set(self.stimuli.phenomena)
        sets_by_model = self.stored.get_unit_sets(self.stimuli, part, **options)
        return {
            model: {name: units for name, units in sets.items() if name in phenomena}
            for model, sets in sets_by_model.items()
        }

    def check_categories(self) -> None:
        if self.stimuli.is_multilingual:
            raise NotApplicableError("Its phenomena are in several languages, and are compared by language.")


def _require_rows(rows: pd.DataFrame) -> pd.DataFrame:
    if rows.empty:
        raise NotApplicableError("No phenomenon has this result.")
    return rows
