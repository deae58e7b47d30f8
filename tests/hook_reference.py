"""A reference implementation that uses TransformerLens' run_with_hooks, one sentence at a time."""

import torch

HOOKS = {
    "head": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "neuron": "mlp.hook_post",
    "mlp_out": "hook_mlp_out",
    "resid": "hook_resid_post",
}


def encode_text(model, text):
    ids = [model.tokenizer.bos_token_id, *model.tokenizer(text, add_special_tokens=False)["input_ids"]]
    return torch.tensor([ids], device=model.cfg.device)


@torch.no_grad()
def read_activations(model, text, site, layer):
    recorded = []
    score_with_edits(model, text, [(site, layer, recorded.append)])
    return recorded[0]


@torch.no_grad()
def score_with_edits(model, text, edits=()):
    """Return the log-probability of `text`.

    Each edit is (site, layer, function), and modifies the activation in place.
    """

    def make_hook(edit):
        def hook(activation, hook):
            activation = activation.clone()
            edit(activation)
            return activation

        return hook

    tokens = encode_text(model, text)
    hooks = [(f"blocks.{layer}.{HOOKS[site]}", make_hook(edit)) for site, layer, edit in edits]
    logits = model.run_with_hooks(tokens, fwd_hooks=hooks)
    return logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None]).sum().item()


def score_with_patch(model, text, source_text, units, target_positions, source_positions):
    def make_edit(unit):
        source_values = read_activations(model, source_text, unit.site, unit.layer)

        def hook(activation):
            activation[0, target_positions, unit.index] = source_values[0, source_positions, unit.index]

        return unit.site, unit.layer, hook

    return score_with_edits(model, text, map(make_edit, units))


def make_replacement_hooks(units, change, positions=slice(1, None)):
    """Return edits that replace each unit's values at `positions` with `change(unit, old_values)`."""

    def make_edit(unit):
        def hook(activation):
            activation[0, positions, unit.index] = change(unit, activation[0, positions, unit.index])

        return unit.site, unit.layer, hook

    return [make_edit(unit) for unit in units]
