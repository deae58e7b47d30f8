"""The figures of scores and tokens."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tlloc.core.errors import format_excerpt
from tlloc.results.rendering import plot
from tlloc.results.style import BLUE, ORANGE, RED, escape_label, finalize_figure, get_tick_step
from tlloc.scoring.scores import Scores, TextScores
from tlloc.scoring.tokenization import TextTokenization, Tokenization
from tlloc.scoring.views import describe_difference, describe_metric
from tlloc.units.views import describe_source

_MAX_BAR_COUNT = 16


@plot.register
def _plot_scores(scores: Scores) -> go.Figure:
    figure = go.Figure()
    (name, unit) = describe_metric(scores)
    if not scores.has_accuracy:
        for side, values, colour in (("good", scores.good, BLUE), ("bad", scores.bad, ORANGE)):
            figure.add_histogram(x=values, name=side, marker_color=colour, bingroup="both")
        figure.update_layout(xaxis_title=name + f" ({unit})" * bool(unit), yaxis_title="texts")
        return finalize_figure(figure, f"Distribution of {name}", describe_source(scores))
    width = max(np.ptp(scores.margin), np.abs(scores.margin).max(), 1e-6) / 40
    # One bin ends exactly at zero, so that no bar mixes right and wrong pairs.
    centres = (np.ceil(scores.margin / width) - 0.5) * width
    for outcome, mask, colour in (("right", scores.correct, BLUE), ("wrong", ~scores.correct, RED)):
        x, counts = np.unique(centres[mask], return_counts=True)
        figure.add_bar(x=x, y=counts, width=width, name=outcome, marker_color=colour)
    margin = describe_difference(scores) if scores.pairs.answers is None else f"{name} on the good prompt"
    figure.update_layout(barmode="overlay", xaxis_title=margin + f" ({unit})" * bool(unit), yaxis_title="pairs")
    figure.update_xaxes(rangemode="tozero").add_vline(0, line={"color": "black", "width": 1})
    low, high = scores.interval
    return finalize_figure(
        figure, f"Accuracy {scores.accuracy:.1%} (95% CI {low:.1%} to {high:.1%})", describe_source(scores)
    )


@plot.register
def _plot_text_scores(scores: TextScores) -> go.Figure:
    name, unit = describe_metric(scores)
    axis_title = name + f" ({unit})" * bool(unit)
    if len(scores.values) > _MAX_BAR_COUNT:
        figure = go.Figure(go.Histogram(x=scores.values, marker_color=BLUE)).update_yaxes(title="texts")
    else:
        texts = [
            escape_label(f"{index}: {format_excerpt(text, 50)}") for index, text in enumerate(scores.stimuli.strings)
        ]
        figure = go.Figure(go.Bar(x=scores.values, y=texts, orientation="h", marker_color=BLUE))
        figure.update_yaxes(autorange="reversed", automargin=True)
    return finalize_figure(figure.update_xaxes(title=axis_title), f"Each text's {name}", describe_source(scores))


@plot.register
def _plot_tokenization(report: Tokenization) -> go.Figure:
    figure = make_subplots(cols=2, shared_yaxes=True, horizontal_spacing=0.06)
    distances = (report.read_good[:, 1] - 1 - report.first_difference)[~report.identical]
    panels = {
        "tokens from the first difference to where units are read": distances,
        "good minus bad token count": report.extra_tokens,
    }
    for column, (name, values) in enumerate(panels.items(), start=1):
        x, counts = np.unique(values, return_counts=True)
        figure.add_bar(x=x, y=counts, width=0.8, marker_color=BLUE, name="", showlegend=False, row=1, col=column)
        first = min([0, *x]) - 1
        last = max([0, *x]) + 1
        figure.update_xaxes(title=name, range=[first, last], dtick=get_tick_step(last - first), row=1, col=column)
    return finalize_figure(figure.update_yaxes(title="pairs", col=1), "Where pairs differ", describe_source(report))


@plot.register
def _plot_text_tokenization(report: TextTokenization) -> go.Figure:
    lengths, counts = np.unique(list(map(len, report.tokens)), return_counts=True)
    figure = go.Figure(go.Bar(x=lengths, y=counts, width=0.8, marker_color=BLUE))
    figure.update_xaxes(
        title="tokens, special ones included", range=[0, lengths[-1] + 1], dtick=get_tick_step(lengths[-1] + 1)
    )
    figure.update_yaxes(title="texts", dtick=get_tick_step(2 * int(counts.max())))
    return finalize_figure(figure, "Length of the texts", describe_source(report))
