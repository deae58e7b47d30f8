"""Baselines from other implementations: the paper's, minicons and nnsight."""

import numpy as np
import torch
from baselines.hugging_face import PROJECTIONS, get_blocks
from baselines.tuned import compute_welch_t


@torch.no_grad()
def localize_with_paper_method(network, sequences):
    """Run one full forward pass for each of `sequences`, with a hook on each block."""
    blocks = get_blocks(network)
    activations = []
    handles = [
        block.register_forward_hook(lambda _, __, out: activations.append(out[0, -1].clone())) for block in blocks
    ]
    for tokens in sequences:
        network(torch.tensor([tokens], device=network.device))
    for handle in handles:
        handle.remove()
    return compute_welch_t(torch.stack(activations).unflatten(0, (-1, len(blocks))).float().cpu().numpy())


def score_pair_by_pair(scorer, pairs, **options):
    return np.array([scorer.sequence_score([good, bad], **options) for good, bad in pairs]).T.reshape(-1)


def score_in_batches(scorer, pairs, batch_size=64, **options):
    """Score `pairs` with the minicons `scorer`, in batches sorted by length."""
    texts = pairs.good + pairs.bad
    order = np.argsort([len(text) for text in texts])
    scores = np.empty(len(texts))
    for start in range(0, len(texts), batch_size):
        batch = order[start : start + batch_size]
        scores[batch] = scorer.sequence_score([texts[index] for index in batch], **options)
    return scores


@torch.no_grad()
def patch_with_nnsight(traced, batches, answers, heads):
    """Compute `TunedBaseline.patch_heads` for a causal model. `batches` are pairs of that class's batches."""
    network = traced._module
    path = next(name for name, module in network.named_modules() if module is get_blocks(network))
    d_head = network.config.hidden_size // network.config.num_attention_heads
    locations = []
    for layer in sorted({layer for layer, _ in heads}):
        features = [head * d_head + i for head_layer, head in heads if head_layer == layer for i in range(d_head)]
        locations.append((traced.get(f"{path}.{layer}.{PROJECTIONS[network.config.model_type][0]}"), features))

    totals = torch.zeros(3, device=network.device)
    for (_, clean, lengths), (_, corrupt, _) in batches:
        clean_inputs = []
        last_positions = lengths.unique() - 1
        for pass_index, tokens in enumerate([clean, corrupt, corrupt]):
            with traced.trace(tokens, logits_to_keep=last_positions, use_cache=False):
                for index, (projection, features) in enumerate(locations):
                    if pass_index == 0:
                        clean_inputs.append(projection.input[..., features])
                    elif pass_index == 2:
                        projection.input[..., features] = clean_inputs[index]
                logits = traced.output.logits.save()
            logits = logits[torch.arange(len(tokens)), torch.searchsorted(last_positions, lengths - 1)]
            totals[pass_index] += (logits[:, answers[0]] - logits[:, answers[1]]).sum()
    return float((totals[2] - totals[1]) / (totals[0] - totals[1]))
