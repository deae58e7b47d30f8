"""Caches one clean pass, so that an edit recomputes only what it can change.

An edit affects no block before its first layer, and no position before its first position. A trace therefore stores
each block's output, from which an edited pass resumes, and its keys and values, which replace the positions that the
edited pass omits.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from tlloc.engine.activations import Features
from tlloc.engine.attention import BySlot, KVCacheCallback
from tlloc.engine.edited_batches import EditedBatch, make_uniform_edited_batch, map_edited_batches
from tlloc.engine.edits import UNTOUCHED, Edit, make_scaling_edit
from tlloc.engine.execution import execute_batch
from tlloc.engine.packing import Batch
from tlloc.engine.readout import SpanReadout
from tlloc.engine.runner import Runner
from tlloc.engine.spans import ScoredSpans
from tlloc.models.model_adapter import HookLocation, ModelAdapter
from tlloc.models.numerics import check_finite

PredictionScores = Float[np.ndarray, "clean_then_edits prediction"]
# Scores that are still on the device, with the edit (-1 for none) and the prediction that each belongs to.
_PendingScores = tuple[Int[np.ndarray, "computed"], Int[np.ndarray, "computed"], Float[Tensor, "computed"]]


class Trace:
    """The stored clean pass over some spans: over all of them after `record`, or over one batch in `stream_scores`.

    Args:
        locations: The activations to store. An edit resumes from the last clean "resid" among them.
        keep_keys: Whether to keep keys and values too.
    """

    def __init__(
        self, runner: Runner, scored: ScoredSpans, locations: Collection[HookLocation] = (), keep_keys: bool = False
    ) -> None:
        self.scored, self._keep_keys = scored, keep_keys
        self._locations = set(locations) if runner.adapter.allows_fast_paths else set()
        self._rows = np.zeros_like(scored.tokens)  # each step's row in the stored tables
        self._tables: dict[HookLocation, Tensor] = {}
        self._clean_scores = np.zeros(scored.prediction_count * (1 + scored.reports_greedy))

    def record(self, runner: Runner, progress: tqdm) -> Trace:
        chunks = defaultdict(list)
        pending = []
        n_rows = 0
        # Packed batches come first, so their keys are in these rows too.
        run_batch = partial(self._run_clean, runner, computes_all_slots=True)
        batches = runner.map_batches(run_batch, self.scored.inputs, progress, prompt_lengths=self.scored.prompt_lengths)
        for batch, (scores, tables) in batches:
            self._record_rows(batch, n_rows)
            n_rows += batch.tokens.size
            pending.append(scores)
            for name in list(tables):
                chunks[name].append(tables.pop(name))
        self._tables = {name: torch.cat(chunks.pop(name)) for name in list(chunks)}
        (self._clean_scores,) = self._fetch_scores(runner, pending, 0)
        return self

    def rescore(self, runner: Runner) -> None:
        """Compute the clean scores again from the last block's output, for a metric whose closure may have changed."""
        identity = self._make_prediction_identity(runner)
        self._clean_scores = self.score_edits(runner, [identity], tqdm(disable=True))[1]

    def map_predictions[T](
        self,
        runner: Runner,
        process: Callable[[EditedBatch, KVCacheCallback | None], T],
        spans: Int[np.ndarray, "span"],
        progress: tqdm,
    ) -> Iterator[T]:
        """Call `process` on batches of `spans`, in which stored keys replace the tokens before the first prediction."""

        def process_batch(edited: EditedBatch) -> T:
            return process(edited, self._locate_inputs(runner, edited)[1])

        edits = [self._make_prediction_identity(runner)]
        return map_edited_batches(
            runner, process_batch, self.scored, edits, progress, cached=self._keep_keys, spans=spans
        )

    def _make_prediction_identity(self, runner: Runner) -> Edit:
        """Make an edit that changes nothing, and marks each span's tokens from its first prediction on."""
        rows = np.where(self.scored.positions >= self.scored.start[self.scored.span_indices], 0, UNTOUCHED)
        return make_scaling_edit(runner.adapter, ("resid", runner.adapter.info.n_layers - 1), 1.0, rows)

    def score_edits(self, runner: Runner, edits: Sequence[Edit], progress: tqdm) -> PredictionScores:
        return self._fetch_scores(runner, list(self._run_edited(runner, edits, progress)), len(edits))

    def score_edits_with_grad(
        self, runner: Runner, edits: Sequence[Edit], spans: Int[np.ndarray, "span"]
    ) -> tuple[PredictionScores, _PendingScores]:
        """Score a few spans as `score_edits` does, and also return the computed scores with their autograd graph."""
        pending = list(self._run_edited(runner, edits, tqdm(disable=True), spans=spans, gradients=True))
        edit_indices, predictions, scores = zip(*pending, strict=True)
        joined = np.concatenate(edit_indices), np.concatenate(predictions), torch.cat(scores)
        return self._fetch_scores(runner, [joined], len(edits)), joined

    def stream_scores(self, runner: Runner, edits: Sequence[Edit], progress: tqdm) -> PredictionScores:
        def process_batch(batch: Batch) -> list[_PendingScores]:
            try:
                clean, self._tables = self._run_clean(runner, batch, computes_all_slots=False)
                if edits:
                    self._record_rows(batch, 0)
                progress.update(len(batch.members))
                return [clean, *self._run_edited(runner, edits, progress, batch)]
            finally:
                self._tables, self.scored.intact = {}, {}

        batches = runner.map_batches(process_batch, self.scored.inputs, None, prompt_lengths=self.scored.prompt_lengths)
        return self._fetch_scores(runner, [scores for _, pending in batches for scores in pending], len(edits))

    def get_features(self, locations: Sequence[HookLocation]) -> Features | None:
        """Return each step's row and a table for each of `locations`, or None unless `record` stored them all."""
        return (
            (self._rows, {location: self._tables[location] for location in locations})
            if self._locations.issuperset(locations)
            else None
        )

    def _record_rows(self, batch: Batch, first_row: int) -> None:
        steps, slots = self.scored.get_input_steps(batch, batch.members)
        self._rows[steps] = first_row + slots

    def _run_clean(
        self, runner: Runner, batch: Batch, *, computes_all_slots: bool
    ) -> tuple[_PendingScores, dict[HookLocation, Tensor]]:
        """Run the clean pass. A streamed trace is only resumed from, which needs no other slots of the last block."""
        readout = SpanReadout(runner.adapter, self.scored, batch, batch.members, is_clean=True)
        tables = dict[HookLocation, Tensor]()

        def store_keys(layer: int, keys: BySlot, values: BySlot) -> None:
            tables["keys", layer], tables["values", layer] = keys, values

        reads: Any = [(location, partial(tables.__setitem__, location)) for location in self._locations]
        needed = None if computes_all_slots else readout.slots
        kv_cache_callback = store_keys if self._keep_keys else None
        scores = execute_batch(
            runner, batch, reads=reads, readout=readout, needed_slots=needed, kv_cache_callback=kv_cache_callback
        )
        return self._label_outputs(np.full_like(readout.members, -1), readout, scores), tables

    def _run_edited(
        self,
        runner: Runner,
        edits: Sequence[Edit],
        progress: tqdm,
        clean_batch: Batch | None = None,
        spans: Int[np.ndarray, "span"] | None = None,
        gradients: bool = False,
    ) -> Iterator[_PendingScores]:
        """Edits that resume at the same block share batches, unless they can reuse the layout of `clean`."""
        groups = defaultdict(list)
        layers = [layer for site, layer in self._locations if site == "resid"]
        for edit_index, edit in enumerate(edits):
            resume_layer = max((layer for layer in layers if layer <= _get_resume_layer(runner, edit)), default=-1)
            if clean_batch and edit.rows is None and runner.is_large_batch(clean_batch):
                yield self._run_resumed(
                    runner,
                    resume_layer,
                    [edit_index],
                    gradients,
                    make_uniform_edited_batch(runner.adapter, clean_batch, edit),
                )
                progress.update(len(clean_batch.members))
            else:
                groups[resume_layer, None if edit.shares_batches else edit_index].append(edit_index)
        for (resume_layer, _), edit_indices in groups.items():
            process_batch = partial(self._run_resumed, runner, resume_layer, edit_indices, gradients)
            group = [edits[edit_index] for edit_index in edit_indices]
            spans = clean_batch.members if clean_batch else spans
            yield from map_edited_batches(
                runner, process_batch, self.scored, group, progress, cached=self._keep_keys, spans=spans
            )

    def _run_resumed(
        self, runner: Runner, resume_layer: int, edit_indices: list[int], gradients: bool, edited: EditedBatch
    ) -> _PendingScores:
        batch = edited.batch
        readout = SpanReadout(runner.adapter, self.scored, edited.batch, edited.spans)
        computed_rows, kv_cache_callback = self._locate_inputs(runner, edited)
        resume = (
            (resume_layer, self._gather_rows("resid", resume_layer, computed_rows).unflatten(0, batch.tokens.shape))
            if resume_layer >= 0
            else None
        )
        scores = execute_batch(
            runner,
            batch,
            placements=edited.placements,
            readout=readout,
            resume=resume,
            kv_cache_callback=kv_cache_callback,
            gradients=gradients,
        )
        return self._label_outputs(np.array(edit_indices)[edited.edits[readout.members]], readout, scores)

    def _locate_inputs(self, runner: Runner, edited: EditedBatch) -> tuple[Int[Tensor, "slot"], KVCacheCallback | None]:
        """Return the stored row of each computed slot, and a callback that supplies the keys of any cached ones."""
        batch = edited.batch
        steps, slots = self.scored.get_input_steps(batch, edited.spans)
        source_rows = np.zeros_like(batch.ranks)
        source_rows[slots] = self._rows[steps]
        computed_rows, cached_rows = runner.adapter.to_tensor(source_rows).tensor_split([batch.tokens.size])

        def get_cached_keys(layer: int, keys: BySlot, values: BySlot) -> tuple[BySlot, BySlot]:
            return self._gather_rows("keys", layer, cached_rows), self._gather_rows("values", layer, cached_rows)

        return computed_rows, get_cached_keys if len(cached_rows) else None

    def _label_outputs(
        self, edits: Int[np.ndarray, "computed"], readout: SpanReadout, scores: Tensor
    ) -> _PendingScores:
        if readout.is_greedy is None:
            return edits, readout.predictions, scores
        outputs = np.concatenate([readout.predictions, self.scored.prediction_count + readout.predictions])
        return np.tile(edits, 2), outputs, torch.cat([scores, readout.is_greedy.to(scores)])

    def _gather_rows(self, name: str, layer: int, rows: Int[Tensor, "row"]) -> Tensor:
        table = self._tables[name, layer]
        return table[rows.to(table.device)]

    def _fetch_scores(self, runner: Runner, pending: list[_PendingScores], n_edits: int) -> PredictionScores:
        """Copy the scores to the host. This is the only point at which the host waits for the device."""
        clean_scores = self._clean_scores.copy()
        if not pending:
            return np.tile(clean_scores, (1 + n_edits, 1))
        edits, predictions, chunks = zip(*pending, strict=True)
        edit_indices = np.concatenate(edits)
        output_indices = np.concatenate(predictions)
        values = torch.cat(chunks).detach().cpu()
        check_finite(runner.adapter, values, "activations or log-probabilities", metric=bool(self.scored.next_token))
        clean_scores[output_indices[edit_indices < 0]] = values.numpy()[edit_indices < 0]
        scores = np.tile(clean_scores, (1 + n_edits, 1))
        scores[1 + edit_indices, output_indices] = values.numpy()
        return scores


def stream_scores(runner: Runner, scored: ScoredSpans, edits: Sequence[Edit], progress: tqdm) -> PredictionScores:
    """Return the scores of the clean pass and of each of `edits`, storing the trace of one batch at a time."""
    locations = {("resid", layer) for edit in edits if (layer := _get_resume_layer(runner, edit)) >= 0}
    return Trace(runner, scored, locations, any(edit.rows is not None for edit in edits)).stream_scores(
        runner, edits, progress
    )


def _get_resume_layer(runner: Runner, edit: Edit) -> int:
    return min(edit.last_clean_layer, runner.adapter.last_resumable_layer)


def estimate_trace_bytes(adapter: ModelAdapter, n_tokens: int, locations: Collection[HookLocation]) -> int:
    """Estimate the memory that a trace of `n_tokens` tokens takes, with keys and values."""
    cfg = adapter.model.cfg
    kv_width = 2 * cfg.n_layers * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head * adapter.allows_packing
    feature_width = sum(adapter.get_feature_count(site) for site, _ in locations) * adapter.allows_fast_paths
    return int((kv_width + feature_width) * adapter.dtype.itemsize * n_tokens)
