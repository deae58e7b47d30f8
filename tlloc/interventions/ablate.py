"""Ablates or steers units, to measure their causal effect."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from numpy.typing import ArrayLike

from tlloc.core.errors import InputError
from tlloc.core.model_lock import lock_model, locks_model
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.engine import PersistentEdit, apply_persistent_edit
from tlloc.interventions.ablation import Ablation
from tlloc.interventions.damage import Text
from tlloc.interventions.editor import Editor, resolve_reference
from tlloc.interventions.intervene import (
    apply_intervention_defaults,
    check_edited_once,
    plan_interventions,
    resolve_edit_positions,
    resolve_units,
    run_intervention,
    run_plans,
)
from tlloc.interventions.intervention import Intervention, KeepOnly
from tlloc.models.identity import Model
from tlloc.scoring.metrics import MetricLike
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import Pairs, StimuliLike
from tlloc.stimuli.positions import PositionsLike
from tlloc.units.sets import Units, UnitsLike


@locks_model
def ablate(
    model: Model,
    pairs: StimuliLike,
    units: UnitsLike,
    *,
    fill: str = "zero",
    keep_only: KeepOnly = False,
    positions: PositionsLike = None,
    metric: MetricLike = None,
    controls: int = 4,
    reference: StimuliLike | None = None,
    text: Text = None,
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
) -> Ablation:
    """Score pairs with the model intact, with `units` ablated, and with random units ablated.

    Args:
        pairs: `Pairs` or `Texts`, which should not have selected the units. The result warns of any that did.
        units: From `Ranking.top`, or names such as "L5.H1", or "L5.H1@9" for that position alone.
            A head's whole vector is replaced.
        fill: "zero"; "mean", over the same positions of `reference`; or "resample", from another of its sentences.
        keep_only: Keep these units and ablate all the others at their sites, to test whether these are sufficient. An
            empty set gives the baseline of that test. Pass a site's name in place of True to choose the site.
        positions: A region's name, or "subject:last" for its last token; a token position (0 is BOS, -1 the
            last); several of either; or a slice. By default all but BOS. A pair with an empty region is left out.
        metric: As for `score`; or "kl", for KL(intact || edited) of the next token.
        controls: How many random sets of the same size to ablate too.
        reference: The pairs or texts for a mean or a resampled fill. By default, those that selected the units.
        text: Passages on which to measure the rise in loss (`damage`), in place of the bundled English ones.
        seed: The seed for the random sets and for resampling.
    """
    intervention = Intervention.from_ablation(fill, keep_only, positions)
    return run_intervention(
        ScoringTask(ModelContext(model, protocol), pairs, metric),
        [units],
        intervention,
        controls,
        reference,
        seed,
        text,
    )[0]


@locks_model
def compute_ablation_metrics(
    model: Model, pairs: Pairs, ablations: Sequence[tuple[Units, str]], controls: int, seed: int, protocol: Protocol
) -> list[dict[str, float | None]]:
    """Return `ablate(...).figures()` for each (units, fill) of `ablations`, from one clean pass."""
    task = ScoringTask(ModelContext(model, protocol), pairs, differences_only=True)
    plans = [
        plan_interventions(task, [units], Intervention.from_ablation(fill), controls, None, seed)[0]
        for units, fill in ablations
    ]
    return [effect.figures() for effect in run_plans(task, plans, None)]


@locks_model
def steer(
    model: Model,
    pairs: StimuliLike,
    units: UnitsLike,
    *,
    scale: float = 1.0,
    add: ArrayLike = 0.0,
    positions: PositionsLike = None,
    metric: MetricLike = None,
    controls: int = 4,
    text: Text = None,
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
) -> Ablation:
    """Score pairs with the units' activations changed to `scale * activation + add`.

    The other arguments and the result are those of `ablate`. If the set holds most of a layer's units, its controls are
    changes of the same norm in random directions.

    Args:
        add: One number, or an entry for each unit. A head's entry may be a whole vector.
    """
    intervention = Intervention.from_steering(scale, add, positions)
    return run_intervention(
        ScoringTask(ModelContext(model, protocol), pairs, metric), [units], intervention, controls, None, seed, text
    )[0]


@contextmanager
def ablating(
    model: Model,
    units: UnitsLike,
    *,
    fill: str = "zero",
    keep_only: KeepOnly = False,
    positions: PositionsLike = None,
    reference: StimuliLike | None = None,
    protocol: Protocol | str = DEFAULT,
) -> Iterator[Model]:
    """Keep `units` ablated within a `with` block, for any TransformerLens call.

    That includes `generate`, with its key-value cache. Only leaving the block ends the ablation, and removes these
    hooks and no others. `positions` are token positions, by default all but BOS. Negative ones count from the
    end of each prompt. Generated tokens are edited if the prompt's last token is; a slice with no negative bound, or a
    position past the prompt, selects them by their own positions.
    """
    if fill == "resample":
        raise InputError("ablating cannot resample, since it does not see the sentences. Use fill='mean', or ablate.")
    with _apply_intervention(model, protocol, units, Intervention.from_ablation(fill, keep_only, positions), reference):
        yield model


@contextmanager
def steering(
    model: Model,
    units: UnitsLike,
    *,
    scale: float = 1.0,
    add: ArrayLike = 0.0,
    positions: PositionsLike = None,
    protocol: Protocol | str = DEFAULT,
) -> Iterator[Model]:
    """Keep `units` steered within a `with` block. It works like `ablating`, with the edit that `steer` makes."""
    with _apply_intervention(model, protocol, units, Intervention.from_steering(scale, add, positions), None):
        yield model


@contextmanager
def _apply_intervention(
    model: Model, protocol: Protocol | str, units: UnitsLike, intervention: Intervention, reference: StimuliLike | None
) -> Iterator[None]:
    with lock_model(model, is_user_block=True), ExitStack() as stack:
        context = ModelContext(model, protocol)
        # A chat begins with one of the added tokens, which is excluded from edits, as BOS is.
        start_tokens = {*context.tokenizer.before, *context.adapter.model.tokenizer.added_tokens_decoder}
        for persistent in make_persistent_edits(context, units, intervention, reference):
            stack.enter_context(apply_persistent_edit(context.adapter, persistent, start_tokens))
        yield


def make_persistent_edits(
    context: ModelContext, units: UnitsLike, intervention: Intervention, reference: StimuliLike | None
) -> list[PersistentEdit]:
    """Make one edit for each position that `units` have; if they have none, a single edit."""
    unit_set = resolve_units(context, units, may_be_empty=intervention.keep_only)
    if unit_set.has_positions:
        resolve_edit_positions([unit_set], intervention.positions)
        check_edited_once(unit_set, intervention.fill is None, _can_share_token)
    source = resolve_reference(unit_set, intervention.fill, reference, None)
    intervention = apply_intervention_defaults(intervention, context, unit_set)
    return Editor(context, [unit_set], intervention, source, 0).make_persistent_edits()


def _can_share_token(first: object, second: object) -> bool:
    """Whether two different positions name one token in a text of some length."""
    return not (isinstance(first, int) and isinstance(second, int)) or (first < 0) != (second < 0)
