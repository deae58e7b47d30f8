"""A circuit as a graph, with a row for each layer and a column for each region.

A node is drawn in each region in which it writes, so edges into keys and values cross from one column to another.
"""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import plotly.graph_objects as go

from tlloc.circuits.views import format_circuit_title
from tlloc.results.style import BLUE, GREEN, ORANGE, escape_label, finalize_figure
from tlloc.units.edge import Edge, Node
from tlloc.units.sets import Units

NodeKey = tuple[Node, str]  # a node in a region

_INPUTS = {"q": ("into a query", ORANGE), "k": ("into a key", GREEN), "v": ("into a value", BLUE)}
_OTHER_INPUT = "into an MLP or the logits", "#8a8a8a"
_ROW_HEIGHT = 40
_CURVE = np.linspace(0, 1, 17)


def plot_circuit_graph(edges: Units) -> go.Figure:
    links, coordinates, columns = compute_graph_layout(edges)
    figure = go.Figure(_make_edge_traces(links, coordinates))
    for (node, region), (x, y) in coordinates.items():
        neurons = " ".join(f"N{index}" for index in node.neurons)
        is_main = neurons and region == _find_main_region(links, node)
        figure.add_annotation(
            x=x,
            y=y,
            text=f"<b>{node}</b>" + (f' <span style="font-size:9px">{neurons}</span>' if is_main else ""),
            hovertext=escape_label(f"{node} at {region or 'all positions'}")
            + f"<br>main neurons: {neurons}" * bool(neurons),
            showarrow=False,
            bgcolor="white" if node.kind == "head" else "#f0f0f0",
            bordercolor="#555555",
            font={"size": 10, "color": "black"},
        )
    for left, right in list(columns.values())[::2]:
        figure.add_vrect(left, right, fillcolor="#f7f7f2", line_width=0, layer="below")
    n_rows = len({y for _, y in coordinates.values()})
    width = max((right for _, right in columns.values()), default=1)
    ticks = {"tickvals": [sum(ends) / 2 for ends in columns.values()], "ticktext": list(map(escape_label, columns))}
    title = "the region in which a node writes" if any(columns) else None
    figure.update_xaxes(**ticks, range=[0, width], title=title, showgrid=False, zeroline=False)
    figure.update_yaxes(visible=False, range=[-0.7, n_rows - 0.3])
    figure.update_layout(legend={"orientation": "h", "y": 1, "yanchor": "bottom"})
    caption = (
        "Read upwards. A line's width is the edge's estimated effect; a dotted one works against the right answer."
    )
    return finalize_figure(
        figure,
        format_circuit_title(edges),
        caption,
        "An MLP lists its main neurons.",
        height=180 + _ROW_HEIGHT * n_rows,
    )


def compute_graph_layout(
    edges: Units,
) -> tuple[dict[Edge, tuple[NodeKey, NodeKey]], dict[NodeKey, tuple[float, int]], dict[str, tuple[float, float]]]:
    """Return each edge's two endpoints, each endpoint's coordinates, and each region's horizontal extent."""
    links = _find_endpoints(edges)
    order = [name for selection in edges.selections for name in selection.stimuli.regions]
    return links, *_compute_coordinates(list(links.values()), order)


def _get_weight(edge: Edge) -> float:
    return 1.0 if edge.score is None else abs(edge.score)


def _find_endpoints(edges: Units) -> dict[Edge, tuple[NodeKey, NodeKey]]:
    """Return each edge's endpoints as (node, region).

    A query, an MLP and the logits are in the edge's region. A key or a value is in the region where its head writes.
    """
    output_weights: dict[Node, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for edge in edges:
        output_weights[edge.source][edge.region] += _get_weight(edge)
    to_logits = Counter(edge.region for edge in edges if edge.target.kind == "logits").most_common(1)

    def find_target(edge: Edge) -> NodeKey:
        node = replace(edge.target, input="")
        if node.kind == "logits":
            return node, to_logits[0][0]
        regions = output_weights.get(node)
        if regions and (edge.target.input in ("k", "v") or edge.region not in regions):
            return node, max(regions, key=regions.__getitem__)
        return node, edge.region

    return {edge: ((edge.source, edge.region), find_target(edge)) for edge in edges}


def _find_main_region(links: dict[Edge, tuple[NodeKey, NodeKey]], node: Node) -> str:
    incident_weights = [
        (_get_weight(edge), region) for edge, ends in links.items() for endpoint, region in ends if endpoint == node
    ]
    return max(incident_weights)[1]


def _compute_coordinates(
    links: list[tuple[NodeKey, NodeKey]], order: list[str]
) -> tuple[dict[NodeKey, tuple[float, int]], dict[str, tuple[float, float]]]:
    keys = sorted({key for link in links for key in link}, key=lambda key: (key[0].depth, key[0].head, key[1]))
    depths = sorted({node.depth for node, _ in keys})
    cells = defaultdict(list)
    for node, region in keys:
        cells[region, depths.index(node.depth)].append((node, region))
    coordinates = dict[NodeKey, tuple[float, int]]()
    columns = {}
    left = 0.0
    for region in dict.fromkeys(
        name for name in (*order, *(cell_region for cell_region, _ in cells)) if any(name == c[0] for c in cells)
    ):
        rows = {row: members for (cell_region, row), members in cells.items() if cell_region == region}
        width = 1.5 + max(map(len, rows.values()))
        for row, members in rows.items():
            # Rows are staggered, so that a line between single nodes does not pass behind the others.
            shift = (row * 0.618 % 1 - 0.5) * 0.6 * (members[0][0].kind in ("head", "mlp"))
            coordinates |= {
                key: (left + width * (n + 0.5 + shift) / len(members), row) for n, key in enumerate(members)
            }
        columns[region] = left, (left := left + width)
    return coordinates, columns


def _make_edge_traces(
    links: dict[Edge, tuple[NodeKey, NodeKey]], coordinates: dict[NodeKey, tuple[float, int]]
) -> list[go.Scatter]:
    max_weight = max(map(_get_weight, links), default=1) or 1
    traces = []
    legend_entries = set()
    for edge in sorted(links, key=_get_weight):
        (x0, y0), (x1, y1) = (coordinates[key] for key in links[edge])
        x1 += {"q": -0.07, "v": 0.07}.get(edge.target.input, 0)
        (name, colour) = _INPUTS.get(edge.target.input, _OTHER_INPUT)
        size = (_get_weight(edge) / max_weight) ** 0.5
        effect = (
            ""
            if edge.score is None
            else f"<br>estimated effect {edge.score:z.3f}, mostly at {escape_label(edge.region)}"
        )
        traces.append(
            go.Scatter(
                x=x0 + (x1 - x0) * _CURVE**2 * (3 - 2 * _CURVE),
                y=y0 + (y1 - y0) * _CURVE,
                mode="lines",
                line={"color": colour, "width": 0.4 + 5 * size, "dash": "dot" if (edge.score or 0) < 0 else "solid"},
                opacity=0.35 + 0.6 * size,
                legendgroup=name,
                showlegend=False,
                hovertemplate=f"{edge.source} → {edge.target}{effect}<extra></extra>",
            )
        )
        legend_entries.add((name, colour))
    legend_traces = [
        go.Scatter(x=[None], y=[None], mode="lines", line={"color": colour, "width": 3}, name=name, legendgroup=name)
        for name, colour in sorted(legend_entries)
    ]
    return traces + legend_traces
