"""One interface to both TransformerLens classes: hook points, dimensions and the permitted fast paths."""

import math
from functools import cached_property
from inspect import signature
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F
from transformer_lens.hook_points import HookPoint
from transformers import DynamicCache
lazy from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

from tlloc.core.errors import InputError
from tlloc.models import identity
from tlloc.models.identity import Model
from tlloc.models.model_patcher import Hook, ModelPatcher
from tlloc.models.model_state import MODEL_CACHES, ModelCache, ModelSignature, compute_signature, validate_cache
from tlloc.models.peft_adapters import get_peft_adapter_state, is_peft_adapter
from tlloc.models.user_hooks import find_user_hooks
from tlloc.units.sites import FAST_PATHS, FUSED_ATTENTION, HOOK_SITES, PACKING, SKIPPING

HookLocation = tuple[str, int]  # a site and a layer

# The `model_type`s on which the tests check every fast path. On any other model each fast path is validated at run
# time, since the model might mix positions outside attention, or transform its logits, without raising an error.
CHECKED_FAMILIES = frozenset(
    {
        "bert",
        "roberta",
        "xlm-roberta",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "llama",
        "mistral",
        "phi3",
        "qwen2",
        "qwen3",
    }
)

# The method from which a bridge's attention takes its keys. We pass no cache object of our own, because its keyword
# differs between releases of transformers, and a bridge that expects the other keyword silently ignores the cache.
CACHE_METHOD = "_update_kv_cache"

# Settings under which attention is more than a softmax of scaled products, with their default values.
_PLAIN_ATTENTION = {
    "attn_logit_softcapping": None,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
}
# Configuration keys for a length beyond which attention changes. Validation on short texts cannot detect that.
_WINDOW_SETTINGS = ("sliding_window", "window_size", "attention_chunk_size", "floor_scale", "index_topk")
# transformers' usual interface for the experts of a mixture. Each argument has a row for each token.
_EXPERTS_INPUTS = ["hidden_states", "top_k_index", "top_k_weights"]


class MissingSiteError(InputError):
    """A layer has no hook point for a site, or a pass never calls it."""


