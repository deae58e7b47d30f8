"""The explorer: in Python, as a saved page, and in a real JupyterLab."""

import gc
import re
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from browser import launch_chromium
from jupyterlab_session import launch_jupyterlab
from planted import make_activations, make_numbered_pairs

import tlloc
from tlloc.explorer import panels

MARKUP = "<script>alert(1)</script> $x$ `y`"


def compute_panel(explorer, panel):
    return explorer._build_response(panel, explorer._view)


@pytest.fixture
def explorer(model):
    return tlloc.explore(model, train_pairs=20, test_pairs=12, k=8)


@pytest.mark.parametrize(
    "view",
    [
        {},
        {"statistic": "paired_t", "site": "resid", "compare_with": "anaphor_number", "unit": "L1.R3"},
        {"phenomenon": "indirect_object", "units": "L0.H1 L2.H3", "tested_on": "transitivity"},
    ],
)
def test_code_reproduces_the_view(explorer, model, view):
    explorer.show(**view)
    namespace = {"model": model}
    exec(explorer.code, namespace)
    assert namespace["units"] == explorer.units
    np.testing.assert_allclose(namespace["ranking"].values, explorer.ranking.values)
    effect = namespace["effect"]
    assert compute_panel(explorer, "ablation")["data"]["ablated"] == [effect.ablated.accuracy, *effect.ablated.interval]
    assert [compute_panel(explorer, f"control{i}")["data"]["accuracy"] for i in range(4)] == [
        c.accuracy for c in effect.controls
    ]
    assert compute_panel(explorer, "damage")["data"]["damage"] == pytest.approx(effect.damage, abs=1e-6)
    if "unit" in view:
        assert compute_panel(explorer, "page")["data"]["html"] == namespace["page"]._repr_html_()
        assert (
            compute_panel(explorer, "comparison")["data"]["correlation"]
            == f"{namespace['comparison'].correlation:z.2f}"
        )


def test_user_pairs_with_another_protocol_and_seed(load, pairs):
    explorer = tlloc.explore(load("gpt2"), pairs, seed=3, protocol=tlloc.PAPER, ranking="contrast")
    namespace = {"model": load("gpt2")}
    exec(explorer.code, namespace)
    assert (
        namespace["units"]
        == explorer.units
        == tlloc.localize(load("gpt2"), pairs[:20], "neuron", protocol="paper").top(n=30)
    )


def test_generation_is_greedy_with_and_without_the_units(explorer, model, get_reference_model):
    reference_model = get_reference_model("gpt2")
    displayed = compute_panel(explorer, "generation")["data"]
    tokens = reference_model.encode_text(displayed["prompt"])
    expected = reference_model.model.generate(torch.tensor([tokens]), max_new_tokens=12, do_sample=False)[
        0, len(tokens) :
    ]
    assert displayed["intact"] == reference_model.tokenizer.decode(expected, skip_special_tokens=True)
    explorer.show(site="resid", k=40)
    assert compute_panel(explorer, "generation")["data"]["ablated"] != displayed["intact"]


@pytest.mark.parametrize("protocol", ["default", "paper"])
def test_typed_sentence_shows_whole_characters(load, pairs, protocol):
    explorer = tlloc.explore(load("gpt2"), pairs, ranking="contrast", k=2, protocol=protocol)
    displayed = explorer._build_response("generation", replace(explorer._view, prompt="The кошки are"))["data"]
    assert "".join(displayed["tokens"]) == "The кошки are"
    assert [len(values) for _, values in displayed["units"]] == [len(displayed["tokens"])] * 2


def test_weight_change_invalidates_cached_results(fresh):
    explorer = tlloc.explore(fresh, train_pairs=10, ranking="contrast")
    before = explorer.ranking
    epoch = explorer._setup["epoch"]
    assert explorer.ranking is before
    with torch.no_grad():
        next(fresh.blocks[0].attn.parameters()).mul_(3)
    assert not np.allclose(explorer.ranking.values, before.values)
    assert explorer._setup["epoch"] == epoch + 1


