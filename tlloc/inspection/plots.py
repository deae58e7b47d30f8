"""The figures of one unit."""

import plotly.graph_objects as go

from tlloc.inspection.classes import get_histogram_classes
from tlloc.inspection.inspection import Inspection
from tlloc.inspection.summary_text import describe_pooling
from tlloc.localization.contrast import uses_positive_part
from tlloc.results.rendering import plot
from tlloc.results.style import BLUE, ORANGE, escape_label, finalize_figure
from tlloc.stimuli.pairs import Pairs
from tlloc.units.views import describe_source


@plot.register
def _plot_inspection(page: Inspection) -> go.Figure:
    if len(page.activations) == 1:
        return _plot_tokens(page)
    classes = get_histogram_classes(page.stimuli, page.activations, page.preference)
    figure = go.Figure()
    for (name, values), colour in zip(classes.items(), (BLUE, ORANGE), strict=False):
        figure.add_histogram(
            x=values, name=escape_label(name), marker_color=colour, opacity=0.6, bingroup="both", nbinsx=30
        )
    axis_title = f"activation {escape_label(describe_pooling(page))}"
    figure.update_layout(barmode="overlay", xaxis_title=axis_title, yaxis_title="texts")
    means = "Mean " + ", ".join(f"{values.mean():z.3g} on {name}" for name, values in classes.items())
    if not isinstance(page.stimuli, Pairs):
        return finalize_figure(figure, f"{page.unit}: activation on each text", describe_source(page), means)
    rectifier = "the positive part" if uses_positive_part(page.provenance, (page.unit.site,)) else "absolute values"
    title = f"{page.unit}: Cohen's d {page.effect_size:z.2f}, on {rectifier}"
    return finalize_figure(figure, title, describe_source(page), means)


def _plot_tokens(page: Inspection) -> go.Figure:
    """Plot one text's activations. The first token is an outlier, and is omitted unless the unit is read there."""
    example = page.examples[0]
    start = min(example.read_index or 0, 1)
    labels = [escape_label(token) for token in example.tokens[start:]]
    figure = go.Figure(go.Bar(y=example.values[start:], hovertext=labels, marker_color=BLUE))
    figure.update_xaxes(title="token", tickvals=list(range(len(labels))), ticktext=labels)
    figure.update_yaxes(title="activation")
    return finalize_figure(figure, f"{page.unit}: activation at each token", describe_source(page))
