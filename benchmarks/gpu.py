"""Times models of GPT-2 XL's and Mistral-7B's shapes on a GPU, in bfloat16, and checks the results against float32.

The weights are random, and the vocabulary is gpt2's. The float32 reference multiplies in TF32 on a GPU. The floor is
the larger of the matrix products' time and that of reading the weights.
Needs what `speed` needs, 15 GB of temporary disk space and 80 GB of GPU memory.
"""

import gc
import re
import sys
import tempfile
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import random_models
import speed
import torch
from baselines.floor import measure_peak_flops
from baselines.hugging_face import HuggingFaceHookAdapter, get_blocks
from cases.workload import BenchmarkCase, BenchmarkModel, Workload, make_unit_hooks
from timing import time_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GPT2Config, MistralConfig
from typer import BadParameter, Option

import tlloc

CONFIGS = {"GPT-2-XL": GPT2Config(n_embd=1600, n_layer=48, n_head=25), "Mistral-7B": MistralConfig()}
TINY_CONFIGS = {
    "GPT-2-XL": GPT2Config(n_embd=64, n_layer=4, n_head=4),
    "Mistral-7B": MistralConfig(
        hidden_size=64, intermediate_size=224, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2
    ),
}
DEFAULT_PAIR_COUNTS = {
    "localize": (1000, 20),
    "score": (1000, 20),
    "ablate": (1000, 20),
    "attribute": (1000, 20),
    "head_sweep": (20,),
    "edge_attribution": (20,),
    "generate": (1,),
    "find_circuit": (20,),
}
GENERATED_TOKEN_COUNT = 32
CIRCUIT_STEP_COUNT = 10
BACKENDS_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

TIMING_HEADER = (
    "| Model | Pairs | Function | Seconds (first call) | Without cuDNN attention | Times the floor | Times faster than "
    "| Bitwise repeatable with, without cuDNN |\n" + "|---" * 8 + "|"
)
ERROR_HEADER = "| Model | Pairs | Function | Relative error against the tuned baseline in float32 |\n|---|---|---|---|"


@dataclass(frozen=True)
class Measurement:
    """One benchmark case under one choice of attention backends.

    Attributes:
        first_call_seconds: The duration of tlloc's first call, which includes building cuDNN's execution plans.
        seconds: The median duration of each implementation.
        results: The last result of each implementation.
        is_deterministic: Whether tlloc's first and last results are bitwise equal.
    """

    first_call_seconds: float
    seconds: dict[str, float]
    results: dict[str, object]
    is_deterministic: bool


def main(
    shape: Annotated[list[str] | None, Option(help=f"By default {' and '.join(CONFIGS)}.")] = None,
    function: Annotated[
        list[str] | None, Option(help=f"Any of `speed`'s. By default {', '.join(DEFAULT_PAIR_COUNTS)}.")
    ] = None,
    pairs: Annotated[list[int] | None, Option(help="By default 20, and also 1,000 for functions of sentences.")] = None,
    tiny: Annotated[bool, Option(help="Use 4 layers of width 64, to test this command.")] = False,
    device: str = "cuda",
):
    for option, values, choices in (("--shape", shape, CONFIGS), ("--function", function, speed.CASES)):
        if unknown := set(values or ()).difference(choices):
            raise BadParameter(f"{min(unknown)!r} is not one of {', '.join(choices)}.", param_hint=option)
    cases = [
        (function_name, pair_count)
        for function_name in function or DEFAULT_PAIR_COUNTS
        for pair_count in (function_name != "generate" and pairs) or DEFAULT_PAIR_COUNTS.get(function_name, (20,))
    ]
    flop_rate = measure_peak_flops(device, torch.bfloat16)
    bandwidth = measure_bandwidth(device)
    device_name = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    print(f"{device_name}, torch {torch.__version__}: {flop_rate / 1e12:,.1f} TFLOP/s, {bandwidth / 1e9:,.0f} GB/s.")
    failures = []
    for shape_name in shape or CONFIGS:
        config = (TINY_CONFIGS if tiny else CONFIGS)[shape_name]
        with tempfile.TemporaryDirectory() as temporary_directory:
            model_directory = f"{temporary_directory}/{shape_name}"
            random_models.save_random_model(config, model_directory, device=device, dtype=torch.bfloat16)
            benchmark_model = BenchmarkModel(model_directory, device, torch.bfloat16)
            ranking = benchmark_model.ranking
            results = time_cases(benchmark_model, cases, flop_rate, bandwidth, failures)
            del benchmark_model
            gc.collect()  # Frees the bfloat16 models before the float32 one is loaded.
            check_results(BenchmarkModel(model_directory, device, torch.float32, ranking=ranking), results, failures)
        gc.collect()
    if failures:
        sys.exit(f"Failed: {'; '.join(failures)}.")


