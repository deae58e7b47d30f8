"""Iterates over batches that fit the device, and calls the user's model without changing its state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from jaxtyping import Bool, Float, Int
from torch import Tensor
from tqdm import tqdm

from tlloc.core.errors import OutOfMemoryError, format_option
from tlloc.core.sequences import Tokens
from tlloc.engine.fast_paths import kernels, matmul
from tlloc.engine.packing import Batch, pack_batches
from tlloc.engine.persistent import PERSISTENT_EDITS
from tlloc.models.model_adapter import ModelAdapter
from tlloc.models.model_patcher import ModelPatcher
from tlloc.models.model_state import MODEL_CACHES


class StopForward(Exception):
    """Raised inside a pass, to skip the rest of the model."""


def get_batch_token_budget(adapter: ModelAdapter) -> int:
    """Return the number of tokens per batch: enough for matrix products to reach full throughput."""
    if not adapter.allows_fast_paths:  # then all of a batch's logits exist at once
        return 1024
    if adapter.device.type != "cpu":
        return 8192
    return 2048 if adapter.info.d_mlp <= 2048 else 1024  # so that the widest activation stays in the cache


class Runner:
    """Runs the passes of one call of a function."""

    def __init__(self, adapter: ModelAdapter) -> None:
        self.adapter = adapter
        self._budget = get_batch_token_budget(adapter)
        self.persistent_edits = PERSISTENT_EDITS.get(adapter.model, ())
        self._training_modules = [module for module in adapter.modules if module.training]
        self._fused_replacements = (
            list(kernels.iter_fused_replacements(adapter.modules)) if adapter.allows_fast_paths else []
        )
        # For the user's hooks, position -1 must be the sentence's last token.
        self._max_repack_length = 0 if adapter.user_hooks else adapter.attention_window
        # Once glibc has freed a block this large, it reuses memory for smaller ones. Until then it maps
        # fresh pages for every activation, at a cost of several percent.
        np.empty(31 * 2**20, dtype=np.uint8)

    def map_batches[T](
        self,
        process: Callable[[Batch], T],
        sequences: Sequence[Tokens],
        progress: tqdm | None,
        *,
        cached: Sequence[int] | None = None,
        batch_scale: float = 1,
        prompt_lengths: Int[np.ndarray, "sequence"] | None = None,
        new_token_count: int = 0,
        equal_lengths: bool = False,
    ) -> Iterator[tuple[Batch, T]]:
        """Yield each batch of `sequences`, with the result of `process` on it.

        After an out-of-memory error, the remaining sequences are retried at half the batch size, so `process` must
        retain nothing but its return value.

        Args:
            cached: As for `pack_batches`.
            batch_scale: The size of a batch, as a fraction of the default size.
            prompt_lengths: The length of each sequence's prompt, against which a persistent edit resolves its
                positions. By default, the length of the sequence.
            new_token_count: How many tokens will be generated, which a persistent edit's positions may name too.
            equal_lengths: Make batches with one sequence in each row, and no padding.
        """
        sequences, tag_masks = self._tag_persistent_edits(sequences, prompt_lengths, new_token_count)
        is_pending = np.ones(len(sequences), dtype=bool)
        while len(remaining := np.flatnonzero(is_pending)):
            for tagged in self._iter_batches(sequences, remaining, cached, batch_scale, equal_lengths):
                tokens, tags = np.divmod(tagged.tokens, len(tag_masks))
                batch = replace(tagged, tokens=tokens, persistent_mask=tag_masks[tags])
                try:
                    result = process(batch)
                except (RuntimeError, OutOfMemoryError) as error:
                    if not isinstance(error, OutOfMemoryError) and not should_reduce_batch_size(error):
                        raise
                    break
                yield batch, result
                is_pending[batch.members] = False
                if progress is not None:
                    progress.update(len(batch.members))
            else:
                return
            # Retry outside the handler, since there the error still holds the failed pass's tensors.
            self._halve_budget(batch, batch_scale)

    def can_truncate(self, length: int) -> bool:
        """Whether a sequence may end at the last token that is read."""
        return length <= self._max_repack_length and not self.adapter.info.masked

    def call[T](self, function: Callable[[ModelPatcher], T], *, gradients: bool = False) -> T:
        """Call `function` with dropout disabled, and undo all of its patches afterwards."""
        patcher = ModelPatcher()
        try:
            try:
                patcher.set_grad_enabled(gradients)
                for persistent in PERSISTENT_EDITS.get(self.adapter.model, ()):
                    patcher.override_attribute(persistent, "are_hooks_enabled", False)
                for module in self._training_modules:
                    patcher.override_attribute(module, "training", False)
                for module, attribute, replacement in self._fused_replacements:
                    patcher.override_attribute(module, attribute, replacement)
                if self.matmul_mode:
                    patcher.enter_mode(self.matmul_mode)
                return function(patcher)
            finally:
                patcher.undo()
        finally:
            patcher.undo()

    def is_large_batch(self, batch: Batch) -> bool:
        """Whether the batch's matrix products run at about full throughput."""
        return 2 * batch.tokens.size >= self._budget

    def forward(
        self, batch: Batch, mask: Float[Tensor, "row 1 column key"] | None, inputs: Mapping[str, Any]
    ) -> Float[Tensor, "row column vocab"] | None:
        """Return the model's logits, or None if a hook raises `StopForward`. A packed `batch` requires `mask`.

        `inputs` replace the model's keyword arguments, and their entry "tokens" replaces the batch's tokens.
        """
        adapter = self.adapter
        options = {"use_cache": False} if adapter.wraps_hugging_face else {}
        options |= inputs
        tokens: Any = options.pop("tokens") if "tokens" in options else adapter.to_tensor(batch.tokens)
        with suppress(StopForward):
            if batch.packed:
                positions = adapter.to_tensor(batch.positions)
                return adapter.model.original_model(
                    tokens, position_ids=positions, attention_mask=mask, **options
                ).logits
            # Padding is on the right, so it does not affect a causal model. An explicit mask stops TransformerLens from
            # inferring one, which would treat BOS as padding.
            attention_mask = torch.ones_like(tokens)
            if adapter.info.masked:
                attention_mask = adapter.to_tensor(np.arange(tokens.shape[1]) < batch.lengths[:, None]).to(tokens.dtype)
            return adapter.model(tokens, **{"attention_mask": attention_mask} | options)
        return None

    @cached_property
    def matmul_mode(self) -> matmul.OneDNNMatmulMode | None:
        """The mode that routes matrix products. It is cached, since packing weights is slower than checking them."""
        adapter = self.adapter
        # Without fast paths, a hook might change a weight after it was packed.
        if adapter.device.type != "cpu" or adapter.dtype != torch.float32 or not adapter.allows_fast_paths:
            return None
        matmul_mode = matmul.OneDNNMatmulMode(adapter.weights)
        if not matmul_mode.keeps_weights:
            return matmul_mode if matmul_mode.reroutes else None
        for other_cache in list(MODEL_CACHES.values()):  # only the last model keeps its packed weights
            if other_cache is not adapter.cache:
                other_cache.discard("packed weights")
        return adapter.cache.get_or_compute("packed weights", None, lambda: matmul_mode)

    def _tag_persistent_edits(
        self, sequences: Sequence[Tokens], prompt_lengths: Int[np.ndarray, "sequence"] | None, new_token_count: int
    ) -> tuple[Sequence[Tokens], Bool[np.ndarray, "tag edit"]]:
        """Tag each token with the persistent edits that affect it, so that only equally edited prefixes are shared.

        Returns:
            The sequences of `token * tag_count + tag`, and the edits that each tag encodes.
        """
        if not self.persistent_edits:
            return sequences, np.zeros((1, 0), dtype=bool)
        lengths = list(map(len, sequences))
        shapes = list(zip(lengths if prompt_lengths is None else prompt_lengths.tolist(), lengths, strict=True))
        masks = {}
        for prompt_length, length in set(shapes):
            for persistent in self.persistent_edits:
                persistent.check_positions(prompt_length, new_token_count)
            by_edit = [edit.select_tokens(prompt_length, length, is_generating=False) for edit in self.persistent_edits]
            masks[prompt_length, length] = np.stack(by_edit, axis=1)
        tag_masks, tags = np.unique(np.concatenate(list(masks.values())), axis=0, return_inverse=True)
        tags_by_shape = dict(
            zip(masks, np.split(tags.ravel(), np.cumsum([length for _, length in masks])), strict=False)
        )
        return [
            tuple((np.array(sequence) * len(tag_masks) + tags_by_shape[shape]).tolist())
            for sequence, shape in zip(sequences, shapes, strict=True)
        ], tag_masks

    def _iter_batches(
        self,
        sequences: Sequence[Tokens],
        indices: Int[np.ndarray, "sequence"],
        cached: Sequence[int] | None,
        share: float,
        equal_lengths: bool,
    ) -> Iterator[Batch]:
        for batch in pack_batches(
            [sequences[index] for index in indices],
            max(int(share * self._budget), 1),
            max_packed_length=self._max_repack_length if self.adapter.allows_packing and not equal_lengths else 0,
            max_padded_length=0 if equal_lengths else self._max_repack_length,
            cached=None if cached is None else [cached[index] for index in indices],
        ):
            yield replace(batch, members=indices[batch.members])

    def _halve_budget(self, failed_batch: Batch, share: float) -> None:
        clear_device_cache(garbage_collection=True)
        if len(failed_batch.lengths) == 1 or not self._budget:
            raise OutOfMemoryError(
                f"{self.adapter.info} ran out of memory on {self.adapter.device}, even with one text of "
                f"{failed_batch.lengths.max():,} tokens at a time. Free some memory, use shorter texts, or load the "
                f"model with {format_option('dtype', 'bfloat16')} or on more devices."
            )
        self._budget = min(self._budget, int(failed_batch.tokens.size / share)) // 2
