"""Random sets of units, to compare an ablation with."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool

from tlloc.core.errors import InputError, check_count, format_option
from tlloc.core.protocol import DEFAULT, Protocol, resolve_protocol
from tlloc.units.grid import Grid
from tlloc.units.sets import Units


def random_controls(
    units: Units, count: int = 4, *, seed: int = 0, protocol: Protocol | str = DEFAULT
) -> tuple[Units, ...]:
    """Draw the random sets that `ablate` uses as controls: as large as `units`, from the other units at their sites.

    The control of a unit at a position is at the same position.
    """
    if not isinstance(units, Units) or (grid := units.without_positions().grid) is None:
        raise InputError("random_controls takes units that know their model, as ranking.top() gives them.")
    is_per_layer = resolve_protocol(protocol).controls == "per_layer" and units.kind.has_unit_controls
    check_count("controls", count, 0)
    check_count("seed", seed, 0)
    rng = np.random.default_rng(seed)
    groups = units.group_by_position()

    def draw_group(position: int | str | None, group: Units) -> list[Any]:
        is_candidate = grid.is_unit & ~grid.get_unit_mask([*group, *groups.get(None, ())])
        is_free = is_candidate.copy()
        if is_per_layer:
            _draw_per_layer(is_free, group, grid, rng)
        else:
            _draw_units(is_free, len(group), rng)
        drawn = grid.get_units_at(np.flatnonzero(is_candidate & ~is_free))
        if len(drawn) < len(group):
            raise InputError(
                f"There are too few other units for random sets that match these {len(units):,}. "
                f"Ablate fewer units, or pass {format_option('controls', 0)}."
            )
        return drawn if position is None else [replace(unit, position=position) for unit in drawn]

    return tuple(Units([*draw_group(*item) for item in groups.items()], grid.model) for _ in range(count))


def _draw_per_layer(
    is_free: Bool[np.ndarray, "layer unit"], units: Units, grid: Grid, rng: np.random.Generator
) -> None:
    """Draw controls in the layers of `units`. If a layer has too few, as with heads, use the nearest layers."""
    remaining_counts = dict(sorted(Counter((unit.site, unit.layer) for unit in units).items()))
    n_layers = grid.model.n_layers
    for distance in sorted(range(1 - n_layers, n_layers), key=abs):
        for (site, layer), count in remaining_counts.items():
            if count and 0 <= layer + distance < n_layers:
                remaining_counts[site, layer] -= _draw_units(is_free[layer + distance, grid.columns[site]], count, rng)


def _draw_units(is_free: Bool[np.ndarray, "..."], count: int, rng: np.random.Generator) -> int:
    """Clear up to `count` random entries of the mask `is_free`, and return how many were cleared."""
    candidates = np.flatnonzero(is_free)
    drawn_indices = rng.choice(candidates, min(count, len(candidates)), replace=False)
    is_free.flat[drawn_indices] = False
    return len(drawn_indices)


def has_no_matched_control(units: Units) -> bool:
    """Whether the set has most of some layer's units, so that no random set of that layer can match it."""
    assert units.model
    counts = Counter((unit.site, unit.layer, unit.position) for unit in units)
    return any(2 * count > units.model.get_site_width(site, layer) for (site, layer, _), count in counts.items())
