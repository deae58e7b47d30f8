"""Continues many prompts at once, through `execute_batch`, so that edits and fast paths apply as in any pass.

1. The prompts run as an ordinary batch, whose keys and values are kept.
2. Each further pass has one token in each row (see `decoders`).
3. Tokens stay on the device until the end.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from tlloc.core.sequences import Tokens
from tlloc.engine.decoders import BufferedDecoder, Logits, PlainDecoder, make_full_batch
from tlloc.engine.edits import Placement
from tlloc.engine.packing import Batch
from tlloc.engine.persistent import PersistentEdit
from tlloc.engine.runner import Runner
from tlloc.engine.trace import estimate_trace_bytes
from tlloc.models.memory import get_free_bytes
from tlloc.models.numerics import check_finite

_MAX_ROW_COUNT = 256
_PROMPT_BATCH_SCALE = 8  # times the default budget, since every batch reads the weights again for each new token
_GPU_STOP_CHECK_INTERVAL = 16  # tokens between device synchronizations


@dataclass(frozen=True)
class GenerationRequest:
    """One text to generate.

    Attributes:
        edit: An edit to this text alone, in addition to the runner's persistent edits.
        uniforms: To sample, a random number between 0 and 1 for each new token. They make the text independent of the
            batch that it is in. Without them, decoding is greedy.
    """

    prompt: Tokens
    edit: PersistentEdit | None = None
    uniforms: Float[np.ndarray, "token"] | None = None


def generate_tokens(
    runner: Runner,
    requests: Sequence[GenerationRequest],
    token_count: int,
    stop_tokens: Collection[int],
    progress: tqdm,
    *,
    temperature: float = 1.0,
    top_p: float = 1.0,
) -> list[Tokens]:
    """Return up to `token_count` new tokens for each request, without the first of `stop_tokens` and what follows."""
    adapter = runner.adapter
    max_length = max(len(request.prompt) for request in requests) + token_count
    row_bytes = max(estimate_trace_bytes(adapter, max_length, ()), 1)
    chunk_size = int(np.clip(get_free_bytes(adapter.device) // (4 * row_bytes), 1, _MAX_ROW_COUNT))
    generator = _Generator(runner, requests, token_count, list(stop_tokens), temperature, top_p, progress)
    outputs: dict[int, Tokens] = {}
    for chunk in np.array_split(np.arange(len(requests)), -(-len(requests) // chunk_size)):
        batches = runner.map_batches(
            partial(generator.run_batch, chunk),
            [generator.tag_edited_tokens(requests[index]) for index in chunk.tolist()],
            None,
            batch_scale=_PROMPT_BATCH_SCALE if adapter.allows_fast_paths else 1,
            new_token_count=token_count - 1,
            equal_lengths=not (adapter.allows_packing and runner.can_truncate(max_length)),
        )
        for batch, rows in batches:
            for index, row in zip(chunk[batch.members].tolist(), rows, strict=True):
                outputs[index] = tuple(row[: next((i for i, token in enumerate(row) if token in stop_tokens), None)])
    return [outputs[index] for index in range(len(requests))]


class _Generator:
    def __init__(
        self,
        runner: Runner,
        requests: Sequence[GenerationRequest],
        token_count: int,
        stop_tokens: list[int],
        temperature: float,
        top_p: float,
        progress: tqdm,
    ) -> None:
        self._runner = runner
        self._requests = requests
        self._token_count = token_count
        self._stop_tokens = runner.adapter.to_tensor(np.array(stop_tokens, dtype=np.int64))
        self._temperature = temperature
        self._top_p = top_p
        self._progress = progress
        self._edits = list(dict.fromkeys(request.edit for request in requests if request.edit))
        self._vocabulary_size = runner.adapter.model.cfg.d_vocab

    def tag_edited_tokens(self, request: GenerationRequest) -> Tokens:
        """Encode the edit's tag in each edited token, so that only identically edited prefixes are shared."""
        tags = self._compute_tags(request, len(request.prompt))
        return tuple((np.array(request.prompt) + self._vocabulary_size * tags).tolist())

    def run_batch(self, chunk: Int[np.ndarray, "request"], tagged: Batch) -> list[list[int]]:
        """Generate for the members of a batch of tagged prompts. Each member gets a separate row."""
        runner = self._runner
        adapter = self._runner.adapter
        requests = [self._requests[index] for index in chunk[tagged.members]]
        tags, tokens = np.divmod(tagged.tokens, self._vocabulary_size)
        batch = replace(tagged, tokens=tokens)
        lengths = batch.lengths[batch.distinct]
        if not batch.packed:  # repeated prompts share a row, and may continue differently
            assert batch.persistent_mask is not None
            tags = tags[batch.distinct]
            batch = make_full_batch(
                tokens[batch.distinct], batch.positions[batch.distinct], batch.persistent_mask[batch.distinct]
            )
        decoder = (
            BufferedDecoder(runner, batch, self._token_count, self._build_placements)
            if batch.packed
            else PlainDecoder(runner, batch, self._build_placements)
        )

        positions = lengths[:, None] + np.arange(self._token_count)
        new_tags = np.array(
            [self._compute_tags(r, len(r.prompt) + self._token_count)[len(r.prompt) :] for r in requests]
        )
        new_mask = np.zeros((*positions.shape, len(runner.persistent_edits)), dtype=bool)
        for index, persistent in enumerate(runner.persistent_edits):
            for row, length in enumerate(lengths.tolist()):
                is_edited = persistent.select_tokens(length, length + self._token_count, is_generating=True)
                new_mask[row, :, index] = is_edited[length:]
        uniforms = None
        if requests[0].uniforms is not None:
            uniforms = adapter.to_tensor(np.array([request.uniforms for request in requests]).T.copy(), torch.float32)

        logits = decoder.run_prompts(tags)
        new_tokens, maxima = [], []
        for step in range(self._token_count):
            maxima.append(logits.amax())
            new_tokens.append(logits.argmax(dim=1) if uniforms is None else self._sample(logits, uniforms[step]))
            self._progress.update(len(requests))
            if step == self._token_count - 1 or self._have_all_stopped(new_tokens):
                break
            column = slice(step, step + 1)
            step_batch = make_full_batch(0 * positions[:, column], positions[:, column], new_mask[:, column])
            logits = decoder.run_step(step_batch, new_tokens[-1][:, None], new_tags[:, column])
        check_finite(adapter, torch.stack(maxima), "logits")
        return torch.stack(new_tokens, dim=1).tolist()

    def _compute_tags(self, request: GenerationRequest, length: int) -> Int[np.ndarray, "position"]:
        if request.edit is None:
            return np.zeros(length, dtype=np.int64)
        is_edited = request.edit.select_tokens(len(request.prompt), length, is_generating=True)
        return is_edited * (1 + self._edits.index(request.edit))

    def _build_placements(self, tags: Int[np.ndarray, "row column"]) -> list[Placement]:
        slots = {tag: self._runner.adapter.to_tensor(np.flatnonzero(tags == tag)) for tag in np.unique(tags[tags > 0])}
        return [Placement(self._edits[tag - 1].edit, tag_slots, tag_slots) for tag, tag_slots in slots.items()]

    def _sample(self, logits: Logits, uniforms: Float[Tensor, "row"]) -> Int[Tensor, "row"]:
        """Invert the cumulative distribution of the smallest set of tokens that has probability `top_p`."""
        probabilities = (logits.float() / self._temperature).softmax(dim=1)
        order = None
        if self._top_p < 1:
            probabilities, order = probabilities.sort(dim=1, descending=True)
            probabilities *= probabilities.cumsum(dim=1) - probabilities < self._top_p
        cumulative = probabilities.cumsum(dim=1)
        indices = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
        return (indices if order is None else order.gather(1, indices))[:, 0]

    def _have_all_stopped(self, new_tokens: list[Tensor]) -> bool:
        if not new_tokens[0].is_cpu and len(new_tokens) % _GPU_STOP_CHECK_INTERVAL:
            return False
        return bool(torch.isin(torch.stack(new_tokens), self._stop_tokens).any(dim=0).all())
