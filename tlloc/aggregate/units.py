"""The distribution of selected units over sites and depth, and the units that many phenomena share."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from tlloc.aggregate.breakdown import Breakdown
from tlloc.aggregate.inputs import Categories, Grouping, Sets, group_sets_by_model, make_breakdown
from tlloc.core.errors import check_count

_DEPTH_BINS = 10


def shared_units(
    sets: Sets, categories: Categories | None = None, *, agreement: Iterable[str] | None = None, n: int = 15
) -> Breakdown:
    """List the `n` units that the most phenomena select. With several models, rows are aligned by rank."""
    check_count("n", n, 1)
    grouping = Grouping.from_categories(categories, agreement)
    agreement_names = set(grouping.list_phenomena(agreement=True))
    rows = []
    for model, all_sets in group_sets_by_model(sets).items():
        model_sets = {name: units for name, units in all_sets.items() if name not in grouping.excluded} or all_sets
        counts = Counter(unit for units in model_sets.values() for unit in units)
        for rank, unit in enumerate(sorted(counts, key=lambda unit: (-counts[unit], unit))[:n], start=1):
            n_agreement = (
                sum(unit in model_sets[name] for name in agreement_names.intersection(model_sets))
                if agreement_names
                else None
            )
            row = {"phenomena": counts[unit], "of_them_agreement": n_agreement, "out_of": len(model_sets)}
            rows.append({"model": model, "rank": rank, "unit": str(unit), **row})
    item = "unit" if len({row["model"] for row in rows}) == 1 else "rank"
    conditions = ["phenomena", "of_them_agreement"]
    return make_breakdown(
        rows, "The units that the most phenomena share", item, conditions, "phenomena that select the unit"
    )


def site_shares(sets: Sets) -> Breakdown:
    """Compute each site's share of `sets` that come from one ranking of several sites (Fig. 15)."""
    rows = [
        {"model": model, "phenomenon": name}
        | {site: 100 * sum(unit.site == site for unit in units) / len(units) for site in units.sites}
        for model, model_sets in group_sets_by_model(sets).items()
        for name, units in model_sets.items()
    ]
    sites = list(dict.fromkeys(site for row in rows for site in list(row)[2:]))
    return make_breakdown(rows, "The sites of the selected units", "phenomenon", sites, "share of the units (%)")


def depth_profile(sets: Sets) -> Breakdown:
    """Compute the share of the selected units at each relative depth, from 0 to 1, over all phenomena (Fig. 16).

    Models with different numbers of layers are spread over ten equal bins.
    """
    by_model = {model: list(model_sets.values()) for model, model_sets in group_sets_by_model(sets).items()}
    layer_counts = {model: grid.model.n_layers for model, unit_sets in by_model.items() if (grid := unit_sets[0].grid)}
    edges = np.linspace(0, 1, 1 + (max(layer_counts.values()) if len(set(layer_counts.values())) == 1 else _DEPTH_BINS))
    rows = []
    sites = dict.fromkeys(site for unit_sets in by_model.values() for units in unit_sets for site in units.sites)
    for model, unit_sets in by_model.items():
        shares = {}
        for site in sites:
            layers = [np.array([unit.layer for unit in units if unit.site == site], dtype=int) for units in unit_sets]
            counts = [
                np.bincount(unit_layers, minlength=layer_counts[model]) / len(units)
                for unit_layers, units in zip(layers, unit_sets, strict=True)
            ]
            cumulative = np.cumsum([0, *(100 * np.mean(counts, axis=0))])
            shares[site] = np.diff(np.interp(edges, np.linspace(0, 1, len(cumulative)), cumulative))
        for index, depth in enumerate((edges[:-1] + edges[1:]) / 2):
            rows.append({"model": model, "depth": depth} | {site: shares[site][index] for site in sites})
    return make_breakdown(
        rows, "The selected units by relative depth", "depth", list(sites), "share of the units (%)", ordered=True
    )
