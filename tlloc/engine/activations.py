"""Reads activations from forward passes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from tlloc.core.progress import make_progress_bar
from tlloc.core.sequences import Tokens, concatenate_ranges
from tlloc.engine.bases import Basis, make_grid_bases
from tlloc.engine.execution import execute_batch
from tlloc.engine.packing import Batch
from tlloc.engine.runner import Runner
from tlloc.engine.spans import Span
from tlloc.models.model_adapter import HookLocation, ModelAdapter
from tlloc.models.numerics import check_finite, make_accumulator, promote_to_float32
from tlloc.units.grid import Grid
from tlloc.units.unit import Unit

# Each token's table row, concatenated over sequences, and one table of activations per hook location.
Features = tuple[Int[np.ndarray, "step"], dict[HookLocation, Float[Tensor, "row feature"]]]
Bounds = Int[np.ndarray, "member 3"]  # each member's distinct sequence, start and stop


@dataclass(frozen=True)
class PooledActivations:
    """Pooled activations from one batch: `values[rows[i]]` belongs to span `members[i]`."""

    values: Float[Tensor, "distinct layer unit"]
    rows: Int[np.ndarray, "member"]
    members: Int[np.ndarray, "member"]
    head_vectors: Float[Tensor, "distinct layer head d"] | None


def read_units(
    runner: Runner, spans: Sequence[Span], grid: Grid, progress: tqdm, *, head_vectors: bool = False
) -> Iterator[PooledActivations]:
    """Yield, per batch, every unit's mean activation over each span. A head's activation is its vector's norm.

    This does not synchronize with the device, so the caller must call `check_finite`.
    """
    adapter = runner.adapter
    bases = make_grid_bases(runner.adapter, grid)
    # If layer sizes differ, the cells without a unit are never written.
    allocate = partial(
        torch.zeros if grid.model.layer_sizes else torch.empty,
        dtype=promote_to_float32(adapter.dtype),
        device=adapter.device,
    )

    def read_batch(batch: Batch, bounds: Bounds) -> PooledActivations:
        distinct, rows = np.unique(bounds, axis=0, return_inverse=True)
        slots, weights = _build_pooling(adapter, batch, distinct)
        values = allocate((len(distinct), *grid.shape))
        vectors = allocate((len(distinct), *get_head_vectors_shape(adapter, grid))) if head_vectors else None

        def pool(by_slot: Tensor) -> Tensor:
            return by_slot.to(values.device) if weights is None else weights @ by_slot.to(values.device)

        def store_pooled(site: str, layer: int, activations: Float[Tensor, "slot feature"]) -> None:
            basis = bases[site, layer]
            row, columns = grid.get_cells(site, layer)
            unit_values = basis.read(activations, slots).to(values.dtype)
            values[:, row, columns] = pool(basis.compute_magnitudes(unit_values))
            if site == "head" and vectors is not None:
                by_head = pool(unit_values).unflatten(1, (-1, adapter.get_unit_width(site, layer)))
                vectors[:, row, : by_head.shape[1], : by_head.shape[2]] = by_head

        execute_batch(
            runner,
            batch,
            reads=[(basis.location, partial(store_pooled, *key)) for key, basis in bases.items()],
            needed_slots=slots,
        )
        return PooledActivations(values, rows.reshape(-1), batch.members, vectors)

    return (pooled_batch for _, pooled_batch in _map_span_batches(runner, read_batch, spans, progress))


def get_head_vectors_shape(adapter: ModelAdapter, grid: Grid) -> tuple[int, int, int]:
    layer = grid.only_layer
    return len(grid.layers), adapter.info.get_site_width("head", layer), adapter.get_unit_width("head", layer)


def compute_mean_values(runner: Runner, spans: Sequence[Span], bases: Sequence[Basis]) -> list[Float[Tensor, "value"]]:
    """Return the mean values of each of `bases`, over every token of `spans`."""
    adapter = runner.adapter

    def sum_batch(batch: Batch, bounds: Bounds) -> dict[Basis, Tensor]:
        # A shared token counts once for each sentence that contains it.
        slots, use_counts = map(adapter.to_tensor, np.unique(batch.get_slots(*bounds.T), return_counts=True))
        sums: dict[Basis, Tensor] = {}

        def accumulate(basis: Basis, activations: Float[Tensor, "slot feature"]) -> None:
            values = basis.read(activations, slots).to(promote_to_float32(activations.dtype))
            sums[basis] = use_counts.to(values) @ values

        execute_batch(
            runner, batch, reads=[(basis.location, partial(accumulate, basis)) for basis in bases], needed_slots=slots
        )
        return sums

    totals = dict.fromkeys(bases, make_accumulator(adapter, 1))
    with make_progress_bar("Averaging", len(spans)) as progress:
        for _, sums in _map_span_batches(runner, sum_batch, spans, progress):
            totals = {basis: total + sums[basis].to(total.device) for basis, total in totals.items()}
    check_finite(adapter, torch.cat(list(totals.values())))
    n_tokens = sum(span.stop - span.start for span in spans)
    return [(total / n_tokens).to(adapter.dtype) for total in totals.values()]


def read_token_features(
    runner: Runner,
    sequences: Sequence[Tokens],
    targets: Iterable[HookLocation | Basis],
    prompt_lengths: Int[np.ndarray, "sequence"] | None = None,
) -> Features:
    """Read each of `targets` at every token: all activations for a location, or the values for a basis."""
    bases = {target.location if isinstance(target, Basis) else target: target for target in targets}

    def read_batch(batch: Batch, bounds: Bounds) -> Features:
        batch_tables: dict[HookLocation, Tensor] = {}

        def store_table(location: HookLocation, activations: Float[Tensor, "slot feature"]) -> None:
            basis = bases[location]
            all_slots = torch.arange(len(activations), device=activations.device)
            batch_tables[location] = (
                basis.read(activations, all_slots) if isinstance(basis, Basis) else activations.clone()
            )

        execute_batch(runner, batch, reads=[(location, partial(store_table, location)) for location in bases])
        return batch.get_slots(*bounds.T), batch_tables

    lengths = np.array(list(map(len, sequences)))
    rows = np.empty(lengths.sum(), int)
    offsets = np.cumsum(lengths) - lengths
    chunks = []
    n_rows = 0
    with make_progress_bar("Reading", len(sequences)) as progress:
        spans = [Span(sequence, 0, len(sequence)) for sequence in sequences]
        for batch, (slots, batch_tables) in _map_span_batches(runner, read_batch, spans, progress, prompt_lengths):
            rows[concatenate_ranges(offsets[batch.members], lengths[batch.members])] = n_rows + slots
            chunks.append(batch_tables)
            n_rows += batch.tokens.size
    tables = {location: torch.cat([chunk.pop(location) for chunk in chunks]) for location in bases}
    check_finite(
        runner.adapter, torch.cat([torch.stack(table.aminmax()).to(runner.adapter.device) for table in tables.values()])
    )
    return rows, tables


def _map_span_batches[T](
    runner: Runner,
    process: Callable[[Batch, Bounds], T],
    spans: Sequence[Span],
    progress: tqdm,
    prompt_lengths: Int[np.ndarray, "span"] | None = None,
) -> Iterator[tuple[Batch, T]]:
    bounds = np.array([(span.start, span.stop) for span in spans])
    inputs = [span.tokens[: span.stop] if runner.can_truncate(len(span.tokens)) else span.tokens for span in spans]
    if prompt_lengths is None:
        prompt_lengths = np.array([len(span.tokens) for span in spans])

    def read_batch(batch: Batch) -> T:
        return process(batch, np.column_stack([batch.distinct, bounds[batch.members]]))

    return runner.map_batches(read_batch, inputs, progress, prompt_lengths=prompt_lengths)


def _build_pooling(
    adapter: ModelAdapter, batch: Batch, bounds: Bounds
) -> tuple[Int[Tensor, "slot"], Float[Tensor, "span slot"] | None]:
    """Return the slots to read, and the matrix that averages them per span (None if all spans are one token)."""
    steps = batch.get_slots(*bounds.T)
    counts = bounds[:, 2] - bounds[:, 1]
    if (counts == 1).all():
        return adapter.to_tensor(steps), None
    slots, columns = np.unique(steps, return_inverse=True)
    weights = np.zeros((len(bounds), len(slots)))
    weights[np.repeat(np.arange(len(bounds)), counts), columns] = np.repeat(1 / counts, counts)
    return adapter.to_tensor(slots), adapter.to_tensor(weights, promote_to_float32(adapter.dtype))


def read_attention_patterns(
    runner: Runner, head: Unit, sequences: Sequence[Tokens]
) -> list[Float[np.ndarray, "query key"]]:
    """Read a head's attention patterns. The batches are not packed, so a pattern has its usual shape."""

    def read_batch(batch: Batch) -> Float[Tensor, "row query key"]:
        outputs: list[Tensor] = []
        execute_batch(runner, batch, reads=[(("pattern", head.layer), outputs.append)])
        row_count, length = batch.tokens.shape
        by_head = rearrange(outputs[0], "(row head) (query key) -> head row query key", row=row_count, key=length)
        return by_head[head.index].to(torch.float32, copy=True)

    patterns: dict[int, np.ndarray] = {}
    for batch, by_row in list(runner.map_batches(read_batch, sequences, None, equal_lengths=True)):
        patterns |= zip(batch.members.tolist(), by_row.cpu().numpy()[batch.distinct], strict=True)
    return [patterns[index] for index in range(len(sequences))]
