"""The tuned baseline for prompts with regions, in a left-to-right model. Nothing here imports tlloc."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional as F


class TunedPromptBaseline:
    """Requires paired prompts of equal lengths, and single-token answers."""

    def __init__(self, tuned, prompts):
        self.tuned = tuned
        self.model = tuned.model
        self.n_pairs = len(prompts)
        texts = list(prompts.good + prompts.bad)
        tokenizer = tuned.model.tokenizer
        encoded = tokenizer(texts, add_special_tokens=False)
        ends = [
            [1 + encoded.char_to_token(n, end - 1) for name, end in layout if name in prompts.regions]
            for n, layout in enumerate(prompts.layouts)
        ]
        answers = [tokenizer(list(answer_pair), add_special_tokens=False).input_ids for answer_pair in prompts.answers]
        self.ends = torch.tensor(ends, device=tuned.device).unflatten(0, (2, -1))  # side by pair by region
        self.answers = torch.tensor(answers, device=tuned.device)[..., 0]
        self.sides = tuned.encode(prompts.good), tuned.encode(prompts.bad)

    def iter_batches(self):
        for (rows, good, lengths), (_, bad, _) in zip(*map(self.tuned.iter_batches, self.sides), strict=True):
            yield rows, good, bad, lengths

    def compute_logit_differences(self, rows, tokens, lengths, hooks=()):
        """Return the right answer's logit minus the wrong one's, without computing other logits."""
        with self.model.hooks(fwd_hooks=list(hooks)):
            final = self.tuned.run(tokens, lengths, stop_at_layer=self.tuned.n_layers)
        right, wrong = self.model.unembed.original_component.weight[self.answers[rows]].unbind(1)
        return (self.model.ln_final(final[torch.arange(len(rows)), lengths - 1]) * (right - wrong)).float().sum(1)

    @torch.no_grad()
    def sweep_heads(self, layers):
        """Return the fraction of the good-bad gap that each head of `layers` restores."""

        def patch_activation(layer, head, activation, hook):
            activation[:, :, head] = activations[layer][:, :, head]
            return activation

        gains = torch.zeros(len(layers), self.model.cfg.n_heads, device=self.tuned.device)
        gap = 0
        for rows, good, bad, lengths in self.iter_batches():
            activations = {}
            good_total = self.compute_logit_differences(
                rows, good, lengths, self._make_recording_hooks(activations, "attn.hook_z")
            ).sum()
            gap += good_total - (bad_total := self.compute_logit_differences(rows, bad, lengths).sum())
            for row, head in np.ndindex(gains.shape):
                hooks = [(f"blocks.{layers[row]}.attn.hook_z", partial(patch_activation, layers[row], head))]
                gains[row, head] += self.compute_logit_differences(rows, bad, lengths, hooks).sum() - bad_total
        return (gains / gap).cpu().numpy()

    @torch.no_grad()
    def sweep_regions(self):
        """Return the fraction of the gap that the residual stream restores, by layer and region's last token."""

        def patch_activation(layer, region, activation, hook):
            row_indices = torch.arange(len(rows))
            (source, target) = self.ends[:, rows, region]
            activation[row_indices, target] = activations[layer][row_indices, source]
            return activation

        gains = torch.zeros(self.tuned.n_layers, self.ends.shape[-1], device=self.tuned.device)
        gap = 0
        for rows, good, bad, lengths in self.iter_batches():
            activations = {}
            good_total = self.compute_logit_differences(
                rows, good, lengths, self._make_recording_hooks(activations, "hook_resid_post")
            ).sum()
            gap += good_total - (bad_total := self.compute_logit_differences(rows, bad, lengths).sum())
            for layer, region in np.ndindex(gains.shape):
                hooks = [(f"blocks.{layer}.hook_resid_post", partial(patch_activation, layer, region))]
                gains[layer, region] += self.compute_logit_differences(rows, bad, lengths, hooks).sum() - bad_total
        return (gains / gap).cpu().numpy()

    @torch.no_grad()
    def compute_mean_differences(self, is_last_class):
        """Return a unit vector for each layer and region, fitted on the good prompts."""
        weights = torch.tensor(np.where(is_last_class, 1 / sum(is_last_class), -1 / sum(~is_last_class)))
        total = 0
        for rows, good, _, lengths in self.iter_batches():
            self.compute_logit_differences(
                rows, good, lengths, self._make_recording_hooks(activations := {}, "hook_resid_post")
            )
            region_activations = torch.stack(
                [residual[torch.arange(len(rows))[:, None], self.ends[0, rows]] for residual in activations.values()]
            )
            total += torch.einsum("lprd,p->lrd", region_activations.float(), weights.to(rows.device)[rows].float())
        return F.normalize(total, dim=-1).cpu().numpy()

    @torch.no_grad()
    def compute_divergences(self, hooks):
        """KL(intact || edited) of the next token, on the good prompts and on the bad."""
        divergences = torch.zeros(2, self.n_pairs, device=self.tuned.device)
        for rows, *sides, lengths in self.iter_batches():
            for side, tokens in enumerate(sides):
                intact = self.tuned.compute_logits_at(tokens, lengths, lengths - 1).float().log_softmax(1)
                with self.model.hooks(fwd_hooks=hooks):
                    edited = self.tuned.compute_logits_at(tokens, lengths, lengths - 1).float().log_softmax(1)
                divergences[side, rows] = F.kl_div(edited, intact, reduction="none", log_target=True).sum(1)
        return divergences.flatten().cpu().numpy()

    def compute_edge_scores(self):
        """Edge attribution patching in batches, with a copy of the residual stream for each head's three inputs."""
        model = self.model
        n_heads = self.model.cfg.n_heads
        total = 0
        targets = ("attn.hook_q_input", "attn.hook_k_input", "attn.hook_v_input", "hook_mlp_in")
        names = [(layer, f"blocks.{layer}.{name}") for layer in range(self.tuned.n_layers) for name in targets]
        names.append((self.tuned.n_layers, f"blocks.{self.tuned.n_layers - 1}.hook_resid_post"))

        def record_input(name, activation, hook):
            target_inputs[name] = (
                activation.view_as(activation) if activation.requires_grad else activation.requires_grad_()
            )
            return target_inputs[name]

        model.requires_grad_(False)
        for rows, good, bad, lengths in self.iter_batches():
            with torch.no_grad():
                self.compute_logit_differences(rows, bad, lengths, self._make_source_hooks(before := {}))
            target_inputs, after = {}, {}
            model.set_use_split_qkv_input(True), model.set_use_hook_mlp_in(True)
            hooks = self._make_source_hooks(after) + [(name, partial(record_input, name)) for _, name in names]
            gradients = torch.autograd.grad(
                self.compute_logit_differences(rows, good, lengths, hooks).sum(), [target_inputs[n] for _, n in names]
            )
            model.set_use_split_qkv_input(False), model.set_use_hook_mlp_in(False)
            with torch.no_grad():
                changes = torch.cat(
                    [self._compute_source_outputs(key, after[key] - before[key]) for key in before]
                ).flatten(1)
                scores = []
                for (layer, name), gradient in zip(names, gradients, strict=True):
                    by_target = (gradient if gradient.ndim == 4 else gradient[:, :, None]).movedim(2, 0).flatten(1)
                    n_sources = 1 + layer * (n_heads + 1) + n_heads * name.endswith("mlp_in")
                    scores.append((by_target @ changes[:n_sources].T).flatten().float())
                total += torch.cat(scores)
        model.requires_grad_(True)
        return (total / self.n_pairs).cpu().numpy()

    def _make_recording_hooks(self, activations, name):
        def record_activation(layer, activation, hook):
            activations[layer] = activation

        return [(f"blocks.{layer}.{name}", partial(record_activation, layer)) for layer in range(self.tuned.n_layers)]

    def _make_source_hooks(self, activations):
        def record_activation(key, activation, hook):
            activations[key] = activation.detach()

        keys = [(0, "hook_resid_pre")] + [
            (n, name) for n in range(self.tuned.n_layers) for name in ("attn.hook_z", "hook_mlp_out")
        ]
        return [(f"blocks.{layer}.{name}", partial(record_activation, (layer, name))) for layer, name in keys]

    def _compute_source_outputs(self, key, change):
        """Return each source's contribution to `change`, with shape [source, row, position, d_model]."""
        if change.ndim == 3:
            return change[None]
        return torch.einsum("rphe,hed->hrpd", change, self.model.blocks[key[0]].attn.W_O)
