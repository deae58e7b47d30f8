"""Figures outside a notebook: in an offline page, or as files for a paper."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

lazy import plotly.io
lazy from plotly.graph_objects import Figure
lazy from plotly.offline import get_plotlyjs

from tlloc.core.errors import InputError, check_choice, format_missing_extra_message

FORMATS = ("pdf", "svg", "png")
_EXPORT_WIDTH = 900


def render_plot_scripts(figures: Mapping[str, Figure]) -> str:
    """Return scripts that draw `figures` into the elements whose ids are the keys.

    Plotly's JSON encoder escapes characters that could close a script element.
    """
    draw_calls = "".join(f"draw('{name}', {figure.to_json()});\n" for name, figure in figures.items())
    return f"""<script>{get_plotlyjs()}</script>
<script>
function draw(id, figure) {{
  const toImageButtonOptions = {{format: "svg", filename: id}};
  const config = {{responsive: true, displaylogo: false, showSendToCloud: false, toImageButtonOptions}};
  Plotly.newPlot(id, figure.data, figure.layout, config);
}}
{draw_calls}</script>
"""


def embed_figures(*figures: Figure) -> str:
    """Return HTML that stacks `figures` vertically, with the scripts that draw them."""
    figures_by_id = {f"figure-{index}": figure for index, figure in enumerate(figures, start=1)}
    return "".join(f'<div id="{name}"></div>' for name in figures_by_id) + render_plot_scripts(figures_by_id)


def check_exportable(format: str) -> None:
    check_choice("figure format", format, FORMATS)
    if find_spec("kaleido") is None:
        raise InputError(format_missing_extra_message("Exporting figures", "figures"))


def export_figure_files(figures: Mapping[str, Figure], directory: Path, format: str) -> list[Path]:
    check_exportable(format)
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{name}.{format}" for name in figures]
    figure_list = list(figures.values())
    heights = [figure.layout.height for figure in figure_list]
    # Disable MathJax: it would be fetched from the network, and these figures have no formulas.
    previous_mathjax = plotly.io.defaults.mathjax
    plotly.io.defaults.mathjax = False
    try:
        plotly.io.write_images(
            figure_list, paths, width=_EXPORT_WIDTH, height=heights, scale=2 if format == "png" else 1
        )
    except RuntimeError as error:
        raise InputError(f"Exporting figures needs Chrome or Chromium. Install one. {str(error).strip()}") from error
    finally:
        plotly.io.defaults.mathjax = previous_mathjax
    return paths
