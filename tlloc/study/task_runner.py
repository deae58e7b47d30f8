"""Runs a task. This is the only module of a study that needs a model, and it imports torch lazily."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import tlloc
from tlloc.core.errors import InputError, NotApplicableError
from tlloc.core.protocol import resolve_protocol
from tlloc.stimuli.covariates import list_measurable_covariates
from tlloc.study.result import Skipped, StudyFailure
from tlloc.study.tasks import ModelSpec, Part, Task
lazy from tlloc.interventions.ablate import compute_ablation_metrics
lazy from tlloc.localization.capture import capture_on_device
lazy from tlloc.localization.on_device import DeviceActivations

Metrics = dict[str, float | None]

SUBLAYERS = ("attn_out", "mlp_out")

# Each process caches one model. The lock serializes its use by a worker's threads.
_MODEL_LOCK = threading.Lock()
_LOADED: dict[ModelSpec, Any] = {}


def run_task(task: Task) -> Iterator[tuple[Part, object]]:
    """Yield each part of `task` with its result, which is a placeholder if it was skipped or failed."""
    runner = TaskRunner(task)
    for part in task.parts:
        try:
            outcome = runner.fatal_error or runner.compute_part(part)
        except NotApplicableError as error:
            outcome = Skipped(str(error))
        except Exception as error:
            outcome = error
        yield part, make_failure(task, part, outcome) if isinstance(outcome, Exception) else outcome


def run_task_on_worker(task: Task) -> list[tuple[Part, object]]:
    with _MODEL_LOCK:
        return list(run_task(task))


def make_failure(task: Task, part: Part, error: BaseException) -> StudyFailure:
    message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return StudyFailure(message, part.name, task.spec.label, task.benchmark, task.phenomenon)


def unload_model() -> None:
    if _LOADED:
        _LOADED.clear()
        gc.collect()  # a bridge's modules refer to each other


class TaskRunner:
    """The steps of one task. They share one lazily computed capture.

    Attributes:
        fatal_error: The error from loading the model or capturing activations, cached so that neither is retried.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._method = task.method
        self._pairs = next(iter(task.stimuli.values()))
        self._protocol = resolve_protocol(task.method.protocol)
        self._covariates: tlloc.Covariates | None = None
        self.fatal_error: Exception | None = None

    def compute_part(self, part: Part) -> object:
        """Call the method for `part.step`. The step strings are hashed into stored keys, so they must not change."""
        methods_by_step: dict[str, Callable[..., object]] = {
            "ranking": self._compute_ranking,
            "folds": self._rank_folds,
            "sublayers": self._rank_sublayers,
            "certainty": self._measure_certainty,
            "curve": self._compute_consistency_curve,
            "ablation": self._get_ablation_figures,
            "dose": self._compute_dose_curve,
            "confound": self._control_for_confound,
            "accuracy": self._score_sample,
            "specificity": self._measure_specificity,
        }
        return methods_by_step[part.step](**part.options)

    def _compute_ranking(self, pairs: int | None = None) -> tlloc.Ranking:
        return self._sample_activations(pairs).contrast(self._method.statistic)

    def _rank_folds(self, folds: int, pairs: int | None = None, disjoint_words: bool = False) -> tlloc.FoldRankings:
        activations = self._sample_activations(pairs)
        statistic = self._method.statistic
        seed = self._method.seed
        return tlloc.rank_folds(
            activations, folds, statistic=statistic, disjoint_words=disjoint_words, seed=seed
        ).compact()

    def _rank_sublayers(self) -> tlloc.Ranking:
        activations = self._capture
        # the joint capture failed; retry alone, which raises the cause if it persists
        if not set(SUBLAYERS) <= set(activations.sites):
            activations = self._capture_sites(SUBLAYERS)
        return activations.at(*SUBLAYERS).contrast(self._method.statistic)

    def _measure_certainty(self, percent: float) -> dict[str, float]:
        """Return the percentages of the top units that are significant, stable, and selected by other statistics."""
        activations, statistic, seed = self._site_activations.on_host, self._method.statistic, self._method.seed
        ranking = activations.contrast(statistic)
        paired = self._pairs.paired
        top = ranking.top(percent)
        sets = {"significant": ranking.significant()}
        if paired:
            sets["significant_by_permutation"] = ranking.significant(method="permutation", seed=seed)
        if statistic != "auroc":
            with suppress(NotApplicableError):
                sets["stable"] = tlloc.stability(activations, percent, statistic=statistic, seed=seed).stable()
        other_statistics = [
            name for name in ("welch_t", "paired_t", "auroc") if name != statistic and (paired or name != "paired_t")
        ]
        sets |= {name: activations.contrast(name).top(percent) for name in other_statistics}
        sets["signed"] = activations.contrast(statistic, absolute=False, tail="both").top(percent)
        return {name: 100 * len(top & units) / len(top) for name, units in sets.items()}

    def _compute_consistency_curve(self, percent: float) -> tlloc.ConsistencyCurve:
        return tlloc.consistency_curve(
            self._site_activations.on_host, percent=percent, statistic=self._method.statistic, seed=self._method.seed
        )

    def _get_ablation_figures(self, fill: str, percent: float, controls: int, pairs: int | None) -> Metrics:
        return (
            self._ablations.get((fill, percent))
            or self._run_ablations([(fill, percent)], controls, pairs)[fill, percent]
        )

    def _compute_dose_curve(self, percent: float, pairs: int) -> tlloc.DoseCurve:
        ranking, test = self._split_halves(pairs)
        k = ranking.grid.count_from_percent(percent)
        ks = {min(max(size, 1), len(ranking.order) // 4) for size in (k // 4, k, 4 * k)}
        curve = tlloc.dose_curve(self._model, test, ranking, ks, seed=self._method.seed, protocol=self._protocol)
        curve.to_frame()  # computes the lazy damage while the model is loaded
        return curve

    def _control_for_confound(self, covariate: str, pairs: int, column: str | None = None) -> tlloc.Ranking:
        """Rank units controlling for `covariate`. `column` is a digest of the metadata, used only in the key."""
        activations = self._sample_activations(pairs).on_host
        if column is None and covariate not in list_measurable_covariates(self._pairs):
            self._pairs.check_paired("Finding the differing word")
        if column is None and self._covariates is None:
            requested = {part.options.get("covariate") for part in self._task.parts}
            names = [name for name in list_measurable_covariates(self._pairs) if name in requested]
            self._covariates = tlloc.covariates(self._model, activations.pairs, names, protocol=self._protocol)
        statistic = "paired_t" if self._method.statistic == "paired_t" else "welch_t"
        return tlloc.control_for(activations, covariate, values=self._covariates, statistic=statistic)

    def _score_sample(self, pairs: int) -> tlloc.Scores:
        return tlloc.score(self._model, self._pairs.sample(pairs, seed=self._method.seed), protocol=self._protocol)

    def _measure_specificity(
        self, method: str, percent: float, pairs: int, names: Sequence[str], categories: dict, agreement: Sequence[str]
    ) -> tlloc.CrossAblation:
        return tlloc.specificity(
            self._model,
            dict(zip(names, self._task.stimuli.values(), strict=True)),
            self._method.site,
            categories=categories,
            agreement=agreement,
            method=method,
            percent=percent,
            pooling=self._task.spec.pooling,
            statistic=self._method.statistic,
            test_pairs=pairs,
            seed=self._method.seed,
            protocol=self._protocol,
        )

    @cached_property
    def _ablations(self) -> dict[tuple[str, float], Metrics]:
        """The metrics of all the task's ablations, from one clean pass. On failure it is empty, and each runs alone."""
        parts = [part.options for part in self._task.parts if part.step == "ablation"]
        with suppress(InputError, MemoryError):
            return self._run_ablations(
                [(options["fill"], options["percent"]) for options in parts], parts[0]["controls"], parts[0]["pairs"]
            )
        return {}

    def _run_ablations(
        self, conditions: list[tuple[str, float]], controls: int, pairs: int | None
    ) -> dict[tuple[str, float], Metrics]:
        ranking, test = self._split_halves(pairs)
        sets = [(ranking.top(percent), fill) for fill, percent in conditions]
        figures = compute_ablation_metrics(self._model, test, sets, controls, self._method.seed, self._protocol)
        return dict(zip(conditions, figures, strict=True))

    def _split_halves(self, test_pairs: int | None) -> tuple[tlloc.Ranking, tlloc.Pairs]:
        """Return the ranking of the training half, and at most `test_pairs` pairs of the test half."""
        self._pairs.check_paired("Ablation")
        train, test = self._pairs.divide([1, 1], self._protocol, self._method.seed)
        held_out = self._pairs.take(test).sample(test_pairs or len(self._pairs), seed=self._method.seed)
        return self._site_activations.take(train).contrast(self._method.statistic), held_out

    def _sample_activations(self, n_pairs: int | None) -> DeviceActivations:
        if n_pairs is None or n_pairs >= len(self._pairs):
            return self._site_activations
        return self._site_activations.take(self._pairs.draw(n_pairs, self._method.seed))

    def _capture_sites(self, sites: Sequence[str]) -> DeviceActivations:
        return capture_on_device(
            self._model, self._pairs, sites, pooling=self._task.spec.pooling, protocol=self._protocol
        )

    @cached_property
    def _site_activations(self) -> DeviceActivations:
        return self._capture.at(self._method.site)

    @cached_property
    def _capture(self) -> DeviceActivations:
        if any(part.step == "sublayers" for part in self._task.parts):
            # A model that lacks these sites, or the memory for them, should fail that part alone.
            with suppress(InputError, MemoryError):
                return self._capture_sites([self._method.site, *SUBLAYERS])
        try:
            return self._capture_sites([self._method.site])
        except NotApplicableError:
            raise
        except Exception as error:
            self.fatal_error = error
            raise

    @cached_property
    def _model(self) -> Any:
        spec = self._task.spec
        if self.fatal_error:
            raise self.fatal_error
        if spec not in _LOADED:
            unload_model()
            try:
                _LOADED[spec] = _load_model(spec)
            except Exception as error:
                self.fatal_error = error
                raise
        return _LOADED[spec]


def _load_model(spec: ModelSpec) -> Any:
    # Otherwise its results would be stored under another revision's key.
    if (commit := tlloc.model_revision(spec.name, spec.revision)) != spec.commit:
        raise InputError(f"{spec.name} is now at {commit}, and the study began with {spec.commit}. Run it again.")
    return tlloc.load_model(
        spec.name,
        device=spec.device,
        dtype=spec.dtype,
        revision=spec.revision,
        n_devices=spec.n_devices,
        untrained=spec.untrained_seed is not None,
        seed=spec.untrained_seed or 0,
    )
