"""Normalizes the overlaps, unit sets and categories that these analyses accept."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tlloc.aggregate.breakdown import Breakdown, get_frame_columns
from tlloc.aggregate.matrix import OverlapMatrix
from tlloc.core.errors import InputError, NotApplicableError, check_choice, format_name_list
from tlloc.localization.overlap import Overlap
from tlloc.stimuli.benchmarks import load_benchmark
from tlloc.stimuli.benchmarks.benchmark import LEXICAL_CONTROL, PROMPTS, Benchmark
from tlloc.units.sets import Units

# A DataFrame holds percentages, with phenomena as its index and its columns.
type Overlaps = Overlap | OverlapMatrix | pd.DataFrame | Mapping[str, Overlap | pd.DataFrame]
Sets = Mapping[str, Units] | Mapping[str, Mapping[str, Units]]
Categories = Benchmark | Mapping[str, Sequence[str]]

UNNAMED = "model"
SHARED_PERCENT = "units shared (%)"


def group_overlaps_by_model(overlaps: Overlaps) -> dict[str, pd.DataFrame]:
    if isinstance(overlaps, OverlapMatrix):
        return overlaps.by_model()
    if isinstance(overlaps, Overlap | pd.DataFrame):
        overlaps = {str(overlaps.model or UNNAMED) if isinstance(overlaps, Overlap) else UNNAMED: overlaps}
    if not isinstance(overlaps, Mapping) or not all(isinstance(o, Overlap | pd.DataFrame) for o in overlaps.values()):
        raise InputError(
            "Expected what tlloc.overlap returns or a DataFrame of percentages, or a dict of those by model."
        )
    return {
        model: pd.DataFrame(overlap.values, list(overlap.names), list(overlap.names))
        if isinstance(overlap, Overlap)
        else overlap
        for model, overlap in overlaps.items()
    }


def group_sets_by_model(sets: Sets) -> dict[str, Mapping[str, Units]]:
    by_model: Any = sets
    if isinstance(sets, Mapping) and isinstance(first := next(iter(sets.values()), None), Units):
        by_model = {str(first.model or UNNAMED): sets}
    if not isinstance(by_model, Mapping) or not all(
        isinstance(model_sets, Mapping) for model_sets in by_model.values()
    ):
        raise InputError(
            "Expected sets of units by phenomenon, as in {name: ranking.top()}, or a dict of those by model."
        )
    for model_sets in by_model.values():
        model = next(iter(model_sets.values()), Units()).model
        for name, units in model_sets.items():
            if not isinstance(units, Units) or not units.of_model(model).model or not units:
                raise InputError(f"{name!r} is not a selected set of units. Pass what ranking.top() returns.")
    return {model: model_sets for model, model_sets in by_model.items() if model_sets}


@dataclass(frozen=True)
class Grouping:
    """The phenomena of each category, and the categories that are kinds of agreement.

    Attributes:
        excluded: Phenomena that count as neither agreement nor non-agreement, as in a study: lexical controls, and the
            prompt sets of `sample`, most of which repeat an agreement phenomenon.
    """

    members: dict[str, list[str]]
    agreement: tuple[str, ...]
    excluded: tuple[str, ...]

    @classmethod
    def from_categories(cls, categories: Categories | None, agreement: Iterable[str] | None = None) -> Grouping:
        mapping = (
            categories.categories if isinstance(categories, Benchmark) else {} if categories is None else categories
        )
        if not isinstance(mapping, Mapping) or not all(isinstance(names, list | tuple) for names in mapping.values()):
            raise InputError("categories must be a benchmark, or a dict with a list of phenomena for each category.")
        excluded = [LEXICAL_CONTROL]
        if PROMPTS in mapping and _has_sample_prompts(categories, mapping[PROMPTS]):
            excluded.append(PROMPTS)
        members = {category: list(names) for category, names in mapping.items() if category not in excluded}
        if agreement is None:
            detected = [category for category in members if "agreement" in category.lower()]
            agreement = categories.agreement if isinstance(categories, Benchmark) else detected
        kinds = [agreement] if isinstance(agreement, str) else list(agreement)
        for kind in kinds:
            check_choice("category", kind, members)
        return cls(members, tuple(kinds), tuple(name for key in excluded for name in mapping.get(key, ())))

    def get_category(self, phenomenon: str) -> str:
        return next((category for category, names in self.members.items() if phenomenon in names), "")

    def list_phenomena(self, *, agreement: bool | None = None, excluded_category: str | None = None) -> list[str]:
        selected = [c for c in self.members if c != excluded_category and agreement in (None, c in self.agreement)]
        return [name for category in selected for name in self.members[category]]


def _has_sample_prompts(categories: Categories | None, prompt_names: Sequence[str]) -> bool:
    """Whether `categories` is `sample` or a copy of its categories. Prompt sets that a dict selects by name count."""
    if isinstance(categories, Benchmark):
        return categories.name == "sample"
    return set(prompt_names) == set(load_benchmark("sample").categories[PROMPTS])


def compute_mean_overlap(
    overlap: pd.DataFrame, rows: Collection[str], columns: Collection[str], *, same: bool = True
) -> float:
    """Average `overlap` over `rows` and `columns`, or return NaN if none is finite. `same` excludes the diagonal."""
    row_mask, column_mask = overlap.index.isin(list(rows)), overlap.columns.isin(list(columns))
    cells = overlap.to_numpy(dtype=float)[np.ix_(row_mask, column_mask)]
    if same:
        names = (
            overlap.index[row_mask].to_numpy(dtype=object),
            overlap.columns[column_mask].to_numpy(dtype=object),
        )
        cells = cells[np.not_equal.outer(*names)]
    finite = cells[np.isfinite(cells)]
    return float(finite.mean()) if finite.size else np.nan


def average_overlaps(overlaps: Mapping[str, pd.DataFrame], names: Sequence[str]) -> np.ndarray:
    """Return the symmetrized overlap matrix of the phenomena `names`, averaged over models."""
    aligned = [overlap.reindex(index=names, columns=names) for overlap in overlaps.values()]
    return np.asarray(
        pd.concat(aligned + [frame.T for frame in aligned]).groupby(level=0).mean().loc[list(names)], float
    )


def make_breakdown(rows: Any, title: str, item: str, conditions: Sequence[str], measure: str, **more: Any) -> Breakdown:
    """Make a `Breakdown` of the items and the conditions that have any value."""
    frame = pd.DataFrame(rows)
    available = [name for name in conditions if name in frame and frame[name].notna().any()]
    if not available:
        raise NotApplicableError(
            f"{title}: no {item} has a value for any of {format_name_list(conditions)}. Check the names."
        )
    frame = frame.dropna(subset=available, how="all").dropna(axis="columns", how="all")
    return Breakdown(
        title=title, columns=get_frame_columns(frame), item=item, conditions=tuple(available), measure=measure, **more
    )