def test_units_selected_on_the_test_pairs_are_flagged(load, pairs):
    explorer = tlloc.explore(load("gpt2"), pairs, ranking="contrast")
    assert compute_panel(explorer, "ablation")["data"]["warnings"] == []
    explorer.units = tlloc.localize(load("gpt2"), pairs).top(n=3)
    assert "Not held out" in compute_panel(explorer, "ablation")["data"]["warnings"][0]


def test_invalid_input_is_refused(explorer, load):
    for text, message in (
        ("", "Paste 1 to"),
        ("a | b\n\nc", "Line 3, 'c', is not two different"),
        ("a | b\nc | c", "Line 2"),
    ):
        with pytest.raises(tlloc.InputError, match=message):
            explorer._session.add_pasted_pairs(text)
    name = explorer._session.add_pasted_pairs("Good\tBad\n A | B is\tA | B are \r\n")
    assert list(explorer._session.get_pairs(name)) == [("A | B is", "A | B are")]
    quoted = explorer._session.add_pasted_pairs('sentence_bad\tsentence_good\n"He ""are"" it."\t"He ""is"" it."')
    assert list(explorer._session.get_pairs(quoted)) == [('He "is" it.', 'He "are" it.')]
    explorer.show(name)
    assert "Too few pairs" in compute_panel(explorer, "ranking")["error"]
    with pytest.raises(tlloc.InputError, match="Did you mean 'anaphor_number'"):
        explorer.show("anaphor_numbr")
    with pytest.raises(tlloc.InputError, match="one site at a time"):
        explorer.units = "L0.H1 L0.N1"
    with pytest.raises(tlloc.InputError, match="Expected a TransformerLens model"):
        tlloc.explore("gpt2")


def test_only_generation_is_unavailable_for_a_masked_model(load, pairs):
    explorer = tlloc.explore(load("bert"), pairs[:8], unit="L1.N1")
    outcomes = {panel: compute_panel(explorer, panel) for panel in ("ranking", "card", "ablation", "generation")}
    assert [panel for panel, outcome in outcomes.items() if "error" in outcome] == ["generation"]


def test_saved_captures_need_no_model(load, tmp_path):
    sample = tlloc.load_benchmark("sample")
    for name in ("anaphor_number", "anaphor_gender"):
        tlloc.capture(load("gpt2"), sample[name][:20], ["head", "resid"]).save(tmp_path / name)
    captures = {file.name: tlloc.load(file) for file in sorted(tmp_path.iterdir())}
    explorer = tlloc.explore(None, captures, site="head", statistic="multivariate", k=3, compare_with="anaphor_number")
    namespace = {"captures": captures}
    exec(explorer.code, namespace)
    assert (
        explorer.units == namespace["units"] == captures["anaphor_gender"].at("head").contrast("multivariate").top(n=3)
    )
    assert "data" in compute_panel(explorer, "comparison")
    assert explorer._setup["panels"] == list(panels.MODEL_FREE_PANELS)


def test_saved_pages_work_offline_and_escape_markup(load, pairs, tmp_path):
    markup_pairs = tlloc.Pairs(
        *([f"{MARKUP} {text}" for text in side[:12]] for side in (pairs.good, pairs.bad)), name=MARKUP
    )
    explorer = tlloc.explore(
        load("gpt2"), {MARKUP: markup_pairs, "plain": pairs}, k=5, unit="L1.N2", compare_with="plain"
    )
    explorer.to_html(tmp_path / "explorer.html")
    tlloc.score(load("gpt2"), markup_pairs).to_html(tmp_path / "scores.html")
    with launch_chromium(allowed=tmp_path.as_uri()) as (page, problems):
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.goto((tmp_path / "explorer.html").as_uri())
        for selector in (".pairs", ".comparison", ".generation", ".page"):
            assert MARKUP in page.locator(selector).text_content()
        assert (
            page.locator(".value.ablated b").inner_text()
            == f"{compute_panel(explorer, 'ablation')['data']['ablated'][0]:.1%}"
        )
        page.get_by_label("Top k").press("ArrowRight")
        page.locator(".count", has_text="10 units").wait_for()
        assert page.locator(".units input:checked").count() == 10
        assert page.locator(".saved").is_visible()
        assert "needs a live kernel" in page.locator(".accuracies").inner_text()

        page.goto((tmp_path / "scores.html").as_uri())
        assert MARKUP in page.locator(".gtitle-subtitle").text_content()
    assert problems == []


