"""The figures of attributions checked against real edits."""

import plotly.graph_objects as go

from tlloc.attribution.estimate_check import EstimateCheck
from tlloc.attribution.views import format_estimate_check_title
from tlloc.results.formatting import format_correlation
from tlloc.results.rendering import plot
from tlloc.results.style import BLUE, GREY, finalize_figure
from tlloc.units.views import describe_source


@plot.register
def _plot_estimate_check(check: EstimateCheck) -> go.Figure:
    bounds = [min(0, check.estimated.min(), check.actual.min()), max(check.estimated.max(), check.actual.max())]
    figure = go.Figure(go.Scatter(x=bounds, y=bounds, mode="lines", line={"color": GREY, "dash": "dot"}, name="equal"))
    figure.add_scatter(
        x=check.estimated, y=check.actual, text=check.units.names, mode="markers", marker_color=BLUE, name="units"
    )
    figure.update_layout(
        xaxis_title="estimated fall in the good-bad difference (nats)", yaxis_title="actual fall (nats)"
    )
    return finalize_figure(
        figure,
        format_estimate_check_title(check),
        describe_source(check),
        f"Pearson's r: {format_correlation(check.correlation)}",
    )
