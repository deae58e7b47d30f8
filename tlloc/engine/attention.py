"""Restricts a model's attention to the prefix tree of a packed batch.

Each attention layer of a bridge passes its keys and values to a method that appends them to the key-value cache, and
attends to the result. We override that method to return each row's keys and those of its context. The mask then
restricts each token to its ancestors. A bridge that delegates attention to Hugging Face, as OPT's does, receives a
substitute cache object instead.

For plain attention, torch's fused kernel then computes the output. The bridge would materialize every attention
pattern, which on long texts costs as much as the rest of the block.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional as F

from tlloc.engine.packing import Batch
from tlloc.models.model_adapter import CACHE_METHOD, ModelAdapter
from tlloc.models.model_patcher import ModelPatcher

BySlot = Float[Tensor, "slot head d"]
ByRow = Float[Tensor, "row head position d"]
# A callback that receives a layer's keys and values, and returns those of the batch's cached slots, if it has any.
KVCacheCallback = Callable[[int, BySlot, BySlot], tuple[BySlot, BySlot] | None]
Context = Callable[[int, ByRow, ByRow], tuple[ByRow, ByRow]]


class _AttentionOutput(Exception):
    """Carries the heads' vectors out of a bridge's attention, so that it does not compute them again."""


class TreeAttention:
    """The mask and the keys for one pass over a packed batch.

    Args:
        visible: Which of its row's keys each token attends to.
        gather_context: Given a layer and its new keys and values, returns all the keys and values of each row.
    """

    def __init__(self, adapter: ModelAdapter, visible: Bool[Tensor, "row column key"], gather_context: Context) -> None:
        self._adapter = adapter
        self._gather_context = gather_context
        # Additive, since eager attention mishandles a boolean mask.
        self.mask = (~visible)[:, None].to(adapter.dtype) * torch.finfo(adapter.dtype).min
        self.was_ignored = False
        self._queries: dict[int, ByRow] = {}
        self._masks: dict[tuple[int, torch.device], Tensor] = {}

    @classmethod
    def from_batch(
        cls, adapter: ModelAdapter, batch: Batch, kv_cache_callback: KVCacheCallback | None
    ) -> TreeAttention:
        slots, visible = compute_key_visibility(batch, adapter.to_tensor)
        return cls(adapter, visible, partial(_gather_ancestors, slots, kv_cache_callback))

    def install(self, patcher: ModelPatcher) -> None:
        for layer, block in enumerate(self._adapter.model.blocks):
            attn = block.attn
            if self._adapter.delegates_attention:
                module = attn.original_component
                cache = SimpleNamespace(update=partial(self._update_cache, layer))
                patcher.override_attribute(module, "forward", partial(_forward_with_cache, module.forward, cache))
            else:
                patcher.override_attribute(attn, CACHE_METHOD, partial(self._update_cache, layer))
                if self._adapter.has_plain_attention:
                    query_hook = attn.hook_rot_q if hasattr(attn, "hook_rot_q") else attn.q.hook_out
                    patcher.override_attribute(query_hook, "forward", partial(self._record_queries, layer))
            patcher.override_attribute(attn, "forward", partial(self._forward, attn, attn.forward))

    def _forward(self, attn: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A layer that reuses an earlier layer's keys gets them with their context, and requests none.
        if not getattr(attn.original_component, "is_kv_shared_layer", False):
            self.was_ignored = True  # until the layer requests its keys
        try:
            return forward(*args, **kwargs)
        except _AttentionOutput as output:
            (vectors,) = output.args
        return attn.hook_out(attn.o(vectors)), None

    def _record_queries(self, layer: int, queries: ByRow | Float[Tensor, "row column feature"]) -> Tensor:
        is_flat = queries.ndim == 3
        self._queries[layer] = (
            queries.unflatten(2, (self._adapter.info.n_heads, -1)).transpose(1, 2) if is_flat else queries
        )
        return queries

    def _update_cache(
        self, layer: int, keys: ByRow, values: ByRow, *args: object, **kwargs: object
    ) -> tuple[ByRow, ByRow]:
        """Replace the update of a layer's key-value cache: return `keys` and `values` with each row's context."""
        self.was_ignored = False
        keys, values = self._gather_context(layer, keys, values)
        if layer not in self._queries:  # some TransformerLens 3 bridges do not expose the queries
            return keys, values
        raise _AttentionOutput(self._attend(layer, keys, values))

    def _attend(self, layer: int, keys: ByRow, values: ByRow) -> Float[Tensor, "row column feature"]:
        # Heads that share keys are stacked as extra queries of one head, a layout that every fused kernel supports.
        queries = self._queries.pop(layer)
        group_size = queries.shape[1] // keys.shape[1]
        n_rows, n_heads, n_columns, _ = queries.shape
        if (mask_key := (group_size, keys.device)) not in self._masks:
            self._masks[mask_key] = self.mask.to(keys.device).repeat(1, 1, group_size, 1)
        scale = getattr(self._adapter.model.blocks[layer].attn.original_component, "scaling", None)
        stacked = queries.reshape(n_rows, n_heads // group_size, group_size * n_columns, -1)
        vectors = F.scaled_dot_product_attention(stacked, keys, values, self._masks[mask_key], scale=scale)
        return vectors.unflatten(2, (group_size, n_columns)).permute(0, 3, 1, 2, 4).flatten(2)


def _gather_ancestors(
    slots: Int[Tensor, "row key"], kv_cache_callback: KVCacheCallback | None, layer: int, keys: ByRow, values: ByRow
) -> tuple[ByRow, ByRow]:
    keys, values = (state.transpose(1, 2).flatten(0, 1) for state in (keys, values))
    if kv_cache_callback and (cached := kv_cache_callback(layer, keys, values)):
        if (n_copies := keys.shape[1] // cached[0].shape[1]) > 1:  # edge passes have keys per query head
            cached = cached[0].repeat_interleave(n_copies, dim=1), cached[1].repeat_interleave(n_copies, dim=1)
        keys, values = torch.cat([keys, cached[0]]), torch.cat([values, cached[1]])
    indices = slots.to(keys.device).flatten()
    keys, values = (
        state.index_select(0, indices).unflatten(0, slots.shape).transpose(1, 2) for state in (keys, values)
    )
    return keys, values


def _forward_with_cache(forward: Callable[..., Any], cache: object, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs | {"layer_past" if "layer_past" in kwargs else "past_key_values": cache})


def compute_key_visibility(
    batch: Batch, to_tensor: Callable[[np.ndarray], Tensor]
) -> tuple[Int[Tensor, "row key"], Bool[Tensor, "row column key"]]:
    """Return the key slots of each row, and a mask of the keys that each token may attend to."""
    queries = batch.ranks[: batch.tokens.size].reshape(batch.tokens.shape)
    keys = batch.keys.clip(0)
    reach = np.where(batch.keys < 0, -1, batch.reach[keys])
    key_rank, query_rank, key_reach = map(to_tensor, (batch.ranks[keys][:, None], queries[:, :, None], reach[:, None]))
    return to_tensor(keys), (key_rank <= query_rank) & (query_rank <= key_reach)
