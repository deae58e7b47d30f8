"""The tuned baseline: what a careful user writes with TransformerLens alone.

Batches are sorted by length and sized to suit the device. Hooks gather only the required activations,
passes stop early, and a masked model unembeds only the masked token. Nothing here imports tlloc.

As a script, it is the equivalent of `tlloc localize`: python tuned.py MODEL PAIRS.csv
"""

import csv
import math
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.stats import ttest_ind
from torch.nn import functional as F
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForMaskedLM

HOOKS = {"resid": "hook_resid_post", "neuron": "mlp.hook_post", "head": "attn.hook_z"}


def compute_welch_t(activations):
    """Return Welch's t of the first half of the rows of `activations` against the second half."""
    return ttest_ind(*np.split(np.abs(activations), 2), equal_var=False).statistic


def get_top_indices(values, count):
    """Return the flat indices of the `count` largest `values`."""
    return np.argsort(-np.nan_to_num(values, nan=-np.inf), axis=None)[:count]


def make_scaling_hooks(units, scale=0.0):
    """Return hooks that multiply `units`, each a (site, layer, index), by `scale`."""

    def multiply(indices, activation, hook):
        activation[:, min(1, activation.shape[1] - 1) :, indices] *= scale  # but not BOS, unless a cache holds that
        return activation

    locations = defaultdict(list)
    for site, layer, index in units:
        locations[f"blocks.{layer}.{HOOKS[site]}"].append(index)
    return [(name, partial(multiply, indices)) for name, indices in locations.items()]


