"""Every notebook runs from another working directory, with its solutions substituted for the exercises."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
SOLUTION = re.compile(r"<details><summary>Solution</summary>\s*```python\n(.*?)```", re.DOTALL)

# Alternative correct answers, keyed by the variable that the exercise assigns.
ALTERNATIVE_SOLUTIONS = {
    "top": "top = set(map(tuple, np.argwhere(expected >= np.percentile(expected, 99))))",
    "together": "together = patched.patch(heads.top(n=5).names)",
}


def list_solved_cells(file):
    """Return the code cells. Each exercise runs with its check: unsolved, with a wrong answer, and solved."""
    cells = nbformat.read(file, 4).cells
    code = []
    for index, cell in enumerate(cells):
        if solution := SOLUTION.search(cell.source):
            wrong = cells[index - 2].source.replace("= ...", "= 'wrong'")
            code += [wrong, cells[index - 1].source, solution[1], cells[index - 1].source]
            if alternative := ALTERNATIVE_SOLUTIONS.get(cells[index - 2].source.split()[0]):
                code += [alternative, cells[index - 1].source]
        elif cell.cell_type == "code":
            code.append(cell.source)
    return code


@pytest.mark.real
def test_notebooks_run_and_their_solutions_pass(tmp_path):
    # One kernel is reset between notebooks, because starting one and importing torch takes as long as a notebook.
    cells = [(file, source) for file in NOTEBOOKS for source in ("%reset -f", *list_solved_cells(file))]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for _, source in cells])
    NotebookClient(notebook, timeout=600, kernel_name="python3").execute(cwd=tmp_path)

    stdout = dict.fromkeys(NOTEBOOKS, "")
    for (file, _), cell in zip(cells, notebook.cells, strict=True):
        stdout[file] += "".join(output.get("text", "") for output in cell.outputs)
    assert [text.count("Not solved yet.") for text in stdout.values()] == [0, 2, 2, 2, 2, 0, 2, 2]
    assert [text.count("Not quite.") for text in stdout.values()] == [0, 2, 2, 2, 2, 0, 2, 2]
    assert [text.count("Right.") for text in stdout.values()] == [0, 3, 2, 3, 2, 0, 2, 2]


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_notebook_is_small_and_shows_its_figures(file):
    cells = nbformat.read(file, 4).cells
    assert "**Goal:**" in cells[0].source
    assert file.stat().st_size < 200_000
    assert any({"image/png", "text/html"} & set(o.get("data", ())) for cell in cells for o in cell.get("outputs", ()))
