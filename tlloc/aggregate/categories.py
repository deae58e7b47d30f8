"""Overlap within and between groups of phenomena."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from tlloc.aggregate.breakdown import Breakdown, Evidence
from tlloc.aggregate.inputs import (
    SHARED_PERCENT,
    Categories,
    Grouping,
    Overlaps,
    average_overlaps,
    compute_mean_overlap,
    group_overlaps_by_model,
    make_breakdown,
)
from tlloc.core.errors import NotApplicableError, check_count
from tlloc.stats.mantel import run_mantel_test

Similarities = Mapping[str, pd.DataFrame]  # as `stimulus_similarity` gives


def category_overlap(
    overlaps: Overlaps,
    categories: Categories,
    *,
    partial_on: Similarities | None = None,
    permutations: int = 1999,
    seed: int = 0,
) -> Breakdown:
    """Compute each category's mean overlap within itself, and with other phenomena (the paper's Figs. 3 and 4).

    The test permutes phenomena, on the overlaps averaged over models.

    Args:
        partial_on: Similarities of the stimuli, for a second test that holds them equal.
        permutations: 0 for no test.
    """
    by_model = group_overlaps_by_model(overlaps)
    grouping = Grouping.from_categories(categories)
    if len(grouping.members) < 2:
        raise NotApplicableError("Comparing categories needs at least two. Put each category's files in a subfolder.")
    rows = [
        {
            "model": model,
            "category": category,
            "within": compute_mean_overlap(overlap, members, members),
            "across": compute_mean_overlap(overlap, members, grouping.list_phenomena(excluded_category=category)),
        }
        for model, overlap in by_model.items()
        for category, members in grouping.members.items()
    ]
    names = grouping.list_phenomena()
    labels = np.array([grouping.get_category(name) for name in names])
    controls = {name: average_overlaps({"": table}, names) for name, table in (partial_on or {}).items()}
    claim = "Phenomena of one category share more units"
    tests = _run_mantel_tests(
        claim, average_overlaps(by_model, names), labels[:, None] == labels, controls, "phenomena", permutations, seed
    )
    return make_breakdown(
        rows, "Overlap within and across categories", "category", ["within", "across"], SHARED_PERCENT, tests=tests
    )


def agreement_overlap(
    overlaps: Overlaps,
    categories: Categories,
    *,
    agreement: Iterable[str] | None = None,
    english: tuple[Overlaps, Categories] | None = None,
    partial_on: Similarities | None = None,
    permutations: int = 1999,
    seed: int = 0,
) -> Breakdown:
    """Compute each agreement category's overlap with itself, other agreement, and the rest (Figs. 5 and 7).

    The test asks whether different kinds of agreement share more than other categories do. It permutes
    whole categories, since the phenomena of one are alike.

    Args:
        agreement: The categories that are kinds of agreement; by default the benchmark's, or those so named.
        english: For another language: its phenomena's overlaps (rows) with English ones (columns), and
            the English categories.
        partial_on: With `permutations`, as for `category_overlap`.
    """
    by_model = group_overlaps_by_model(overlaps)
    grouping = Grouping.from_categories(categories, agreement)
    if not grouping.agreement or len(grouping.members) < 2:
        raise NotApplicableError("This needs a category with 'agreement' in its name, and at least one other category.")
    with_english, english_groups = (
        (group_overlaps_by_model(english[0]), Grouping.from_categories(english[1])) if english else ({}, grouping)
    )
    rows = []
    for model, overlap in by_model.items():
        for kind in grouping.agreement:
            members = grouping.members[kind]
            row = {
                "within": compute_mean_overlap(overlap, members, members),
                "other_agreement": compute_mean_overlap(
                    overlap, members, grouping.list_phenomena(agreement=True, excluded_category=kind)
                ),
                "non_agreement": compute_mean_overlap(overlap, members, grouping.list_phenomena(agreement=False)),
            }
            for name, is_agreement in (
                (("english_agreement", True), ("english_non_agreement", False)) if model in with_english else ()
            ):
                row[name] = compute_mean_overlap(
                    with_english[model], members, english_groups.list_phenomena(agreement=is_agreement), same=False
                )
            rows.append({"model": model, "category": kind, **row})

    def pool_categories(tables: Mapping[str, pd.DataFrame]) -> np.ndarray:
        names = grouping.list_phenomena()
        labels = [grouping.get_category(name) for name in names]
        means = (
            pd.DataFrame(average_overlaps(tables, names), labels, labels)
            .groupby(level=0)
            .mean()
            .T.groupby(level=0)
            .mean()
        )
        return np.asarray(means.reindex(index=list(grouping.members), columns=list(grouping.members)), float)

    agreement_mask = np.isin(list(grouping.members), grouping.agreement)
    controls = {name: pool_categories({"": table}) for name, table in (partial_on or {}).items()}
    claim = "Different kinds of agreement share more units than other categories do"
    tests = _run_mantel_tests(
        claim,
        pool_categories(by_model),
        np.outer(agreement_mask, agreement_mask),
        controls,
        "categories",
        permutations,
        seed,
    )
    conditions = ["within", "other_agreement", "non_agreement", "english_agreement", "english_non_agreement"]
    return make_breakdown(
        rows, "Overlap of the kinds of agreement", "category", conditions, SHARED_PERCENT, tests=tests
    )


def lexical_overlap(
    overlaps: Overlaps, categories: Categories, controls: Sequence[str], *, agreement: Iterable[str] | None = None
) -> Breakdown:
    """Compute each agreement category's overlap with `controls`, whose pairs only swap a noun or a verb."""
    grouping = Grouping.from_categories(categories, agreement)
    rows = [
        {
            "model": model,
            "category": kind,
            "other_agreement": compute_mean_overlap(
                overlap, grouping.members[kind], grouping.list_phenomena(agreement=True, excluded_category=kind)
            ),
            **{name: compute_mean_overlap(overlap, grouping.members[kind], [name]) for name in controls},
        }
        for model, overlap in group_overlaps_by_model(overlaps).items()
        for kind in grouping.agreement
    ]
    return make_breakdown(
        rows, "Overlap with the lexical controls", "category", ["other_agreement", *controls], SHARED_PERCENT
    )


