"""A benchmark case for each function that runs a model on sentences, or None if it does not apply to the workload."""

import copy
import math
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from baselines import peers
from baselines.tuned import TunedBaseline, compute_welch_t, get_top_indices
from cases.inputs import make_pairs
from cases.workload import BenchmarkCase, concatenate_sides, get_score_changes, make_unit_hooks

import tlloc


def make_localize_case(workload):
    def run_tuned():
        return compute_welch_t(workload.tuned.pool_activations(workload.encode_pairs(workload.pairs)))

    def run_paper_method():
        return peers.localize_with_paper_method(
            workload.benchmark_model.hugging_face[0], workload.encode_pairs(workload.pairs)
        )

    return BenchmarkCase(
        lambda: tlloc.localize(workload.model, workload.pairs).values,
        {"tuned": run_tuned}
        | (
            {"the paper's way": run_paper_method} if workload.benchmark_model.slow and not workload.tuned.masked else {}
        ),
        workload.flop_counter.count_read_flops(workload.sequences),
    )


def make_capture_case(workload):
    return BenchmarkCase(
        lambda: tlloc.capture(workload.model, workload.pairs, "neuron").good[:2],
        {"tuned": lambda: workload.tuned.pool_activations(workload.encode_pairs(workload.pairs), "neuron")[:2]},
        workload.flop_counter.count_read_flops(workload.sequences),
    )


def make_score_case(workload):
    def compute_differences(scores):
        return np.subtract(*np.split(scores, 2))

    def run_minicons():
        # As many tokens per batch as the tuned baseline. In a masked model, a sentence makes a row for each token.
        size = math.ceil(
            workload.tuned.batch_tokens / np.mean(list(map(len, workload.sequences))) ** (1 + workload.tuned.masked)
        )
        return compute_differences(
            peers.score_in_batches(workload.benchmark_model.scorer, workload.pairs, size, **options)
        )

    options = {"reduction": _sum_log_probabilities} | (
        {"PLL_metric": "within_word_l2r"} if workload.tuned.masked else {"bos_token": True}
    )
    paper_baseline = {
        "the paper's way": lambda: compute_differences(
            peers.score_pair_by_pair(workload.benchmark_model.scorer, workload.pairs, **options)
        )
    }

    return BenchmarkCase(
        lambda: tlloc.score(workload.model, workload.pairs).difference,
        {
            "tuned": lambda: compute_differences(workload.tuned.compute_scores(workload.encode_pairs(workload.pairs))),
            "minicons": run_minicons,
        }
        | (paper_baseline if workload.benchmark_model.slow else {}),
        workload.flop_counter.count_score_flops(workload.sequences),
        lambda: workload.benchmark_model.scorer,
    )


def make_ablate_case(workload):
    sets = [workload.units, *tlloc.random_controls(workload.units)]
    return BenchmarkCase(
        lambda: get_score_changes(tlloc.ablate(workload.model, workload.pairs, workload.units)),
        {"tuned": lambda: workload.compute_tuned_changes(sets)},
        workload.count_edit_flops(sets),
    )


def make_steer_case(workload):
    return BenchmarkCase(
        lambda: get_score_changes(tlloc.steer(workload.model, workload.pairs, workload.units, scale=2, controls=0)),
        {"tuned": lambda: workload.compute_tuned_changes([workload.units], scale=2)},
        workload.count_edit_flops([workload.units]),
    )


def make_dose_curve_case(workload):
    ranking = workload.benchmark_model.ranking
    ks = (10, 100)

    def run_tlloc():
        curve = tlloc.dose_curve(workload.model, workload.pairs, ranking, ks, controls=0, bottom=False)
        return np.concatenate([get_score_changes(effect) for effect in curve.effects])

    sets = [ranking.top(n=k) for k in ks]
    return BenchmarkCase(
        run_tlloc, {"tuned": lambda: workload.compute_tuned_changes(sets)}, workload.count_edit_flops(sets)
    )


def make_cached_ablate_case(workload):
    get_run = cache(lambda: tlloc.CachedRun(workload.model, workload.pairs))
    get_intact_scores = cache(lambda: concatenate_sides(get_run().score()))
    return BenchmarkCase(
        lambda: get_score_changes(get_run().ablate(workload.units, controls=0))[0],
        {
            "tuned": lambda: (
                workload.tuned.compute_scores(workload.sequences, make_unit_hooks(workload.units)) - get_intact_scores()
            )
        },
        workload.flop_counter.count_score_flops(workload.sequences, workload.units),
        get_intact_scores,
    )


