"""The figures of rankings, activations and overlaps."""

import numpy as np
import plotly.graph_objects as go

from tlloc.localization.activations import Activations, TextActivations
from tlloc.localization.comparison import Comparison
from tlloc.localization.overlap import Overlap
from tlloc.localization.ranking import Ranking
from tlloc.localization.statistics import get_statistic
from tlloc.localization.views import describe_statistic, format_position_labels
from tlloc.results.formatting import format_correlation, format_count
from tlloc.results.rendering import plot
from tlloc.results.style import BLUE, ORANGE, escape_label, finalize_figure, get_tick_step
from tlloc.units.plots import plot_unit_map
from tlloc.units.views import describe_sites, describe_source

_MAX_CIRCLED_UNITS = 50
_DEFAULT_EDGE_COUNT = 100
_MAX_LABELLED_CELLS = 12  # per axis
_MAX_POINTS = 4000


def _plot_by_position(ranking: Ranking) -> go.Figure:
    """Draw each layer's and position's unit of the largest absolute value."""
    strongest = np.abs(ranking.values).argmax(axis=2)
    flat_indices = np.ravel_multi_index((*np.indices(strongest.shape), strongest), ranking.values.shape).T
    names = [[escape_label(unit) for unit in ranking.grid.get_units_at(row)] for row in flat_indices]
    heatmap = go.Heatmap(
        z=ranking.values.flat[flat_indices],
        x=list(map(escape_label, format_position_labels(ranking))),
        y=list(ranking.grid.layers),
        text=names,
        colorscale="RdBu_r",
        zmid=0,
        colorbar={"title": "" if "metric" in ranking.settings else "nats", "thickness": 14},
        hovertemplate="%{text}: %{z:.3g}<extra></extra>",
    )
    figure = go.Figure(heatmap).update_xaxes(title="position", type="category", tickangle=-45, automargin=True)
    figure.update_yaxes(title="layer", dtick=get_tick_step(len(ranking.grid.layers)))
    meaning = "Each cell is its strongest unit: the estimated fall in the score if that unit is removed there."
    return finalize_figure(figure, describe_statistic(ranking), describe_source(ranking), meaning, height=480)