class ModelAdapter:
    """A model's structure and state, valid for one call of a public function."""

    def __init__(self, model: Model) -> None:
        self.is_hooked_transformer = identity.is_hooked(model)
        self.model = model
        self._config = None if self.is_hooked_transformer else _get_text_config(model)
        if sync := identity.get_origin(model).sync:
            sync(model)
        self.info = identity.describe_model(model)
        self._check_predicts_tokens()
        self.dtype = identity.get_weight_dtype(model)
        self.device: torch.device = next(model.embed.parameters()).device
        if self.device.type == "meta":  # offloaded
            self.device = torch.device(model.cfg.device)
        self._check_peft_adapters_preserved()
        self.is_checked = self.is_hooked_transformer or getattr(self._config, "model_type", None) in CHECKED_FAMILIES
        self.enabled_fast_paths: tuple[str, ...] = FAST_PATHS if self.is_checked else ()

    @cached_property
    def modules(self) -> list[nn.Module]:
        roots = [self.model] if self._config is None else [self.model, self.model.original_model]
        return list(nn.ModuleList(roots).modules())[1:]

    @cached_property
    def user_hooks(self) -> list[int]:
        """The ids of the user's hooks. They may depend on positions or modules, so they disable the fast paths."""
        global_hooks = [*nn.modules.module._global_forward_pre_hooks, *nn.modules.module._global_forward_hooks]
        return [key for _, _, key in find_user_hooks(self.modules)] + global_hooks

    @cached_property
    def signature(self) -> ModelSignature:
        # A HookedTransformer extends its buffers as it runs. A Hugging Face model does that only to unsaved ones.
        buffers = [
            buffer
            for module in (() if self.is_hooked_transformer else self.modules)
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        tokenizer = self.model.tokenizer
        structure = [*self.user_hooks, *map(id, self.modules), *get_peft_adapter_state(self.modules)]
        structure += [id(tokenizer), str(getattr(tokenizer, "chat_template", None))]
        return compute_signature([*self.weights, *buffers], structure)

    @cached_property
    def cache(self) -> ModelCache:
        """The model's cache or, while the user has hooks on it, one that lasts for this call."""
        cache = validate_cache(MODEL_CACHES.get(self.model), self.signature, bool(self.user_hooks))
        if not self.user_hooks:
            MODEL_CACHES[self.model] = cache
        return cache

    @cached_property
    def allows_fast_paths(self) -> bool:
        """Whether modules may be fused, skipped or applied by tlloc."""
        return SKIPPING in self.enabled_fast_paths and self.state_allows_fast_paths

    @cached_property
    def state_allows_fast_paths(self) -> bool:
        """Whether the model's current state, such as its hooks, permits fast paths."""
        is_offloaded = any(weight.is_meta for weight in self.weights)
        return not (is_offloaded or self.user_hooks or self.is_bidirectional or self._peft_adapters)

    @cached_property
    def is_bidirectional(self) -> bool:
        """Whether a next-token model is configured to attend to later tokens too, as for embeddings."""
        is_enabled = getattr(self._config, "use_bidirectional_attention", None) in (True, "all")
        return not self.info.masked and (is_enabled or getattr(self._config, "is_causal", True) is False)

    @cached_property
    def allows_packing(self) -> bool:
        if (
            self.is_hooked_transformer
            or self.info.masked
            or not self.allows_fast_paths
            or PACKING not in self.enabled_fast_paths
        ):
            return False
        return all(hasattr(type(block.attn), CACHE_METHOD) for block in self.model.blocks)

    @cached_property
    def delegates_attention(self) -> bool:
        """Whether the bridge leaves attention to Hugging Face's own module."""
        return all(type(getattr(block, "attn", None)).__name__ == "AttentionBridge" for block in self.model.blocks)

    @cached_property
    def has_plain_attention(self) -> bool:
        has_defaults = all(getattr(self._config, name, value) == value for name, value in _PLAIN_ATTENTION.items())
        return has_defaults and FUSED_ATTENTION in self.enabled_fast_paths

    @property
    def logit_scale(self) -> float:
        """Cohere's and Granite's factor after the unembedding."""
        return (getattr(self._config, "logit_scale", None) or 1.0) / (
            getattr(self._config, "logits_scaling", None) or 1.0
        )

    @property
    def wraps_hugging_face(self) -> bool:
        return self._config is not None

    @cached_property
    def weights(self) -> list[Tensor]:
        return [p for module in self.modules for p in module._parameters.values() if p is not None]

    @property
    def attention_window(self) -> float:
        """The length up to which our mask, padding or dropping the last token cannot change the result.

        A 4D mask overrides a sliding window, and long-context rotary embeddings switch their
        frequencies by the longest position in the batch.
        """
        if self.is_bidirectional:
            return 0
        rope = getattr(self._config, "rope_parameters", None) or {}
        rope_threshold = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        sizes = [rope_threshold, *(getattr(self._config, name, None) for name in _WINDOW_SETTINGS)]
        return min((size for size in sizes if isinstance(size, int) and size > 0), default=math.inf)

    @property
    def context_length(self) -> int:
        """The maximum sequence length, in tokens."""
        if self._config is None:
            return int(self.model.cfg.n_ctx)
        # RoBERTa counts positions from after its padding token.
        position_offset = (
            self._config.pad_token_id + 1 if self._config.model_type.endswith(("roberta", "camembert")) else 0
        )
        return (getattr(self._config, "max_position_embeddings", None) or int(self.model.cfg.n_ctx)) - position_offset

    def get_hook_point(self, site: str, layer: int) -> HookPoint:
        name = HOOK_SITES[site].get_hook_name(self.info.masked)
        block = self.model.blocks[layer]
        try:
            hook_point = attrgetter(name)(block)
        except AttributeError:
            raise self.make_missing_hook_error(site, layer) from None
        # A mixture of experts gives this name to its output, which may be as wide.
        if site == "neuron" and hook_point is getattr(block.mlp, "hook_out", None):
            raise self.make_missing_hook_error(site, layer)
        return hook_point

    def add_hook(self, site: str, layer: int, hook: Hook, patcher: ModelPatcher, *, persistent: bool = False) -> None:
        """Register `hook` at `site` in `layer`.

        The hook checks the activation's width, because in some architectures, such as mixtures of experts, the hook
        point with this name has another meaning.
        """
        width = self.get_feature_count(site, layer) if HOOK_SITES[site].axes[0] == "position" else None
        patcher.unfired_locations.add((site, layer))

        def checked_hook(activation: Float[Tensor, "row column feature"]) -> Tensor | None:
            if width not in (None, activation.shape[-1]):
                raise self.make_missing_hook_error(site, layer)
            patcher.unfired_locations.discard((site, layer))
            return hook(activation)

        patcher.add_hook(self.get_hook_point(site, layer), checked_hook, persistent=persistent)

    def fuse_delegated_attention(self, patcher: ModelPatcher) -> None:
        """Select the fused attention kernel, which returns no pattern. Hugging Face resolves its kernel per call."""
        if not self.has_plain_attention:
            return
        if getattr(self.model.original_model, "_supports_sdpa", False):
            patcher.override_attribute(self._config, "_attn_implementation_internal", "sdpa")
        for attention in (block.attn.original_component for block in self.model.blocks):
            if hasattr(attention, "_attn"):  # in older classes, such as GPT-J's
                patcher.override_attribute(attention, "_attn", _compute_fused_attention)

    def make_missing_hook_error(self, site: str, layer: int) -> MissingSiteError:
        return MissingSiteError(
            f"Layer {layer} of {self.info} does not expose its {HOOK_SITES[site].description}. Use another site, such "
            "as 'resid'."
        )

    def get_feature_count(self, site: str, layer: int | None = None) -> int:
        """Return the width of `site` with heads flattened. Without `layer`, return the maximum over layers."""
        if site == "embed":
            return self.info.d_model
        return self.info.get_site_width(site, layer) * self.get_unit_width(site, layer)

    def get_unit_width(self, site: str, layer: int | None = None) -> int:
        if site != "head":
            return 1
        if not (sizes := self.info.layer_sizes):
            return int(self.model.cfg.d_head)
        return max(size.d_head for size in sizes) if layer is None else sizes[layer].d_head

    @cached_property
    def last_resumable_layer(self) -> int:
        """The last block after which a pass may resume. One whose keys later blocks reuse (Gemma 4) must run."""
        last_layer = self.info.n_layers - 1
        if not getattr(self._config, "num_kv_shared_layers", 0):
            return last_layer
        stores_keys = [getattr(block.attn, "store_full_length_kv", False) for block in self.model.blocks]
        return stores_keys.index(True) - 1 if True in stores_keys else -1

    def get_position_wise_tail(self) -> list[nn.Module]:
        """Return the last block's projections whose output at one position affects no other position."""
        tail = self.get_projections(-1, "attn", "q o") + self.get_projections(-1, "mlp", "gate in out")
        experts: Any = getattr(getattr(self.model.blocks[-1], "mlp", None), "experts", None)
        is_standard = isinstance(experts, nn.Module) and list(signature(experts.forward).parameters) == _EXPERTS_INPUTS
        return [*tail, experts] if is_standard and not self.is_hooked_transformer else tail

    def get_projections(self, layer: int, sublayer: str, names: str) -> list[nn.Module]:
        """Return a block's "attn" or "mlp" projections with these names. A HookedTransformer has no such modules."""
        parent = getattr(self.model.blocks[layer], sublayer, None)
        # In a mixture of experts, which has no "out", "gate" is the router.
        if self.is_hooked_transformer or (sublayer == "mlp" and not hasattr(parent, "out")):
            return []
        return [
            module.original_component for name in names.split() if (module := getattr(parent, name, None)) is not None
        ]

    def get_unembedding(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, "vocab"] | None, float]:
        """Return the unembedding's weight and bias, and the soft cap on logits (0 for none)."""
        if self.is_hooked_transformer:
            cap = self.model.cfg.output_logits_soft_cap
            return self.model.unembed.W_U.T, self.model.unembed.b_U, max(cap or 0, 0)
        linear = self.model.unembed.original_component
        # Multimodal Gemma 3 ignores its text model's cap. Gemma 4 applies it, which validation confirms at run time.
        config = self.model.original_model.config if self.is_checked else self._config
        cap = getattr(config, "final_logit_softcapping", None)
        return linear.weight, linear.bias, cap or 0

    def make_kv_cache_inputs(self, row_count: int) -> dict[str, Any]:
        """Return the model's keyword arguments for an empty key-value cache; none if a cache would be inexact."""
        if self.is_hooked_transformer:
            return {"past_kv_cache": TransformerLensKeyValueCache.init_cache(self.model.cfg, self.device, row_count)}
        # Long-context rotary embeddings change the earlier keys too, once a text is long enough.
        rope_type = (getattr(self._config, "rope_parameters", None) or {}).get("rope_type")
        takes_cache = (
            self._config and "past_key_values" in signature(type(self.model.original_model).forward).parameters
        )
        if not takes_cache or self.is_bidirectional or rope_type in ("longrope", "dynamic"):
            return {}
        return {"past_key_values": DynamicCache(config=self._config), "use_cache": True}

    def to_tensor(self, array: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        # Non-blocking, so that the copy does not wait for queued CUDA kernels. The array is read before this returns.
        return torch.as_tensor(array, dtype=dtype, device="cpu").to(
            self.device, non_blocking=self.device.type == "cuda"
        )

    @cached_property
    def _peft_adapters(self) -> list[nn.Module]:
        return [m for m in self.modules if type(m).__module__.startswith("peft.") and is_peft_adapter(m)]

    def _check_peft_adapters_preserved(self) -> None:
        """Raise if a PEFT adapter wraps a fused projection: a bridge splits it, and copies only the base weights."""
        if self._peft_adapters and identity.get_split_projections(self.model):
            adapted_names = (
                name for name, module in self.model.original_model.named_modules() if is_peft_adapter(module)
            )
            if any(part in ("qkv", "gate_up_proj") for name in adapted_names for part in name.split(".")):
                raise InputError(
                    f"TransformerLens has dropped part of the adapter of {self.info}. Load the PEFT model again, and "
                    "pass it to tlloc.load_model(model, tokenizer=tokenizer)."
                )

    def _check_predicts_tokens(self) -> None:
        if not self.info.masked and (
            getattr(self.model.cfg, "attention_dir", "causal") != "causal"
            or getattr(self._config, "is_encoder_decoder", False)
            or str(getattr(self.model.cfg, "architecture", "")).startswith("Bert")
        ):
            raise InputError(f"{self.info} is not a left-to-right or a masked language model. Use one such as gpt2.")


def _get_text_config(bridge: Model) -> Any:
    """Return the language model's Hugging Face configuration, or None for TransformerLens' native models."""
    config: Any = getattr(bridge.original_model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


def _compute_fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, None]:
    """Return the heads' outputs, and None for the attention pattern."""
    return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None), None
