"""Loads a study's stored parts, in the forms that the analyses need. Runs no model."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import pandas as pd

import tlloc
from tlloc.aggregate.inputs import group_overlaps_by_model
from tlloc.core.errors import InputError
from tlloc.study.plan import Plan
from tlloc.study.result import Skipped, StudyFailure
from tlloc.study.stimuli import Stimuli
from tlloc.study.store import Store
from tlloc.units.sets import Units

SetsByModel = dict[str, dict[str, Units]]


class StoredResults:
    """Reads parts one at a time, and caches only unit sets and rows of metrics.

    Attributes:
        keys: By model, benchmark, phenomenon and part.
        left_out: The requested parts that did not apply.
        failures: Rankings from which the study's percentage cannot be selected.
    """

    def __init__(self, plan: Plan, store: Store) -> None:
        self.config = plan.config
        self.stimuli = plan.stimuli
        self._store = store
        self.keys: dict[str, dict[str, dict[str, dict[str, str]]]] = {}
        for task in plan.tasks:
            by_phenomenon = self.keys.setdefault(task.spec.label, {}).setdefault(task.benchmark, {})
            by_phenomenon[task.phenomenon] = {part.name: task.compute_key(part) for part in task.parts}
        self.left_out: dict[StudyFailure, None] = {}
        self.failures: dict[StudyFailure, None] = {}
        self._selection_cache: dict[tuple[str, str, str], dict[float, dict[str, Any]]] = {}

    @cached_property
    def percents(self) -> list[float]:
        return sorted({self.config.percent, *self.config.percents})

    @cached_property
    def models(self) -> list[str]:
        return [entry.display_name for entry in self.config.models if entry.display_name in self.keys]

    def iter_parts(self, model: str, stimuli: Stimuli, part: str) -> Iterator[tuple[str, Any]]:
        """Yield a part for each phenomenon, without those that failed or were skipped."""
        for phenomenon, keys in self.keys.get(model, {}).get(stimuli.label, {}).items():
            result = self._store.get(keys[part]) if part in keys else None
            if isinstance(result, Skipped):
                self.left_out[StudyFailure(result.reason, part, model, stimuli.label, phenomenon)] = None
            elif result is not None:
                yield phenomenon, result

    def get_unit_sets(
        self,
        stimuli: Stimuli,
        part: str = "ranking",
        percent: float | None = None,
        label_of: Callable[[str], str] = str,
    ) -> SetsByModel:
        """Return each phenomenon's top units, with lexical controls. `label_of` maps a model to its stored label."""
        selections = {
            m: self._get_selections(label_of(m), stimuli, part, "top", part == "ranking") for m in self.models
        }
        return {
            m: sets for m, by_percent in selections.items() if (sets := by_percent.get(percent or self.config.percent))
        }

    def get_equal_sample_unit_sets(self, stimuli: Stimuli) -> SetsByModel:
        """Return the units selected from equally many pairs. A phenomenon of exactly that size is not subsampled."""
        size = stimuli.get_equal_sample_size(self.config.languages.equal_pairs)
        sampled_sets = self.get_unit_sets(stimuli, "equal pairs")
        return {
            model: {name: units for name, units in sets.items() if len(stimuli.pairs[name]) == size}
            | sampled_sets.get(model, {})
            for model, sets in self.get_unit_sets(stimuli).items()
        }

    def compute_overlaps(self, *benchmarks: Stimuli, percent: float | None = None) -> dict[str, pd.DataFrame]:
        """Compute the overlaps of one benchmark's phenomena, or of several benchmarks' under `qualified` names."""
        merged: SetsByModel = {}
        for stimuli in benchmarks:
            for model, sets in self.get_unit_sets(stimuli, percent=percent).items():
                named_sets = {
                    name if len(benchmarks) == 1 else stimuli.qualify_name(name): units for name, units in sets.items()
                }
                merged.setdefault(model, {}).update(named_sets)
        return group_overlaps_by_model({model: tlloc.overlap(sets) for model, sets in merged.items()})

    def get_consistency_table(
        self,
        stimuli: Stimuli,
        part: str = "2 folds",
        percent: float | None = None,
        label_of: Callable[[str], str] = str,
    ) -> pd.DataFrame:
        rows = [
            {"model": model, "phenomenon": name, **metrics}
            for model in self.models
            for name, metrics in self._get_selections(label_of(model), stimuli, part, "consistency", part == "2 folds")
            .get(percent or self.config.percent, {})
            .items()
        ]
        return pd.DataFrame(rows)

    def get_metric_table(self, stimuli: Stimuli, part: str) -> pd.DataFrame:
        rows = [
            {"model": m, "phenomenon": name, **row}
            for m in self.models
            for name, row in self.iter_parts(m, stimuli, part)
        ]
        return pd.DataFrame(rows)

    def _get_selections(
        self, model: str, stimuli: Stimuli, part: str, method: str, at_all_percents: bool
    ) -> dict[float, dict[str, Any]]:
        if (key := (model, stimuli.label, part)) not in self._selection_cache:
            self._selection_cache[key] = {}
            for name, result in self.iter_parts(model, stimuli, part):
                for percent in self.percents if at_all_percents else [self.config.percent]:
                    try:
                        selection = getattr(result, method)(percent)
                    except InputError as error:
                        is_essential = part == "ranking" and percent == self.config.percent
                        errors = self.failures if is_essential else self.left_out
                        errors[StudyFailure(str(error), part, model, stimuli.label, name)] = None
                    else:
                        self._selection_cache[key].setdefault(percent, {})[name] = (
                            selection if method == "top" else selection.figures()
                        )
        return self._selection_cache[key]
