"""Times each action until the view updates, on gpt2 in JupyterLab, beside the direct call in the same kernel.

Needs the extras `test` and `notebooks`, and Chromium. --pictures names a directory for screenshots.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from browser import launch_chromium
from jupyterlab_session import LAPTOP_VIEWPORT, launch_jupyterlab
from planted import make_activations, make_numbered_pairs

import tlloc

FIRST_CELL = 'import tlloc\n\nmodel = tlloc.load_model("gpt2")\ntlloc.explore(model)'
BARE_FUNCTIONS = """
import time
train, test = tlloc.load_benchmark("sample")["subject_verb_simple"].split()
acts, run = tlloc.capture(model, train.sample(100), "neuron"), tlloc.CachedRun(model, test.sample(64))
ranking = acts.contrast()
def print_duration(function):
    start = time.perf_counter()
    function()
    print(time.perf_counter() - start)
"""
# Acts, then waits until the selector matches and a frame is drawn.
TIMING_SCRIPT = """async ([action, value, selector]) => {
    const find = (selector) => document.querySelector(".tlloc-explorer " + selector);
    const set = (control) => { control.value = value; control.dispatchEvent(new Event("change")); };
    const start = performance.now();
    if (action === "unit") find(`.units tbody tr:nth-child(${value}) button`).click();
    else if (action === "edge") find(`.edge:nth-of-type(${value})`).dispatchEvent(new Event("click"));
    else set(find(`[aria-label="${action}"]`));
    await new Promise((resolve) => setTimeout(resolve));  // by when the page has cleared what is outdated
    while (!find(selector)) await new Promise((resolve) => setTimeout(resolve, 2));
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return (performance.now() - start) / 1000;
}"""
STOPS = {4: 10, 8: 50, 10: 100}  # the slider's positions, and k at each

# For each action: the control, the selector to wait for, and the direct call for each value.
ACTIONS = {
    "Change the statistic": (
        "Statistic",
        ".units table",
        {name: f"acts.contrast({name!r}).top(n=30)" for name in ("paired_t", "cohens_d", "auroc")},
    ),
    "Change the percentage": ("Top k", ".count b", {stop + 1: f"ranking.top(n={k})" for stop, k in STOPS.items()}),
    "Open a unit": ("unit", ".card canvas", {row: f"acts.to_frame(ranking.top(n={row})[-1])" for row in (2, 3, 4)}),
    "Ablate on 64 pairs": (
        "Top k",
        ".value.ablated",
        {stop: f"run.ablate(ranking.top(n={k}), controls=0)" for stop, k in STOPS.items()},
    ),
}


def take_screenshots(notebook, directory):
    explorer, page = notebook.explorer, notebook.page
    page.screenshot(path=directory / "laptop.png")
    page.set_viewport_size({"width": 1280, "height": 2200})
    page.wait_for_timeout(500)
    explorer.screenshot(path=directory / "explorer.png")
    explorer.locator(".units td button").first.click()
    explorer.get_by_label("Compare with").select_option("subject_verb_across_phrase")
    notebook.wait_until_idle()
    notebook.run_command("apputils:change-theme", theme="JupyterLab Dark")
    page.wait_for_timeout(3000)
    explorer.screenshot(path=directory / "dark.png")
    explorer.get_by_label("Compare with").select_option("")
    page.set_viewport_size(LAPTOP_VIEWPORT)


def time_in_jupyterlab(directory, pictures):
    with launch_jupyterlab(directory, FIRST_CELL) as notebook:
        notebook.wait_until_idle()
        if pictures:
            take_screenshots(notebook, Path(pictures))
        notebook.run_cell(BARE_FUNCTIONS)
        notebook.explorer.get_by_label("Statistic").select_option("welch_t")
        for name, (action, selector, values) in ACTIONS.items():
            latencies = []
            for value in values:
                if action == "unit" or name.endswith("pairs") or not latencies:
                    notebook.wait_until_idle()
                latencies.append(notebook.page.evaluate(TIMING_SCRIPT, [action, value, selector]))
            notebook.wait_until_idle()
            if name == "Change the percentage":  # back to the statistic of the bare functions, with nothing yet ablated
                notebook.explorer.get_by_label("Statistic").select_option("welch_t")
            direct_seconds = [float(notebook.run_cell(f"print_duration(lambda: {call})")) for call in values.values()]
            print(
                f"| {name} | {statistics.median(latencies):.3f} | {max(latencies):.3f} | "
                f"{statistics.median(direct_seconds):.3f} |"
            )
        time_edge_cutting(notebook, pictures)


def time_edge_cutting(notebook, pictures):
    explorer = notebook.explorer
    explorer.get_by_label("Phenomenon", exact=True).select_option("subject_verb_prompts")
    explorer.get_by_text("Learn a circuit").click()
    explorer.locator(".faithfulness b").wait_for(timeout=120_000)
    latencies = []
    for edge_index in (1, 2, 3):
        notebook.wait_until_idle()
        latencies.append(notebook.page.evaluate(TIMING_SCRIPT, ["edge", edge_index, ".faithfulness b"]))
    print(f"| Switch off an edge | {statistics.median(latencies):.3f} | {max(latencies):.3f} | |")
    if pictures:
        explorer.get_by_text("Steer a direction").click()
        explorer.locator(".steering .next").first.wait_for()
        notebook.page.set_viewport_size({"width": 1280, "height": 2800})
        explorer.screenshot(path=Path(pictures) / "circuit.png")


def time_large_map(directory):
    good, bad = np.random.default_rng(0).normal(size=(2, 6, 32, 14336))
    tlloc.explore(None, make_activations(good, bad, make_numbered_pairs(6), "neuron")).to_html(directory / "large.html")
    with launch_chromium(allowed=directory.as_uri()) as (page, _):
        page.goto((directory / "large.html").as_uri())
        latencies = [page.evaluate(TIMING_SCRIPT, ["Top k", stop, ".count b"]) for stop in (4, 10, 18)]
    print(f"| Change the percentage, at 458,752 units | {statistics.median(latencies):.3f} | {max(latencies):.3f} | |")


def main(pictures: str = ""):
    print("| Action | Median (s) | Slowest (s) | The bare function (s) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        time_in_jupyterlab(Path(directory), pictures)
        time_large_map(Path(directory))
