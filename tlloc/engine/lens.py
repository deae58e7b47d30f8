"""The likeliest tokens when each block's output goes straight to the model's own output head."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from tlloc.core.sequences import Tokens
from tlloc.engine.execution import execute_batch
from tlloc.engine.packing import Batch
from tlloc.engine.readout import Readout
from tlloc.engine.runner import Runner
from tlloc.models.model_adapter import ModelAdapter
from tlloc.models.numerics import check_finite


def read_top_tokens(
    runner: Runner,
    sequences: Sequence[Tokens],
    positions: Int[np.ndarray, "text"],
    prompt_lengths: Int[np.ndarray, "text"],
    top_k: int,
    progress: tqdm,
) -> tuple[Int[np.ndarray, "text layer rank"], Float[np.ndarray, "text layer rank"]]:
    """Return the ids and the probabilities of each layer's `top_k` predictions at one position of each sequence."""
    adapter = runner.adapter
    last_layer = adapter.info.n_layers - 1
    can_resume = adapter.allows_fast_paths and adapter.last_resumable_layer == last_layer

    def decode_batch(batch: Batch) -> tuple[Tensor, Tensor]:
        starts = positions[batch.members]
        slots, rows = map(
            adapter.to_tensor, np.unique(batch.get_slots(batch.distinct, starts, starts + 1), return_inverse=True)
        )
        streams: dict[int, Float[Tensor, "slot d_model"]] = {}

        def record_stream(layer: int, stream: Tensor) -> None:
            streams[layer] = stream if layer == last_layer else stream[slots.to(stream.device)]

        def insert_stream(layer: int, stream: Tensor) -> Tensor:
            return stream.index_copy(0, slots.to(stream.device), streams[layer].to(stream))

        readouts = [_TopTokenReadout(adapter, slots, top_k) for _ in range(last_layer + 1)]
        reads = [(("resid", layer), partial(record_stream, layer)) for layer in range(last_layer + 1)]
        final_probabilities = execute_batch(runner, batch, reads=reads, readout=readouts[-1], needed_slots=slots)
        resume = (last_layer, streams[last_layer].unflatten(0, batch.tokens.shape)) if can_resume else None
        probabilities = [
            execute_batch(
                runner,
                batch,
                reads=[(("resid", last_layer), partial(insert_stream, layer))],
                readout=readouts[layer],
                resume=resume,
            )
            for layer in range(last_layer)
        ]
        ids = torch.stack([readout.ids for readout in readouts], dim=1)
        return ids[rows], torch.stack([*probabilities, final_probabilities], dim=1)[rows]

    batches = runner.map_batches(decode_batch, sequences, progress, prompt_lengths=prompt_lengths)
    members, ids, probabilities = zip(*((batch.members, *outputs) for batch, outputs in batches), strict=True)
    order = np.concatenate(members).argsort()
    check_finite(adapter, host_probabilities := torch.cat(probabilities).cpu())
    return torch.cat(ids).cpu().numpy()[order], host_probabilities.numpy()[order]


class _TopTokenReadout(Readout):
    """Outputs the highest probabilities at each slot, and keeps their tokens in `ids`."""

    ids: Int[Tensor, "slot rank"]

    def __init__(self, adapter: ModelAdapter, slots: Int[Tensor, "slot"], top_k: int) -> None:
        super().__init__(adapter, slots)
        self._top_k = top_k

    def compute_scores(self, logits: Float[Tensor, "row column vocab"] | None) -> Float[Tensor, "slot rank"]:
        candidate_logits, candidate_ids, normalizers = [], [], []
        offset = 0
        for tile in self._iter_tiles(logits, None):
            top = tile.topk(min(self._top_k, tile.shape[1]), dim=1)
            candidate_logits.append(top.values)
            candidate_ids.append(offset + top.indices)
            normalizers.append(tile.logsumexp(dim=1, keepdim=True))
            offset += tile.shape[1]
        top = torch.cat(candidate_logits, dim=1).topk(min(self._top_k, offset), dim=1)
        self.ids = torch.cat(candidate_ids, dim=1).gather(1, top.indices)
        return (top.values - torch.stack(normalizers).logsumexp(dim=0)).exp()
