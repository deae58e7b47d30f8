"""Ranks units by their estimated effect on the task.

The objective is the good score minus the bad score, averaged over pairs, or the mean score of texts. Replacing an
activation `a` with `b` lowers it by about (a - b) times its gradient, and one backward pass gives that for all units.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from tlloc.attribution.by_position import describe_ranked_positions, resolve_ranked_positions, tag_rows_by_position
from tlloc.attribution.damage_penalty import estimate_damage, subtract_damage_penalty
from tlloc.attribution.edges import compute_edge_attribution
from tlloc.attribution.objective import build_objective_spans, compute_objective_weights, make_attribution_task
from tlloc.attribution.removals import iter_removal_edits, sum_estimated_losses
from tlloc.core.errors import InputError, check_choice, check_count
from tlloc.core.model_lock import locks_model
from tlloc.core.progress import make_progress_bar
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.engine import Edit
from tlloc.interventions.damage import Text
from tlloc.localization.ranking import Ranking
from tlloc.localization.statistics import ATTRIBUTIONS
from tlloc.models.identity import Model
from tlloc.models.memory import check_fits_in_memory
from tlloc.scoring.metrics import MetricLike
from tlloc.scoring.model_context import ModelContext, make_stimuli_key
from tlloc.stimuli.pairs import Stimuli, StimuliLike, as_stimuli
from tlloc.stimuli.positions import PositionsLike, normalize_positions
from tlloc.stimuli.text import get_unrelated_text
from tlloc.units.grid import Grid
from tlloc.units.kinds import get_kind
from tlloc.units.sites import EDGE


@locks_model
def attribute(
    model: Model,
    pairs: StimuliLike,
    site: Any = "resid",
    *,
    method: str | None = None,
    fill: str | None = None,
    positions: PositionsLike = None,
    by_position: bool = False,
    metric: MetricLike = None,
    steps: int | None = None,
    net_of_damage: bool | float = False,
    text: Text = None,
    protocol: Protocol | str = DEFAULT,
) -> Ranking:
    """Rank units by how much their removal would lower the log-probability difference between good and bad.

    The effects are estimated from gradients, in nats per pair. Nothing is kept for each pair, and no gradient is left
    on the model. On `Texts`, the effect is on the texts' own score.

    Args:
        pairs: `Pairs` or `Texts`. Edges and the method "patching" need pairs.
        site: As for `localize`; or "edge", for the edges between heads and MLPs, on prompts.
        method: "gradient", the default, is activation times gradient. "patching" estimates `CachedRun.patch`:
            the rise of the bad score when a unit gets its good activation. "integrated_gradients" averages
            the gradient as a layer's units are removed together, with `steps` (4) passes for each layer.
            For edges, "patching" is EAP, and "integrated_gradients", the default, is EAP-IG with `steps` (5).
        fill: What a removed unit becomes: "zero", or its "mean" over these pairs. The default is zero, except for
            integrated gradients, which use the mean because norms undo the shrinking of a whole layer.
        positions: As for `ablate`. The default is every position but BOS, under either protocol.
        by_position: Rank each unit at each position apart, under names such as "L5.N1308@9". The positions are those
            listed in `positions`; or else every token, if the texts have one length; or else the regions.
        metric: As for `score`. Integrated gradients also take "kl", and then rank by the divergence that a unit causes.
        net_of_damage: Penalize each unit by how much its removal is estimated to raise the loss on unrelated text. A
            number sets the penalty's strength, and True means 1.
        text: The unrelated text for that penalty, in place of the bundled English text.
    """
    is_edge_site = isinstance(site, str) and site == EDGE
    method = method or ("integrated_gradients" if is_edge_site else "gradient")
    steps = (5 if is_edge_site else 4) if steps is None else steps
    check_choice("method", method, [name for name in ATTRIBUTIONS if not is_edge_site or name != "gradient"])
    if is_edge_site and (fill or net_of_damage or by_position):
        raise InputError(
            "An edge is always patched from the bad prompt. Leave out fill, net_of_damage and by_position."
        )
    check_count("steps", steps, 1)
    if method == "patching" and fill is not None:
        raise InputError("method='patching' puts in the good activations, and takes no fill. Leave fill out.")
    fill = fill or ("mean" if method == "integrated_gradients" else "zero")
    check_choice("fill", fill, ("zero", "mean"))
    if not isinstance(net_of_damage, int | float) or not 0 <= net_of_damage < np.inf:
        raise InputError(f"net_of_damage must be True, False or a strength of 0 or more, not {net_of_damage!r}.")
    if text is not None and not net_of_damage:
        raise InputError("text is only used with net_of_damage=True. Pass that too, or leave text out.")

    settings: dict[str, Any] = {"fill": fill, "steps": steps}
    settings |= {
        key: value
        for key, value in (("positions", normalize_positions(positions)), ("metric", metric))
        if value is not None
    }
    if by_position:
        settings["by_position"] = True
    if net_of_damage:
        settings |= {"net_of_damage": float(net_of_damage), "text": get_unrelated_text(text, "selecting")}
    context = ModelContext(model, protocol)
    return replace(
        compute_attribution(
            context, as_stimuli(pairs), (EDGE,) if is_edge_site else context.make_grid(site).sites, method, settings
        ),
        model_handle=context.make_handle(),
    )


def compute_attribution(
    context: ModelContext, pairs: Stimuli, sites: tuple[str, ...], method: str, settings: Mapping[str, Any]
) -> Ranking:
    if not get_kind(sites).has_activations:
        return compute_edge_attribution(context, pairs, method, settings)
    task = make_attribution_task(context, pairs, settings)
    grid = Grid(context.info, sites)
    positions = settings.get("positions")
    steps = settings["steps"] if method == "integrated_gradients" else 0
    if not steps:
        task.metric.check_has_gradient("Use method='integrated_gradients', or another metric.")
    ranked_positions = resolve_ranked_positions(task.texts, positions) if settings.get("by_position") else ()
    if ranked_positions:
        positions = ranked_positions
        byte_count = 32 * len(positions) * grid.cell_count  # the sums, the result, and its order
        check_fits_in_memory(byte_count, torch.device("cpu"), "This ranking by position", "List fewer positions.")
    values = np.zeros((len(ranked_positions), *grid.shape) if ranked_positions else grid.shape)
    removals = iter_removal_edits(task, grid, method, settings["fill"], positions, by_position=bool(ranked_positions))
    with make_progress_bar("Attributing", 0) as progress:
        for part, edit in removals:
            task.set_progress_total(progress, part, max(steps * len(edit.bases), 1))
            scored = build_objective_spans(part, positions)
            edit, groups = tag_rows_by_position(part, edit, ranked_positions) if ranked_positions else (edit, None)
            if groups is not None and not len(groups):
                continue
            for index, step_edit in _iter_integration_steps(edit, steps):
                weights = compute_objective_weights(part, step_edit)
                losses = sum_estimated_losses(
                    context, grid, scored, weights, step_edit, progress, first_basis_index=index, row_groups=groups
                )
                values[: len(losses)] += losses
    values /= len(task.stimuli) * max(steps, 1)
    is_constant = values == 0

    if strength := settings.get("net_of_damage"):
        # Cached, since it is slow to compute and, under zero ablation, the same for every phenomenon.
        reference = task.stimuli if settings["fill"] == "mean" else None
        positions = None if ranked_positions else positions
        key = grid, settings["text"], reference and (make_stimuli_key(reference), positions)
        estimate = partial(estimate_damage, context, grid, settings["text"], reference, positions)
        damage = context.get_or_compute("estimated damage", key, estimate)
        values = subtract_damage_penalty(values, np.broadcast_to(damage, values.shape), strength)
    provenance = context.make_provenance(task.stimuli, len(pairs) - len(task.stimuli))
    ranking = Ranking(provenance, sites, "all", method, np.where(is_constant, 0, values), is_constant, settings)
    return replace(ranking, positions=ranked_positions, tokens=describe_ranked_positions(task.texts, ranked_positions))


def _iter_integration_steps(edit: Edit, steps: int) -> Iterator[tuple[int, Edit]]:
    """Yield (basis index, edit) for each gradient: on the intact model, or at `steps` midpoints of each removal."""
    if not steps:
        yield 0, replace(edit, strength=0.0)
    for basis_index, step in product(range(len(edit.bases)), range(steps)):
        yield basis_index, replace(edit.select_basis(basis_index), strength=(step + 0.5) / steps)
