import json
import subprocess
import sys

import pytest

import tlloc


@pytest.mark.parametrize("protocol", ["default", "paper"])
def test_localize_command_equals_the_python_api(run_localize, load, protocol, tmp_path):
    options = ["--protocol", protocol, "--site", "neuron", "--site", "head", "--fill", "mean", "--seed", 3]
    status, stdout, _ = run_localize("anaphor_gender", *options, "--json", "--out", tmp_path / "out")
    report = json.loads(stdout)

    model = load("gpt2")
    pairs = tlloc.load_benchmark("sample")["anaphor_gender"]
    train, test = pairs.split(seed=3, protocol=protocol)
    units = tlloc.localize(model, train, ["neuron", "head"], protocol=protocol).top(percent=10)
    effect = tlloc.ablate(model, test, units, fill="mean", seed=3, protocol=protocol)
    check = tlloc.cross_validate(tlloc.capture(model, pairs, ["neuron", "head"], protocol=protocol), 2, 10, seed=3)
    assert status == 0
    assert [unit["unit"] for unit in report["units"]] == units.names
    assert (report["consistency"]["consistency"], report["consistency"]["control"]) == (
        check.consistency,
        check.control,
    )
    assert report["ablation"]["drop"] == effect.drop
    assert [control["accuracy"] for control in report["ablation"]["random"]] == [c.accuracy for c in effect.controls]
    assert tlloc.load(tmp_path / "out/units.safetensors") == units
    assert json.loads((tmp_path / "out/summary.json").read_text()) == report
    assert "Plotly.newPlot" in (tmp_path / "out/plots.html").read_text(encoding="utf-8")


def test_localize_with_default_stimuli(run_localize):
    status, stdout, _ = run_localize()
    assert status == 0
    for phrase in (
        "Top 9 of 96",
        "subject_verb_simple",
        "consistency",
        "control",
        "chance",
        "intact",
        "ablated",
        "random",
    ):
        assert phrase in stdout
    assert "Warning" not in stdout


def test_localize_with_a_user_file(run_localize, pairs, tmp_path):
    frame = pairs.to_frame().rename(columns={"good": "a", "bad": "b"}).assign(phenomenon=["x", "y"] * 20)
    frame.to_csv(tmp_path / "p.csv")
    columns = ["--good", "a", "--bad", "b"]
    assert "--good and --bad" in run_localize(tmp_path / "p.csv")[2]
    assert "has 2 phenomena" in run_localize(tmp_path / "p.csv", *columns)[2]
    assert (
        json.loads(run_localize(tmp_path / "p.csv/y", *columns, "--json")[1])["pairs"]["digest"] == pairs[1::2].digest
    )
    assert "No ablation" in run_localize(tmp_path / "p.csv/y", *columns, "--unpaired")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["anafor_gender"], "Did you mean 'anaphor_gender'"),
        (["sample/anafor_gender"], "Did you mean 'anaphor_gender'"),
        (["missing.csv"], "no file missing.csv"),
        (["--site", "nueron"], "Did you mean 'neuron'"),
        (["--percent", 0.1], "selects no unit"),
        (["--percent", "nan"], "percent must be"),
        (["--folds", 200], "Too few pairs"),
        (["--model", "./nowhere"], "Cannot load the model"),
        (["--out", f"{__file__}/out"], "Cannot write to"),
    ],
)
def test_errors_are_one_line(run_localize, arguments, message):
    status, stdout, stderr = run_localize(*arguments)
    assert (status, stdout) == (1, "")
    assert stderr.splitlines()[-1].startswith("Error: ")
    assert message in stderr


def test_benchmarks_command_lists_the_catalog(run_cli):
    rows = json.loads(run_cli("benchmarks", "--json")[1])
    assert {"sample", "blimp", "sling", "langloc"} <= {row["name"] for row in rows}
    assert all(row["name"] in run_cli("benchmarks")[1] and row["licence"] for row in rows)
    assert "anaphor_gender" in run_cli("benchmarks", "sample")[1]


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "tlloc", "localize", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "--protocol" in process.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "torch", "pandas", "plotly"}


def test_circuit_command(run_cli, get_model_directory, tmp_path):
    words = ["a", "is", "are", "was", "pilot", "The"]
    good, bad = ([f"{first} {second} {verb} was" for first in words for second in words] for verb in ("are", "is"))
    tlloc.Pairs(good, bad, [(" a", " is")] * 36).to_csv(tmp_path / "p.csv")
    command = [
        "circuit",
        tmp_path / "p.csv",
        "--model",
        get_model_directory("gpt2"),
        "--n",
        12,
        "--out",
        tmp_path / "out",
    ]
    status, stdout, stderr = run_cli(*command, "--json")
    assert status == 0, stderr
    report = json.loads(stdout)
    check = tlloc.load(tmp_path / "out/check.safetensors")
    assert (len(report["edges"]), report["error"]) == (12, check.error)
    assert check.restored.held_out
    (tmp_path / "out/edges.csv").write_text("mine")
    assert run_cli(*command)[0] == 1
    assert (tmp_path / "out/edges.csv").read_text() == "mine"
    assert "Write prompts" in run_cli("circuit", "anaphor_gender")[2]
