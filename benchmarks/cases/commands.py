"""End-to-end cases: loading a model, opening the explorer, the main command in a new process, and a study."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from baselines import tuned
from cases.workload import BenchmarkCase
from timing import run_python

import tlloc


def make_load_model_case(workload):
    name = workload.benchmark_model.name
    return BenchmarkCase(
        lambda: tlloc.load_model(name, device="cpu").cfg.d_vocab, {"boot": lambda: tuned.load_bridge(name).cfg.d_vocab}
    )


def make_explore_case(workload):
    """Timed until the first heatmap is ready. explorer.py times the later interactions, in a browser."""
    train = workload.pairs.split()[0]

    def run_tlloc():
        return tlloc.explore(
            workload.model, workload.pairs, train_pairs=len(train), ranking="contrast"
        ).ranking.values.max()

    def run_baseline():
        activations = workload.tuned.pool_activations(workload.encode_pairs(train), "neuron")
        return np.nanmax(
            tuned.compute_welch_t(
                activations if workload.benchmark_model.ranking.model.gated else activations.clip(min=0)
            )
        )

    return BenchmarkCase(
        run_tlloc, {"tuned": run_baseline}, workload.flop_counter.count_read_flops(workload.encode_pairs(train))
    )


def make_localize_command_case(workload):
    """The command also estimates and measures the loss on unrelated text, which the baseline leaves out."""
    directory = tempfile.TemporaryDirectory()

    def get_path():
        return Path(directory.name, "pairs.csv")

    def run_tlloc():
        run_python("-m", "tlloc", "localize", get_path(), "--model", workload.benchmark_model.name, "--device", "cpu")

    def run_script():
        run_python(tuned.__file__, workload.benchmark_model.name, get_path())

    return BenchmarkCase(
        run_tlloc,
        {"tuned script": run_script},
        0,
        lambda: workload.pairs.to_csv(get_path()),
        10 * workload.flop_counter.count_score_flops(workload.sequences),
    )


def make_study_case(workload):
    """One phenomenon's consistency, control and ablation. A study also stores its parts, and writes a report."""
    directory = tempfile.TemporaryDirectory()
    (train, test) = workload.pairs.split()
    config = {
        "percents": [],
        "folds": [2],
        "sublayers": False,
        "ablation": {"fills": ["zero"]},
        "models": [workload.benchmark_model.name],
    }

    def run_tlloc():
        benchmarks = [{"name": directory.name, "controls": False}]
        with (
            tempfile.TemporaryDirectory() as output_directory,
            patch.object(tlloc, "load_model", lambda *_, **__: workload.model),
        ):
            assert not tlloc.run_study(config | {"benchmarks": benchmarks}, output_directory).failures

    def run_baseline():
        halves = [workload.tuned.pool_activations(workload.encode_pairs(half)) for half in (train, test)]
        size = halves[0][0].size
        first, *_ = (
            tuned.get_top_indices(tuned.compute_welch_t(acts), size // 100)
            for acts in (*halves, *(h[: len(h) // 4 * 2] for h in halves))
        )
        units = tlloc.Units(
            [tlloc.Unit("resid", *divmod(int(i), halves[0].shape[-1])) for i in first], workload.units.model
        )
        workload.compute_tuned_changes([units, *tlloc.random_controls(units)], texts=test.good + test.bad)
        workload.compute_tuned_damage([units])

    first_layer_units = [tlloc.Unit("resid", 0, 0)]
    operations = (
        workload.flop_counter.count_read_flops(workload.sequences)
        + workload.count_edit_flops([first_layer_units] * 5, workload.encode_pairs(test))
        + workload.flop_counter.count_score_flops(workload.tuned.encode(workload.passages), first_layer_units)
        / workload.stride
    )
    return BenchmarkCase(
        run_tlloc, {"tuned": run_baseline}, operations, lambda: workload.pairs.to_csv(Path(directory.name, "mine.csv"))
    )


CASES = [make_load_model_case, make_explore_case, make_localize_command_case, make_study_case]
