"""Checks attribution's estimates against real interventions."""

from dataclasses import replace

import numpy as np

from tlloc.attribution.attribute import compute_attribution
from tlloc.attribution.estimate_check import EstimateCheck
from tlloc.attribution.objective import get_objective_signs, make_attribution_task
from tlloc.attribution.removals import iter_removal_edits
from tlloc.core.errors import InputError
from tlloc.core.model_lock import locks_model
from tlloc.core.progress import make_progress_bar
from tlloc.engine import UNTOUCHED, Edit, make_basis
from tlloc.interventions.edges import EdgePatcher
from tlloc.interventions.intervene import resolve_units
from tlloc.localization.ranking import Ranking, check_ranking
from tlloc.models.identity import Model
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import StimuliLike, as_stimuli
from tlloc.units.grid import Grid
from tlloc.units.unit import Unit


@locks_model
def check_estimates(model: Model, pairs: StimuliLike, ranking: Ranking, n: int = 20) -> EstimateCheck:
    """Remove each of an attribution's top `n` units alone, and compare the real effect with the estimate.

    Both are computed on `pairs`, with the ranking's method, fill and protocol and no damage penalty,
    so they differ by the approximation alone. It takes about `n` passes: a few dozen pairs will do.
    """
    check_ranking(ranking)
    if not ranking.is_attribution:
        raise InputError("This ranking is a contrast, which estimates no effect. Pass one from tlloc.attribute.")
    context = ModelContext(model, ranking.protocol)
    units = resolve_units(context, ranking.top(n=n), edges=True)
    settings = {key: value for key, value in ranking.settings.items() if key not in ("net_of_damage", "text")}
    estimates = compute_attribution(context, as_stimuli(pairs), ranking.sites, ranking.statistic, settings)

    task = make_attribution_task(context, estimates.stimuli, settings)
    grid = ranking.grid
    positions = settings.get("positions")
    if not units.kind.has_activations:
        actual = (
            -EdgePatcher(task)
            .compute_score_changes([[edge] for edge in units], [task.get_step_mask(positions)], "corrupt")
            .sum(axis=(1, 2))
        )
    else:
        actual = np.zeros(n)
        with make_progress_bar("Checking", 0) as progress:
            for part, edit in iter_removal_edits(
                task,
                grid,
                ranking.statistic,
                settings["fill"],
                estimates.positions or positions,
                by_position=bool(estimates.positions),
            ):
                task.set_progress_total(progress, part, 1 + n)
                values = part.compute_values([_restrict_edit(part, grid, edit, unit) for unit in units], progress)
                actual += (values[0] - values[1:]).sum(axis=2) @ get_objective_signs(task)
    estimated = estimates.values.flat[[estimates.grid.get_flat_index(unit) for unit in units]]
    return EstimateCheck(estimates.provenance, units, ranking.statistic, estimated, actual / len(task.stimuli))


def _restrict_edit(task: ScoringTask, grid: Grid, edit: Edit, unit: Unit) -> Edit:
    """Restrict `edit`, which covers all of `grid`, to `unit`."""
    basis = make_basis(task.context.adapter, unit.site, unit.layer, [unit.index])
    layer_edit = edit.select_basis(grid.site_layers.index((unit.site, unit.layer)))
    constants = layer_edit.constants and [
        value if len(value) == 1 else basis.select(value) for value in layer_edit.constants
    ]
    if unit.position is not None and edit.rows is not None:
        edit = replace(edit, rows=np.where(task.get_step_mask((unit.position,)), edit.rows, UNTOUCHED))
    return replace(edit, bases=[basis], constants=constants)