def time_cases(benchmark_model, cases, flop_rate, bandwidth, failures):
    """Print a row for each (function name, pair count), and return each case's prompts and results."""
    print(f"\n{TIMING_HEADER}")
    block_bytes = sum(parameter.nbytes for parameter in get_blocks(benchmark_model.hugging_face[0]).parameters())
    results = {}
    for function_name, pair_count in cases:
        label = format_label(benchmark_model, function_name, pair_count)
        with record_failure(label, failures):
            workload = Workload(benchmark_model, "short", pair_count)
            workload.prompts = select_answers(workload)
            case = build_case(function_name, workload)
            # This setting runs first, so that the other's first call adds only cuDNN's own start-up cost.
            with sdpa_kernel(BACKENDS_WITHOUT_CUDNN):
                without_cudnn = measure_case(case)
            fastest_baseline = sorted(case.baselines, key=without_cudnn.seconds.get)[:1]
            default = measure_case(replace(case, baselines={name: case.baselines[name] for name in fastest_baseline}))
            pass_count = GENERATED_TOKEN_COUNT if function_name == "generate" else 1
            floor_seconds = max(case.operations / flop_rate, pass_count * block_bytes / bandwidth)
            print(f"| {label} | {format_measurements(case, default, without_cudnn, floor_seconds)} |", flush=True)
            results[function_name, pair_count] = workload.prompts, without_cudnn.results | default.results
    return results


def check_results(float32_model, results, failures):
    """Require tlloc's error against float32 to be about as small as that of the tuned baseline in bfloat16."""
    print(f"\n{ERROR_HEADER}")
    for (function_name, pair_count), (prompts, case_results) in results.items():
        # Generated text is not compared: random weights give near ties, which rounding decides.
        if not isinstance(case_results.get("tuned"), np.ndarray):
            continue
        label = format_label(float32_model, function_name, pair_count)
        with record_failure(label, failures):
            workload = Workload(float32_model, "short", pair_count)
            workload.prompts = prompts
            case = speed.CASES[function_name](workload)
            case.prepare()
            with enable_tf32():
                expected = case.baselines["tuned"]()
            errors = {name: speed.compute_relative_error(result, expected) for name, result in case_results.items()}
            print(f"| {label} | {', '.join(f'{name} {error:.1%}' for name, error in errors.items())} |", flush=True)
            assert speed.is_within_baseline_error(errors["tlloc"], errors["tuned"]), (
                "tlloc's error exceeds the tuned baseline's"
            )


def build_case(function_name, workload):
    if function_name == "generate":
        return build_generation_case(workload)
    if function_name == "find_circuit":
        return build_circuit_case(workload)
    case = speed.make_case(function_name, workload)
    if function_name == "edge_attribution":
        # A forward pass over both sides, and a backward pass over the tokens from the first difference on.
        forward_operations = workload.flop_counter.count_read_flops(workload.encode_pairs(workload.prompts))
        sides = zip(
            workload.tuned.encode(workload.prompts.good), workload.tuned.encode(workload.prompts.bad), strict=True
        )
        backward_operations = sum(
            workload.flop_counter.count_read_flops([good, bad]) - workload.flop_counter.count_read_flops([good])
            for good, bad in sides
        )
        return replace(case, operations=forward_operations + backward_operations)
    return case


