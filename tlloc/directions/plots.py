"""The figures of directions and of steering sweeps."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tlloc.core.errors import format_excerpt
from tlloc.directions.directions import Directions
from tlloc.directions.steering_sweep import SteeringSweep
from tlloc.directions.views import describe_generation, describe_unit_strength, format_sweep_title
from tlloc.results.rendering import plot
from tlloc.results.style import BLUE, GREY, escape_label, finalize_figure
from tlloc.units.views import describe_source


@plot.register
def _plot_directions(directions: Directions) -> go.Figure:
    is_fitted = directions.is_fitted.T
    cells = [(directions.regions[column], layer) for column, layer in np.argwhere(is_fitted)]
    vectors = directions.vectors.swapaxes(0, 1)[is_fitted]
    cosines = np.linalg.norm(np.einsum("arw,bsw->abrs", vectors, vectors), 2, axis=(2, 3))
    if directions.space in ("head", "neuron"):  # these spaces differ between layers
        cosines[np.not_equal.outer(*[[layer for _, layer in cells]] * 2)] = np.nan
    names = [escape_label(f"{region}, L{layer}") for region, layer in cells]
    heatmap = go.Heatmap(z=cosines, x=names, y=names, zmin=0, zmax=1, colorscale="Blues", colorbar_thickness=14)
    figure = go.Figure(heatmap).update_xaxes(tickangle=-45, automargin=True).update_yaxes(automargin=True)
    meaning = "The absolute cosine between two directions: 1 if they are the same, and near 0 if they are unrelated."
    return finalize_figure(figure, "How alike the directions are", describe_source(directions), meaning, height=620)


@plot.register
def _plot_sweep(sweep: SteeringSweep) -> go.Figure:
    panels = {"loss (nats per token)": sweep.losses} | ({} if sweep.measures is None else {"measure": sweep.measures})
    order = np.argsort(sweep.strengths)
    strengths = np.array(sweep.strengths)[order]
    figure = make_subplots(cols=len(panels))
    for column, (title, values) in enumerate(panels.items(), start=1):
        # One trace for all prompts, whose lines are separated by None.
        prompt_indices = range(values.shape[1])
        figure.add_scatter(
            x=[*strengths, None] * len(prompt_indices),
            y=[*(*values[order, index], None) for index in prompt_indices],
            hovertext=[
                *(*(escape_label(format_excerpt(sweep.texts[row][index], 100)) for row in order), None)
                for index in prompt_indices
            ],
            mode="lines+markers",
            line={"color": GREY, "width": 0.7},
            marker_size=4,
            name="one prompt",
            row=1,
            col=column,
        )
        means = pd.DataFrame(values[order]).mean(axis=1)
        line = {"color": BLUE, "width": 3}
        figure.add_scatter(x=strengths, y=means, mode="lines+markers", line=line, name="mean", row=1, col=column)
        figure.update_yaxes(title=title, rangemode="tozero", row=1, col=column)
    figure.update_xaxes(title="strength").update_layout(showlegend=False)
    return finalize_figure(
        figure,
        format_sweep_title(sweep),
        f"{describe_source(sweep)} · {describe_generation(sweep)}",
        f"Strength 1 is {describe_unit_strength(sweep)}. Grey: one prompt. Blue: the mean.",
        "The loss is the unsteered model's: high for incoherent text, but not for repetition.",
    )
