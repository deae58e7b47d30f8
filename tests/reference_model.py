"""A reference implementation that uses only Hugging Face, one sentence at a time. It shares no code with tlloc."""

from contextlib import ExitStack
from functools import partial
from operator import attrgetter

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SITES = ("head", "attn_out", "neuron", "mlp_out", "resid")

# The blocks, and within one the projections that end attention and the MLP.
_LAYOUTS = {
    "gpt2": ("transformer.h", "attn.c_proj", "mlp.c_proj"),
    "gpt_neox": ("gpt_neox.layers", "attention.dense", "mlp.dense_4h_to_h"),
    "bloom": ("transformer.h", "self_attention.dense", "mlp.dense_4h_to_h"),
    "gemma3": ("model.language_model.layers", "self_attn.o_proj", "mlp.down_proj"),
    "gemma4": ("model.language_model.layers", "self_attn.o_proj", "mlp.down_proj"),
    "falcon": ("transformer.h", "self_attention.dense", "mlp.dense_4h_to_h"),
    "opt": ("model.decoder.layers", "self_attn.out_proj", "fc2"),
    "gptj": ("transformer.h", "attn.out_proj", "mlp.fc_out"),
    "mamba": ("backbone.layers", "no_attention", "no_mlp"),
    "lfm2": ("model.layers", "self_attn.out_proj", "feed_forward.w2"),
}
_DEFAULT_LAYOUT = ("model.layers", "self_attn.o_proj", "mlp.down_proj")
# The norms of what attention and the MLP add to the residual stream: in GLM-4, and in Gemma, OLMo and EXAONE.
_POST_NORMS = (
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
    ("post_attention_layernorm", "post_feedforward_layernorm"),
)
_OTHER_SUBLAYERS = ("linear_attn", "conv", "mixer", "post_per_layer_input_norm")