@plot.register(Ranking)
def plot_ranking(ranking: Ranking, circled: int | None = None) -> go.Figure:
    if ranking.positions:
        return _plot_by_position(ranking)
    if not ranking.kind.has_activations:
        return ranking.top(n=min(circled or _DEFAULT_EDGE_COUNT, len(ranking.order))).plot()
    grid = ranking.grid
    statistic = describe_statistic(ranking)
    scale = "" if "metric" in ranking.settings else get_statistic(ranking.statistic).symbol
    figure = plot_unit_map(grid, np.where(ranking.constant, np.nan, ranking.values), scale)
    figure.update_coloraxes(cmid=ranking.neutral)
    # A wide map has more units than pixels, so circle the top units to keep them visible.
    top_indices = ranking.order[: circled or min(_MAX_CIRCLED_UNITS, max(grid.size // 100, 1))]
    units = list(zip(grid.get_units_at(top_indices), ranking.values.flat[top_indices], strict=True))
    for column, site in enumerate(grid.sites, start=1):
        site_units = [(unit, value) for unit, value in units if unit.site == site]
        circles = go.Scatter(
            x=[unit.index for unit, _ in site_units],
            y=[unit.layer for unit, _ in site_units],
            text=[f"{unit}: {value:.3g}" for unit, value in site_units],
            mode="markers",
            marker={"symbol": "circle-open", "color": "black", "size": 8},
            hoverinfo="text",
            showlegend=False,
        )
        figure.add_trace(circles, row=1, col=column)
    if ranking.is_attribution and units and units[-1][1] > 0:
        # Attributions have long tails, beside which every other unit would be blank.
        figure.update_coloraxes(cmin=-units[-1][1], cmax=units[-1][1])
    title = f"{statistic}; {format_count(len(top_indices), 'top unit')} circled"
    return finalize_figure(figure, title, describe_source(ranking))


@plot.register
def _plot_activations(activations: Activations) -> go.Figure:
    return plot_ranking(activations.contrast())


@plot.register
def _plot_text_activations(activations: TextActivations) -> go.Figure:
    figure = plot_unit_map(activations.grid, means := activations.values.mean(axis=0), "activation")
    # A few outlier dimensions would otherwise leave all other units blank.
    limit = float(np.quantile(np.abs(means[activations.grid.is_unit]), 0.99))
    figure.update_coloraxes(cmin=-limit, cmax=limit)
    note = "The colour scale ends at the 99th percentile of the absolute values."
    return finalize_figure(figure, "Each unit's mean activation", describe_source(activations), note)


@plot.register
def _plot_overlap(overlap: Overlap) -> go.Figure:
    names = [escape_label(name) for name in overlap.names]
    is_small = len(names) <= _MAX_LABELLED_CELLS
    heatmap = go.Heatmap(
        z=overlap.values,
        x=names,
        y=names,
        zmin=0,
        zmax=100,
        colorscale="Blues",
        colorbar={"title": "%", "thickness": 14},
        texttemplate="%{z:.0f}" if is_small else None,
        hovertemplate="%{z:.1f}% of %{y}<br>are also in %{x}<extra></extra>",
    )
    axis = {"type": "category", "dtick": 1, "automargin": True, "tickfont": {"size": 12 if is_small else 9}}
    figure = go.Figure(heatmap).update_xaxes(**axis, tickangle=-45).update_yaxes(**axis, autorange="reversed")
    title = "Share of each row's units that the column has too"
    return finalize_figure(figure, title, str(overlap.model or ""), height=max(520, 320 + 12 * len(names)))


@plot.register
def _plot_comparison(comparison: Comparison) -> go.Figure:
    first, second = comparison.first, comparison.second
    first_top, second_top = first.order[: comparison.k], second.order[: comparison.k]
    # Both tails of both rankings, so that leaving out part of the middle hides no outlier.
    tails = np.union1d(first.order[-comparison.k :], second.order[-comparison.k :])
    background = np.union1d(tails, first.grid.flat_indices[:: -(-first.grid.size // _MAX_POINTS)])
    groups = {
        "other units": (np.setdiff1d(background, np.union1d(first_top, second_top)), "#c8c8c8"),
        "top on the x axis": (np.setdiff1d(first_top, second_top), BLUE),
        "top on the y axis": (np.setdiff1d(second_top, first_top), ORANGE),
        "top on both": (np.intersect1d(first_top, second_top), "black"),
    }
    figure = go.Figure()
    for name, (indices, colour) in groups.items():
        x = first.values.flat[indices]
        y = second.values.flat[indices]
        text = first.grid.describe_units(indices)["unit"]
        figure.add_scatter(x=x, y=y, text=text, name=name, mode="markers", marker={"color": colour, "size": 5})
    x_title, y_title = (f"{describe_statistic(r)}<br>{escape_label(r.stimuli.name)}" for r in (first, second))
    notes = f"{comparison.model} · Spearman's rho {format_correlation(comparison.correlation)}"
    if len(background) < first.grid.size:
        notes += " · of the middle ranks, an even sample is drawn"
    for ranking, update in ((first, figure.update_xaxes), (second, figure.update_yaxes)):
        # The damage penalty gives a few units very negative values.
        if (maximum := ranking.values.max()) > 0 and ranking.values.min() < -3 * maximum:
            update(range=[-1.1 * maximum, 1.1 * maximum])
            notes += f" · {(ranking.values < -1.1 * maximum).sum():,} lie below the range shown"
    title = f"{len(comparison.shared):,} of the top {comparison.k:,} {describe_sites(first.sites)} are shared"
    return finalize_figure(figure.update_layout(xaxis_title=x_title, yaxis_title=y_title), title, notes, height=520)
