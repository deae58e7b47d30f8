"""The figures of results that span phenomena, languages or checkpoints."""

from itertools import cycle, groupby

import numpy as np
import plotly.graph_objects as go

from tlloc.aggregate.breakdown import Breakdown, Relation
from tlloc.aggregate.cross_ablation import CrossAblation
from tlloc.aggregate.matrix import MEASURES, OverlapMatrix
from tlloc.aggregate.views import describe_condition, describe_outcome, get_cross_leak_warnings
from tlloc.results.formatting import format_number
from tlloc.results.rendering import plot
from tlloc.results.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, escape_label, finalize_figure

_MAX_BARS = 40
_MAX_LABELS = 90  # phenomena; more would not be legible
_BASELINE_COLOURS = dict.fromkeys(("control", "random", "uncontrolled", "uncontrolled_other_agreement"), GREY) | {
    "chance": "#333"
}
# A condition has one colour in every figure.
_COLOURS = dict.fromkeys(("consistency", "intact", "within"), BLUE) | {
    "ablated": RED,
    "across": ORANGE,
    "non_agreement": ORANGE,
    "other_agreement": GREEN,
}
# Marker shapes distinguish the conditions in greyscale print.
_SYMBOLS = ("circle", "diamond", "square", "triangle-up", "x")
_LEGEND = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"}


@plot.register
def _plot_breakdown(table: Breakdown) -> go.Figure:
    averages = table.averages()
    errors = table.standard_errors()
    is_multi_model = len(table.models) > 1
    # Chance is drawn as a line if it is constant across items.
    has_chance_line = "chance" in table.conditions and averages["chance"].nunique() == 1
    conditions = [name for name in table.conditions if not (has_chance_line and name == "chance")]
    as_bars = not table.ordered and len(averages) * len(conditions) <= _MAX_BARS
    is_numeric = table.ordered and averages.index.dtype.kind in "if"
    items = (
        list(averages.index)
        if is_numeric
        else [
            escape_label(describe_condition(str(i)) if table.item in ("category", "control") else i)
            for i in averages.index
        ]
    )

    used_colours = set(map(_COLOURS.get, conditions))
    figure = go.Figure()
    colours = cycle(c for c in (PURPLE, SKY, BLUE, GREEN, ORANGE, RED) if c not in used_colours)
    for name, symbol in zip(conditions, cycle(_SYMBOLS)):
        values = averages[name].to_numpy()
        colour = (_BASELINE_COLOURS | _COLOURS).get(name) or next(colours)
        error_bars = (
            {"array": errors[name].to_numpy(), "thickness": 1, "width": 0, "color": "#333333"}
            if is_multi_model
            else None
        )
        style = {"name": escape_label(describe_condition(name)), "marker_color": colour}
        item, value = ("%{x}", "%{y:.3~g}") if table.ordered else ("%{y}", "%{x:.3~g}")
        style["hovertemplate"] = f"{item}<br>{style['name']}: {value}<extra></extra>"
        if table.ordered:
            figure.add_scatter(
                x=items, y=values, error_y=error_bars, mode="lines+markers", marker_symbol=symbol, **style
            )
        elif as_bars:
            text = None if is_multi_model else [format_number(float(value)) for value in values]
            figure.add_bar(
                x=values,
                y=items,
                error_x=error_bars,
                orientation="h",
                text=text,
                textposition="outside",
                cliponaxis=False,
                **style,
            )
        else:
            figure.add_scatter(
                x=values,
                y=items,
                error_x=error_bars,
                mode="markers",
                orientation="h",
                marker_symbol=symbol,
                marker_size=7,
                cliponaxis=False,
                **style,
            )

    value_axis: dict[str, object] = {
        "title": table.measure,
        "rangemode": "tozero" if as_bars or table.ordered else "normal",
    }
    value_axis |= {} if averages[conditions].any(axis=None) else {"range": [0, 1]}
    if table.ordered:
        axis = (
            {"type": "log", "tickvals": items} if table.item == "pairs" else {} if is_numeric else {"type": "category"}
        )
        figure.update_xaxes(title=table.item, automargin=True, **axis).update_yaxes(**value_axis)
        height = 420
    else:
        item_axis = {"tickfont_size": 12 if as_bars else 11, "range": [len(items) - 0.5, -0.5]}
        figure.update_yaxes(type="category", dtick=1, automargin=True, ticksuffix=" ", **item_axis).update_xaxes(
            **value_axis
        )
        figure.update_yaxes(title="rank" if table.item == "rank" else None)
        height = 160 + len(items) * (14 * len(conditions) + 12 if as_bars else 20)
    if has_chance_line:
        chance_values = [averages["chance"].iloc[0]] * 2
        ends = [items[0], items[-1]]
        line = {"line": {"color": "#333333", "dash": "dot", "width": 1}, "name": "chance", "showlegend": True}
        if table.ordered:
            figure.add_scatter(x=ends, y=chance_values, mode="lines", **line)
        else:
            figure.add_vline(chance_values[0], **line)
    source = f"Mean and standard error over {len(table.models)} models" if is_multi_model else table.models[0]
    finalize_figure(figure, table.title, " · ".join([source, *table.notes]), height=max(height, 260))
    return figure.update_layout(
        legend=_LEGEND,
        showlegend=True,
        margin_t=figure.layout.margin.t + 24,
        bargap=0.25,
        scattermode="overlay" if table.ordered else "group",  # grouped, so that equal values do not overlap
        scattergap=0.3,
    )


