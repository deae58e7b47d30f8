"""The displays of the controls."""

from tlloc.controls.consistency import Consistency
from tlloc.controls.covariates import Covariates
from tlloc.controls.replication import FoldRankings
from tlloc.controls.resampled import Stability
from tlloc.localization.statistics import ATTRIBUTIONS
from tlloc.localization.views import describe_statistic, format_means
from tlloc.results.formatting import format_count
from tlloc.results.rendering import MAX_DISPLAY_ROWS, Summary, summarize
from tlloc.units.views import describe_sites, describe_source


def describe_control(check: Consistency) -> str:
    return "labels swapped in every other pair" if check.statistic in ATTRIBUTIONS else "good against good sentences"


@summarize.register
def _summarize_consistency(result: Consistency) -> Summary:
    return Summary(
        f"Consistency of the top {result.k:,} {describe_sites(result.sites)} over {len(result.folds)} folds",
        [
            ("from", describe_source(result)),
            ("consistency", f"{result.consistency:.1f}%  ({len(result.shared):,} selected by every fold)"),
            ("control", f"{result.control:.1f}%  ({describe_control(result)})"),
            ("chance", f"{result.chance:.3g}%"),
        ],
    )


@summarize.register
def _summarize_stability(stability: Stability) -> Summary:
    top_rows = stability.to_frame().head(MAX_DISPLAY_ROWS).itertuples(index=False)
    rows = [
        [row.unit, f"{row[4]:#.3g}", f"{row.low:#.3g} to {row.high:#.3g}", f"{row.stability:.0%}"] for row in top_rows
    ]
    mean_header, mean_cells = format_means(stability.ranking, MAX_DISPLAY_ROWS)
    rows = [[*row, *means] for row, means in zip(rows, mean_cells, strict=True)]
    facts = [
        ("from", describe_source(stability.ranking)),
        ("stable", f"{len(stability.stable()):,} are in the top in 80% or more"),
    ]
    header = ["unit", describe_statistic(stability.ranking), "95% CI", "in the top", *mean_header]
    title = f"Stability of the top {stability.k:,} units over {stability.resamples:,} resamples"
    return Summary(title, facts, header, rows, len(stability.ranking.order) - len(rows))


@summarize.register
def _summarize_fold_rankings(rankings: FoldRankings) -> Summary:
    first = rankings.folds[0]
    title = f"Rankings of {describe_sites(first.sites)} in {len(rankings.folds)} folds"
    return Summary(title, [("from", describe_source(rankings)), ("by", describe_statistic(first))])


@summarize.register
def _summarize_covariates(covariates: Covariates) -> Summary:
    by_label = covariates.to_frame().groupby("label", sort=False)
    rows = []
    for name, values in covariates.values.items():
        if isinstance(values[0], str):
            rows.append([name, *(format_count(count, "value") for count in by_label[name].nunique())])
        else:
            rows.append([name, *(f"mean {mean:.2f}" for mean in by_label[name].mean())])
    return Summary("Covariates", [("from", describe_source(covariates))], ["", "good", "bad"], rows)