class TunedBaseline:
    def __init__(self, model):
        self.model = model
        self.n_layers = model.cfg.n_layers
        self.masked = type(model.original_model).__name__.endswith("ForMaskedLM")
        self.device = next(model.embed.parameters()).device
        # On the CPU, the best of 256 to 2,048 for gpt2, and within 8% of the best for Pythia.
        self.batch_tokens = 512 if self.device.type == "cpu" else 8192
        # A 7B model's gradients for more would not fit in 80 GB.
        self.gradient_tokens = min(self.batch_tokens, 8192 // next(model.embed.parameters()).itemsize)

    def encode(self, texts):
        tokenizer = self.model.tokenizer
        start = [] if self.masked else [tokenizer.bos_token_id]
        return [start + ids for ids in tokenizer(list(texts), add_special_tokens=self.masked).input_ids]

    def iter_batches(self, sequences, n_tokens=None):
        """Yield each batch's row indices, padded tokens and lengths."""
        order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        while order:
            width = len(sequences[order[0]])
            size = math.ceil((n_tokens or self.batch_tokens) / width)
            rows, order = order[:size], order[size:]
            tokens = [sequences[row] + [0] * (width - len(sequences[row])) for row in rows]
            yield [torch.tensor(x, device=self.device) for x in (rows, tokens, [len(sequences[r]) for r in rows])]

    @torch.no_grad()
    def pool_activations(self, sequences, site="resid", layers=None):
        """Return activations [sentence, layer, unit] at the last token or, in a masked model, averaged over words."""
        layers = layers or range(self.n_layers)
        pooled = None

        def gather(column, activation, hook):
            nonlocal pooled
            if pooled is None:
                pooled = torch.empty(len(sequences), len(layers), activation.shape[-1], device=self.device)
            if self.masked:
                pooled[rows, column] = (words[..., None] * activation).sum(1) / words.sum(1, keepdim=True)
            else:
                pooled[rows, column] = activation[torch.arange(len(rows)), lengths - 1].float()

        hooks = [(f"blocks.{layer}.{HOOKS[site]}", partial(gather, column)) for column, layer in enumerate(layers)]
        with self.model.hooks(fwd_hooks=hooks):
            for rows, tokens, lengths in self.iter_batches(sequences):  # noqa: B007 - the hook reads them
                positions = torch.arange(tokens.shape[1], device=self.device)
                words = (positions > 0) & (positions < lengths[:, None] - 1)
                self.run(tokens, lengths, stop_at_layer=max(layers) + 1)
        return pooled.cpu().numpy()

    @torch.no_grad()
    def compute_scores(self, sequences, hooks=(), stride=1):
        """Return the log-probability of each of `sequences`."""
        totals = torch.zeros(len(sequences), device=self.device)
        with self.model.hooks(fwd_hooks=list(hooks)):
            for sentence_indices, scores in self._iter_scores(sequences, stride):
                totals.index_add_(0, sentence_indices, scores)
        return totals.cpu().numpy()

    def compute_attribution(self, sequences):
        """Return each neuron's activation times the good-bad difference's gradient. The weights get no gradients."""
        activations = {}
        total = torch.zeros(self.n_layers, self.model.cfg.d_mlp, device=self.device)

        def record_activation(layer, activation, hook):
            activations[layer] = activation if activation.requires_grad else activation.requires_grad_()
            return activations[layer]

        hooks = [
            (f"blocks.{layer}.{HOOKS['neuron']}", partial(record_activation, layer)) for layer in range(self.n_layers)
        ]
        self.model.requires_grad_(False)
        with self.model.hooks(fwd_hooks=hooks):
            for sentence_indices, scores in self._iter_scores(sequences, n_tokens=self.gradient_tokens):
                objective = (scores * torch.where(sentence_indices < len(sequences) // 2, 1, -1)).sum()
                for layer, gradient in zip(
                    activations, torch.autograd.grad(objective, list(activations.values())), strict=True
                ):
                    total[layer] += (activations[layer].detach() * gradient)[:, 1:].float().sum((0, 1))
        self.model.requires_grad_(True)
        return total.cpu().numpy() / (len(sequences) // 2)

    @torch.no_grad()
    def patch_heads(self, good, bad, answers, heads):
        """Return the fraction of the logit difference that `heads` restore. Paired sequences have equal lengths."""
        totals = torch.zeros(3, device=self.device)
        names = {
            f"blocks.{layer}.{HOOKS['head']}": [i for head_layer, i in heads if head_layer == layer]
            for layer, _ in heads
        }

        def record_heads(name, activation, hook):
            clean_activations[name] = activation[:, :, names[name]]

        def restore_heads(name, activation, hook):
            activation[:, :, names[name]] = clean_activations[name]
            return activation

        for (_, clean, lengths), (_, corrupt, _) in zip(self.iter_batches(good), self.iter_batches(bad), strict=True):
            clean_activations = {}
            for pass_index, (tokens, hook) in enumerate(
                [(clean, record_heads), (corrupt, None), (corrupt, restore_heads)]
            ):
                with self.model.hooks(fwd_hooks=[(name, partial(hook, name)) for name in names if hook]):
                    logits = self.compute_logits_at(tokens, lengths, lengths - (2 if self.masked else 1))
                totals[pass_index] += (logits[:, answers[0]] - logits[:, answers[1]]).sum()
        return float((totals[2] - totals[1]) / (totals[0] - totals[1]))

    def _iter_scores(self, sequences, stride=1, n_tokens=None):
        """Yield, for each batch, the sentence indices and the scores to add to them."""
        if not self.masked:
            for rows, tokens, lengths in self.iter_batches(sequences, n_tokens):
                logits = self.run(tokens[:, :-1], lengths)
                losses = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten(), reduction="none")
                is_token = torch.arange(1, tokens.shape[1], device=self.device) < lengths[:, None]
                yield rows, -(losses.view(is_token.shape) * is_token).sum(1)
            return
        masked_tokens = [
            (sentence, position, ids[position])
            for sentence, ids in enumerate(sequences)
            for position in range(1, len(ids) - 1)
        ]
        masked_tokens = masked_tokens[::stride]
        copies = [self._mask_word(sequences[sentence], position) for sentence, position, _ in masked_tokens]
        sentence_indices, positions, targets = torch.tensor(masked_tokens, device=self.device).T
        for rows, tokens, lengths in self.iter_batches(copies, n_tokens):
            logits = self.compute_logits_at(tokens, lengths, positions[rows])
            yield sentence_indices[rows], -F.cross_entropy(logits.float(), targets[rows], reduction="none")

    def _mask_word(self, ids, position):
        """Mask `ids` from `position` to the end of its word, whose continuation tokens BERT marks with ##."""
        tokenizer = self.model.tokenizer
        stop = position + 1
        while tokenizer.convert_ids_to_tokens(ids[stop]).startswith("##"):
            stop += 1
        return [*ids[:position], *[tokenizer.mask_token_id] * (stop - position), *ids[stop:]]

    def compute_logits_at(self, tokens, lengths, positions):
        final = self.run(tokens, lengths, stop_at_layer=self.n_layers)[torch.arange(len(tokens)), positions]
        if self.masked:
            return self.model.original_model.cls(final)
        return self.model.unembed(self.model.ln_final(final))

    def run(self, tokens, lengths, **options):
        # A causal model cannot see padding on the right.
        is_token = torch.arange(tokens.shape[1], device=self.device) < lengths[:, None]
        return self.model(tokens, attention_mask=(is_token | (not self.masked)).long(), use_cache=False, **options)


def load_bridge(name, device="cpu"):
    options = {"model_class": AutoModelForMaskedLM} if "bert" in name else {}
    return TransformerBridge.boot_transformers(name, device=device, **options).eval()


def run_localize_command(name, path):
    """Compute consistency and its control, then ablate those units, attributed neurons and random sets."""
    tuned = TunedBaseline(load_bridge(name))
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    sequences = tuned.encode([row[side] for side in ("good", "bad") for row in rows])
    acts = tuned.pool_activations(sequences)
    rng = np.random.default_rng(0)
    halves = [np.concatenate([half, half + len(rows)]) for half in np.array_split(np.arange(len(rows)), 2)]
    first, second = (get_top_indices(compute_welch_t(acts[half]), acts[0].size // 100) for half in halves)
    control = [get_top_indices(compute_welch_t(acts[half[: len(half) // 4 * 2]]), len(first)) for half in halves]
    print(len(np.intersect1d(first, second)), len(np.intersect1d(*control)))
    train = [sequences[i] for side in np.split(halves[0], 2) for i in side[:100]]
    neurons = get_top_indices(effects := tuned.compute_attribution(train), len(first))
    sets = [[]]
    for site, selected, shape in (("resid", first, acts[0].shape), ("neuron", neurons, effects.shape)):
        for flat in (selected, *(rng.choice(math.prod(shape), len(selected), replace=False) for _ in range(4))):
            sets.append([(site, *divmod(int(index), shape[-1])) for index in flat])
    for units in sets:
        print(
            np.greater(
                *np.split(tuned.compute_scores([sequences[i] for i in halves[1]], make_scaling_hooks(units)), 2)
            ).mean()
        )


if __name__ == "__main__":
    run_localize_command(*sys.argv[1:])