def make_patch_case(workload):
    """Six heads at once, clean pass included, on pairs of equal lengths taken as prompts."""
    tokenizer = workload.model.tokenizer
    baseline = workload.tuned
    pool = make_pairs(workload.text, min(4 * len(workload.pairs), 10_000), tokenizer)
    pool = pool[[len(g) == len(b) for g, b in zip(*map(baseline.encode, (pool.good, pool.bad)), strict=True)]]
    pool = pool[: len(workload.pairs)]
    words = (" and", " The")
    prompts = tlloc.Pairs(pool.good, pool.bad, [words] * len(pool))
    answers = [tokenizer(word, add_special_tokens=False).input_ids[0] for word in words]
    heads = [(baseline.n_layers // 2 + step, head) for step in range(3) for head in range(2)]
    mask_suffix = f" {tokenizer.mask_token}" if baseline.masked else ""

    def encode_sides():
        return [baseline.encode([text + mask_suffix for text in side]) for side in (prompts.good, prompts.bad)]

    def run_nnsight():
        batches = zip(*map(baseline.iter_batches, encode_sides()), strict=True)
        return peers.patch_with_nnsight(workload.benchmark_model.nnsight_model, batches, answers, heads)

    good, bad = encode_sides()
    differing_flops = workload.flop_counter.count_read_flops(good + bad, baseline.n_layers - heads[0][0])
    differing_flops -= workload.flop_counter.count_read_flops(good, baseline.n_layers - heads[0][0])
    return BenchmarkCase(
        lambda: tlloc.CachedRun(workload.model, prompts).patch([f"L{layer}.H{head}" for layer, head in heads]).values,
        {"tuned": lambda: baseline.patch_heads(*encode_sides(), answers, heads)}
        | ({} if baseline.masked else {"nnsight": run_nnsight}),
        workload.flop_counter.count_read_flops(good + bad) + differing_flops,
        lambda: baseline.masked or workload.benchmark_model.nnsight_model,
    )


def make_attribute_case(workload):
    return BenchmarkCase(
        lambda: tlloc.attribute(workload.model, workload.pairs, "neuron").values,
        {"tuned": lambda: workload.tuned.compute_attribution(workload.encode_pairs(workload.pairs))},
        2 * workload.flop_counter.count_score_flops(workload.sequences),
    )


def make_check_estimates_case(workload):
    ranking = tlloc.attribute(workload.model, workload.benchmark_model.selection_pairs[:4], "neuron")
    units = ranking.top(n=3)

    def run_tuned():
        estimates = workload.tuned.compute_attribution(workload.encode_pairs(workload.pairs))
        workload.compute_tuned_changes([[unit] for unit in units])
        return [estimates[unit.layer, unit.index] for unit in units]

    return BenchmarkCase(
        lambda: tlloc.check_estimates(workload.model, workload.pairs, ranking, 3).estimated,
        {"tuned": run_tuned},
        workload.flop_counter.count_score_flops(workload.sequences)
        + workload.count_edit_flops([[unit] for unit in units]),
    )


def make_features_case(workload):
    """`make_localize_case` with an untrained SAE of 8 times the width, at the middle layer."""
    layer = workload.tuned.n_layers // 2

    @cache
    def get_sae():
        from sae_lens import StandardSAE, StandardSAEConfig
        from sae_lens.saes.sae import SAEMetadata

        torch.manual_seed(0)
        metadata = SAEMetadata(model_name=workload.model.cfg.model_name, hook_name=f"blocks.{layer}.hook_resid_post")
        width = workload.model.cfg.d_model
        return StandardSAE(
            StandardSAEConfig(width, 8 * width, device=workload.benchmark_model.device, metadata=metadata)
        )

    @torch.no_grad()
    def run_tuned():
        activations = torch.from_numpy(
            workload.tuned.pool_activations(workload.encode_pairs(workload.pairs), layers=[layer])
        )
        return compute_welch_t(get_sae().encode(activations.to(workload.benchmark_model.device)).cpu().numpy())

    operations = workload.flop_counter.count_read_flops(workload.sequences, layer + 1)
    case = BenchmarkCase(
        lambda: tlloc.localize(workload.model, workload.pairs, get_sae()).values,
        {"tuned": run_tuned},
        operations,
        get_sae,
    )
    return None if workload.tuned.masked else case


def make_covariates_case(workload):
    return BenchmarkCase(
        lambda: tlloc.covariates(workload.model, workload.pairs).values["surprisal"],
        {"tuned": lambda: -workload.tuned.compute_scores(workload.encode_pairs(workload.pairs))},
        workload.flop_counter.count_score_flops(workload.sequences),
    )


def make_generate_case(workload):
    """Generation within `ablating`. It is bound by memory bandwidth, not by matrix products, so it has no floor."""
    if workload.tuned.masked:
        return None
    model = workload.model
    prompt = workload.pairs.good[0]

    def run_tlloc():
        with tlloc.ablating(model, workload.units):
            return tlloc.generate(model, prompt, 12)

    def run_tuned():
        tokens = torch.tensor(workload.tuned.encode([prompt]), device=workload.tuned.device)
        with torch.no_grad(), model.hooks(fwd_hooks=make_unit_hooks(workload.units)):
            output = model.generate(tokens, max_new_tokens=12, do_sample=False, verbose=False)
        return model.tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True)

    return BenchmarkCase(run_tlloc, {"tuned": run_tuned})


def make_cross_ablate_case(workload):
    sets = {"first": workload.units, "second": workload.benchmark_model.ranking.top(n=10)}

    def run_tuned():
        workload.compute_tuned_changes(sets.values())
        return workload.compute_tuned_damage(sets.values())

    return BenchmarkCase(
        lambda: tlloc.cross_ablate(workload.model, workload.halves, sets).damage,
        {"tuned": run_tuned},
        workload.count_edit_flops(sets.values()) + workload.count_damage_flops(sets.values()),
    )


def make_specificity_case(workload):
    splits = [pairs.split() for pairs in workload.halves.values()]
    test_texts = [text for _, test in splits for text in test.good + test.bad]

    def run_tuned():
        sets = []
        for train, _ in splits:
            t = compute_welch_t(workload.tuned.pool_activations(workload.encode_pairs(train)))
            sets.append([tlloc.Unit("resid", *divmod(int(i), t.shape[1])) for i in get_top_indices(t, t.size // 100)])
        sets += tlloc.random_controls(tlloc.Units(sets[0], workload.units.model), 1)
        workload.compute_tuned_changes(sets, texts=test_texts)
        return workload.compute_tuned_damage(sets)[:2]

    first_layer_sets = [[tlloc.Unit("resid", 0, 0)]] * 3
    read_flops = sum(workload.flop_counter.count_read_flops(workload.encode_pairs(train)) for train, _ in splits)
    return BenchmarkCase(
        lambda: tlloc.specificity(workload.model, workload.halves, test_pairs=len(workload.pairs)).damage[:2],
        {"tuned": run_tuned},
        read_flops
        + workload.count_edit_flops(first_layer_sets, workload.tuned.encode(test_texts))
        + workload.count_damage_flops(first_layer_sets),
    )


def make_honest_overlap_case(workload):
    def run_tuned():
        for pairs in workload.halves.values():
            _rank_whole_and_halves(workload.tuned.pool_activations(workload.encode_pairs(pairs)))

    return BenchmarkCase(
        partial(tlloc.honest_overlap, workload.model, workload.halves),
        {"tuned": run_tuned},
        workload.flop_counter.count_read_flops(workload.sequences),
    )


def make_across_training_case(workload):
    """Two checkpoints, loading included. They differ in the scale of one weight."""
    temporary_directory = tempfile.TemporaryDirectory()

    @cache
    def save_checkpoints():
        for step, change in (("early", 0.99), ("late", 1)):
            network = copy.deepcopy(workload.benchmark_model.hugging_face[0])
            next(network.parameters()).data.mul_(change)
            for part in (network, workload.benchmark_model.hugging_face[1]):
                part.save_pretrained(Path(temporary_directory.name, step))
        return [Path(temporary_directory.name, step) for step in ("early", "late")]

    def run_tuned():
        for directory in save_checkpoints():
            checkpoint = TunedBaseline(tlloc.load_model(directory, device=workload.benchmark_model.device))
            _rank_whole_and_halves(checkpoint.pool_activations(sequences := workload.encode_pairs(workload.pairs)))
            checkpoint.compute_scores(sequences)

    return BenchmarkCase(
        lambda: tlloc.across_training(save_checkpoints(), workload.pairs, device=workload.benchmark_model.device),
        {"tuned": run_tuned},
        2 * workload.flop_counter.count_score_flops(workload.sequences),
        save_checkpoints,
    )


def _sum_log_probabilities(log_probabilities):
    return float(log_probabilities.sum())


def _rank_whole_and_halves(acts):
    sides = acts.reshape(2, -1, *acts.shape[1:])
    return [
        get_top_indices(compute_welch_t(np.concatenate(part)), acts[0].size // 100)
        for part in (sides, *np.array_split(sides, 2, axis=1))
    ]


CASES = [
    *(
        make_localize_case,
        make_capture_case,
        make_score_case,
        make_ablate_case,
        make_steer_case,
        make_dose_curve_case,
        make_cached_ablate_case,
        make_patch_case,
        make_attribute_case,
        make_check_estimates_case,
    ),
    *(
        make_features_case,
        make_covariates_case,
        make_generate_case,
        make_cross_ablate_case,
        make_specificity_case,
        make_honest_overlap_case,
        make_across_training_case,
    ),
]
