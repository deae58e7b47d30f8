"""Checks of available memory before an allocation."""

import psutil
import pytest

import tlloc
from tlloc import capture


def test_capture_exceeding_available_memory_is_refused(model, pairs, monkeypatch):
    low_memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: low_memory)
    with pytest.raises(tlloc.InputError, match=r"use tlloc\.localize"):
        capture(model, pairs)
    if next(model.parameters()).is_cpu:
        with pytest.raises(tlloc.InputError, match=r"use tlloc\.ablate"):
            tlloc.CachedRun(model, pairs)


def test_cgroup_memory_limit_is_respected(load, pairs, tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    monkeypatch.setattr("tlloc.models.memory._OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr("tlloc.models.memory._CGROUPS", tmp_path)
    tlloc.capture(load("gpt2"), pairs)
    (tmp_path / "job/memory.max").write_text("1000\n")
    with pytest.raises(tlloc.InputError, match=r"0\.0 GB is free"):
        tlloc.capture(load("gpt2"), pairs)
