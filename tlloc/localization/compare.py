"""Compares rankings, and sets of units."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations

from tlloc.core.errors import InputError
from tlloc.localization.comparison import Comparison
from tlloc.localization.overlap import Overlap
from tlloc.localization.ranking import Ranking, check_ranking
from tlloc.units.sets import Units, UnitsLike, check_named_sets


def compare(
    first: Ranking, second: Ranking, percent: float | None = None, *, n: int | None = None, across_models: bool = False
) -> Comparison:
    """Compare two rankings of the same units, such as a contrast and an attribution, or two phenomena.

    Args:
        percent: The percentage of all units in each ranking's top set (by default 1), unless `n` is given.
        across_models: Treat equal coordinates as the same unit in two models of one shape, such as a model and its
            fine-tuned version.
    """
    check_ranking(first)
    check_ranking(second)
    if across_models:
        second = replace(
            second, provenance=replace(second.provenance, model=second.model.share_units_with(first.model))
        )
    first.model.check_same_model(second.model)
    if first.sites != second.sites:
        raise InputError(
            f"These rankings are of different sites ({', '.join(first.sites)}; {', '.join(second.sites)}). "
            "Compute both with the same site."
        )
    if first.positions != second.positions:
        raise InputError(
            f"These rankings are of different positions ({list(first.positions)}; {list(second.positions)}). Compute "
            "both with the same positions and by_position."
        )
    k = len(first.top(percent, n=n))
    second.top(n=k)  # raises if too few of its units vary
    return Comparison(first.without_activations(), second.without_activations(), k)


def overlap(sets: Mapping[str, UnitsLike], *, across_models: bool = False) -> Overlap:
    """Compute the percentage of units that each pair of sets shares. The sets must belong to one model.

    Args:
        across_models: As for `compare`.
    """
    check_named_sets(sets, "overlap")
    unit_sets = {name: Units(units) for name, units in sets.items()}
    model = next((units.model for units in unit_sets.values() if units.model), None)
    for name, units in unit_sets.items():
        if across_models and model and units.model:
            unit_sets[name] = Units(units, units.model.share_units_with(model))
        if not units:
            raise InputError(f"The set {name!r} is empty, so no share of it can be given. Leave it out.")
    positioned = [name for name, units in unit_sets.items() if units.has_positions]
    if 0 < len(positioned) < len(unit_sets):
        raise InputError(
            f"The units of {positioned[0]!r} have positions, and those of another set have none, so they cannot "
            "overlap. Pass units.without_positions()."
        )
    for (name, sites), (other_name, other_sites) in combinations([(n, u.sites) for n, u in unit_sets.items()], 2):
        if not set(sites) & set(other_sites):
            raise InputError(
                f"{name!r} ({', '.join(sites)}) and {other_name!r} ({', '.join(other_sites)}) have no site in "
                "common, so they cannot overlap. Localize both at the same site."
            )
    return Overlap(tuple(map(str, unit_sets)), tuple(units.of_model(model) for units in unit_sets.values()))