def generalization(
    overlaps: Overlaps,
    comparisons: Mapping[str, tuple[Sequence[str], Sequence[str]]],
    *,
    consistency: Breakdown | None = None,
    chance: float | None = None,
) -> Breakdown:
    """Compute the overlap of two benchmarks' units for the same category, and the overlap within each (Fig. 18).

    Args:
        comparisons: By label, the phenomena of the first benchmark and those of the second.
        consistency: Replaces the overlap within a side that has one phenomenon.
        chance: In percent.
    """
    consistencies = (
        {} if consistency is None else consistency.to_frame().set_index(["model", "phenomenon"])["consistency"]
    )

    def mean_within(model: str, overlap: pd.DataFrame, names: Sequence[str]) -> float:
        return (
            consistencies.get((model, names[0]), np.nan)
            if len(names) == 1
            else compute_mean_overlap(overlap, names, names)
        )

    rows = [
        {
            "model": model,
            "comparison": label,
            "within_first": mean_within(model, overlap, first),
            "within_second": mean_within(model, overlap, second),
            "across": across,
            "chance": chance,
        }
        for model, overlap in group_overlaps_by_model(overlaps).items()
        for label, (first, second) in comparisons.items()
        if np.isfinite(across := compute_mean_overlap(overlap, first, second))
    ]
    conditions = ["within_first", "within_second", "across", "chance"]
    return make_breakdown(rows, "Generalization across benchmarks", "comparison", conditions, SHARED_PERCENT)


def _run_mantel_tests(
    claim: str,
    overlap: np.ndarray,
    same_group: np.ndarray,
    controls: Mapping[str, np.ndarray],
    item_name: str,
    permutations: int,
    seed: int,
) -> tuple[Evidence, ...]:
    check_count("permutations", permutations, 0)
    tests = []
    n = int(np.isfinite(overlap).any(axis=0).sum())
    for covariates in ([{}, controls] if controls else [{}]) if permutations else ():
        r, p = run_mantel_test(
            overlap,
            same_group.astype(float),
            list(covariates.values()),
            ranks=False,
            permutations=permutations,
            seed=seed,
        )
        full_claim = f"{claim}, given their {', '.join(covariates)}" if covariates else claim
        method = f"permuting {item_name}, one-sided"
        tests.append(Evidence(full_claim, "partial r" if covariates else "r", r, p, n, method, tuple(covariates)))
    return tuple(tests)
