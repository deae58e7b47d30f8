"""`tlloc study` on tiny models: results, reuse of stored parts, and recovery from failures."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import launch_chromium
from numpy.testing import assert_allclose
from scipy import stats
from study_setup import MARKUP, MINIMAL_OPTIONS, NO_CONTROLS, PHENOMENA, read_tables
from typer.testing import CliRunner

import tlloc
from tlloc.aggregate.breakdown import Breakdown
from tlloc.aggregate.inputs import make_breakdown
from tlloc.cli import app
from tlloc.localization import on_device
from tlloc.study import task_runner
from tlloc.study.config import read_config
from tlloc.study.finding_text import format_estimate, format_mean_percents


@pytest.fixture(scope="module")
def config(stimuli_directory, get_model_directory):
    file = stimuli_directory / "study.toml"
    checkpoints = [str(get_model_directory("gpt2", 1)), str(get_model_directory("gpt2"))]
    file.write_text(f"""
models = [{{name = "{get_model_directory("gpt2")}", label = "first", checkpoints = {checkpoints}}},
          {{name = "{get_model_directory("llama")}", label = "second", benchmarks = ["mine.csv"]}}]
benchmarks = ["mine.csv", {{name = "languages", ablate = false}}]
percent = 10
percents = [5, 20]
[ablation]
controls = 2
[languages]
similarity = "similarity.csv"
""")
    return file


@pytest.fixture(scope="module")
def finished_study(config, tmp_path_factory):
    return tlloc.run_study(config, tmp_path_factory.mktemp("study"))


def test_findings_equal_the_python_api(finished_study, stimuli_directory, load):
    assert not finished_study.failures
    model = load("gpt2")
    pairs = tlloc.load_benchmark(stimuli_directory / "mine.csv")["anaphor_number"]

    def get_row(name, **where):
        return (
            finished_study[name]
            .to_frame()
            .query("model == 'first' and phenomenon == 'anaphor_number'", **where)
            .iloc[0]
        )

    activations = tlloc.capture(model, pairs)
    for name, folds in (("consistency", 2), ("consistency_5_folds", 5)):
        check = tlloc.cross_validate(activations, folds, 10)
        assert get_row(name)[["consistency", "control"]].tolist() == [check.consistency, check.control]
    train, test = pairs.split()
    for fill in ("zero", "mean"):
        expected = tlloc.ablate(model, test, tlloc.localize(model, train).top(10), fill=fill, controls=2).figures()
        assert_allclose(get_row(f"{fill}_ablation")[list(expected)].astype(float), list(expected.values()), atol=1e-4)
    joint = tlloc.localize(model, pairs, ["attn_out", "mlp_out"]).top(10)
    assert get_row("attention_vs_mlp")["mlp_out"] == 100 * len(joint.where(lambda u: u.site == "mlp_out")) / len(joint)

    sets = {name: finished_study.part(name).top(10) for name in ("anaphor_number", "transitivity")}
    assert sets["anaphor_number"] == activations.contrast().top(10)
    assert finished_study["overlap"].by_model()["first"].loc[*sets] == tlloc.overlap(sets).values[0, 1]
    top = sets["anaphor_number"]
    assert get_row("significance")["stable"] == 100 * len(top & tlloc.stability(activations, 10).stable()) / len(top)
    assert get_row("statistics")["auroc"] == 100 * len(top & activations.contrast("auroc").top(10)) / len(top)
    controlled = tlloc.control_for(activations, "surprisal", model=model)
    assert_allclose(finished_study.part("anaphor_number", "control for surprisal").values, controlled.values, atol=1e-3)


def test_on_device_moments_give_the_same_tables(minimal_config, tmp_path, monkeypatch):
    config = minimal_config | {"sublayers": True, "ablation": {"fills": ["zero"]}, "folds": [2, 3]}
    expected = tlloc.run_study(config, tmp_path / "host")
    monkeypatch.setattr(on_device, "_HOST_DEVICES", ())
    monkeypatch.setattr(on_device.DeviceActivations, "on_host", None)  # so nothing is copied
    actual = tlloc.run_study(config, tmp_path / "device")
    assert not actual.failures
    assert read_tables(actual.folder) == read_tables(expected.folder)


def test_every_analysis_is_present_and_reloads(finished_study):
    expected = """consistency consistency_5_folds zero_ablation mean_ablation zero_vs_mean consistency_vs_ablation
        category_overlap agreement_overlap overlap agreement_overlap_by_measure lexical_control shared_units depth
        consistency_by_percentage category_overlap_by_percentage attention_vs_mlp depth_of_attention_and_mlp controls
        significance statistics pairs_needed_anaphor_number
        consistency_controls specificity_by_contrast_first dose_anaphor_number_second training_anaphor_number_first"""
    assert {f"mine_csv/{name}" for name in expected.split()} <= set(finished_study)
    loaded = tlloc.load(finished_study.folder)
    assert repr(loaded) == repr(finished_study)
    for name, result in loaded.items():
        assert result.to_frame().equals(finished_study[name].to_frame())
        assert repr(result)
        assert f"{name.replace('/', '_')}.csv" in read_tables(finished_study.folder)
    assert "paired t over models" in set(loaded.tests()["method"])
    assert b'"\'=arguments"' in read_tables(finished_study.folder)["mine_csv_consistency.csv"]
    assert ("kinds of agreement", "languages") in {(s.part, s.benchmark) for s in loaded.skipped}


def test_language_analysis_equalizes_pair_counts_except_under_the_paper_protocol(
    finished_study, minimal_config, stimuli_directory, tmp_path, load
):
    def list_headlines(study):
        return [f.name for f in study.findings if f.headline and f.name.startswith("languages/languages")]

    assert list_headlines(finished_study) == ["languages/languages_equal_pairs"]
    languages = tlloc.load_benchmark(stimuli_directory / "languages")
    minimal_config |= {
        "benchmarks": [str(stimuli_directory / "languages")],
        "languages": {"similarity": str(stimuli_directory / "similarity.csv")},
    }
    assert list_headlines(tlloc.run_study(minimal_config | {"protocol": "paper"}, tmp_path)) == [
        "languages/languages_all_pairs"
    ]

    equal = tlloc.run_study(
        minimal_config | {"languages": minimal_config["languages"] | {"equal_pairs": 18}}, tmp_path
    )["languages_equal_pairs"]
    assert equal.tests[0].n == 4  # English has 12
    sets = {code: tlloc.localize(load("gpt2"), languages[code].sample(18)).top(10) for code in ("deu", "tur")}
    assert equal.to_frame().set_index("languages").loc["deu, tur", "overlap"] == tlloc.overlap(sets)["deu", "tur"]


def test_second_benchmark_generalizes_or_is_compared_with_english(minimal_config, stimuli_directory, tmp_path):
    table = pd.read_csv(stimuli_directory / "mine.csv")
    table[table["phenomenon"] == "anaphor_number"].to_csv(tmp_path / "copy.csv", index=False)
    shutil.copy(stimuli_directory / "mine.csv", tmp_path / "other.csv")
    files = {stimuli_directory / "mine.csv": "eng", tmp_path / "copy.csv": "eng", tmp_path / "other.csv": "rus"}
    study = tlloc.run_study(
        minimal_config | {"benchmarks": [{"name": str(f), "language": code} for f, code in files.items()]},
        tmp_path / "out",
    )
    (row,) = study["generalization"].to_frame().to_dict("records")
    assert (row["comparison"], row["across"]) == ("copy.csv: anaphor agreement", 100)
    assert row["within_second"] == study["copy_csv/consistency"].means["consistency"]
    averages = study["other_csv/agreement_overlap"].averages()
    assert_allclose(averages["english_non_agreement"], averages["non_agreement"])
    assert averages.loc["anaphor agreement", "english_agreement"] == pytest.approx(
        (100 + 2 * averages["other_agreement"].iloc[1]) / 3
    )


def test_each_task_captures_once_and_only_changed_parts_are_recomputed(
    minimal_config, stimuli_directory, get_model_directory, tmp_path, captured_pairs
):
    model = shutil.copytree(get_model_directory("gpt2"), tmp_path / "model")
    file = tmp_path / "mine.csv"
    output_directory = tmp_path / "out"
    shutil.copy(stimuli_directory / "mine.csv", file)
    minimal_config |= {"models": [str(model)], "benchmarks": [str(file)]}

    def count_captures(**changes):
        captured_pairs.clear()
        assert not tlloc.run_study(minimal_config | changes, output_directory).failures
        return len(captured_pairs)

    assert (
        count_captures(folds=[2, 3], sublayers=True, ablation={"fills": ["zero"], "controls": 1, "percents": [5]}) == 6
    )
    assert "mine_csv_ablation_by_percentage.csv" in read_tables(output_directory)
    (output_directory / "tables" / "my_own.csv").write_text("kept")
    assert count_captures() == count_captures(percent=7, percents=[30]) == 0
    assert "mine_csv_ablation_by_percentage.csv" not in read_tables(output_directory)
    assert read_tables(output_directory)["my_own.csv"] == b"kept"

    for change in (
        {"seed": 1},
        {"protocol": "paper"},
        {"site": "neuron"},
        {"pooling": "mean"},
        {"dtype": "float64"},
        {"statistic": "auroc"},
    ):
        assert (tlloc.plan_study(minimal_config | change, output_directory)["stored"] == 0).all()
    file.write_text(file.read_text().replace("himself", "itself"))
    assert count_captures() == 1
    stored = (
        output_directory
        / "store"
        / f"{tlloc.load(output_directory).parts['model']['mine.csv']['transitivity']['ranking']}.safetensors"
    )
    stored.write_bytes(stored.read_bytes()[:-9] + b"corrupted")
    assert count_captures() == 1
    os.utime(model / "model.safetensors")
    assert count_captures() == 0
    shutil.copy(get_model_directory("gpt2", 1) / "model.safetensors", model)
    assert count_captures() == 6
    shutil.rmtree(model)
    assert count_captures(percent=12) == 0


def test_finished_study_reruns_without_a_model_library(finished_study, config):
    before = read_tables(finished_study.folder)
    script = "import sys, tlloc; tlloc.run_study(*sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, config, finished_study.folder], check=True)
    assert read_tables(finished_study.folder) == before


def test_failure_does_not_affect_other_tasks(minimal_config, stimuli_directory, tmp_path):
    directory = shutil.copytree(stimuli_directory / "languages", tmp_path / "pairs")
    (directory / "long.csv").write_text("good,bad\n" + "".join(f"{'word ' * 200}{i},short {i}\n" for i in range(9)))
    (directory / "broken.csv").write_text("no,pairs\nare,here\n")
    (directory / "tiny.csv").write_text("good,bad\nOne is,One are\n")
    (model,) = minimal_config["models"]
    (tmp_path / "study.toml").write_text(
        f'models = ["./missing", "{model}"]\nbenchmarks = ["pairs"]\npercent = 10\nablation.fills = []'
    )
    result = CliRunner().invoke(app, ["study", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")])
    study = tlloc.load(tmp_path / "out")
    assert result.exit_code == 1
    assert {failure.phenomenon or failure.model for failure in study.failures} == {"missing", "broken", "long"}
    assert "tiny" in {skipped.phenomenon for skipped in study.skipped}
    assert len(study["consistency"].to_frame()) == 5
    for text in (
        result.stderr,
        (tmp_path / "out/report.html").read_text(),
        read_tables(tmp_path / "out")["failures.csv"].decode(),
    ):
        assert "tlloc never truncates" in text


def test_dry_run_lists_the_work_and_writes_nothing(config, finished_study, tmp_path, captured_pairs):
    result = CliRunner().invoke(app, ["study", str(config), "--out", str(tmp_path / "new"), "--dry-run"])
    assert (result.exit_code, captured_pairs, list(tmp_path.iterdir())) == (0, [], [])
    assert "zero ablation at 10%" in result.stdout
    assert (
        "\n0 of " in CliRunner().invoke(app, ["study", str(config), "--out", finished_study.folder, "--dry-run"]).stdout
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('modles = ["gpt2"]', "unknown key 'modles'. Did you mean 'models'"),
        ("[ablation]\ncontrol = 4", "ablation: unknown key 'control'. Did you mean 'controls'"),
        ('models = [{name = "gpt2", dtype = "half"}]', r"models\[0\].dtype: Input should be 'float32'"),
        ("percent = 0", "percent: Input should be greater than 0"),
        ("seed = true", "seed: Input should be a valid integer"),
        ('models = ["gpt2", "gpt2"]', "two models are called 'gpt2'"),
        ('models = [{name = "gpt2", checkpoints = ["1/hf", "2/hf"]}]', "two checkpoints of gpt2 are called 'hf'"),
        ("models = gpt2", r"not valid TOML: .*line 1"),
        ('benchmarks = ["blmp"]', "Did you mean 'blimp'"),
        ('benchmarks = [{name = "sample", phenomena = ["anaphor"]}]', "Unknown sample phenomenon 'anaphor'"),
        ('controls.confounds = ["lenght"]', "'lenght' is no metadata column"),
    ],
)
def test_invalid_configuration_is_refused_before_any_work(text, message, tmp_path, monkeypatch):
    monkeypatch.setattr(tlloc, "model_revision", None)
    (tmp_path / "study.toml").write_text(text, encoding="utf-8-sig")
    with pytest.raises(tlloc.InputError, match=message):
        tlloc.run_study(tmp_path / "study.toml", tmp_path / "out")


def test_output_directory_named_as_the_model_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tlloc.InputError, match="is within, its input 'gpt2'"):
        tlloc.run_study(out="gpt2")


@pytest.mark.parametrize("file", sorted(Path(__file__).parents[2].glob("[ab]*/*.toml")), ids=lambda file: file.name)
def test_shipped_configurations_are_valid(file):
    config = read_config(file)
    assert file.name != "paper.toml" or (len(config.models), config.protocol) == (7, "paper")


def test_study_of_a_masked_model(minimal_config, get_model_directory, tmp_path):
    study = tlloc.run_study(
        minimal_config
        | {
            "models": [str(get_model_directory("bert"))],
            "ablation": {"fills": ["zero"], "controls": 0, "max_pairs": 2},
        },
        tmp_path,
    )
    assert not study.failures
    assert "pooling mean, scored by pseudo-log-likelihood" in next(iter(study.models.values()))
    assert set(study["zero_ablation"].columns["pairs"]) == {2}


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def count_stored_parts(directory):
    return len(list(directory.glob("store/*.safetensors")))


def test_killed_and_resumed_study_gives_the_same_tables(finished_study, config, tmp_path, monkeypatch):
    process = subprocess.Popen([sys.executable, "-m", "tlloc", "study", config, "--out", tmp_path])
    wait_until(lambda: count_stored_parts(tmp_path) >= 25 or process.poll() is not None)
    process.kill()
    assert process.wait() == -signal.SIGKILL

    # Then interrupted within a write, of a part and of a table.
    for name, calls in (("save_file", 30), ("write_csv", 3)):
        module = sys.modules["tlloc.core.storage" if name == "save_file" else "tlloc.study.report"]
        remaining_calls = iter(range(calls))
        write = getattr(module, name)

        def write_then_interrupt(*arguments, remaining_calls=remaining_calls, write=write, **options):
            write(*arguments, **options)
            if next(remaining_calls, None) is None:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(module, name, write_then_interrupt)
            result = CliRunner().invoke(app, ["study", str(config), "--out", str(tmp_path)])
        assert (result.exit_code, task_runner._LOADED) == (130, {})
    tlloc.run_study(config, tmp_path)
    assert read_tables(tmp_path) == read_tables(finished_study.folder)
    assert not list(tmp_path.rglob("*.part"))


def test_dask_gives_the_same_tables_though_a_worker_is_killed(finished_study, config, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        worker_pids = client.run(os.getpid)

        def kill_worker():
            wait_until(lambda: count_stored_parts(tmp_path) >= 25)
            stored_at_kill.append(count_stored_parts(tmp_path))
            os.kill(min(worker_pids.values()), signal.SIGKILL)

        stored_at_kill = []
        killer = threading.Thread(target=kill_worker)
        killer.start()
        study = tlloc.run_study(config, tmp_path, scheduler=cluster.scheduler_address)
        killer.join()
        assert stored_at_kill[0] < count_stored_parts(tmp_path) / 2
        assert min(worker_pids.values()) not in client.run(os.getpid).values()
        assert (
            max(client.run(lambda: len(getattr(sys.modules.get("tlloc.study.task_runner"), "_LOADED", ()))).values())
            == 1
        )
    assert not study.failures
    assert read_tables(tmp_path) == read_tables(finished_study.folder)


def test_report_opens_offline_and_escapes_names(finished_study):
    report = (Path(finished_study.folder) / "report.html").as_uri()
    with launch_chromium(allowed=report) as (page, problems):
        page.goto(report)
        page.wait_for_function(
            f"document.querySelectorAll('.js-plotly-plot .main-svg .gtitle').length == {len(finished_study)}"
        )
        assert MARKUP in [text.strip() for text in page.locator("#figure-1 .ytick text").all_text_contents()]
        assert f"Dose curve: {MARKUP}, first" in page.locator("nav").first.inner_text()
        assert finished_study.findings[0].conclusion in page.locator("li").first.inner_text()
        assert 0 < page.locator("ol li").count() <= 6
        assert json.loads(page.locator("pre").inner_text())["percent"] == 10
        assert page.locator("b:text-is('x'), svg tspan[style*='bold']").count() == 0
    assert problems == []


def test_figures_are_exported(minimal_config, tmp_path):
    pytest.importorskip("kaleido")
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium on the PATH")
    study = tlloc.run_study(minimal_config, tmp_path)
    files = study.export_figures(tmp_path / "figures", "svg")
    assert len(files) == len(study)
    assert "Units that every fold selects" in files[0].read_text()


@pytest.mark.parametrize("n_categories", [9, 67])
def test_finding_text_reports_the_plotted_mean_and_its_coverage(n_categories):
    values = np.random.default_rng(0).uniform(0, 50, (2, n_categories))
    values[0, 3:] = np.nan
    rows = [{"model": "m", "category": f"c{n}", "within": w, "across": a} for n, (w, a) in enumerate(values.T)]
    table = make_breakdown(rows, "Overlap", "category", ["within", "across"], "%")
    within, across = (np.nanmean(np.array(trace.x, float)) for trace in table.plot().data)
    expected = f"{within:.1f}% within (in 3 of {n_categories} categories) and {across:.1f}% across"
    assert format_mean_percents(table, {"within": "within", "across": "across"}) == expected
    low, high = stats.t.interval(0.95, 2, within, stats.sem(values[0, :3]))
    assert (
        f"{within:.1f}% (95% CI {low:.1f} to {high:.1f}, over 3 of"
        in format_estimate(table, table.averages()["within"])[0]
    )


def test_report_text_plots_and_tables_agree_with_missing_cells(minimal_config, tmp_path):
    """67 phenomena in 13 categories, of which four have one phenomenon, and so no overlap within."""
    sample = tlloc.load_benchmark("sample")
    names = list(PHENOMENA)[:5]
    categories = [f"kind {n % 9}" + " agreement" * (n % 9 < 3) if n < 63 else f"lone {n}" for n in range(67)]
    frames = [
        sample[names[n % 5]][n // 5 * 8 :][:8].to_frame()[["good", "bad"]].assign(phenomenon=f"p{n}", category=category)
        for n, category in enumerate(categories)
    ]
    pd.concat(frames).to_csv(file := tmp_path / "many.csv", index=False)
    controls = NO_CONTROLS | {"confounds": ["length"]}
    study = tlloc.run_study(minimal_config | {"benchmarks": [str(file)], "controls": controls}, tmp_path / "study")
    assert not study.failures
    assert "(in 9 of 13 categories)" in study.to_frame().set_index("name").loc["many_csv/category_overlap", "finding"]

    checked = [finding for finding in study.findings if isinstance(finding.result, Breakdown)]
    assert len(checked) > 8
    for finding in checked:
        result = finding.result
        table = pd.read_csv(tmp_path / "study" / "tables" / f"{finding.file_stem}.csv")
        plotted = [np.array(trace.y if result.ordered else trace.x, float) for trace in result.plot().data]
        for condition, values in zip(result.conditions, plotted, strict=False):
            tolerance = {"rtol": 5e-3} if condition == "chance" else {"atol": 1e-3}  # as the files are rounded
            assert_allclose(values, table[condition], **tolerance, err_msg=finding.name)
        numbers = table.select_dtypes("number")
        # A finding reports the mean over items where it is defined, and individual cells otherwise.
        allowed = np.ravel(numbers.mean() if result.has_mean else numbers)
        for percentage in re.findall(r"(\d+\.\d)%", f"{finding.sentence} {finding.conclusion}"):
            assert np.nanmin(np.abs(allowed - float(percentage))) < 0.051, (finding.name, percentage)


def test_unpaired_stimuli_keep_the_controls_that_need_no_pairs(get_model_directory, tmp_path):
    sample = tlloc.load_benchmark("sample")
    for category, name in (("agreement", "subject_verb_simple"), ("other", "filler_gap")):
        sample[name][:30].to_csv(tmp_path / "pairs" / category / f"{name}.csv")
    config = MINIMAL_OPTIONS | {
        "models": [str(get_model_directory("gpt2"))],
        "benchmarks": [{"name": str(tmp_path / "pairs"), "options": {"paired": False}}],
        "controls": NO_CONTROLS | {"confounds": ["length", "word", "surprisal"]},
    }
    study = tlloc.run_study(config, tmp_path / "out")
    for name in ("length", "surprisal"):
        assert study.part("filler_gap", f"control for {name}").settings["controlled_for"] == (name,)
    assert "control for word" in {skipped.part for skipped in study.skipped}
