"""The figures of ablations and patches."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tlloc.interventions.ablation import Ablation
from tlloc.interventions.dose_response import DoseCurve, get_primary_metric
from tlloc.interventions.patching import Patching
from tlloc.interventions.views import (
    describe_patch_scale,
    format_ablation_title,
    format_patch_title,
    get_leak_warnings,
    get_patch_notes,
)
from tlloc.results.rendering import plot
from tlloc.results.style import BLUE, GREY, ORANGE, RED, escape_label, finalize_figure, get_tick_step, make_error_bars
from tlloc.scoring.views import describe_metric
from tlloc.units.views import describe_source

_THIN_LINE = {"color": "black", "width": 1}
_MAX_DISPLAYED_HEADS = 20


@plot.register
def _plot_ablation(effect: Ablation) -> go.Figure:
    frame, figure = effect.to_frame(), go.Figure()
    values, bars, axis, scale = _get_plot_values(frame, effect)
    figure.add_bar(
        x=frame["condition"] if effect.intervention.fill else frame["condition"].replace("ablated", "steered"),
        y=values,
        error_y=bars,
        marker_color=[BLUE, RED] + [GREY] * len(effect.controls),
        texttemplate="%{y:.3g}",
        textposition="inside",
        insidetextanchor="start",
        insidetextfont={"color": "white"},
        hovertemplate="%{x}: %{y:.3g}<extra></extra>",
    )
    if scale == 100:
        figure.add_hline(50, line=_THIN_LINE | {"dash": "dot"})
    return finalize_figure(
        figure.update_yaxes(**axis), format_ablation_title(effect), describe_source(effect), *get_leak_warnings(effect)
    )


@plot.register
def _plot_dose_curve(curve: DoseCurve) -> go.Figure:
    frame = curve.to_frame()
    last = curve.effects[-1]
    values, bars, axis, scale = _get_plot_values(frame, last)
    figure = make_subplots(cols=2, horizontal_spacing=0.12, column_widths=[0.6, 0.4])
    top = {"x": frame["k"], "name": "top units", "line_color": RED, "mode": "lines+markers"}
    figure.add_scatter(y=values, error_y=bars, row=1, col=1, **top)
    if curve.bottom_effects:
        bottom = {"x": frame["k"], "name": "bottom units", "line": {"color": ORANGE, "dash": "dash"}}
        figure.add_scatter(y=scale * frame["bottom"], row=1, col=1, **bottom)
        figure.add_scatter(y=frame["bottom_damage"], showlegend=False, row=1, col=2, **bottom)
    if last.controls:
        figure.add_scatter(x=frame["k"], y=scale * frame["random"], name="random units", line_color=GREY, row=1, col=1)
    intact = [scale * get_primary_metric(last.intact)] * len(frame)
    figure.add_scatter(x=frame["k"], y=intact, name="intact", mode="lines", line={"color": BLUE, "dash": "dot"})
    figure.add_scatter(y=frame["damage"], showlegend=False, row=1, col=2, **top)
    figure.update_xaxes(
        title=f"units {'kept' if last.intervention.keep_only else 'ablated'}", type="log", tickvals=frame["k"]
    )
    figure.update_yaxes(**axis, col=1).update_yaxes(
        title="added loss on other text (nats per token)", rangemode="tozero", col=2
    )
    return finalize_figure(
        figure, format_ablation_title(last, "more and more units"), describe_source(curve), *get_leak_warnings(last)
    )


@plot.register
def _plot_patching(patching: Patching) -> go.Figure:
    values = patching.values
    axes = patching.axes
    notes = [describe_patch_scale(patching), *get_patch_notes(patching)]
    positions = [
        escape_label(column if isinstance(column, str) else f"{token} ({column})")
        for token, column in zip(patching.tokens, patching.columns, strict=True)
    ]
    if values.ndim < 2:
        low, high = map(np.ravel, patching.interval)
        y = values.ravel()
        figure = go.Figure(
            go.Bar(x=positions or ["patched"], y=y, error_y=make_error_bars(y, low, high), marker_color=BLUE)
        )
        figure.update_xaxes(type="category", tickangle=-45 if positions else 0).update_yaxes(title="value, with 95% CI")
        return finalize_figure(figure, format_patch_title(patching), describe_source(patching), *notes)

    rows, name = None, "layer"
    if values.ndim == 3:
        by_head = values.reshape(-1, values.shape[-1])
        top_heads = np.sort(np.argsort(-np.abs(by_head).max(axis=1), kind="stable")[:_MAX_DISPLAYED_HEADS])
        rows = [f"L{head // values.shape[1]}.H{head % values.shape[1]}" for head in top_heads]
        name = "head"
        values = by_head[top_heads]
        notes.append(f"The {len(rows)} heads with the largest effects")
    hover = f"{name} %{{y}}, {axes[-1]} %{{x}}: %{{z:.3f}}<extra></extra>"
    heatmap = go.Heatmap(z=values, x=positions or None, y=rows, colorscale="RdBu_r", zmid=0, hovertemplate=hover)
    figure = go.Figure(heatmap.update(colorbar_thickness=14))
    figure.update_xaxes(title=axes[-1], dtick=1 if positions else get_tick_step(values.shape[1]), automargin=True)
    figure.update_xaxes(tickangle=-45 if positions else 0, type="category" if positions else "linear")
    figure.update_yaxes(title=name, dtick=1 if rows else get_tick_step(len(values)), automargin=True)
    return finalize_figure(
        figure, format_patch_title(patching), describe_source(patching), *notes, height=500 if positions else 420
    )


def _get_plot_values(frame: Any, effect: Ablation) -> tuple[Any, dict[str, object] | None, dict[str, Any], int]:
    """Return the values to plot, their error bars, their axis options, and their scale factor."""
    metric, unit = describe_metric(effect.intact)
    has_interval = len(effect.stimuli.distinct_indices) > 1
    axes: dict[str, dict[str, Any]] = {
        "score": {
            "title": escape_label(metric) + "<br>" + ", ".join(filter(None, [unit, "with 95% CI" * has_interval]))
        },
        "accuracy": {"title": "accuracy (%), with 95% CI", "range": [0, 102]},
        "kl": {"title": "KL divergence (nats), with 95% CI"},
        "good": {"title": "your metric on the good prompts, with 95% CI"},
    }
    name = next(name for name in axes if name in frame)
    scale = 100 if name == "accuracy" else 1
    values, low, high = (scale * frame[name + suffix] for suffix in ("", "_low", "_high"))
    return values, make_error_bars(values, low, high) if np.isfinite(low).all() else None, axes[name], scale
