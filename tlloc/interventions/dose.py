"""Ablates increasing numbers of a ranking's top units."""

from collections.abc import Iterable

from tlloc.core.errors import InputError
from tlloc.core.model_lock import locks_model
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.interventions.damage import Text
from tlloc.interventions.dose_response import DoseCurve
from tlloc.interventions.intervene import run_intervention
from tlloc.interventions.intervention import Intervention, KeepOnly
from tlloc.localization.ranking import Ranking, check_ranking
from tlloc.models.identity import Model
from tlloc.scoring.metrics import MetricLike
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import StimuliLike
from tlloc.stimuli.positions import PositionsLike


@locks_model
def dose_curve(
    model: Model,
    pairs: StimuliLike,
    ranking: Ranking,
    ks: Iterable[int] | None = None,
    *,
    fill: str = "zero",
    keep_only: KeepOnly = False,
    positions: PositionsLike = None,
    metric: MetricLike = None,
    controls: int = 1,
    bottom: bool = True,
    reference: StimuliLike | None = None,
    text: Text = None,
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
) -> DoseCurve:
    """Ablate the top k units of a ranking for each k in `ks`. The other arguments are those of `ablate`.

    Args:
        ks: The numbers of units. By default 1, 3, 10, 30, 100 and 300, up to a quarter of all units.
        bottom: Also ablate the k lowest-ranked units.
    """
    intervention = Intervention.from_ablation(fill, keep_only, positions)
    return compute_dose_curve(
        ScoringTask(ModelContext(model, protocol), pairs, metric),
        ranking,
        ks,
        intervention,
        controls,
        bottom,
        reference,
        seed,
        text,
    )


def compute_dose_curve(
    task: ScoringTask,
    ranking: Ranking,
    ks: Iterable[int] | None,
    intervention: Intervention,
    controls: int,
    bottom: bool,
    reference: StimuliLike | None,
    seed: int,
    text: Text,
) -> DoseCurve:
    check_ranking(ranking)
    if ks is None:
        ks = [k for k in (1, 3, 10, 30, 100, 300) if k <= max(len(ranking.order) // 4, 1)]
    if not isinstance(ks, Iterable) or not (sets := [ranking.top(n=k) for k in sorted(set(ks))]):
        raise InputError("ks must list how many units to ablate, as in ks=[10, 100].")
    bottom_sets = [ranking.bottom(n=len(units)) for units in sets] if bottom else []
    effects = run_intervention(
        task, sets, intervention, controls, reference, seed, text, sets_without_controls=bottom_sets
    )
    return DoseCurve(effects[0].provenance, tuple(effects[: len(sets)]), tuple(effects[len(sets) :]))
