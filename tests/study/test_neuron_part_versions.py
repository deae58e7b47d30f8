"""Only the stored parts that contrast an ungated MLP's neurons are outdated by the positive part."""

import pytest

import tlloc
from tlloc.study.tasks import Task


@pytest.mark.parametrize(
    ("family", "options", "is_outdated"),
    [
        ("gpt2", {"site": "neuron"}, True),
        ("gpt2", {"site": "neuron", "protocol": "paper"}, False),
        ("gpt2", {"site": "resid"}, False),
        ("llama", {"site": "neuron"}, False),
    ],
)
def test_parts_stored_under_earlier_keys_resume_unless_outdated(
    get_model_directory, tmp_path, monkeypatch, family, options, is_outdated
):
    benchmark = {"name": "sample", "phenomena": ["anaphor_number"], "max_pairs": 16, "ablate": False, "controls": False}
    config = {
        "models": [str(get_model_directory(family))],
        "benchmarks": [benchmark],
        "sublayers": True,
        "percent": 5,
        **options,
    }
    with monkeypatch.context() as patch:
        patch.setattr(Task, "_may_contrast_positive_part", lambda task, part: False)
        tlloc.run_study(config, tmp_path)
        stored_count = tlloc.plan_study(config, tmp_path)["stored"].sum()
    assert stored_count > 1
    # The ranking of the sublayers has no neurons, so it always resumes.
    assert tlloc.plan_study(config, tmp_path)["stored"].sum() == (1 if is_outdated else stored_count)
