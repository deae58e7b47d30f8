"""A benchmark case for each function that runs no model, against numpy, scipy, pandas and Hugging Face."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from baselines.tuned import compute_welch_t, get_top_indices
from cases.workload import BenchmarkCase
from safetensors.numpy import load_file, save_file
from scipy.stats import spearmanr

import tlloc

_RESAMPLES = 50


def _make_activations_case(workload, run_tlloc, run_baseline):
    """`run_tlloc` gets a capture without cached moments, and `run_baseline` its array [side, pair, unit]."""

    def stack_sides():
        return np.stack([workload.activations.good, workload.activations.bad]).reshape(2, len(workload.pairs), -1)

    return BenchmarkCase(
        lambda: run_tlloc(workload.copy_activations()),
        {"numpy": lambda: run_baseline(stack_sides())},
        prepare=lambda: workload.activations,
        prepare_operations=workload.flop_counter.count_read_flops(workload.sequences),
    )


def _select_top_percent(sides):
    return get_top_indices(compute_welch_t(np.concatenate(sides)), sides.shape[-1] // 100)


def _compute_overlap(first, second):
    return 100 * len(np.intersect1d(_select_top_percent(first), _select_top_percent(second))) / (first.shape[-1] // 100)


def make_contrast_case(workload):
    return _make_activations_case(
        workload, lambda acts: acts.contrast().values.ravel(), lambda x: compute_welch_t(np.concatenate(x))
    )


def make_cross_validate_case(workload):
    """`cross_validate` is `rank_folds` followed by a count of the shared units."""

    def run_baseline(sides):
        halves = np.array_split(sides, 2, axis=1)
        _compute_overlap(*(half[0, : half.shape[1] // 2 * 2].reshape(2, -1, half.shape[-1]) for half in halves))
        return 1 + _compute_overlap(*halves)

    contiguous_protocol = tlloc.Protocol(folds="contiguous")
    return _make_activations_case(
        workload, lambda acts: 1 + tlloc.cross_validate(acts, protocol=contiguous_protocol).consistency, run_baseline
    )


def make_stability_case(workload):
    def run_baseline(sides):
        draws = np.random.default_rng(0).integers(sides.shape[1], size=(_RESAMPLES, sides.shape[1]))
        values = [compute_welch_t(np.concatenate(sides[:, rows])) for rows in draws]
        np.quantile(values, [0.025, 0.975], axis=0)
        np.bincount(np.concatenate([get_top_indices(t, len(t) // 100) for t in values]))

    return _make_activations_case(workload, lambda acts: tlloc.stability(acts, resamples=_RESAMPLES), run_baseline)


def make_consistency_curve_case(workload):
    sizes = [max(len(workload.pairs) // 8, 2), max(len(workload.pairs) // 3, 2)]

    def run_baseline(sides):
        for seed, size in itertools.product(range(5), sizes):
            rows = np.random.default_rng(seed).permutation(sides.shape[1])
            _compute_overlap(sides[:, rows[:size]], sides[:, rows[-size:]])

    return _make_activations_case(workload, lambda acts: tlloc.consistency_curve(acts, sizes), run_baseline)


def make_control_for_case(workload):
    lengths = np.array([len(text) + 0.5 for text in workload.pairs.good + workload.pairs.bad])

    def run_baseline(sides):
        design = np.column_stack([np.repeat([1, 0], sides.shape[1]), np.ones_like(lengths), lengths])
        values = np.abs(np.concatenate(sides))
        inverse = np.linalg.pinv(design)
        slopes = inverse @ values
        slopes[0] / np.sqrt(inverse[0] ** 2 @ (values - design @ slopes) ** 2)

    return _make_activations_case(
        workload, lambda acts: tlloc.control_for(acts, "size", values={"size": lengths}), run_baseline
    )


def make_save_and_load_case(workload):
    directory = tempfile.TemporaryDirectory()

    def run_tlloc(acts):
        acts.save(path := Path(directory.name, "ours"))
        return tlloc.load(path).good[0].ravel()

    def run_baseline(sides):
        save_file({"sides": sides}, path := Path(directory.name, "plain"))
        return load_file(path)["sides"][0, 0]

    return _make_activations_case(workload, run_tlloc, run_baseline)


def make_overlap_case(workload):
    """The overlap of 67 sets, as in BLiMP."""
    sets = dict(enumerate(tlloc.random_controls(workload.benchmark_model.ranking.top(), 67)))
    plain_sets = [{(unit.layer, unit.index) for unit in units} for units in sets.values()]
    return BenchmarkCase(
        lambda: tlloc.overlap({str(name): units for name, units in sets.items()}).values,
        {"sets": lambda: [[100 * len(a & b) / len(a) for b in plain_sets] for a in plain_sets]},
    )


def make_compare_case(workload):
    first = workload.benchmark_model.ranking
    second = tlloc.localize(workload.model, workload.pairs[:4], "neuron")
    varying = ~(first.constant | second.constant)
    return BenchmarkCase(
        lambda: tlloc.compare(first, second).correlation,
        {"scipy": lambda: spearmanr(first.values[varying], second.values[varying]).statistic},
    )


def make_random_controls_case(workload):
    def run_baseline():
        rng = np.random.default_rng(0)
        width = workload.model.cfg.d_mlp
        for _, layer in itertools.product(range(4), {unit.layer for unit in workload.units}):
            unit_indices = [unit.index for unit in workload.units if unit.layer == layer]
            rng.choice(np.setdiff1d(np.arange(width), unit_indices), len(unit_indices), replace=False)

    return BenchmarkCase(lambda: tlloc.random_controls(workload.units), {"numpy": run_baseline})


def make_tokenize_case(workload):
    def run_baseline():
        return [
            len(list(map(workload.model.tokenizer.decode, ids)))
            for ids in workload.tuned.encode(workload.pairs.good + workload.pairs.bad)
        ]

    def run_tlloc():
        report = tlloc.tokenize(workload.model, workload.pairs)
        return list(map(len, report.good + report.bad))

    return BenchmarkCase(run_tlloc, {"tokenizer": run_baseline})


def make_read_pairs_case(workload):
    directory = tempfile.TemporaryDirectory()

    def get_path():
        return Path(directory.name, "pairs.csv")

    return BenchmarkCase(
        lambda: tlloc.read_pairs(get_path()).good[-1],
        {"pandas": lambda: pd.read_csv(get_path())["good"].iloc[-1]},
        prepare=lambda: workload.pairs.to_csv(get_path()),
    )


CASES = [
    *(
        make_contrast_case,
        make_cross_validate_case,
        make_stability_case,
        make_consistency_curve_case,
        make_control_for_case,
        make_save_and_load_case,
    ),
    *(make_overlap_case, make_compare_case, make_random_controls_case, make_tokenize_case, make_read_pairs_case),
]