@plot.register
def _plot_relation(relation: Relation) -> go.Figure:
    x, y, names = (relation.columns[name] for name in (relation.x, relation.y, relation.item))
    marker = {"color": BLUE, "size": 8 if len(x) < 200 else 5, "opacity": 0.8 if len(x) < 200 else 0.45}
    figure = go.Figure(
        go.Scatter(x=x, y=y, text=list(map(escape_label, names)), mode="markers", marker=marker, hoverinfo="text+x+y")
    )
    for values, update in ((x, figure.update_xaxes), (y, figure.update_yaxes)):
        if np.ptp(values) < 1e-6:  # otherwise the axis would magnify rounding errors
            update(range=[values[0] - 1, values[0] + 1])
    figure.update_layout(xaxis_title=relation.x_measure, yaxis_title=relation.y_measure)
    return finalize_figure(
        figure, relation.title, " · ".join([describe_outcome(relation.tests[0]), *relation.notes[:1]]), height=460
    )


@plot.register
def _plot_overlap_matrix(matrix: OverlapMatrix) -> go.Figure:
    names = list(map(escape_label, matrix.names))
    figure = go.Figure()
    for measure in matrix.measures:
        scale = (
            {"colorscale": "RdBu_r", "zmin": -100} if measure == "correlation" else {"colorscale": "Blues", "zmin": 0}
        )
        figure.add_heatmap(
            z=matrix.average(measure).to_numpy(np.float32),
            x=names,
            y=names,
            zmax=100,
            visible=measure == matrix.measures[0],
            colorbar={"thickness": 14, "len": 0.5, "y": 1, "yanchor": "top"},
            texttemplate="%{z:.0f}" if len(names) <= 16 else None,
            hovertemplate="%{y}<br>%{x}<br>%{z:.1f}<extra></extra>",
            **scale,
        )
    _outline_categories(figure, matrix.categories)
    has_all_labels = len(names) <= _MAX_LABELS
    axis = {"type": "category", "dtick": 1 if has_all_labels else None, "automargin": True, "showgrid": False}
    axis["tickfont_size"] = 11 if len(names) <= 30 else 9
    figure.update_xaxes(**axis, tickangle=-90 if len(names) > 30 else -45, range=[-0.5, len(names) - 0.5])
    figure.update_yaxes(**axis, range=[len(names) - 0.5, -0.5])
    source = f"Mean over {len(matrix.models)} models" if len(matrix.models) > 1 else matrix.models[0]
    side_pixels = 11 * min(len(names), _MAX_LABELS) + 5 * min(max(map(len, matrix.names)), 60)
    finalize_figure(
        figure,
        "Overlap of each pair of phenomena",
        f"{source} · {MEASURES[matrix.measures[0]]}",
        height=max(560, 140 + side_pixels),
    )
    if len(matrix.measures) > 1:
        buttons = [
            {
                "label": MEASURES[m],
                "method": "update",
                "args": [
                    {"visible": [m == other for other in matrix.measures]},
                    {"title.subtitle.text": escape_label(f"{source} · {MEASURES[m]}")},
                ],
            }
            for m in matrix.measures
        ]
        figure.update_layout(
            updatemenus=[{"buttons": buttons, "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom", "pad": {"b": 8}}]
        )
    return figure


@plot.register
def _plot_cross_ablation(matrix: CrossAblation) -> go.Figure:
    rows = [escape_label(f"{name} ({damage:z.2f})") for name, damage in zip(matrix.sets, matrix.damage, strict=True)]
    heatmap = go.Heatmap(
        z=100 * matrix.drop,
        x=list(map(escape_label, matrix.phenomena)),
        y=rows,
        colorscale="RdBu_r",
        zmid=0,
        colorbar={"title": "points", "thickness": 14},
        texttemplate="%{z:.0f}" if len(matrix.phenomena) <= 20 else None,
        hovertemplate="units of %{y}<br>on %{x}: %{z:.1f} points<extra></extra>",
    )
    axis = {"type": "category", "dtick": 1, "automargin": True, "tickfont": {"size": 11}, "showgrid": False}
    figure = go.Figure(heatmap).update_xaxes(
        **axis, tickangle=-40, title="tested on", range=[-0.5, len(matrix.phenomena) - 0.5]
    )
    figure.update_yaxes(**axis, range=[len(rows) - 0.5, -0.5], title="units ablated")
    if matrix.sets[: len(matrix.phenomena)] == matrix.phenomena:
        _outline_categories(figure, matrix.categories)
    notes = [
        f"{matrix.model} · up to {max(matrix.n_pairs):,} pairs a column",
        "In brackets: the rise in loss on unrelated text, in nats per token.",
        *get_cross_leak_warnings(matrix),
    ]
    return finalize_figure(figure, "Drop in accuracy under each set of units", *notes, height=340 + 26 * len(rows))


def _outline_categories(figure: go.Figure, categories: tuple[str, ...]) -> None:
    shapes = []
    start = -0.5
    for category, members in groupby(categories):
        stop = start + len(list(members))
        if category:
            shapes.append(
                {
                    "type": "rect",
                    "x0": start,
                    "x1": stop,
                    "y0": start,
                    "y1": stop,
                    "line": {"color": "black", "width": 1},
                }
            )
        start = stop
    figure.update_layout(shapes=shapes)
