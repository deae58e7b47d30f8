"""Reruns the notebooks, and stores their outputs in a compact form that displays without a kernel.

python notebooks/refresh.py [NOTEBOOK ...]    needs the extras `test` and `figures`, and Chromium
"""

import base64
import io
import os
import sys
import tempfile
from pathlib import Path

import nbformat
import plotly.io
from nbclient import NotebookClient
from PIL import Image

NOTEBOOK_DIRECTORY = Path(__file__).parent
PLOT = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"


def encode_image(png):
    """Return `png` as a MIME bundle, quantized to a palette, which takes a third of the space."""
    buffer = io.BytesIO()
    Image.open(io.BytesIO(png)).convert("RGB").quantize(256).save(buffer, "png", optimize=True)
    return {"image/png": base64.b64encode(buffer.getvalue()).decode()}


def convert_output(output):
    """Convert plots and the explorer to images in place. Return False for progress bars and warnings."""
    data = output.get("data", {})
    if PLOT in data:
        output.data = encode_image(
            plotly.io.to_image(data[PLOT], "png", width=850, height=data[PLOT]["layout"]["height"])
        )
    elif WIDGET in data and output.output_type == "execute_result":
        output.data = encode_image((NOTEBOOK_DIRECTORY.parent / "assets/explorer.png").read_bytes())
    elif WIDGET in data or output.get("name") == "stderr":
        return False
    return True


def refresh_notebook(file):
    notebook = nbformat.read(file, 4)
    with tempfile.TemporaryDirectory() as directory:
        client = NotebookClient(notebook, record_timing=False, store_widget_state=False)
        client.execute(cwd=directory, env=os.environ | {"PLOTLY_RENDERER": "plotly_mimetype"})
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(convert_output, cell.outputs))
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, file)


if __name__ == "__main__":
    plotly.io.defaults.mathjax = False
    for name in sys.argv[1:] or sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")):
        refresh_notebook(name)
