"""Tests a circuit on held-out prompts."""

from dataclasses import replace

import numpy as np

from tlloc.cached_run import CachedRun
from tlloc.circuits.circuit_check import CircuitCheck
from tlloc.circuits.find import get_circuit_settings, rank_edges
from tlloc.core.errors import InputError, check_count
from tlloc.core.model_lock import locks_model
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.interventions.edges import DisconnectedEdgesError
from tlloc.interventions.intervene import resolve_units
from tlloc.interventions.patching import Patching
from tlloc.models.identity import Model
from tlloc.scoring.metrics import MetricLike
from tlloc.scoring.model_context import ModelContext
from tlloc.stimuli.pairs import Pairs, check_pairs
from tlloc.stimuli.positions import PositionsLike
from tlloc.units.sets import Units, UnitsLike

_SIZE_FACTORS = (1 / 4, 1 / 2, 1, 2, 4, 8)  # in multiples of the circuit's size


@locks_model
def check_circuit(
    model: Model,
    pairs: Pairs,
    circuit: UnitsLike,
    *,
    positions: PositionsLike = None,
    metric: MetricLike = None,
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
) -> CircuitCheck:
    """Measure a circuit's faithfulness and error, and compare it with other sets of edges.

    The comparison is made at several sizes, with the circuit's own first edges, with the top edges by EAP-IG on the
    pairs that selected it, and with random edges.

    Args:
        pairs: Held-out prompts, which did not select the circuit.
    """
    context, settings = ModelContext(model, protocol), get_circuit_settings(positions, metric)
    check_pairs(pairs, function="check_circuit")
    check_count("seed", seed, 0)
    edges = resolve_units(context, circuit, edges=True)
    if edges.kind.has_activations or not edges or not (grid := edges.grid):
        raise InputError("check_circuit takes edges, as tlloc.find_circuit gives them. For other units, use ablate.")
    run = CachedRun(model, pairs, metric=metric, protocol=protocol)
    sizes = sorted({min(max(round(factor * len(edges)), 1), grid.size) for factor in _SIZE_FACTORS})

    def compute_curve(ordered_edges: Units) -> tuple[Patching, ...]:
        return tuple(
            restore_edges(run, ordered_edges[:size], positions) for size in sizes if size <= len(ordered_edges)
        )

    curves = {"circuit": compute_curve(edges)}
    if edges.selections:
        curves["attribution"] = compute_curve(
            rank_edges(context, edges.selections[0].stimuli, settings).top(n=sizes[-1])
        )
    random_indices = np.random.default_rng(seed).choice(grid.size, sizes[-1], replace=False)
    curves["random"] = compute_curve(Units(grid.get_units_at(random_indices), context.info))
    corrupted = run.patch(edges, direction="corrupt", positions=positions)
    return CircuitCheck(corrupted.provenance, curves, corrupted)


def restore_edges(run: CachedRun, edges: Units, positions: PositionsLike = None) -> Patching:
    """Run `edges` as a candidate circuit. One with no path from the embedding to the logits gives the bad run."""
    try:
        return run.patch(edges, positions=positions)
    except DisconnectedEdgesError:
        bad_run = run.patch(edges[:0], positions=positions)
        return replace(bad_run, units=edges, changes=np.zeros_like(bad_run.changes))
