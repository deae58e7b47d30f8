"""The figures of the controls."""

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tlloc.controls.consistency import Consistency
from tlloc.controls.covariates import Covariates
from tlloc.controls.replication import FoldRankings
from tlloc.controls.resampled import Stability
from tlloc.controls.views import describe_control
from tlloc.results.rendering import plot
from tlloc.results.style import BLUE, GREY, ORANGE, escape_label, finalize_figure
from tlloc.stimuli.covariates import MEASURED
from tlloc.units.views import describe_sites, describe_source


@plot.register
def _plot_consistency(result: Consistency) -> go.Figure:
    percents = [result.consistency, result.control, result.chance]
    bars = go.Bar(
        x=["good against bad", f"control: {describe_control(result)}", "chance"],
        y=percents,
        text=[f"{percent:.3g}%" for percent in percents],
        textposition="outside",
        cliponaxis=False,
        marker_color=[BLUE, GREY, GREY],
        hoverinfo="x+text",
    )
    figure = go.Figure(bars).update_yaxes(title=f"selected in each of {len(result.folds)} folds (%)", range=[0, 105])
    return finalize_figure(
        figure, f"Consistency of the top {result.k:,} {describe_sites(result.sites)}", describe_source(result)
    )


@plot.register
def _plot_stability(stability: Stability) -> go.Figure:
    frame = stability.to_frame().head(3 * stability.k)
    points = go.Scatter(
        x=frame.index + 1,
        y=100 * frame["stability"],
        text=frame["unit"],
        mode="markers",
        marker={"color": BLUE, "size": 5},
    )
    figure = go.Figure(points).add_vline(stability.k + 0.5, line={"color": GREY, "dash": "dot"})
    figure.update_xaxes(title="rank on all pairs").update_yaxes(
        title=f"in the top {stability.k:,} (% of resamples)", range=[-2, 102]
    )
    return finalize_figure(
        figure, f"Stability over {stability.resamples:,} resamples", describe_source(stability.ranking)
    )


@plot.register
def _plot_fold_rankings(rankings: FoldRankings) -> go.Figure:
    return plot(rankings.consistency(n=max(rankings.folds[0].grid.size // 100, 1)))


@plot.register
def _plot_covariates(covariates: Covariates) -> go.Figure:
    frame = covariates.to_frame()
    names = list(covariates.values)
    figure = make_subplots(rows=len(names), vertical_spacing=0.45 / len(names))
    for row, name in enumerate(names, start=1):
        values = frame[name]
        is_text = frame[name].dtype.kind not in "if"
        is_shown = values.isin(values.value_counts().index[:15]) if is_text else values.notna()
        for side, colour in (("good", BLUE), ("bad", ORANGE)):
            x = values[is_shown & (frame["label"] == side)]
            style = {
                "name": side,
                "marker_color": colour,
                "legendgroup": side,
                "showlegend": row == 1,
                "bingroup": name,
            }
            figure.add_histogram(x=x.map(escape_label) if is_text else x, row=row, col=1, **style)
        figure.update_xaxes(title=MEASURED[name], type="category" if is_text else "linear", row=row)
    return finalize_figure(
        figure.update_yaxes(title="sentences"), "Covariates", describe_source(covariates), height=120 + 190 * len(names)
    )
