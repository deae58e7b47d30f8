"""Cases that generate text, against Hugging Face's batched `generate` on a plain model with fused attention."""

from contextlib import nullcontext
from functools import partial
from itertools import takewhile

import numpy as np
import torch
from baselines.floor import measure_read_bandwidth
from baselines.hugging_face import get_blocks
from cases.workload import BenchmarkCase
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import tlloc

_TOKEN_COUNT = 24
_PROMPT_COUNT = 12
_STRENGTHS = np.linspace(0, 3.5, 8).tolist()
_MAX_PAIR_COUNT = 20  # the prompts do not depend on the number of pairs, so larger workloads would repeat the case


def make_generate_12_case(workload):
    return _make_generation_case(workload, _PROMPT_COUNT)


def make_generate_1_case(workload):
    return _make_generation_case(workload, 1)


def make_steering_sweep_case(workload):
    """The baseline generates one batch for each strength under a hook, and scores it in one pass without."""
    if not (prompts := _make_prompts(workload, _PROMPT_COUNT)):
        return None
    network, tokenizer = workload.benchmark_model.hugging_face
    layer = workload.model.cfg.n_layers // 2
    vector = np.random.default_rng(0).standard_normal(workload.model.cfg.d_model).astype(np.float32)
    direction = tlloc.Direction.from_vector(vector, layer)
    offset = torch.tensor(vector, device=network.device, dtype=network.dtype)

    def generate_rows(sequences):
        return [
            _generate_tokens(network, tokenizer, sequences, layer, strength * offset if strength else None)
            for strength in _STRENGTHS
        ]

    def sweep_with_tlloc():
        sweep = tlloc.sweep_steering(workload.model, prompts, direction, _STRENGTHS, n_tokens=_TOKEN_COUNT)
        return {"texts": repr(list(map(list, sweep.texts))), "losses": sweep.losses}

    def sweep_with_hugging_face():
        sequences = workload.tuned.encode(prompts)
        rows = generate_rows(sequences)
        return {
            "texts": repr([_decode_continuations(tokenizer, sequences, row) for row in rows]),
            "losses": np.array([_compute_losses(network, sequences, row) for row in rows]),
        }

    def compute_floor_seconds(flop_rate):
        sequences = workload.tuned.encode(prompts)
        rows = generate_rows(sequences)
        counter = workload.flop_counter
        # All strengths share the prompts' blocks up to `layer`, and the unsteered prompts serve for the losses.
        shared_flops = counter.count_read_flops(sequences, layer + 1)
        prompt_flops = shared_flops + len(rows) * (counter.count_read_flops(sequences) - shared_flops)
        steered = [sequence + tokens for row in rows[1:] for sequence, tokens in zip(sequences, row, strict=True)]
        unsteered = [sequence + tokens for sequence, tokens in zip(sequences, rows[0], strict=True)]
        loss_flops = counter.count_score_flops(steered + unsteered) - counter.count_score_flops(unsteered)
        return _compute_floor(workload, prompt_flops, [*row for row in rows], flop_rate) + loss_flops / flop_rate

    return BenchmarkCase(
        sweep_with_tlloc, {"Hugging Face": sweep_with_hugging_face}, compute_floor_seconds=compute_floor_seconds
    )


def _make_generation_case(workload, prompt_count):
    if not (prompts := _make_prompts(workload, prompt_count)):
        return None
    network, tokenizer = workload.benchmark_model.hugging_face

    def generate_with_hugging_face():
        sequences = workload.tuned.encode(prompts)
        return repr(_decode_continuations(tokenizer, sequences, _generate_tokens(network, tokenizer, sequences)))

    def compute_floor_seconds(flop_rate):
        sequences = workload.tuned.encode(prompts)
        continuations = _generate_tokens(network, tokenizer, sequences)
        return _compute_floor(workload, workload.flop_counter.count_read_flops(sequences), continuations, flop_rate)

    return BenchmarkCase(
        lambda: repr(tlloc.generate(workload.model, prompts, _TOKEN_COUNT)),
        {"Hugging Face": generate_with_hugging_face},
        compute_floor_seconds=compute_floor_seconds,
    )


