"""Correlates the overlap of languages' units with their syntactic similarity."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tlloc.aggregate.breakdown import Evidence, Relation, get_frame_columns
from tlloc.aggregate.inputs import SHARED_PERCENT, Overlaps, average_overlaps, group_overlaps_by_model
from tlloc.core.errors import NotApplicableError, check_count, format_name_list
from tlloc.stats.mantel import run_mantel_test
from tlloc.stimuli.languages import language_similarity

_MIN_LANGUAGES = 4


def language_overlap(
    overlaps: Overlaps,
    similarity: Any = None,
    *,
    sizes: Mapping[str, int] | None = None,
    permutations: int = 1999,
    seed: int = 0,
) -> Relation:
    """Relate the overlap of each pair of languages to their syntactic similarity (the paper's Fig. 8).

    Gives Spearman's rho with a Mantel test, which permutes languages; and the same with the smaller
    language's number of pairs, the languages' relatedness, and both held equal.

    Args:
        overlaps: The overlaps of sets named by ISO 639-3 code. Those of several models are averaged.
        similarity: A file or a DataFrame, as for `language_similarity`. By default from URIEL.
        sizes: How many pairs selected each language's units.
    """
    check_count("permutations", permutations, 1)
    by_model = group_overlaps_by_model(overlaps)
    all_codes = sorted({str(code) for overlap in by_model.values() for code in overlap.index})
    table = language_similarity(all_codes, similarity)
    codes = [code for code in all_codes if code in {*table["language"], *table["other"]}]
    if len(codes) < _MIN_LANGUAGES:
        raise NotApplicableError(
            f"This needs {_MIN_LANGUAGES} languages with a syntactic similarity, and of {format_name_list(all_codes)} "
            "there are "
            f"{len(codes)}. Name each set by its ISO 639-3 code, or as the table of similarities does."
        )

    def pivot_column(column: str) -> np.ndarray:
        return average_overlaps({"": table.pivot(index="language", columns="other", values=column)}, codes)

    overlap = average_overlaps(by_model, codes)
    syntax = pivot_column("similarity")
    controls = {}
    if sizes and len(set(counts := [sizes[code] for code in codes])) > 1:
        controls["pairs"] = np.minimum.outer(counts, counts).astype(float)
    if "relatedness" in table:
        controls["relatedness"] = pivot_column("relatedness")

    def run_test(claim: str, x: np.ndarray, *covariates: str) -> Evidence:
        rho, p = run_mantel_test(
            overlap, x, [controls[name] for name in covariates], ranks=True, permutations=permutations, seed=seed
        )
        labels = tuple({"pairs": "sample size", "relatedness": "language family"}[name] for name in covariates)
        full_claim, statistic = (
            (f"{claim}, given {' and '.join(labels)}", "partial rho") if covariates else (claim, "Spearman's rho")
        )
        return Evidence(full_claim, statistic, rho, p, len(codes), "Mantel test over languages, one-sided", labels)

    groups = dict.fromkeys([(), *((name,) for name in controls), tuple(controls)])
    tests = [run_test("Overlap follows syntactic similarity", syntax, *covariates) for covariates in groups]
    if "pairs" in controls:
        tests.append(run_test("Overlap follows the smaller language's number of pairs", controls["pairs"]))

    rows, columns = np.nonzero(np.triu(np.isfinite(overlap + syntax), 1))
    frame = pd.DataFrame({"languages": [f"{codes[a]}, {codes[b]}" for a, b in zip(rows, columns, strict=True)]})
    cells = {"similarity": syntax, "overlap": overlap, **controls}
    notes = [f"{len(codes)} languages, {len(frame):,} pairs of them"]
    if unknown := [code for code in all_codes if code not in codes]:
        notes.append(f"No similarity is known for {format_name_list(unknown)}")
    if missing_pairs := [f"{codes[a]}-{codes[b]}" for a, b in np.argwhere(np.triu(np.isnan(syntax), 1))]:
        notes.append(f"No similarity is given for {format_name_list(missing_pairs)}")
    return Relation(
        title="Overlap against syntactic similarity",
        columns=get_frame_columns(frame.assign(**{name: values[rows, columns] for name, values in cells.items()})),
        tests=tuple(tests),
        notes=tuple(notes),
        item="languages",
        x="similarity",
        y="overlap",
        x_measure="syntactic similarity",
        y_measure=SHARED_PERCENT,
    )
