"""The figures of the logit lens and of direct effects."""

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tlloc.decoding.decoded import DirectEffects, LogitLens, TopTokens
from tlloc.decoding.views import describe_prediction, format_decoded_axis_label, has_interval
from tlloc.results.rendering import plot
from tlloc.results.style import BLUE, SKY, escape_label, finalize_figure, get_tick_step, make_error_bars
from tlloc.units.grid import Grid
from tlloc.units.plots import plot_unit_map
from tlloc.units.views import describe_source

_MAX_RANK_COUNT = 5
_MAX_TOKEN_LENGTH = 14
_ROW_HEIGHT = 24  # pixels
_VISIBLE_WHITESPACE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥"})


@plot.register
def _plot_logit_lens(lens: LogitLens) -> go.Figure:
    frame = lens.to_frame()
    top = lens.get_first_top_tokens()
    heights = [260, *([_ROW_HEIGHT * len(frame)] if top else [])]
    figure = make_subplots(len(heights), row_heights=heights, vertical_spacing=80 / (sum(heights) + 80))
    bars = make_error_bars(frame["value"], frame["low"], frame["high"]) if has_interval(lens) else None
    line = go.Scatter(x=frame["layer"], y=frame["value"], error_y=bars, line_color=BLUE, mode="lines+markers")
    figure.add_trace(line, row=1, col=1)
    figure.update_xaxes(title="decoded after this layer", dtick=get_tick_step(len(frame)), row=1)
    figure.update_yaxes(title="score" + ", with 95% CI" * has_interval(lens), rangemode="tozero", row=1)
    notes = [f"The score is the {format_decoded_axis_label(lens)}."]
    if top:
        _add_token_table(figure, top)
        notes.append(f"Below, the likeliest tokens {describe_prediction(lens, top)}. ␣ is a space, and ↵ a newline.")
    title = "Logit lens: the prediction if the model ended after each block"
    return finalize_figure(figure, title, describe_source(lens), *notes, height=sum(heights) + 80 * len(heights) + 40)


def _add_token_table(figure: go.Figure, top: TopTokens) -> None:
    """Add the first text's top tokens as a heatmap of probabilities, in the second row."""
    probabilities = top.probabilities[0, :, :_MAX_RANK_COUNT]
    labels = [
        [f"{_format_token(token)}  {probability:.1%}" for token, probability in zip(tokens, row, strict=False)]
        for tokens, row in zip(top.tokens[0], probabilities, strict=True)
    ]
    heatmap = go.Heatmap(
        z=probabilities,
        x0=1,
        zmin=0,
        zmax=1,
        text=labels,
        texttemplate="%{text}",
        textfont={"size": 11, "color": "black"},
        colorscale=["#f5f9fc", SKY],
        showscale=False,
        xgap=2,
        ygap=2,
        hovertemplate="layer %{y}, rank %{x}: %{text}<extra></extra>",
    )
    figure.add_trace(heatmap, row=2, col=1).update_layout(showlegend=False)
    axis = {"dtick": 1, "showgrid": False, "zeroline": False, "row": 2}
    figure.update_xaxes(title="rank", **axis).update_yaxes(title="layer", autorange="reversed", **axis)


def _format_token(token: str) -> str:
    visible = "".join(c if c.isprintable() else repr(c)[1:-1] for c in token.translate(_VISIBLE_WHITESPACE))
    return escape_label(visible if len(visible) <= _MAX_TOKEN_LENGTH else visible[: _MAX_TOKEN_LENGTH - 1] + "…")


@plot.register
def _plot_direct_effects(effects: DirectEffects) -> go.Figure:
    figure = plot_unit_map(Grid(effects.model, (effects.site,)), effects.values, "nats")
    return finalize_figure(
        figure, f"What each unit adds directly to the {format_decoded_axis_label(effects)}", describe_source(effects)
    )