def _make_prompts(workload, count):
    """Return `count` sentences without their last word, or None if the case does not apply to `workload`."""
    if workload.text != "short" or workload.tuned.masked or not count <= len(workload.pairs) <= _MAX_PAIR_COUNT:
        return None
    return [sentence.rsplit(" ", 1)[0] for sentence in workload.pairs.good[:count]]


def _pad_left(network, sequences):
    """Return the token ids and the attention mask."""
    tensors = [torch.tensor(sequence, device=network.device) for sequence in sequences]
    pad = partial(pad_sequence, batch_first=True, padding_side="left")
    return pad(tensors), pad(list(map(torch.ones_like, tensors)))


@torch.inference_mode()
def _generate_tokens(network, tokenizer, sequences, layer=None, offset=None):
    """Return each sequence's greedy continuation. Any `offset` is added to the output of `layer`, except at BOS."""
    tokens, mask = _pad_left(network, sequences)
    is_after_bos = (mask.cumsum(dim=1) > 1)[..., None]

    def add_offset(module, inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        hidden += offset * is_after_bos if hidden.shape[1] > 1 else offset

    with nullcontext() if offset is None else get_blocks(network)[layer].register_forward_hook(add_offset):
        output = network.generate(
            tokens,
            attention_mask=mask,
            max_new_tokens=_TOKEN_COUNT,
            do_sample=False,
            repetition_penalty=1.0,
            pad_token_id=tokenizer.eos_token_id,
        )
    stop_tokens = {tokenizer.eos_token_id, *np.ravel(network.generation_config.eos_token_id).tolist()}
    return [list(takewhile(lambda token: token not in stop_tokens, row)) for row in output[:, mask.shape[1] :].tolist()]


def _decode_continuations(tokenizer, sequences, continuations):
    return [
        tokenizer.decode(sequence + tokens).removeprefix(tokenizer.decode(sequence))
        for sequence, tokens in zip(sequences, continuations, strict=True)
    ]


@torch.inference_mode()
def _compute_losses(network, sequences, continuations):
    """Return each continuation's loss per token. Only the positions that predict one are unembedded."""
    tokens, mask = _pad_left(network, list(map(list.__add__, sequences, continuations, strict=True)))
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    hidden = network.base_model(tokens, attention_mask=mask, position_ids=positions, use_cache=False).last_hidden_state
    counts = list(map(len, continuations))
    is_scored = positions >= torch.tensor(list(map(len, sequences)), device=network.device)[:, None]
    logits = network.get_output_embeddings()(hidden[:, :-1][is_scored[:, 1:]])
    losses = F.cross_entropy(logits, tokens[is_scored], reduction="none")
    return [part.mean().item() for part in losses.split(counts)]


def _compute_floor(workload, prompt_flops, continuations, flop_rate):
    """Sum, over the steps, the longer of the time for the matrix products and the time to read the weights once."""
    counter = workload.flop_counter
    token_flops = counter.count_score_flops([[0, 0]])
    unembedding_flops = token_flops - counter.count_read_flops([[0]])
    weight_bytes = token_flops // 2 * workload.benchmark_model.dtype.itemsize
    read_seconds = weight_bytes / measure_read_bandwidth(weight_bytes, workload.benchmark_model.device)
    # A text that ends early takes one more step, for its end-of-text token.
    step_counts = np.minimum(np.array(list(map(len, continuations))) + 1, _TOKEN_COUNT)
    step_flops = [(step_counts > step).sum() * token_flops for step in range(1, step_counts.max())]
    first_step_flops = prompt_flops + len(continuations) * unembedding_flops
    return sum(max(flops / flop_rate, read_seconds) for flops in (first_step_flops, *step_flops))


CASES = [make_generate_12_case, make_generate_1_case, make_steering_sweep_case]
