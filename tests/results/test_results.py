"""The interface of every result: display, plot, conversion, saving and loading."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
from pandas.testing import assert_frame_equal
from safetensors import safe_open
from safetensors.numpy import save_file

import tlloc
from tlloc.core import storage

KINDS = [
    "ranking",
    "units",
    "activations",
    "consistency",
    "overlap",
    "scores",
    "ablation",
    "tokenization",
    "attribution",
    "steering",
    "dose_curve",
    "patching",
    "head_sweep",
    "estimate_check",
    "comparison",
    "inspection",
    "fold_rankings",
    "stability",
    "covariates",
    "controlled",
]
# These span phenomena or checkpoints, and so have no one model, protocol and set of pairs.
AGGREGATE_KINDS = ["breakdown", "relation", "overlap_matrix", "cross_ablation", "consistency_curve", "training"]
MARKUP = "<script>$x$</script>"
FORMATS = Path(__file__).parents[1] / "formats"


def make_results(model, pairs):
    activations = tlloc.capture(model, pairs, ["head", "resid"])
    units = activations[:8].contrast().top(n=6)
    run = tlloc.CachedRun(model, pairs[:4])
    results = [
        activations.contrast(),
        units,
        activations,
        tlloc.cross_validate(activations, n=6),
        tlloc.overlap({pairs.name: units, "all": activations.contrast().top(n=9)}),
        tlloc.score(model, pairs),
        tlloc.ablate(model, pairs[8:], units, fill="mean", controls=2),
        tlloc.tokenize(model, pairs),
        causal := tlloc.attribute(model, pairs[:8], activations.sites, net_of_damage=True, text=["It rained."]),
        run.steer("L0.H1 L1.N2", add=[[0.5] * 8, 1.0], positions=slice(1, 3), controls=1),
        run.dose_curve(causal, [1, 4], text=["We left."]),
        run.patch(units),
        run.patch(site="head", by_position=True),
        tlloc.check_estimates(model, pairs, causal, n=3),
        tlloc.compare(activations.contrast(), causal, n=9),
        tlloc.inspect(model, pairs, "L1.H1", benchmark={pairs.name: pairs}),
        halves := tlloc.rank_folds(activations),
        tlloc.stability(activations, n=6, resamples=20),
        measured := tlloc.covariates(model, pairs),
        tlloc.control_for(activations, "length", values=measured, tail="both"),
    ]
    parts = {f"{pairs.name} {start}": pairs[start::3] for start in range(3)}
    ranking = activations.contrast()
    table = pd.DataFrame({"phenomenon": list(parts), "consistency": [9, 5, 7], "intact": 90, "ablated": [80, 85, 81]})
    results += [
        consistency := tlloc.aggregate.consistency(table.assign(model=pairs.name)),
        tlloc.aggregate.consistency_vs_ablation(consistency, tlloc.aggregate.ablation(table.assign(model=pairs.name))),
        tlloc.aggregate.overlap_measures(dict.fromkeys(parts, ranking), dict.fromkeys(parts, halves), percent=10),
        tlloc.cross_ablate(model, parts, {pairs.name: units}, text=["We left."]),
        tlloc.consistency_curve(activations, n=6, repeats=2),
        tlloc.aggregate.training(dict.fromkeys(parts, ranking), {}, {}, percent=10),
    ]
    return dict(zip(KINDS + AGGREGATE_KINDS, results, strict=True))


@pytest.fixture(scope="module")
def results(load, pairs):
    return make_results(load("gpt2"), replace(pairs, good=(f"{MARKUP} {pairs.good[0]}", *pairs.good[1:]), name=MARKUP))


@pytest.fixture(params=KINDS + AGGREGATE_KINDS)
def result(request, results):
    return results[request.param]


@pytest.fixture
def saved_path(results, tmp_path):
    results["ranking"].save(tmp_path / "saved")
    return tmp_path / "saved"


def test_views_are_compact_and_escape_markup(result):
    figure, page = result.plot(), result._repr_html_()
    assert isinstance(figure, go.Figure)
    assert len(repr(result).splitlines()) < 20
    for displayed in (json.dumps(json.loads(figure.to_json())), page):
        assert "<script" not in displayed
        assert "$x$" not in displayed


def test_pairs_show_their_differences(results):
    pairs = tlloc.Pairs([f"The keys are {MARKUP}."], [f"The keys is {MARKUP}."])
    assert "The keys [are] " in repr(pairs)
    assert "The keys <mark>is</mark> &lt;script&gt;<span>$</span>x" in pairs._repr_html_()


def test_plots_contain_the_result_values(results):
    assert np.allclose(results["ranking"].plot().data[1].z, results["ranking"]["resid"].values, atol=1e-6)
    assert np.array_equal(results["overlap"].plot().data[0].z, results["overlap"].values)
    assert results["ablation"].plot().data[0].y[1] == 100 * results["ablation"].ablated.accuracy
    right, wrong = results["scores"].plot().data
    assert sum(right.y) == results["scores"].correct.sum()
    assert max(wrong.x) < 0 < min(right.x)


def test_activations_frame_for_selected_units(results):
    activations = results["activations"]
    frame = activations.to_frame("L2.R5 L1.H3")
    assert frame.iloc[-1].tolist() == [
        activations.pairs.bad[-1],
        "bad",
        activations.bad[-1, 2, 4 + 5],
        activations.bad[-1, 1, 3],
    ]


def test_save_round_trip(result, tmp_path):
    result.save(tmp_path / "new" / "result.safetensors")
    loaded = tlloc.load(tmp_path / "new" / "result.safetensors")
    assert (type(loaded), repr(loaded)) == (type(result), repr(result))
    assert_frame_equal(loaded.to_frame(), result.to_frame())


@pytest.mark.parametrize("kind", KINDS)
def test_file_header_records_provenance(results, kind, tmp_path):
    (result := results[kind]).save(tmp_path / "result.safetensors")
    assert tlloc.load(tmp_path / "result.safetensors").model == result.model
    with safe_open(tmp_path / "result.safetensors", "numpy") as file:
        header = file.metadata()
    assert (header["model"], header["revision"]) == (result.model.name, result.model.revision)
    assert (header["tlloc_format"], header["protocol"]) == ("4", "default")
    assert header["pairs_digest"]


@pytest.mark.parametrize(
    ("version", "kind"),
    [
        (v, kind)
        for v in sorted(int(directory.name) for directory in FORMATS.iterdir())
        for kind in json.loads((FORMATS / f"{v}/expected.json").read_bytes())
    ],
)
def test_files_of_every_format_version_open(version, kind):
    """The files in formats/ were written by earlier releases from a tiny GPT-2, and must never be rewritten."""
    loaded = tlloc.load(FORMATS / str(version) / f"{kind}.safetensors")
    expected = json.loads((FORMATS / str(version) / "expected.json").read_bytes())[kind]
    frame = loaded.to_frame()
    assert len(frame) == expected["rows"]
    assert {column: frame[column].iloc[-1] for column in expected["last"]} == pytest.approx(expected["last"])
    assert loaded.plot().data


def test_study_of_format_version_2_opens():
    study = tlloc.load(FORMATS / "2" / "study")
    assert all(finding.result.plot().data for finding in study.findings)
    assert study["consistency"].means["consistency"] == study.part("agree", "2 folds").consistency(10).consistency
    assert len(study.part("agree").top(10)) == study.part("agree", "zero ablation at 10%")["k"] == 9


def test_loading_and_showing_need_no_model_library(saved_path):
    script = (
        "import sys, tlloc; assert 'numpy' not in sys.modules; result = tlloc.load(sys.argv[1]);"
        "result.top(n=1).plot(); repr(result); tlloc.load_benchmark('sample')['filler_gap'].split();"
        "assert not {'torch', 'transformers', 'transformer_lens'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, saved_path], check=True)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[:-20],
        lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:],
        lambda data: data.replace(b"pilot", b"pivot", 1),
        lambda data: data.replace(b"F64", b"I64", 1),
        lambda data: b"\x80\x04K\x01.",  # a pickle
    ],
)
def test_corrupt_file_is_refused(saved_path, corrupt):
    saved_path.write_bytes(corrupt(saved_path.read_bytes()))
    with pytest.raises(tlloc.InputError, match=r"is damaged.*Copy the file again"):
        tlloc.load(saved_path)


@pytest.mark.parametrize(("header", "message"), [(None, "not saved by tlloc"), ({"tlloc_format": "99"}, "Upgrade")])
def test_foreign_or_newer_file_is_refused(saved_path, header, message):
    save_file({"weight": np.zeros(1)}, saved_path, header)
    with pytest.raises(tlloc.InputError, match=message):
        tlloc.load(saved_path)


def test_interrupted_save_keeps_the_old_file_and_leaves_no_temporary_file(results, saved_path, monkeypatch):
    def write_partially(arrays, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    before = saved_path.read_bytes()
    monkeypatch.setattr(storage, "save_file", write_partially)
    with pytest.raises(KeyboardInterrupt):
        results["scores"].save(saved_path)
    assert (saved_path.read_bytes(), list(saved_path.parent.iterdir())) == (before, [saved_path])
