"""A command deletes or replaces only files that tlloc wrote."""

import json

from directory_contents import read_files

from tlloc.core.output import MANIFEST


def test_localize_never_replaces_its_input(run_localize, pairs, tmp_path):
    pairs.to_csv(tmp_path / "units.csv")
    before = read_files(tmp_path)
    status, _, stderr = run_localize(tmp_path / "units.csv", "--out", tmp_path, "--model", "./never-loaded")
    assert (status, read_files(tmp_path)) == (1, before)
    assert f"{tmp_path}/units.csv" in stderr


def test_localize_replaces_its_outputs_and_deletes_stale_ones(run_localize, pairs, tmp_path):
    pairs.to_csv(tmp_path / "mine.csv")
    assert run_localize(tmp_path / "mine.csv", "--out", tmp_path)[0] == 0
    (tmp_path / MANIFEST).unlink()  # as in a directory that an earlier release wrote
    assert run_localize(tmp_path / "mine.csv", "--unpaired", "--out", tmp_path)[0] == 0
    assert json.loads((tmp_path / "summary.json").read_bytes())["ablation"] is None
    assert not (tmp_path / "ablation.safetensors").exists()
