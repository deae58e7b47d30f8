"""A study deletes or replaces only files that tlloc wrote."""

import pytest
from directory_contents import create_user_files, read_files
from study_setup import read_tables

import tlloc
from tlloc.core.output import MANIFEST
from tlloc.study.tasks import Task


@pytest.mark.parametrize(
    "name",
    [
        "report.html",
        "Report.HTML",
        "study.safetensors",
        "tables/tests.csv",
        "tables/failures.csv",
        "tables/mine_csv_consistency.csv",
        "tables",
        "store",
        MANIFEST,
    ],
)
def test_conflicting_file_is_reported_before_any_work(minimal_config, tmp_path, captured_pairs, name):
    create_user_files(tmp_path, name)
    before = read_files(tmp_path)
    with pytest.raises((tlloc.InputError, OSError), match=f"{tmp_path}/{name}"):
        tlloc.run_study(minimal_config, tmp_path)
    assert (read_files(tmp_path), captured_pairs) == (before, [])


def test_user_files_and_edited_outputs_are_preserved(minimal_config, tmp_path):
    create_user_files(tmp_path, ".thesis.part", "notes/.movie.part", "tables/notes.csv")
    user_files = read_files(tmp_path)
    for _ in range(2):
        tlloc.run_study(minimal_config, tmp_path)
    assert user_files.items() <= read_files(tmp_path).items()
    with (tmp_path / "tables/tests.csv").open("a") as table:
        table.write("my note")
    with pytest.raises(tlloc.InputError, match=r"tests\.csv"):
        tlloc.run_study(minimal_config, tmp_path)


def test_study_without_a_manifest_resumes(minimal_config, tmp_path, captured_pairs):
    tlloc.run_study(minimal_config, tmp_path)
    before = read_tables(tmp_path)
    (tmp_path / MANIFEST).unlink()
    captured_pairs.clear()
    tlloc.run_study(minimal_config, tmp_path)
    assert (read_tables(tmp_path), captured_pairs) == (before, [])
    (tmp_path / MANIFEST).unlink()
    tlloc.load_benchmark("sample")["filler_gap"].to_csv(tmp_path / "tables/tests.csv")
    with pytest.raises(tlloc.InputError, match=r"tests\.csv"):
        tlloc.run_study(minimal_config, tmp_path)


def test_only_outdated_parts_are_recomputed(minimal_config, get_model_directory, pairs, tmp_path, monkeypatch):
    (tmp_path / "pairs").mkdir()
    distinct = pairs[[text.split()[1][-1] == "s" for text in pairs.good]]
    distinct.to_csv(tmp_path / "pairs/once.csv")
    distinct[[*range(len(distinct)), 0]].to_csv(tmp_path / "pairs/repeated.csv")
    models = [{"name": str(get_model_directory(family)), "label": family} for family in ("gpt2", "bert")]
    minimal_config |= {
        "models": models,
        "benchmarks": [str(tmp_path / "pairs")],
        "ablation": {"fills": ["zero"], "max_pairs": 2},
    }
    with monkeypatch.context() as patch:
        patch.setattr(Task, "_version", lambda self, part: 1)
        tlloc.run_study(minimal_config, tmp_path / "out")
    plan = tlloc.plan_study(minimal_config, tmp_path / "out").set_index(["model", "phenomenon"])
    assert plan.loc[("gpt2", "once"), "to_do"] == "zero ablation at 10%"
    assert plan["stored"].drop(("gpt2", "once")).tolist() == [0, 0, 0]
