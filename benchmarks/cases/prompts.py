"""Benchmark cases on prompts with regions: sweeps, metrics, edges, directions and a unit's page."""

from functools import partial, wraps
from itertools import product

import numpy as np
import torch
from baselines.tuned_prompts import TunedPromptBaseline
from cases.workload import BenchmarkCase, concatenate_sides, make_unit_hooks

import tlloc

_EDGES_COMPARED = 1000


def _require_prompts(case):
    """Pass `case` the prompts, a factory of their baseline, and the operation count of one clean pass."""

    @wraps(case)
    def make_case(workload):
        if workload.prompts is None:
            return None
        return case(
            workload,
            workload.prompts,
            lambda: TunedPromptBaseline(workload.tuned, workload.prompts),
            workload.flop_counter.count_read_flops(workload.encode_pairs(workload.prompts)),
        )

    return make_case


@_require_prompts
def make_head_sweep_case(workload, prompts, tuned, one_pass):
    """The baseline takes a whole pass for each head, in whatever layer, so it is timed on three layers."""
    n_layers = workload.tuned.n_layers
    n_heads = workload.model.cfg.n_heads
    layers = sorted({n_layers * quarter // 4 for quarter in (1, 2, 3)})
    sides = zip(workload.tuned.encode(prompts.good), workload.tuned.encode(prompts.bad), strict=True)
    differing_flops = sum(
        workload.flop_counter.count_read_flops([good, bad], 1) - workload.flop_counter.count_read_flops([good], 1)
        for good, bad in sides
    )
    return BenchmarkCase(
        lambda: tlloc.CachedRun(workload.model, prompts).patch(site="head").values[layers],
        {"tuned": lambda: tuned().sweep_heads(layers)},
        one_pass + differing_flops * n_heads * sum(later + 2 / 3 for later in range(n_layers)),
        baseline_fraction=len(layers) / n_layers,
    )


@_require_prompts
def make_region_sweep_case(workload, prompts, tuned, one_pass):
    return BenchmarkCase(
        lambda: tlloc.CachedRun(workload.model, prompts).patch(site="resid", by_region="last").values,
        {"tuned": lambda: tuned().sweep_regions()},
        prepare_operations=one_pass * workload.tuned.n_layers * len(prompts.regions) / 4,
    )


@_require_prompts
def make_ablate_kl_case(workload, prompts, tuned, one_pass):
    return BenchmarkCase(
        lambda: concatenate_sides(
            tlloc.ablate(workload.model, prompts, workload.units, metric="kl", controls=0).ablated
        ),
        {"tuned": lambda: tuned().compute_divergences(make_unit_hooks(workload.units))},
        prepare_operations=2 * one_pass,
    )


@_require_prompts
def make_edge_attribution_case(workload, prompts, tuned, one_pass):
    """The implementations list the edges in different orders, so the largest scores are compared."""

    def get_largest(scores):
        return np.sort(np.abs(scores), axis=None)[-_EDGES_COMPARED:]

    return BenchmarkCase(
        lambda: get_largest(tlloc.attribute(workload.model, prompts, "edge", method="patching").values),
        {"tuned": lambda: get_largest(tuned().compute_edge_scores())} if _has_plain_edges(workload) else {},
        prepare_operations=3 * one_pass,
    )


@_require_prompts
def make_find_circuit_case(workload, prompts, tuned, one_pass):
    """No library learns a circuit, so this has no baseline."""
    return (
        BenchmarkCase(lambda: tlloc.find_circuit(workload.model, prompts, n=200), {})
        if workload.benchmark_model.slow
        else None
    )


@_require_prompts
def make_find_directions_case(workload, prompts, tuned, one_pass):
    labels = np.array(prompts.metadata["base_type"])
    return BenchmarkCase(
        lambda: tlloc.find_directions(workload.model, prompts, label="base_type", controls=False).vectors[:, :, 0],
        {"tuned": lambda: tuned().compute_mean_differences(labels == max(labels))},
        workload.flop_counter.count_read_flops(workload.tuned.encode(prompts.good)),
    )


@_require_prompts
def make_inspect_case(workload, prompts, tuned, one_pass):
    """The baseline gives the page's numbers: the activations, the effect, that of each region, and the edges."""
    unit = workload.units[0]

    def zero_in_region(baseline, side, rows, region, activation, hook):
        activation[range(len(rows)), baseline.ends[side, rows, region], unit.index] = 0
        return activation

    def run_baseline():
        activations = workload.tuned.pool_activations(workload.encode_pairs(prompts), "neuron", [unit.layer])[
            :, 0, unit.index
        ]
        full_baseline = tuned()
        subset_baseline = TunedPromptBaseline(workload.tuned, prompts[:32])
        with torch.no_grad():
            for rows, *sides, lengths in full_baseline.iter_batches():
                for tokens, hooks in product(sides, ([], make_unit_hooks([unit]))):
                    full_baseline.compute_logit_differences(rows, tokens, lengths, hooks)
            for (rows, *sides, lengths), region, side in product(
                subset_baseline.iter_batches(), range(len(prompts.regions)), (0, 1)
            ):
                hook = partial(zero_in_region, subset_baseline, side, rows, region)
                subset_baseline.compute_logit_differences(
                    rows, sides[side], lengths, [(f"blocks.{unit.layer}.mlp.hook_post", hook)]
                )
        TunedPromptBaseline(workload.tuned, prompts[:16]).compute_edge_scores()
        return activations

    case = BenchmarkCase(
        lambda: concatenate_sides(tlloc.inspect(workload.model, prompts, unit, benchmark={}, pooling="last")),
        {"tuned": run_baseline},
        prepare_operations=3 * one_pass,
    )
    return case if _has_plain_edges(workload) else None


def _has_plain_edges(workload):
    """The baseline gives each query head separate keys, and each MLP the same block's heads as inputs."""
    return (
        workload.model.cfg.n_key_value_heads in (None, workload.model.cfg.n_heads) and not workload.units.model.parallel
    )


CASES = [
    make_head_sweep_case,
    make_region_sweep_case,
    make_ablate_kl_case,
    make_edge_attribution_case,
    make_find_circuit_case,
    make_find_directions_case,
    make_inspect_case,
]
