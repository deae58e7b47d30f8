"""Colours and layout shared by all plots."""

import html
import textwrap

import numpy as np
lazy from plotly.graph_objects import Figure

# Okabe and Ito's palette, which is distinguishable under colour blindness.
BLUE, ORANGE, RED, GREY = "#0072b2", "#e69f00", "#d55e00", "#999999"
GREEN, PURPLE, SKY = "#009e73", "#cc79a7", "#56b4e9"


def escape_label(text: object) -> str:
    """Escape `text` so that plotly does not parse it as markup or as a formula."""
    return html.escape(str(text), quote=False).replace("$", "&#36;")


def finalize_figure(figure: Figure, title: str, *subtitles: str, height: int = 420) -> Figure:
    lines = [escape_label(line) for subtitle in subtitles for line in textwrap.wrap(subtitle, 110)]
    heading = {"text": escape_label(title), "x": 0, "y": 1, "yanchor": "top", "pad": {"t": 18, "l": 16}}
    figure.update_layout(
        template="plotly_white",
        title=heading | {"subtitle": {"text": "<br>".join(lines), "font": {"color": "#666666"}}},
        height=height + 16 * len(lines),
        margin={"l": 60, "r": 30, "t": 64 + 16 * len(lines), "b": 50},
    )
    return figure


def get_tick_step(count: int) -> int:
    """Return the integer tick spacing that gives at most 16 ticks for `count` values."""
    return -(-count // 16)


def make_error_bars(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> dict[str, object]:
    return {
        "array": np.maximum(high - values, 0),
        "arrayminus": np.maximum(values - low, 0),
        "color": "black",
        "thickness": 1.2,
    }