def build_generation_case(workload):
    """Greedy generation with 100 neurons ablated, against Hugging Face's `generate` with a key-value cache."""
    network, tokenizer = workload.benchmark_model.hugging_face
    prompt = workload.pairs.good[0]

    def generate_with_tlloc():
        with tlloc.ablating(workload.model, workload.units):
            return tlloc.generate(workload.model, prompt, GENERATED_TOKEN_COUNT)

    def generate_with_hugging_face():
        tokens = torch.tensor(workload.tuned.encode([prompt]), device=network.device)
        with HuggingFaceHookAdapter(network, workload.model).hooks(make_unit_hooks(workload.units)):
            output = network.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=GENERATED_TOKEN_COUNT,
                do_sample=False,
                pad_token_id=tokenizer.eos_token_id,
            )
        return tokenizer.decode(output[0, tokens.shape[1] :])

    return BenchmarkCase(generate_with_tlloc, {"Hugging Face": generate_with_hugging_face})


def build_circuit_case(workload):
    """A few seeded optimizer steps, which amplify any nondeterminism of the backward pass. There is no baseline."""

    def find_edge_names():
        return list(map(str, tlloc.find_circuit(workload.model, workload.prompts, steps=CIRCUIT_STEP_COUNT, seed=0)))

    return BenchmarkCase(find_edge_names, {})


@torch.no_grad()
def select_answers(workload):
    """Return `workload.prompts`, answered by the words whose logits rise and fall most from the bad prompt to the good.

    With random weights, the dataset's own answers give a good-bad gap near zero, and patching divides by that gap.
    """
    tokenizer = workload.model.tokenizer
    word_ids = sorted(index for token, index in tokenizer.get_vocab().items() if re.fullmatch("Ġ[a-z]+", token))
    sequences = workload.encode_pairs(workload.prompts)
    logits = torch.empty(len(sequences), len(word_ids), device=workload.tuned.device)
    for rows, tokens, lengths in workload.tuned.iter_batches(sequences):
        logits[rows] = workload.tuned.compute_logits_at(tokens, lengths, lengths - 1)[:, word_ids].float()
    differences = torch.sub(*logits.chunk(2))
    extremes = torch.stack([differences.argmax(dim=1), differences.argmin(dim=1)], dim=1).tolist()
    answers = [[tokenizer.decode(word_ids[index]) for index in indices] for indices in extremes]
    return replace(workload.prompts, answers=answers)


def measure_case(case):
    """Every implementation returns a value on the host, so its duration includes the GPU's queued work."""
    case.prepare()
    first_call_seconds, first_result = time_call(case.tlloc_call)
    seconds, results = speed.time_case(case, min_repeats=2)
    is_deterministic = np.asarray(first_result).tobytes() == np.asarray(results["tlloc"]).tobytes()
    return Measurement(first_call_seconds, seconds, results, is_deterministic)


def measure_bandwidth(device):
    """Return the bytes read and written per second by a 1 GiB copy on `device`."""
    source = torch.randn(2**28, device=device)
    return 2 * source.nbytes / min(time_call(lambda: source.clone()[0].item())[0] for _ in range(5))


def format_label(benchmark_model, function_name, pair_count):
    return f"{benchmark_model.name.split('/')[-1]} | {pair_count:,} | {function_name}"


def format_measurements(case, default, without_cudnn, floor_seconds):
    """Ratios use tlloc's time under torch's default backends, and each baseline's faster setting."""
    tlloc_seconds = default.seconds["tlloc"]
    speedups = {
        name: min(without_cudnn.seconds[name], default.seconds.get(name, np.inf))
        / case.baseline_fraction
        / tlloc_seconds
        for name in case.baselines
    }
    columns = [
        f"{tlloc_seconds:.3f} ({default.first_call_seconds:.3f})",
        f"{without_cudnn.seconds['tlloc']:.3f} ({without_cudnn.first_call_seconds:.3f})",
        f"{tlloc_seconds / floor_seconds:.2f}" if case.baselines or case.operations else "",
        ", ".join(f"{name} {speedup:.1f}" for name, speedup in speedups.items()),
        ", ".join("yes" if measurement.is_deterministic else "no" for measurement in (default, without_cudnn)),
    ]
    return " | ".join(columns)


@contextmanager
def enable_tf32():
    """TF32 has three more mantissa bits than bfloat16, and its products are several times faster than float32's."""
    previous_value = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = previous_value


@contextmanager
def record_failure(label, failures):
    """Print an exception and append `label` to `failures`, so that the remaining cases still run."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        failures.append(label.replace(" |", ","))
