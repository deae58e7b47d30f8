"""A plain Hugging Face model, with fused attention, behind the TransformerLens interface that `TunedBaseline` uses."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import torch

# Within a block, the projections whose inputs are the heads' vectors and the neurons.
PROJECTIONS = {
    "gpt2": ("attn.c_proj", "mlp.c_proj"),
    "gpt_neox": ("attention.dense", "mlp.dense_4h_to_h"),
    "llama": ("self_attn.o_proj", "mlp.down_proj"),
    "mistral": ("self_attn.o_proj", "mlp.down_proj"),
}


def get_blocks(network):
    return next(module for module in network.modules() if isinstance(module, torch.nn.ModuleList))


class HuggingFaceHookAdapter:
    """Wraps a causal `network`. `like` is the same model in TransformerLens, and supplies the config and tokenizer."""

    def __init__(self, network, like):
        self.original_model = network
        self.cfg = like.cfg
        self.tokenizer = like.tokenizer
        self.embed = network.get_input_embeddings()
        self.requires_grad_ = network.requires_grad_
        self.unembed = SimpleNamespace(original_component=network.get_output_embeddings())
        self.ln_final = torch.nn.Identity()  # the base model ends with it

    def __call__(self, tokens, attention_mask, use_cache, stop_at_layer=None):
        """Ignores `attention_mask`, which right padding does not need, so that attention uses its fastest kernel."""
        if stop_at_layer is None:
            return self.original_model(tokens, use_cache=False).logits
        return self.original_model.base_model(tokens, use_cache=False).last_hidden_state

    @contextmanager
    def hooks(self, fwd_hooks):
        with ExitStack() as handles:
            for name, hook in fwd_hooks:
                handles.enter_context(self._register(*name.split(".", 2)[1:], hook))
            yield

    def _register(self, layer, location, hook):
        block = get_blocks(self.original_model)[int(layer)]
        if location == "hook_resid_post":
            return block.register_forward_hook(lambda _, __, output: hook(output, hook=None))

        def apply_hook(_, inputs):
            activation = inputs[0].unflatten(-1, (self.cfg.n_heads, -1)) if location == "attn.hook_z" else inputs[0]
            edited = hook(activation, hook=None)
            return None if edited is None else edited.flatten(2)

        head_projection, neuron_projection = PROJECTIONS[self.original_model.config.model_type]
        return block.get_submodule(
            head_projection if location == "attn.hook_z" else neuron_projection
        ).register_forward_pre_hook(apply_hook)
