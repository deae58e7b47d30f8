"""Fixtures for the tests of studies."""

import pandas as pd
import pytest
from study_setup import MARKUP, MINIMAL_OPTIONS, NO_CONTROLS, PHENOMENA

import tlloc
from tlloc.localization import capture
from tlloc.study import task_runner


@pytest.fixture(scope="module")
def stimuli_directory(tmp_path_factory):
    """A directory with a table of phenomena, the first named with markup, and a subdirectory of languages."""
    directory, sample = tmp_path_factory.mktemp("stimuli"), tlloc.load_benchmark("sample")
    frames = [
        sample[name][:24].to_frame()[["good", "bad"]].assign(phenomenon=name if i else MARKUP, category=category)
        for i, (name, category) in enumerate(PHENOMENA.items())
    ]
    pd.concat(frames).to_csv(directory / "mine.csv", index=False)
    codes = ["eng", "deu", "fra", "rus", "tur"]
    for i, (code, name) in enumerate(zip(codes, sample, strict=False)):
        sample[name][100 : 112 + 6 * i].to_csv(directory / "languages" / f"{code}.csv")
    rows = [(a, b, (3 * i + j) % 7 / 7) for i, a in enumerate(codes) for j, b in enumerate(codes[:i])]
    pd.DataFrame(rows, columns=["language", "other", "similarity"]).to_csv(directory / "similarity.csv", index=False)
    return directory


@pytest.fixture
def minimal_config(stimuli_directory, get_model_directory):
    return {
        "models": [str(get_model_directory("gpt2"))],
        "benchmarks": [str(stimuli_directory / "mine.csv")],
        "controls": NO_CONTROLS,
        **MINIMAL_OPTIONS,
    }


@pytest.fixture
def captured_pairs(monkeypatch):
    """The pairs that were passed to each call of `capture_on_device`."""
    recorded_pairs = []
    original = capture.capture_on_device
    monkeypatch.setattr(
        task_runner,
        "capture_on_device",
        lambda model, pairs, *args, **kwargs: recorded_pairs.append(pairs) or original(model, pairs, *args, **kwargs),
    )
    return recorded_pairs
