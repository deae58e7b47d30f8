"""The figures of a circuit and of its test."""

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tlloc.circuits.circuit_check import CircuitCheck
from tlloc.circuits.graph import plot_circuit_graph
from tlloc.circuits.views import CURVES, format_circuit_check_title
from tlloc.results.rendering import plot
from tlloc.results.style import BLUE, GREY, ORANGE, finalize_figure, make_error_bars
from tlloc.units.kinds import EdgeKind
from tlloc.units.plots import plot_set
from tlloc.units.sets import Units
from tlloc.units.views import describe_source

_COLOURS = {"circuit": BLUE, "attribution": ORANGE, "random": GREY}
_AXES = {"faithfulness": "faithfulness (1 is the whole model)", "error": "error (0 is the whole model)"}


@plot.register
def _plot_circuit_check(check: CircuitCheck) -> go.Figure:
    figure = make_subplots(cols=2, horizontal_spacing=0.12)
    frame = check.to_frame()
    for column, (measure, title) in enumerate(_AXES.items(), start=1):
        for name in check.curves:
            rows = frame[frame["set"] == name]
            y, low, high = (rows[measure + suffix].to_numpy() for suffix in ("", "_low", "_high"))
            line = go.Scatter(x=rows["edges"], y=y, error_y=make_error_bars(y, low, high), marker_color=_COLOURS[name])
            figure.add_trace(
                line.update(name=CURVES[name], legendgroup=name, showlegend=column == 1), row=1, col=column
            )
        figure.update_yaxes(title=title, rangemode="tozero", row=1, col=column)
    figure.update_xaxes(title="edges", type="log", tickvals=sorted(set(frame["edges"])))
    return finalize_figure(
        figure, format_circuit_check_title(check), describe_source(check), "Bars are 95% intervals over pairs."
    )


@plot_set.register
def _plot_circuit(kind: EdgeKind, edges: Units) -> go.Figure:
    return plot_circuit_graph(edges)