def test_map_of_a_7b_model_resolves_single_neurons(tmp_path):
    good, bad = np.random.default_rng(0).normal(5, 1, size=(2, 6, 32, 14336))
    good[:, 20, 7000] += 1000
    explorer = tlloc.explore(None, make_activations(good, bad, make_numbered_pairs(6), "neuron"), k=3000)
    explorer.to_html(tmp_path / "large.html")
    with launch_chromium(allowed=tmp_path.as_uri()) as (page, problems):
        page.goto((tmp_path / "large.html").as_uri())
        assert "3,000 units" in page.locator(".count").inner_text()
        box = page.locator(".map").bounding_box()
        page.mouse.click(
            box["x"] + 30 + (box["width"] - 30) * 7000.5 / 14336, box["y"] + (box["height"] - 18) * 11.5 / 32
        )
        assert page.locator(".name").inner_text() == "L20.N7000"
    assert problems == []


def test_interaction_in_jupyterlab(get_model_directory, load, tmp_path):
    model = load("gpt2")
    cell = f"import tlloc\nmodel = tlloc.load_model({str(get_model_directory('gpt2'))!r})\n"
    train, test = tlloc.load_benchmark("sample")["anaphor_number"].split()
    ranking = tlloc.localize(model, train.sample(100), "resid")

    with launch_jupyterlab(tmp_path, cell + "explorer = tlloc.explore(model)\nexplorer") as notebook:
        panel = notebook.explorer
        mouse = notebook.page.mouse

        def check_accuracy(pairs, units):
            notebook.wait_until_idle()
            effect = tlloc.ablate(model, pairs, units)
            displayed = [panel.locator(f".value.{name} b").inner_text() for name in ("intact", "ablated", "random")]
            assert displayed == [
                f"{x:.1%}" for x in (effect.intact.accuracy, effect.ablated.accuracy, effect.control_accuracy)
            ]
            assert panel.locator("tr.flipped").count() == len(effect.flipped)
            assert panel.locator(".damage").inner_text().startswith(f"{effect.damage:.3f}")
            assert notebook.run_cell("print(*explorer.units.names)").split() == tlloc.Units(units).names

        notebook.wait_until_idle()
        for name, value in (("Phenomenon", "anaphor_number"), ("Site", "resid"), ("Statistic", "welch_t")):
            panel.get_by_label(name, exact=True).select_option(value)
        check_accuracy(test.sample(64), ranking.top(n=30))
        panel.get_by_label("Top k").press("ArrowLeft")
        check_accuracy(test.sample(64), ranking.top(n=20))

        best = ranking.top(n=1)[0]
        panel.locator(".map").scroll_into_view_if_needed()
        box = panel.locator(".map").bounding_box()

        def get_cell_coordinates(layer, index):
            return box["x"] + 30 + (box["width"] - 30) * (index + 0.5) / 32, box["y"] + 14 * (2.5 - layer)

        mouse.move(*get_cell_coordinates(0, 3))
        mouse.down()
        mouse.move(*get_cell_coordinates(1, 5))
        mouse.up()
        check_accuracy(test.sample(64), [f"L{layer}.R{index}" for layer in (0, 1) for index in (3, 4, 5)])
        mouse.click(*get_cell_coordinates(best.layer, best.index))
        notebook.wait_until_idle()
        assert f"Unit {best}" in panel.locator(".page").inner_text()
        panel.get_by_text("Switch off only this").click()
        check_accuracy(test.sample(64), best)

        panel.get_by_text("Paste your own pairs").click()
        panel.get_by_label("Your pairs").fill("no bar here")
        panel.get_by_text("Test the selection on these").click()
        assert "Line 1" in panel.get_by_role("alert").inner_text()
        panel.get_by_label("Your pairs").fill('sentence_good\tsentence_bad\n"He ""is"" it."\t"He ""are"" it."')
        panel.get_by_text("Test the selection on these").click()
        panel.locator(".pairs", has_text='He "is" it.').wait_for()
        assert panel.locator(".pairs tbody tr").count() == 1
        panel.get_by_label("Your pairs").fill(f"{MARKUP} is | {MARKUP} are\nThe pilots swim.\tThe pilots swims.")
        panel.get_by_text("Test the selection on these").click()
        panel.locator(".pairs", has_text=MARKUP).wait_for()
        check_accuracy(tlloc.Pairs([f"{MARKUP} is", "The pilots swim."], [f"{MARKUP} are", "The pilots swims."]), best)

        panel.get_by_label("Compare with").select_option("anaphor_gender")
        panel.get_by_text("Code for this view").click()
        shared = int(re.match(r"\d+", panel.locator(".shared").inner_text())[0])
        output = notebook.run_cell(panel.locator("pre").inner_text())
        assert panel.locator(".value.ablated b").inner_text() in output
        assert notebook.run_cell("print(len(comparison.shared))") == str(shared)
        notebook.run_cell("explorer.show(site='head', k=9)")  # which leaves too few heads for random sets
        panel.locator("pre", has_text="controls=0").wait_for()
        notebook.wait_until_idle()
        assert panel.locator(".value.ablated b").inner_text() in notebook.run_cell(panel.locator("pre").inner_text())

        # State set in Python reaches the page, and a weight change in a cell invalidates the display.
        notebook.run_cell("explorer.units = 'L2.R1 L2.R2'")
        panel.locator(".count", has_text="2 units").wait_for()
        notebook.wait_until_idle()
        before = panel.locator(".pairs").inner_text()
        notebook.run_cell("_ = next(model.blocks[0].attn.parameters()).data.mul_(5)")
        panel.locator(".pairs tr").first.wait_for()
        notebook.wait_until_idle()
        assert panel.locator(".pairs").inner_text() != before
        assert notebook.problems == []

        notebook.run_cell("import gc, weakref; alive = weakref.ref(model); explorer.close(); del model")
        panel.wait_for(state="detached")
        assert notebook.run_cell("gc.collect(); print(alive())") == "None"


