"""The figures of sets of units."""

from collections import Counter
from functools import singledispatch

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tlloc.results.rendering import plot
from tlloc.results.style import BLUE, GREY, ORANGE, RED, finalize_figure, get_tick_step
from tlloc.units.direction import Direction
from tlloc.units.grid import Grid
from tlloc.units.kinds import UnitKind
from tlloc.units.sets import Units
from tlloc.units.sites import INDEXED_SITES, describe_site
from tlloc.units.views import describe_sites


@plot.register
def _plot_units(units: Units) -> go.Figure:
    return plot_set(units.kind, units)


@singledispatch
def plot_set(kind: UnitKind, units: Units) -> go.Figure:
    figure = go.Figure()
    for site, colour in zip(units.sites, (BLUE, ORANGE, RED, GREY, "black"), strict=False):
        layers = Counter(unit.layer for unit in units if unit.site == site)
        figure.add_bar(x=list(layers), y=list(layers.values()), name=describe_site(site), marker_color=colour)
    n_layers = max([units.model.n_layers if units.model else 1, *(unit.layer + 1 for unit in units)])
    figure.update_xaxes(title="layer", range=[-0.6, n_layers - 0.4], dtick=get_tick_step(n_layers))
    figure.update_layout(barmode="stack", yaxis_title="units")
    return finalize_figure(figure, f"{len(units):,} {describe_sites(units.sites)} by layer", str(units.model or ""))


def plot_unit_map(grid: Grid, values: np.ndarray, name: str) -> go.Figure:
    """Layer by unit, with a panel for each site and one colour scale, centred on zero."""
    values = np.where(grid.is_unit, values, np.nan)
    figure = make_subplots(cols=len(grid.sites), shared_yaxes=True, horizontal_spacing=0.03)
    for column, (site, columns) in enumerate(grid.columns.items(), start=1):
        hover = f"L%{{y}}.{INDEXED_SITES[site].letter}%{{x}}: %{{z:.3g}}<extra></extra>"
        heatmap = go.Heatmap(
            z=values[:, columns].astype(np.float32), y=list(grid.layers), coloraxis="coloraxis", hovertemplate=hover
        )
        figure.add_trace(heatmap, row=1, col=column)
        width = grid.model.get_site_width(site)
        step = get_tick_step(width) if site == "head" else None
        figure.update_xaxes(
            title=INDEXED_SITES[site].description, range=[-0.5, width - 0.5], dtick=step, row=1, col=column
        )
    n_layers = max(grid.model.n_layers, grid.layers[-1] + 1)  # an SAE may be numbered one past the last block
    figure.update_yaxes(range=[-0.5, n_layers - 0.5], dtick=get_tick_step(n_layers), showgrid=False, zeroline=False)
    figure.update_yaxes(title="layer", col=1).update_xaxes(showgrid=False, zeroline=False)
    return figure.update_layout(
        coloraxis={"colorscale": "RdBu_r", "cmid": 0, "colorbar": {"title": name, "thickness": 14}}
    )


@plot.register
def _plot_direction(direction: Direction) -> go.Figure:
    figure = go.Figure(go.Bar(y=np.linalg.norm(direction.vectors, axis=0), marker_color=BLUE, marker_line_width=0))
    figure.update_layout(xaxis_title=describe_site(direction.space), yaxis_title="size of the coordinate", bargap=0)
    source = direction.model or "a given vector"
    return finalize_figure(figure, str(direction), f"{source} · each unit's weight in the direction")
