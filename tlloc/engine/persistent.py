"""Edits that last for a `with` block.

tlloc's passes apply them like any other edit (see `Runner` and `execute_batch`). In the user's calls to the model,
hooks apply them, and `_CallLayout` computes each token's position.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from inspect import isgeneratorfunction
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from tlloc.core.errors import InputError
from tlloc.engine.edits import Edit, Placement, apply_edits
from tlloc.models.identity import Model
from tlloc.models.model_adapter import ModelAdapter
from tlloc.models.model_patcher import ModelPatcher
from tlloc.stimuli.positions import TokenPositions, select_positions

_GENERATION_METHODS = ("generate", "generate_stream")


@dataclass(eq=False)
class PersistentEdit:
    """An edit at `positions` of any text; if they are None, at every position from `edit.start` on.

    Attributes:
        follows_last_token: Whether generated tokens are edited if the prompt's last token is.
        serial_number: Identifies the edit in cache keys.
        are_hooks_enabled: False during tlloc's own passes.
    """

    edit: Edit
    positions: TokenPositions | None
    follows_last_token: bool = True
    serial_number: int = field(default_factory=count().__next__)
    are_hooks_enabled: bool = True

    def select_tokens(self, prompt_length: int, length: int, *, is_generating: bool) -> Bool[np.ndarray, "position"]:
        """Return a mask of the edited tokens among the first `length` of a prompt and its continuation."""
        if self.positions is None:
            return np.arange(length) >= self.edit.start
        return select_positions(
            self.positions, prompt_length, length, is_generating=is_generating and self.follows_last_token
        )

    def check_positions(self, prompt_length: int, new_token_count: int) -> None:
        """Raise an error for a position that is neither in the prompt nor among the tokens to be generated."""
        for position in self.positions if isinstance(self.positions, tuple) else ():
            if not -prompt_length <= position < prompt_length + new_token_count * self.follows_last_token:
                argument = "positions" if self.follows_last_token else "A unit's position"
                side = "before the start" if position < 0 else "past the end"
                raise InputError(
                    f"{argument}={position} is {side} of a text that has {prompt_length} tokens, any BOS "
                    "included. Choose another; negative ones count from each prompt's end."
                )


PERSISTENT_EDITS: WeakKeyDictionary[Model, tuple[PersistentEdit, ...]] = WeakKeyDictionary()


@contextmanager
def apply_persistent_edit(
    adapter: ModelAdapter, persistent: PersistentEdit, start_tokens: Collection[int]
) -> Iterator[None]:
    """Apply `persistent` within the block. The user's calls may lack BOS, so only `start_tokens` are exempt."""
    model = adapter.model
    layout = _CallLayout(adapter, persistent, start_tokens)
    patcher = ModelPatcher()

    def edit_activations(basis_indices: list[int], activations: Float[Tensor, "row column feature"]) -> Tensor | None:
        if not persistent.are_hooks_enabled:
            return None
        slots = layout.get_slots(*activations.shape[:2])
        return apply_edits([(index, Placement(persistent.edit, slots, slots)) for index in basis_indices], activations)

    def unregister() -> None:
        PERSISTENT_EDITS[model] = tuple(other for other in PERSISTENT_EDITS.get(model, ()) if other is not persistent)

    indices_by_location = defaultdict(list)
    for index, basis in enumerate(persistent.edit.bases):
        indices_by_location[basis.location].append(index)
    try:
        try:
            patcher.defer(unregister)
            PERSISTENT_EDITS[model] = (*PERSISTENT_EDITS.get(model, ()), persistent)
            layout.install(patcher)
            for location, basis_indices in indices_by_location.items():
                adapter.add_hook(*location, partial(edit_activations, basis_indices), patcher, persistent=True)
            yield
        finally:
            patcher.undo()
    finally:
        patcher.undo()