def test_generated_code_prints_and_handles_too_few_controls(explorer, model, capsys):
    explorer.show(site="head", k=9)
    exec(explorer.code, {"model": model})
    assert f"{compute_panel(explorer, 'ablation')['data']['ablated'][0]:.1%}" in capsys.readouterr().out


def test_close_releases_the_model(get_model_directory):
    model = tlloc.load_model(get_model_directory("gpt2"))
    explorer = tlloc.explore(model, train_pairs=8, test_pairs=4)
    reference = weakref.ref(model)
    assert "data" in compute_panel(explorer, "ablation")
    explorer.close()
    del model
    gc.collect()
    assert reference() is None


SETUP = """
words = ["a", "is", "are", "was", "pilot", "The"]
good, bad = ([f"{first} {second} {verb} was" for first in words for second in words] for verb in ("are", "is"))
prompts = tlloc.Pairs(good, bad, [(" a", " is")] * 36)
explorer = tlloc.explore(model, {"first": prompts, "reversed": prompts[::-1]}, ranking="contrast", k=5)
display(explorer, explorer)
"""


def test_circuits_steering_and_interruptions_in_notebook_7(get_model_directory, tmp_path):
    with launch_jupyterlab(
        tmp_path,
        f"import tlloc\nmodel = tlloc.load_model({str(get_model_directory('gpt2'))!r})" + SETUP,
        notebook_7=True,
    ) as notebook:
        panel = notebook.explorer.first
        second = notebook.explorer.last
        page = notebook.page
        second.locator(".value.ablated").wait_for()
        # Simulate Colab, which drops messages sent from background threads.
        notebook.run_cell(
            "import threading; send = explorer.send\n"
            "explorer.send = lambda m: None if threading.current_thread().name.startswith('tlloc') else send(m)"
        )
        box = panel.locator(".units input:checked").first
        name = box.get_attribute("aria-label")
        box.press("Space")
        second.locator(".count", has_text="4 units").wait_for()
        assert page.evaluate("document.activeElement.ariaLabel") == name
        panel.get_by_label("Phenomenon", exact=True).select_option("reversed")
        panel.locator(".generation", has_text="next word").wait_for()
        assert notebook.run_cell("print(len({s.stimuli.digest for s in explorer.units.selections}))") == "2"

        panel.get_by_text("Learn a circuit").click()
        initial_faithfulness = panel.locator(".faithfulness b").inner_text()
        panel.locator(".edge").last.dispatch_event("click")
        panel.locator(".faithfulness", has_text="1 edge switched off").wait_for()
        rescoring_code = "edges = explorer._session.get_circuit('reversed'); test = prompts[::-1].split()[1]\n"
        rescoring_code += "print(f'{tlloc.CachedRun(model, test).patch(edges[1:]).values:.1%}')"
        assert (
            notebook.run_cell(rescoring_code) == panel.locator(".faithfulness b").inner_text() != initial_faithfulness
        )
        head = panel.locator(".node", has_text=".H").first
        head.dispatch_event("click")
        panel.locator(".page", has_text=f"Attention head {head.text_content()}").wait_for()

        panel.get_by_text("Steer a direction").click()
        before = panel.locator(".steering .next").first.locator("..").inner_text()
        panel.get_by_label("Strength").press("End")
        page.wait_for_function(
            "(text) => { const p = document.querySelector('.steering .next')?.parentNode; return p && p.innerText != "
            "text; }",
            arg=before,
        )

        panel.get_by_text("Paste your own pairs").click()
        panel.get_by_label("Your pairs").fill("\n".join(f"It {n} is. | It {n} are." for n in range(12)))
        panel.get_by_text("Find units on half of these").click()
        panel.locator(".pairsTitle", has_text="of 6").wait_for()
        assert "by hand" not in panel.locator(".count").inner_text()
        modified_time = (tmp_path / "explore.ipynb").stat().st_mtime
        panel.get_by_label("Your pairs").press("Control+s")
        page.wait_for_timeout(2000)
        assert (tmp_path / "explore.ipynb").stat().st_mtime > modified_time
        page.reload()
        panel.locator(".pairsTitle", has_text="of 6").wait_for()
        panel.get_by_text("Paste your own pairs").click()
        panel.get_by_text("Remove pasted 1").click()
        panel.locator(".pairsTitle", has_text="of 18").wait_for()

        # A cell that is interrupted while it waits for the model does not run.
        notebook.run_cell(
            "import time; from tlloc.explorer.model_lock import MODEL_LOCK\n"
            "threading.Thread(target=lambda: (MODEL_LOCK.acquire(), time.sleep(4), MODEL_LOCK.release())).start()"
        )
        time.sleep(0.5)
        page.evaluate(
            "void setTimeout(() => window.jupyterapp.shell.currentWidget.sessionContext.session.kernel.interrupt(), "
            "1000)"
        )
        assert "did not run" in notebook.run_cell("ran = True")
        assert notebook.run_cell("print('ran' in globals())") == "False"

        page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        panel.get_by_label("Phenomenon", exact=True).select_option("reversed")
        panel.locator(".caption", has_text="Run the cell again").wait_for(timeout=10_000)
        assert panel.locator(".pairs tr").count() == 0
