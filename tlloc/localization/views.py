"""Text summaries of rankings, activations and overlaps."""

from tlloc.core.errors import format_name_list
from tlloc.localization.activations import Activations, TextActivations
from tlloc.localization.comparison import Comparison
from tlloc.localization.overlap import Overlap
from tlloc.localization.ranking import Ranking
from tlloc.localization.statistics import get_statistic
from tlloc.results.formatting import format_correlation, format_count
from tlloc.results.rendering import MAX_DISPLAY_ROWS, Summary, summarize
from tlloc.stimuli.covariates import MEASURED
from tlloc.stimuli.positions import describe_positions
from tlloc.units.views import describe_sites, describe_source


def describe_statistic(ranking: Ranking) -> str:
    settings = ranking.settings
    parts = [get_statistic(ranking.statistic).title]
    parts += ["net of damage"] * ("net_of_damage" in settings) + ["signed"] * ("absolute" in settings)
    if "positive_part" in settings:
        parts.append("positive part" if len(ranking.sites) == 1 else "positive part of neurons")
    parts += [{"bad": "bad above good", "both": "either way"}[settings["tail"]]] if "tail" in settings else []
    if "controlled_for" in settings:
        names = " and ".join(MEASURED.get(name, name) for name in settings["controlled_for"])
        parts.append(f"{'matched on' if settings['matched'] else 'given'} {names}")
    if "metric" in settings:
        parts.append(f"by {settings['metric'] if isinstance(settings['metric'], str) else 'your metric'}")
    return ", ".join(parts) + describe_positions(settings.get("positions"))


def format_position_labels(ranking: Ranking) -> list[str]:
    labels = zip(ranking.positions, ranking.tokens, strict=True)
    return [f"@{position} {token!r}" if token else f"@{position}" for position, token in labels]


def format_means(ranking: Ranking, count: int) -> tuple[list[str], list[list[str]]]:
    """Return the header and the cells of the first `count` units' two means. Both are empty if it has no means."""
    top_indices = ranking.order[:count]
    if ranking.means is None:
        return [], [[] for _ in top_indices]
    return ["mean on good", "mean on bad"], [
        [f"{side.flat[index]:z.3g}" for side in ranking.means] for index in top_indices
    ]


@summarize.register
def _summarize_ranking(ranking: Ranking) -> Summary:
    top_indices = ranking.order[:MAX_DISPLAY_ROWS]
    mean_header, mean_cells = format_means(ranking, MAX_DISPLAY_ROWS)
    rows = [
        [str(unit), f"{value:#.3g}", *means]
        for unit, value, means in zip(
            ranking.grid.get_units_at(top_indices), ranking.values.flat[top_indices], mean_cells, strict=True
        )
    ]
    facts = [("from", describe_source(ranking))]
    if n_constant := ranking.grid.size - len(ranking.order):
        label = "constant or never positive" if "positive_part" in ranking.settings else "constant"
        facts.append((label, f"{format_count(n_constant, 'unit')}, never selected"))
    if information := ranking.settings.get("information"):
        facts.append(("left by the control", f"{information:.0%} of the information"))
    title = f"Ranking of {ranking.grid.size:,} {describe_sites(ranking.sites)}"
    if ranking.positions:
        title = (
            f"Ranking of {describe_sites(ranking.sites)} at each of {format_count(len(ranking.positions), 'position')}"
        )
        if any(ranking.tokens):
            facts.append(("tokens", format_name_list(format_position_labels(ranking))))
    return Summary(
        title, facts, ["unit", describe_statistic(ranking), *mean_header], rows, len(ranking.order) - len(rows)
    )


@summarize.register
def _summarize_activations(acts: Activations | TextActivations) -> Summary:
    arrays = [acts.values] if isinstance(acts, TextActivations) else [acts.good, acts.bad]
    n_layers, width = acts.grid.shape
    size = f"{n_layers} layers × {width:,} units, {sum(array.nbytes for array in arrays) / 1e6:,.1f} MB"
    return Summary(f"Activations of {describe_sites(acts.sites)}", [("from", describe_source(acts)), ("size", size)])


@summarize.register
def _summarize_overlap(overlap: Overlap) -> Summary:
    indices = range(min(len(overlap.names), MAX_DISPLAY_ROWS + 1))
    rows = [[f"{i + 1}. {overlap.names[i]}", *(f"{v:.1f}" for v in overlap.values[i, : len(indices)])] for i in indices]
    facts = [("model", str(overlap.model))] if overlap.model else []
    if (chance := overlap.chance) is not None:
        facts.append(("chance", " to ".join(dict.fromkeys(f"{c:.3g}%" for c in (chance.min(), chance.max())))))
    header = ["% of these units, also in", *(f"{i + 1}." for i in indices)]
    return Summary(
        f"Overlap of {format_count(len(overlap.names), 'set')}", facts, header, rows, len(overlap.names) - len(rows)
    )


@summarize.register
def _summarize_comparison(comparison: Comparison) -> Summary:
    sides = {"first": comparison.first, "second": comparison.second}
    facts = [(name, f"{describe_statistic(ranking)} · {describe_source(ranking)}") for name, ranking in sides.items()]
    facts += [
        (f"shared by the top {comparison.k:,}", format_count(len(comparison.shared), "unit")),
        ("Spearman's rho", format_correlation(comparison.correlation)),
    ]
    return Summary(f"Two rankings of {describe_sites(comparison.first.sites)}", facts)