class ReferenceModel:
    def __init__(self, directory, dtype=torch.float32):
        self.model = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager", dtype=dtype).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(directory)
        self.n_heads = self.model.config.get_text_config().num_attention_heads
        blocks, self._attn_end, self._mlp_end = _LAYOUTS.get(self.model.config.model_type, _DEFAULT_LAYOUT)
        self.blocks = attrgetter(blocks)(self.model)

    def encode_text(self, text, paper=False):
        if paper:
            return self.tokenizer(text)["input_ids"]
        bos = self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id
        return [bos, *self.tokenizer(text, add_special_tokens=False)["input_ids"]]

    def read_features(self, text, site, paper=False):
        """Return activations of shape (position, layer, feature)."""
        recorded = []
        self._run(text, paper, {(site, layer): lambda x: recorded.append(x[0]) for layer in range(len(self.blocks))})
        return torch.stack(recorded, dim=1).numpy()

    def read_units(self, text, site, paper=False):
        """Return unit values of shape (position, layer, unit)."""
        features = self.read_features(text, site, paper)
        if site == "head":
            return np.linalg.norm(features.reshape(*features.shape[:2], self.n_heads, -1), axis=-1)
        return features

    def read_last_token_units(self, texts, site, paper=False):
        return np.stack([self.read_units(text, site, paper)[-1] for text in texts])

    def compute_log_probs(self, text, paper=False, units=(), fill=None):
        """Return the log-probability of each token but the first.

        `fill` maps a site to a scalar, or to an array of shape (layer, feature).
        """

        def make_hook(site, layer):
            def replace(x):
                width = x.shape[-1] // self.n_heads if site == "head" else 1
                x = x.clone()
                for unit in units:
                    if (unit.site, unit.layer) == (site, layer):
                        columns = slice(unit.index * width, (unit.index + 1) * width)
                        value = np.asarray(fill[site] if fill else 0.0)
                        x[:, 0 if paper else 1 :, columns] = torch.as_tensor(
                            value[layer, columns] if value.ndim else value
                        )
                return x

            return replace

        tokens, logits = self._run(text, paper, {(u.site, u.layer): make_hook(u.site, u.layer) for u in units})
        return logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].double().numpy()

    def compute_scores(self, texts, paper=False, **ablation):
        reduce = np.mean if paper else np.sum
        return np.array([reduce(self.compute_log_probs(text, paper, **ablation)) for text in texts])

    def read(self, text, site):
        """Return an array of shape (position, feature) for each layer that has `site`."""
        activations = {}
        hooks = {(site, layer): partial(_store, activations, layer) for layer in self.get_layers(site)}
        self._run(text, False, hooks)
        return {layer: x[0].numpy() for layer, x in activations.items()}

    def compute_margin(self, text, answers, hooks):
        """The logit difference of two one-token answers. `hooks` maps (site, layer) to a function of the activation."""
        right, wrong = self._run(text, False, hooks)[1][0, -1, self._encode_answers(answers)]
        return (right - wrong).item()

    def compute_direct_effects(self, text, answers, site):
        """Activation times gradient by layer, with the scale of each norm constant and each other path detached."""
        inputs, outputs = {}, {}

        def record_input(layer, x):
            inputs[layer] = x.clone() if site == "resid" else x.detach().requires_grad_()
            return inputs[layer].clone()

        with ExitStack() as stack:
            register = stack.enter_context
            for module in self.model.modules():
                if type(module).__name__.endswith("Norm"):
                    register(module.register_forward_hook(_detach_norm_scale))
            for block in self.blocks:
                for name in _OTHER_SUBLAYERS:
                    if hasattr(block, name):
                        register(getattr(block, name).register_forward_hook(partial(_map_output, _detach)))
            for write_site, unit_site in (("attn_out", "head"), ("mlp_out", "neuron")):
                for layer in self.get_layers(write_site) if site not in (write_site, unit_site) else ():
                    register(self._register(write_site, self.blocks[layer], _detach))
            for layer in self.get_layers(site):
                register(self._register(site, self.blocks[layer], partial(record_input, layer)))
            register(self.model.lm_head.register_forward_hook(partial(_map_output, partial(_store, outputs, "raw"))))
            logits = self.model(torch.tensor([self.encode_text(text)]), use_cache=False).logits

        ids = self._encode_answers(answers)
        margin, raw_margin = (-x[0, -1, ids].diff()[0] for x in (logits, outputs["raw"]))
        gradients = torch.autograd.grad(raw_margin * (margin / raw_margin).item(), list(inputs.values()))
        effects = {
            layer: (x * g)[0, -1].detach().numpy() for (layer, x), g in zip(inputs.items(), gradients, strict=True)
        }
        return (
            {layer: x.reshape(self.n_heads, -1).sum(-1) for layer, x in effects.items()} if site == "head" else effects
        )

    def get_layers(self, site):
        return [layer for layer, block in enumerate(self.blocks) if self._find_module(site, block) is not None]

    def _encode_answers(self, answers):
        return [token for answer in answers for (token,) in [self.encode_text(answer)[1:]]]

    def _run(self, text, paper, hooks):
        tokens = torch.tensor([self.encode_text(text, paper)])
        with ExitStack() as stack, torch.no_grad():
            for (site, layer), hook in hooks.items():
                stack.enter_context(self._register(site, self.blocks[layer], hook))
            return tokens, self.model(tokens, use_cache=False).logits

    def _find_module(self, site, block):
        """The module whose input (for heads and neurons) or output is the site. None if the block lacks the site."""
        attn_end = _get_submodule(block, self._attn_end)
        mlp_end = _get_submodule(block, self._mlp_end)
        if site in ("head", "neuron", "resid"):
            return {"head": attn_end, "neuron": mlp_end, "resid": block}[site]
        for attn_norm, mlp_norm in _POST_NORMS:
            if hasattr(block, mlp_norm):
                return getattr(block, attn_norm if site == "attn_out" else mlp_norm)
        return attn_end if site == "attn_out" else mlp_end or _get_submodule(block, "mlp")

    def _register(self, site, block, hook):
        # attn_out and mlp_out are what is added to the residual stream, so after Granite's multiplier.
        multiplier = getattr(block, "residual_multiplier", 1) if site.endswith("_out") else 1

        def apply_hook(x):
            edited = hook(multiplier * x.reshape(1, -1, x.shape[-1]))  # OPT's MLP has no batch axis
            return x if edited is None else edited.reshape(x.shape) / multiplier

        module = self._find_module(site, block)
        if site in ("head", "neuron"):
            return module.register_forward_pre_hook(lambda module, inputs: apply_hook(inputs[0]))
        return module.register_forward_hook(partial(_map_output, apply_hook))


def _get_submodule(block, path):
    try:
        return attrgetter(path)(block)
    except AttributeError:
        return None


def _store(store, key, x):
    store[key] = x.clone()


def _detach(x):
    return x.detach().clone()


def _map_output(function, module, inputs, output):
    if not isinstance(output, tuple):
        return function(output)
    return (function(output[0]), *output[1:])


def _detach_norm_scale(norm, inputs, output):
    """Keep a norm's output, and remove the gradient through its scale."""
    x = inputs[0] if "RMS" in type(norm).__name__ else inputs[0] - inputs[0].mean(-1, keepdim=True)
    scale = (x.square().mean(-1, keepdim=True) + getattr(norm, "variance_epsilon", getattr(norm, "eps", 0))).sqrt()
    bias = 0 if getattr(norm, "bias", None) is None else norm.bias
    return (output - bias) * (scale / scale.detach()) + bias
