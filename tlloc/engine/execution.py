"""Executes one pass over one batch. All edits, reads and scores go through this module."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlloc.core.errors import InputError
from tlloc.engine.attention import KVCacheCallback, TreeAttention
from tlloc.engine.edits import Edit, Placement
from tlloc.engine.fast_paths import kernels
from tlloc.engine.packing import Batch
from tlloc.engine.readout import Readout
from tlloc.engine.runner import Runner, StopForward
from tlloc.models.model_adapter import CACHE_METHOD, HookLocation, ModelAdapter
from tlloc.models.model_patcher import ModelPatcher
from tlloc.units.sites import FUSED_ATTENTION, HOOK_SITES, PACKING

# A callback that receives the activations at a hook location, after any edit. It may return replacements.
Read = Callable[[Float[Tensor, "slot feature"]], Float[Tensor, "slot feature"] | None]
# The block after which a pass resumes, and that block's output.
ResumeState = tuple[int, Float[Tensor, "row column d_model"]]

_MAX_GATHER_FRACTION = 0.8  # below this fraction of needed slots, the last block runs only on those


def execute_batch(
    runner: Runner,
    batch: Batch,
    *,
    placements: Sequence[Placement] = (),
    reads: Sequence[tuple[HookLocation, Read]] = (),
    readout: Readout | None = None,
    needed_slots: Int[Tensor, "slot"] | None = None,
    resume: ResumeState | None = None,
    kv_cache_callback: KVCacheCallback | None = None,
    gradients: bool = False,
    prepare: Callable[[ModelPatcher], None] | None = None,
    attention: TreeAttention | None = None,
    inputs: Mapping[str, Any] = frozendict(),
) -> Float[Tensor, "computed *vocab"]:
    """Run `batch` until every hook in `reads` has fired or, with a `readout`, to its end, and return its output.

    It is an error if the hook of a read or an edit does not fire.

    Args:
        reads: Several may share a location, and are then called in order.
        needed_slots: The only slots at which the last block must be computed. By default, all of them if a read is in
            that block, and otherwise those of `readout`.
        kv_cache_callback: The keys and values of the batch's cached tokens.
        gradients: Whether to build the graph, from any tensor that an edit or a read inserts.
        prepare: Applies further patches to the model for this pass.
        attention: Replaces the attention of a packed batch.
        inputs: As for `Runner.forward`.
    """
    adapter = runner.adapter
    pending_reads = set(range(len(reads)))
    excluded_fast_paths = {*HOOK_SITES[site].excluded_fast_paths for (site, _), _ in reads}
    assert not (batch.packed and PACKING in excluded_fast_paths), "This site needs a batch with equal_lengths."
    if needed_slots is None and readout and all(layer < adapter.info.n_layers - 1 for (_, layer), _ in reads):
        needed_slots = readout.slots
    if gradients and torch.is_inference_mode_enabled():
        raise InputError("This needs gradients. Call it outside torch.inference_mode().")

    def call_read(index: int, activations: Float[Tensor, "row column feature"]) -> Tensor | None:
        replacement = reads[index][1](activations.flatten(0, 1))
        pending_reads.discard(index)
        if not pending_reads and not readout:
            raise StopForward
        return replacement

    def run_pass(patcher: ModelPatcher) -> Tensor:
        if gradients and adapter.allows_fast_paths:
            patcher.freeze_weights(adapter.weights)
        tree_attention = attention or (
            TreeAttention.from_batch(adapter, batch, kv_cache_callback) if batch.packed else None
        )
        if tree_attention:
            tree_attention.install(patcher)
        if adapter.allows_fast_paths and adapter.delegates_attention and FUSED_ATTENTION not in excluded_fast_paths:
            adapter.fuse_delegated_attention(patcher)
        if (
            needed_slots is not None
            and adapter.allows_fast_paths
            and len(needed_slots) < _MAX_GATHER_FRACTION * batch.tokens.size
        ):
            for module in adapter.get_position_wise_tail():
                patcher.override_attribute(module, "forward", kernels.restrict_to_slots(needed_slots, module.forward))
        if resume:
            _skip_blocks(adapter, *resume, patcher)
        if readout:
            readout.install(patcher)
        Edit.install(adapter, _build_persistent_placements(runner, batch, resume[0] + 1 if resume else 0), patcher)
        if placements:
            placements[0].edit.install(adapter, placements, patcher)
        if prepare:
            prepare(patcher)
        for index, (location, _) in enumerate(reads):
            adapter.add_hook(*location, partial(call_read, index), patcher)

        logits = runner.forward(batch, tree_attention.mask if tree_attention else None, inputs)
        if tree_attention and tree_attention.was_ignored:  # the mask was then truncated, which invalidates the output
            raise RuntimeError(f"This TransformerLens no longer calls {CACHE_METHOD}. Use 4.5, or upgrade tlloc.")
        unfired_locations = patcher.unfired_locations
        if reads and not pending_reads and not readout:  # the pass stopped in the layer of its last read
            last_layer = max(layer for (_, layer), _ in reads)
            unfired_locations = {(site, layer) for site, layer in unfired_locations if layer < last_layer}
        if unfired_locations:
            raise adapter.make_missing_hook_error(*min(unfired_locations))
        return readout.compute_scores(logits) if readout else torch.empty(0)

    return runner.call(run_pass, gradients=gradients)


def _build_persistent_placements(runner: Runner, batch: Batch, first_layer: int) -> list[Placement]:
    """Build the persistent edits' placements. A resumed pass's input includes those before `first_layer`."""
    placements = []
    for index, persistent in enumerate(runner.persistent_edits):
        assert batch.persistent_mask is not None, "The batch must come from Runner.map_batches."
        slots = runner.adapter.to_tensor(np.flatnonzero(batch.persistent_mask[..., index]))
        placements += [
            Placement(persistent.edit.select_basis(basis_index), slots, slots)
            for basis_index, basis in enumerate(persistent.edit.bases)
            if basis.location[1] >= first_layer and len(slots)
        ]
    return placements


def _skip_blocks(
    adapter: ModelAdapter, last_layer: int, output: Float[Tensor, "row column d_model"], patcher: ModelPatcher
) -> None:
    """Skip the blocks before a resumed pass. On the bridge, TransformerLens' start_at_layer still runs them."""
    blocks = adapter.model.blocks
    hook_point = adapter.get_hook_point("resid", last_layer)

    def skip_block(is_last: bool, *args: object, **kwargs: object) -> object:
        hidden = hook_point(output) if is_last else output  # which may be edited
        return (hidden, None) if "output_attentions" in kwargs else hidden  # Falcon and GPT-J return a tuple

    for layer, block in enumerate(blocks[: last_layer + 1]):
        patcher.override_attribute(block, "forward", partial(skip_block, layer == last_layer))
