"""Converts the output of a pass to the scores of spans."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional as F

from tlloc.core.sequences import concatenate_ranges
from tlloc.engine.packing import Batch
from tlloc.engine.runner import StopForward
from tlloc.engine.spans import NextToken, ScoredSpans
from tlloc.models.model_adapter import ModelAdapter
from tlloc.models.model_patcher import ModelPatcher
from tlloc.models.numerics import promote_to_float32

# Vocabulary entries per tile, so that a batch's full logits are never materialized.
CPU_TILE = 2048
GPU_TILE = 8192


class Readout:
    """The logits at some `slots` of a batch."""

    def __init__(self, adapter: ModelAdapter, slots: Int[Tensor, "slot"]) -> None:
        self._adapter = adapter
        self.slots = slots
        self._hidden: Float[Tensor, "slot d_model"] | None = None

    def install(self, patcher: ModelPatcher) -> None:
        """Stop the model before its unembedding, which is then computed only at `slots`."""

        def intercept(normalized: Float[Tensor, "row column d_model"]) -> None:
            self._hidden = normalized.flatten(0, 1)[self.slots.to(normalized.device)]
            raise StopForward

        if self._adapter.allows_fast_paths:
            patcher.override_attribute(self._adapter.model.unembed, "forward", intercept)

    def compute_scores(self, logits: Float[Tensor, "row column vocab"] | None) -> Float[Tensor, "slot vocab"]:
        """Return the output of the pass, given the model's own `logits` if it ran to its end."""
        return torch.cat(list(self._iter_tiles(logits, None)), dim=1)

    def _iter_tiles(
        self, logits: Float[Tensor, "row column vocab"] | None, vocabulary: Int[np.ndarray, "token"] | None
    ) -> Iterator[Float[Tensor, "slot tile"]]:
        """Yield the logits at `slots` in tiles of the vocabulary. Each tile is a new tensor of at least float32."""
        adapter = self._adapter
        tile_size = CPU_TILE if self._adapter.device.type == "cpu" else GPU_TILE
        ids = None if vocabulary is None else adapter.to_tensor(vocabulary)

        def split_tiles(by_token: Tensor) -> tuple[Tensor, ...]:
            return (by_token if ids is None else by_token[ids.to(by_token.device)]).split(tile_size)

        if logits is not None:
            for tile in split_tiles(logits.flatten(0, 1).T):
                yield tile.T[self.slots.to(tile.device)].to(adapter.device, promote_to_float32(tile.dtype))
            return
        assert self._hidden is not None
        weight, bias, cap = adapter.get_unembedding()
        hidden = self._hidden.to(weight.device, promote_to_float32(weight.dtype))
        weight_tiles = split_tiles(weight.detach())
        scale = adapter.logit_scale
        for weight_tile, bias_tile in zip(
            weight_tiles, [None] * len(weight_tiles) if bias is None else split_tiles(bias.detach()), strict=True
        ):
            # In half precision, a logit of 100 would be rounded to the nearest half.
            tile = F.linear(
                hidden, weight_tile.to(hidden.dtype), None if bias_tile is None else bias_tile.to(hidden.dtype)
            )
            tile = tile if scale == 1 else scale * tile
            yield (cap * torch.tanh(tile / cap) if cap else tile).to(adapter.device)


class SpanReadout(Readout):
    """The predictions of one batch, excluding those at its cached tokens.

    Args:
        spans: The index in `scored` of each member of `batch`.
        is_clean: Whether this is the pass that edited ones are compared with.

    Attributes:
        members: The member that makes each prediction.
        predictions: Each prediction's index in `scored`.
        slots: The slots of the predictions. Members share slots, so there may be fewer.
        is_greedy: After a pass that `reports_greedy`, whether each prediction's target is the likeliest token.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        scored: ScoredSpans,
        batch: Batch,
        spans: Int[np.ndarray, "member"],
        is_clean: bool = False,
    ) -> None:
        self._scored = scored
        self._is_clean = is_clean
        start, counts = scored.start[spans], scored.counts[spans]
        all_slots = batch.get_slots(batch.distinct, start, start + counts)
        is_computed = all_slots < batch.tokens.size
        self.members = np.repeat(np.arange(len(spans)), counts)[is_computed]
        self.predictions = concatenate_ranges(scored.first_predictions[spans], counts)[is_computed]
        self._spans = spans[self.members]
        self._targets = scored.targets[concatenate_ranges(scored.offsets[spans] + start, counts)[is_computed]]
        slots, self._rows = map(adapter.to_tensor, np.unique(all_slots[is_computed], return_inverse=True))
        self.is_greedy: Bool[Tensor, "computed"] | None = None
        super().__init__(adapter, slots)

    def compute_scores(self, logits: Float[Tensor, "row column vocab"] | None) -> Float[Tensor, "computed"]:
        if metric := self._scored.next_token:
            return self._score_next_token(metric, torch.cat(list(self._iter_tiles(logits, metric.vocabulary)), dim=1))
        relative = self._scored.relative
        vocabulary, target_columns = (
            np.unique(self._targets, return_inverse=True) if relative else (None, self._targets)
        )
        targets = self._adapter.to_tensor(target_columns)
        normalizers = []
        offset = 0
        target_logits = torch.zeros((), device=targets.device)
        maxima = []
        for tile in self._iter_tiles(logits, vocabulary):
            if self._scored.reports_greedy:
                maxima.append(tile.detach().amax(dim=1))
            column = (targets - offset).clamp(0, tile.shape[1] - 1)
            target_logits = torch.where(targets >= offset, tile[self._rows, column], target_logits)
            normalizers += [] if relative else [_logsumexp_in_place(tile)]
            offset += tile.shape[1]
        if maxima:
            self.is_greedy = target_logits >= torch.stack(maxima).amax(dim=0)[self._rows]
        return target_logits if relative else target_logits - torch.stack(normalizers).logsumexp(dim=0)[self._rows]

    def _score_next_token(self, metric: NextToken, logits: Float[Tensor, "slot vocab"]) -> Float[Tensor, "computed"]:
        values = (logits.log_softmax(dim=1) if metric.vocabulary is None else logits)[self._rows]
        if not metric.compares:
            return metric.function(values, self._spans)
        if self._is_clean:
            self._scored.intact.update(zip(self._spans.tolist(), values, strict=True))
        return metric.function(values, self._spans, torch.stack([self._scored.intact[s] for s in self._spans.tolist()]))


def _logsumexp_in_place(logits: Float[Tensor, "slot tile"]) -> Float[Tensor, "slot"]:
    """Compute logsumexp without the copy that torch makes, which on a CPU can cost as much as the product."""
    maxima = logits.detach().amax(dim=1).nan_to_num(neginf=0)
    return logits.sub_(maxima[:, None]).exp_().sum(dim=1).log() + maxima