class _CallLayout:
    """Tracks the user's calls to the model, to distinguish prompt tokens from padding and generated tokens."""

    def __init__(self, adapter: ModelAdapter, persistent: PersistentEdit, start_tokens: Collection[int]) -> None:
        self._adapter = adapter
        self._persistent = persistent
        self._start_tokens = list(start_tokens)
        self._tokens: Tensor | None = None
        self._attention_mask: Tensor | None = None
        self._cached_count = 0
        self._column_count = 0  # of the last call, cached ones included
        self._is_generating = False
        self._is_prompt_token: Bool[np.ndarray, "row column"] | None = None
        self._has_start_token = np.zeros(0, dtype=bool)
        self._slots: Int[Tensor, "slot"] | None = None

    def install(self, patcher: ModelPatcher) -> None:
        model = self._adapter.model
        is_bridge = self._adapter.wraps_hugging_face
        # A HookedTransformer's generate calls forward directly, which bypasses hooks, so hook its first block.
        patcher.add_pre_hook(model.original_model if is_bridge else model.blocks[0], self._record_arguments)
        patcher.add_pre_hook(model.embed, self._record_tokens)
        for owner in (model, model.original_model) if is_bridge else (model,):
            for name in _GENERATION_METHODS:
                if hasattr(type(owner), name):
                    patcher.override_attribute(owner, name, self._wrap_generation(getattr(owner, name)))

    def get_slots(self, row_count: int, column_count: int) -> Int[Tensor, "slot"]:
        """Return the edited slots of the current call. Only a call with a new prompt synchronizes the device."""
        if self._slots is None:
            has_prompts = self._is_prompt_token is not None and len(self._is_prompt_token) == row_count
            if has_prompts and self._is_generating and column_count == 1:  # a recurrent cache reports no length
                self._cached_count = self._column_count
            self._column_count = self._cached_count + column_count
            if not (has_prompts and (self._is_generating or self._cached_count)):
                self._read_prompts(row_count)
            self._slots = self._adapter.to_tensor(np.flatnonzero(self._select_columns()[:, -column_count:]))
        return self._slots

    def _select_columns(self) -> Bool[np.ndarray, "row column"]:
        assert self._is_prompt_token is not None
        is_token = np.ones((len(self._is_prompt_token), self._column_count), dtype=bool)
        is_token[:, : self._is_prompt_token.shape[1]] = self._is_prompt_token[:, : self._column_count]
        is_edited = np.zeros_like(is_token)
        for row, (prompt_length, length) in enumerate(zip(self._is_prompt_token.sum(1), is_token.sum(1), strict=True)):
            edits_all_tokens = self._persistent.positions is None and not self._has_start_token[row]
            selected = self._persistent.select_tokens(int(prompt_length), int(length), is_generating=True)
            is_edited[row, is_token[row]] = selected | edits_all_tokens
        return is_edited

    def _read_prompts(self, row_count: int) -> None:
        shape = row_count, self._column_count
        tokenizer = self._adapter.model.tokenizer
        tokens = self._tokens.cpu().numpy() if self._tokens is not None and self._tokens.shape == shape else None
        if self._attention_mask is not None and self._attention_mask.shape == shape:
            is_token = self._attention_mask.cpu().numpy() != 0
        elif tokens is not None and not self._is_generating:
            # Without a mask, TransformerLens' batches end in padding. The first token may be a BOS of the same id.
            is_padding = (tokens == tokenizer.pad_token_id) & (np.arange(shape[1]) > 0)
            is_token = ~np.logical_and.accumulate(is_padding[:, ::-1], axis=1)[:, ::-1]
        else:
            is_token = np.ones(shape, dtype=bool)
        self._is_prompt_token = is_token
        # If the model was given embeddings, the first one counts as BOS.
        self._has_start_token = np.ones(row_count, dtype=bool)
        if tokens is not None:
            self._has_start_token = np.isin(tokens[np.arange(row_count), is_token.argmax(axis=1)], self._start_tokens)

    def _record_arguments(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mask = kwargs.get("attention_mask")
        self._attention_mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self._slots = None
        if (cache := kwargs.get("past_kv_cache_entry")) is not None:  # a HookedTransformer's
            self._cached_count = cache.past_keys.shape[1]
        else:
            self._cached_count = getattr(kwargs.get("past_key_values"), "get_seq_length", int)()

    def _record_tokens(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tokens = next(iter((*args, *kwargs.values())))

    @contextmanager
    def _track_generation(self) -> Iterator[None]:
        self._is_prompt_token = None
        try:
            self._is_generating = True
            yield
        finally:
            self._is_generating = False

    def _wrap_generation(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Mark the calls that `method` makes, which without a key-value cache look like new prompts."""

        @wraps(method)
        def generate(*args: Any, **kwargs: Any) -> Any:
            with self._track_generation():
                return method(*args, **kwargs)

        @wraps(method)
        def generate_stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with self._track_generation():
                yield from method(*args, **kwargs)

        return generate_stream if isgeneratorfunction(method) else generate
