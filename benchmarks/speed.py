"""Times functions and commands beside their baselines and their floor, and checks that the results agree.

Needs the extras `benchmarks` and `sae`, BLiMP and CausalGym, and for Russian text RuBLiMP. Options may be repeated.
"""

import itertools
import statistics
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from baselines.floor import measure_peak_flops
from cases import arrays, commands, generation, prompts, sentences
from cases.workload import BenchmarkModel, Workload
from timing import time_call
from typer import Option

from tlloc.models.model_state import MODEL_CACHES

CASES = {
    case.__name__.removeprefix("make_").removesuffix("_case"): case
    for module in (sentences, prompts, generation, arrays, commands)
    for case in module.CASES
}

HEADER = "| Model | Text | Pairs | Function | Seconds | Times the floor | Times faster than |\n" + "|---" * 7 + "|"

_HUGGING_FACE_CASES = {"localize", "score", "ablate", "cached_ablate", "attribute", "head_sweep", "study"}
_REPEAT_BUDGET_SECONDS = 3
_MAX_REPEATS = 5
_MAX_RELATIVE_ERROR = 0.01
_MAX_ERROR_RATIO = 1.5  # relative to a baseline's error


def main(
    model: Annotated[list[str] | None, Option(help="By default gpt2.")] = None,
    text: Annotated[list[str] | None, Option(help="short (the default), russian or long.")] = None,
    pairs: Annotated[list[int] | None, Option(help="By default 20 and 200.")] = None,
    function: Annotated[list[str] | None, Option(help=f"By default all of {', '.join(CASES)}.")] = None,
    limit: Annotated[float, Option(help="Skip a case whose floor is over this many seconds.")] = 30,
    slow: Annotated[bool, Option(help="Add the baselines that take minutes, such as the paper's way.")] = False,
    onednn: Annotated[
        bool, Option(help="Without it, the ratios are those of a processor on which it gains nothing.")
    ] = True,
    device: str = "cpu",
    dtype: str = "float32",
):
    torch.backends.mkldnn.enabled = onednn
    rate = measure_peak_flops(device, getattr(torch, dtype))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {rate / 1e9:,.0f} GFLOP/s.\n")
    print(HEADER)
    for name in model or ["gpt2"]:
        benchmark_model = BenchmarkModel(name, device, getattr(torch, dtype), slow)
        for kind, n_pairs in itertools.product(text or ["short"], pairs or [20, 200]):
            workload = Workload(benchmark_model, kind, n_pairs)
            for function_name in function or CASES:
                if (case := make_case(function_name, workload)) and max(
                    case.operations, case.prepare_operations
                ) / rate <= limit:
                    seconds, results = time_case(case)
                    _check_results(workload, function_name, results)
                    print(format_row(workload, function_name, case, seconds, rate), flush=True)


def make_case(function_name, workload):
    """Build the case `function_name`. Where possible, the tuned baseline also runs on the Hugging Face model."""
    case = CASES[function_name](workload)
    if case is None or function_name not in _HUGGING_FACE_CASES or workload.tuned.masked:
        return case
    baseline = CASES[function_name](workload.copy_with_hugging_face_baseline()).baselines["tuned"]
    return replace(case, baselines=case.baselines | {"Hugging Face": baseline})


def discard_cached_results():
    """Make tlloc repeat every pass that the baselines repeat, such as the one over unrelated text."""
    for cache in MODEL_CACHES.values():
        for name in ("intact text", "means", "estimated damage", "edges"):
            cache.discard(name)


def time_case(case, min_repeats=1):
    """Return each implementation's median seconds and result. Fast ones are repeated, interleaved against drift."""
    case.prepare()
    implementations = {"tlloc": case.tlloc_call, **case.baselines}
    seconds = {name: [] for name in implementations}
    results = {}
    for repeat in range(_MAX_REPEATS):
        if repeat >= min_repeats and sum(map(sum, seconds.values())) > _REPEAT_BUDGET_SECONDS:
            break
        for name, implementation in implementations.items():
            discard_cached_results()
            duration, results[name] = time_call(implementation)
            seconds[name].append(duration)
    return {name: statistics.median_low(times) for name, times in seconds.items()}, results


def format_row(workload, function_name, case, seconds, rate):
    tlloc_seconds = seconds["tlloc"]
    floor_seconds = case.compute_floor_seconds(rate) if case.compute_floor_seconds else case.operations / rate
    floor = f"{tlloc_seconds / floor_seconds:.2f}" if floor_seconds else ""
    ratios = ", ".join(
        f"{name} {seconds[name] / case.baseline_fraction / tlloc_seconds:.1f}" for name in case.baselines
    )
    model = workload.benchmark_model.name.split("/")[-1]
    label = f"{model} | {workload.text} | {len(workload.pairs):,} | {function_name}"
    return f"| {label} | {tlloc_seconds:.3f} | {floor} | {ratios} |"


def _check_results(workload, function_name, results):
    """Assert that `results` agree or, if the dtype is too coarse, that tlloc is about as accurate as each baseline."""
    actual = results.pop("tlloc")
    comparable = [name for name, result in results.items() if result is not None]
    if not (
        differing := [
            name for name in comparable if compute_relative_error(actual, results[name]) > _MAX_RELATIVE_ERROR
        ]
    ):
        return
    precise_case = make_case(
        function_name, Workload(workload.benchmark_model.higher_precision, workload.text, len(workload.pairs))
    )
    precise_case.prepare()
    for name in differing:
        expected = precise_case.baselines[name]()
        errors = compute_relative_error(actual, expected), compute_relative_error(results[name], expected)
        assert is_within_baseline_error(*errors), (
            f"{function_name} is {errors[0]:.1%} from a higher-precision run, and {name} {errors[1]:.1%}"
        )


def is_within_baseline_error(tlloc_error, baseline_error):
    return tlloc_error <= _MAX_ERROR_RATIO * baseline_error


def compute_relative_error(actual, expected):
    """Return the norm of `actual - expected`, divided by the norm of `expected`; for a dict, the largest such ratio."""
    if isinstance(expected, dict):
        return max(compute_relative_error(actual[key], value) for key, value in expected.items())
    if isinstance(expected, str):
        return float(actual != expected)
    actual, expected = np.nan_to_num(actual), np.nan_to_num(expected)
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)
