"""One clean pass, reused by every edit."""

from collections.abc import Iterable
from typing import Any, Literal

from numpy.typing import ArrayLike
lazy import xarray as xr

from tlloc.core.errors import InputError, check_choice
from tlloc.core.model_lock import lock_model, locks_model
from tlloc.core.protocol import DEFAULT, Protocol, resolve_protocol
from tlloc.decoding.decode import compute_logit_lens, compute_task_direct_effects, read_activations
from tlloc.decoding.decoded import DirectEffects, LogitLens
from tlloc.directions.directions import Directions
from tlloc.directions.patch import patch_directions
from tlloc.interventions.ablation import Ablation
from tlloc.interventions.cached_task import CachedTask
from tlloc.interventions.damage import Text
from tlloc.interventions.dose import compute_dose_curve
from tlloc.interventions.dose_response import DoseCurve
from tlloc.interventions.intervene import run_intervention
from tlloc.interventions.intervention import Intervention, KeepOnly
from tlloc.interventions.patch import patch_task
from tlloc.interventions.patching import PATCHED_SIDE_BY_DIRECTION, Patching
from tlloc.localization.ranking import Ranking
from tlloc.models.identity import Model
from tlloc.models.model_state import ModelCache, validate_cache
from tlloc.scoring.metrics import Metric, MetricLike
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.score import compute_intact_scores
from tlloc.stimuli.pairs import Stimuli, StimuliLike, as_stimuli
from tlloc.stimuli.positions import PositionsLike, normalize_positions
from tlloc.stimuli.views import describe_amount
from tlloc.units.sets import UnitsLike

_CACHED_METRIC_COUNT = 2


class CachedRun:
    """Runs a model once on pairs or texts, so that an edit recomputes only the blocks and positions it can affect.

    It checks the model's weights and hooks on every call, and runs again if they have changed. While
    you have hooks of your own on the model it reuses nothing, since a hook can change what it does.
    Its `metric` is the default for every call. A different metric needs a clean pass of its own.
    """

    def __init__(
        self, model: Model, pairs: StimuliLike, *, metric: MetricLike = None, protocol: Protocol | str = DEFAULT
    ) -> None:
        self._model = model
        self._pairs = as_stimuli(pairs)
        self._metric = Metric.resolve(metric)
        self._protocol = resolve_protocol(protocol)
        self._cache = ModelCache()
        with lock_model(model):
            self._get_task(None)

    @property
    def pairs(self) -> Stimuli:
        """The `Pairs` or `Texts` that were cached."""
        return self._pairs

    @property
    @locks_model
    def is_current(self) -> bool:
        """Whether the model has the weights, the adapters and the hooks that it had when this last ran."""
        return self._cache.signature == ModelContext(self._model, self._protocol).signature

    @locks_model
    def score(self, *, metric: MetricLike = None) -> Any:
        """Score the pairs, as `tlloc.score` does."""
        return compute_intact_scores(self._get_task(metric))

    @locks_model
    def ablate(
        self,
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
    ) -> Ablation:
        """Ablate units on the cached pairs. The arguments and the result are those of `tlloc.ablate`."""
        intervention = Intervention.from_ablation(fill, keep_only, positions)
        return run_intervention(self._get_task(metric), [units], intervention, controls, reference, seed, text)[0]

    @locks_model
    def steer(
        self,
        units: UnitsLike,
        *,
        scale: float = 1.0,
        add: ArrayLike = 0.0,
        positions: PositionsLike = None,
        metric: MetricLike = None,
        controls: int = 4,
        text: Text = None,
        seed: int = 0,
    ) -> Ablation:
        """Steer units on the cached pairs. The arguments and the result are those of `tlloc.steer`."""
        intervention = Intervention.from_steering(scale, add, positions)
        return run_intervention(self._get_task(metric), [units], intervention, controls, None, seed, text)[0]

    @locks_model
    def dose_curve(
        self,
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
    ) -> DoseCurve:
        """Ablate more and more units. The arguments and the result are those of `tlloc.dose_curve`."""
        intervention = Intervention.from_ablation(fill, keep_only, positions)
        return compute_dose_curve(
            self._get_task(metric), ranking, ks, intervention, controls, bottom, reference, seed, text
        )

    @locks_model
    def patch(
        self,
        units: UnitsLike | Directions | None = None,
        *,
        site: str | None = None,
        by_position: bool = False,
        by_region: bool | Literal["last"] = False,
        direction: str = "restore",
        positions: PositionsLike = None,
        metric: MetricLike = None,
    ) -> Patching:
        """Put activations from one side of each pair into the run of the other.

        Args:
            units: One set to patch, all at once. Without it, sweep over `site`. For edges, the value is the
                circuit's faithfulness or, with "corrupt", the share of the gap that is lost without it.
                `Directions` are patched one at a time, for values by layer and region, with their controls.
            site: "head" (the default) patches each head alone, for values by layer and head. Any
                other site is patched whole, for values by layer and position.
            by_position: Patch a set, or each head, at one position at a time. Texts that do not all have one
                token layout are swept by region instead.
            by_region: Patch one region at a time; with "last", only the last token of each.
            direction: "restore" puts good activations into the bad run; "corrupt" does the reverse.
            positions: As for `ablate`, like `metric`.
        """
        self._pairs.check_paired("patch")
        if isinstance(units, Directions):
            check_choice("direction", direction, PATCHED_SIDE_BY_DIRECTION)
            if site or by_position or by_region:
                raise InputError("Directions are always swept by layer and region. Leave out site and by_region.")
            return patch_directions(self._get_task(metric), units, direction, normalize_positions(positions))
        return patch_task(
            self._get_task(metric), units, site, by_position, by_region, direction, normalize_positions(positions)
        )

    @locks_model
    def activations(self, site: Any = "resid", *, positions: PositionsLike = None) -> xr.DataArray:
        """Raw activations, with the axes side, pair, layer and unit; for heads, their whole vectors.

        For `Texts`, the axis `text` replaces side and pair. A region is read at its last token. Several positions, or
        by default all, add the axis `position` before `layer`. Where a text has no such token, the values are NaN. For
        a `Direction` as the `site`, they are the components along it.
        """
        return read_activations(ModelContext(self._model, self._protocol), self._pairs, site, positions)

    @locks_model
    def logit_lens(self, *, metric: MetricLike = None, top_k: int = 5) -> LogitLens:
        """Compute the scores and the `top_k` tokens if the model ended after each block (nostalgebraist 2020)."""
        return compute_logit_lens(self._get_task(metric), top_k)

    @locks_model
    def direct_effects(self, site: str = "head", *, metric: MetricLike = None) -> DirectEffects:
        """Compute what each unit adds directly to the answers' logit difference, at a prompt's last token.

        For `Texts` with a single answer of one token, that is the answer's logit minus the mean logit.
        The parts are checked to sum to the model's own score. Any `metric` but the default difference is refused.
        """
        task = self._get_task(metric)
        return compute_task_direct_effects(task, task.trace, site)

    def __repr__(self) -> str:
        return (
            f"<CachedRun of {self._model.cfg.model_name} on {describe_amount(self.pairs)}, {self._protocol} protocol>"
        )

    def _get_task(self, requested: MetricLike) -> CachedTask:
        context = ModelContext(self._model, self._protocol)
        metric = self._metric if requested is None else Metric.resolve(requested)
        self._cache = validate_cache(self._cache, context.signature, bool(context.adapter.user_hooks))
        task = self._cache.get_or_compute(
            "task", metric, lambda: CachedTask(context, self._pairs, metric), _CACHED_METRIC_COUNT
        )
        task.attach(context)
        return task
