"""Runs a batch of prompts and then one new token at a time, with their keys and values cached."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tlloc.engine.attention import ByRow, BySlot, TreeAttention
from tlloc.engine.edits import Placement
from tlloc.engine.execution import execute_batch
from tlloc.engine.packing import Batch
from tlloc.engine.readout import Readout
from tlloc.engine.runner import Runner

Logits = Float[Tensor, "row vocab"]

# Builds the placements of a pass from each token's tag: 0, or 1 plus the index of the edit that applies to it.
_PlacementBuilder = Callable[[Int[np.ndarray, "row column"]], list[Placement]]


class BufferedDecoder:
    """Keeps each layer's keys and values in a buffer, in which all prompts end in the same column."""

    def __init__(self, runner: Runner, prompts: Batch, token_count: int, build_placements: _PlacementBuilder) -> None:
        self._runner = runner
        self._build_placements = build_placements
        self._prompts = prompts
        lengths = prompts.lengths[prompts.distinct]
        self._column_count = int(lengths.max())
        self._capacity = self._column_count + token_count - 1
        visible = np.arange(self._capacity) >= self._column_count - lengths[:, None]
        slots = np.zeros((len(lengths), self._column_count), dtype=np.int64)
        slots[visible[:, : self._column_count]] = prompts.get_slots(prompts.distinct, 0 * lengths, lengths)
        self._slots = runner.adapter.to_tensor(slots)
        self._visible: Bool[Tensor, "row 1 key"] = runner.adapter.to_tensor(visible[:, None])
        self._buffers: dict[int, list[ByRow]] = {}

    def run_prompts(self, tags: Int[np.ndarray, "row column"]) -> Logits:
        readout = Readout(self._runner.adapter, self._slots[:, -1])
        # A slot that several rows end in must be listed once.
        end_slots = self._prompts.paths[np.cumsum(self._prompts.lengths) - 1]
        needed = self._runner.adapter.to_tensor(np.unique(end_slots))
        return execute_batch(
            self._runner,
            self._prompts,
            placements=self._build_placements(tags),
            readout=readout,
            needed_slots=needed,
            kv_cache_callback=self._fill_buffers,
        )

    def run_step(self, batch: Batch, tokens: Int[Tensor, "row 1"], tags: Int[np.ndarray, "row 1"]) -> Logits:
        adapter = self._runner.adapter
        self._column_count += 1
        return execute_batch(
            self._runner,
            replace(batch, packed=True),
            placements=self._build_placements(tags),
            readout=Readout(adapter, torch.arange(len(tokens), device=adapter.device)),
            attention=TreeAttention(adapter, self._visible[:, :, : self._column_count], self._append_to_buffers),
            inputs={"tokens": tokens},
        )

    def _fill_buffers(self, layer: int, keys: BySlot, values: BySlot) -> None:
        self._buffers[layer] = []
        for states in (keys, values):
            buffer = states.new_empty(len(self._slots), states.shape[1], self._capacity, states.shape[2])
            buffer[:, :, : self._column_count] = states[self._slots.to(states.device)].transpose(1, 2)
            self._buffers[layer].append(buffer)

    def _append_to_buffers(self, layer: int, keys: ByRow, values: ByRow) -> tuple[ByRow, ByRow]:
        key_buffer, value_buffer = (buffer[:, :, : self._column_count] for buffer in self._buffers[layer])
        key_buffer[:, :, -1:] = keys
        value_buffer[:, :, -1:] = values
        return key_buffer, value_buffer


class PlainDecoder:
    """Decodes equal-length prompts with the model's cache or, if that is inexact, by rerunning the whole text."""

    def __init__(self, runner: Runner, prompts: Batch, build_placements: _PlacementBuilder) -> None:
        self._runner = runner
        self._build_placements = build_placements
        self._texts = prompts
        self._tokens = runner.adapter.to_tensor(prompts.tokens)
        self._tags = np.zeros_like(prompts.tokens)
        self._cache_inputs = runner.adapter.make_kv_cache_inputs(len(prompts.tokens))

    def run_prompts(self, tags: Int[np.ndarray, "row column"]) -> Logits:
        self._tags = tags
        logits = self._run_batch(self._texts, self._tokens, self._build_placements(tags))
        cache = self._cache_inputs.get("past_key_values")
        if cache is not None and cache.get_seq_length() != self._tokens.shape[1]:
            self._cache_inputs = {}  # the model has ignored it
        return logits

    def run_step(self, batch: Batch, tokens: Int[Tensor, "row 1"], tags: Int[np.ndarray, "row 1"]) -> Logits:
        self._tokens = torch.cat([self._tokens, tokens], dim=1)
        if self._cache_inputs:
            return self._run_batch(batch, tokens, self._build_placements(tags))
        field_names = ("tokens", "positions", "persistent_mask")
        self._texts = make_full_batch(
            *(np.hstack([getattr(self._texts, name), getattr(batch, name)]) for name in field_names)
        )
        self._tags = np.hstack([self._tags, tags])
        return self._run_batch(self._texts, self._tokens, self._build_placements(self._tags))

    def _run_batch(self, batch: Batch, tokens: Int[Tensor, "row column"], placements: list[Placement]) -> Logits:
        row_count, column_count = tokens.shape
        last_slots = torch.arange(1, row_count + 1, device=tokens.device) * column_count - 1
        # A HookedTransformer appends the mask to its cache's, and Hugging Face expects the mask of the whole text.
        mask = torch.ones_like(tokens if self._runner.adapter.is_hooked_transformer else self._tokens)
        inputs = {"tokens": tokens, "attention_mask": mask, **self._cache_inputs}
        readout = Readout(self._runner.adapter, last_slots)
        return execute_batch(self._runner, batch, placements=placements, readout=readout, inputs=inputs)


def make_full_batch(
    tokens: Int[np.ndarray, "row column"],
    positions: Int[np.ndarray, "row column"],
    persistent_mask: Bool[np.ndarray, "row column edit"],
) -> Batch:
    """Make an unpacked batch whose rows are all full."""
    rows = np.arange(len(tokens))
    slots = np.arange(tokens.size)
    lengths = np.full(len(tokens), tokens.shape[1])
    return Batch(False, tokens, positions, slots, slots, lengths, rows, rows, persistent_mask)
