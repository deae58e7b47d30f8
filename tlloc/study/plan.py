"""Turns a configuration into tasks."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path

from tlloc.core.errors import InputError
from tlloc.stimuli.covariates import MEASURED, get_metadata_columns
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.positions import check_names
from tlloc.study.config import Config, ModelEntry
from tlloc.study.result import StudyFailure
from tlloc.study.stimuli import Stimuli
from tlloc.study.store import Store
from tlloc.study.tasks import Method, ModelSpec, Part, Task

ALL_PHENOMENA = "(several)"
_MAX_CROSS_ABLATED = 6  # Per group (agreement and other phenomena). The cost is quadratic in this count.


@dataclass(frozen=True)
class Plan:
    """All tasks of a study, grouped by model.

    Attributes:
        failures: Errors of the models and files that could not be found or read, which therefore have no tasks.
    """

    config: Config
    stimuli: tuple[Stimuli, ...]
    tasks: tuple[Task, ...]
    failures: tuple[StudyFailure, ...]

    def get_remaining_tasks(self, store: Store) -> list[Task]:
        """Return the tasks that have parts missing from `store`, restricted to those parts."""
        restricted = (
            replace(t, parts=tuple(p for p in t.parts if not store.has(t.compute_key(p)))) for t in self.tasks
        )
        return [task for task in restricted if task.parts]


def make_plan(config: Config, stimuli: tuple[Stimuli, ...], store: Store, *, remember: bool) -> Plan:
    _check_confounds(config, stimuli)
    method = Method(config.protocol, config.site, config.statistic, config.seed)
    failures = [
        StudyFailure(reason, "reading", "", s.label, name) for s in stimuli for name, reason in s.unreadable.items()
    ]
    tasks: list[Task] = []

    def resolve_model(entry: ModelEntry, label: str, name: str, revision: str | None) -> Iterator[ModelSpec]:
        try:
            commit, version, is_gated = store.identify_model(name, revision, remember=remember)
        except InputError as error:
            failures.append(StudyFailure(str(error), "loading", label))
        else:
            dtype, pooling = entry.dtype or config.dtype, entry.pooling or config.pooling
            yield ModelSpec(
                label, name, revision, commit, version, is_gated, dtype, pooling, config.device, entry.n_devices
            )

    for entry in config.models:
        benchmarks = [s for s in stimuli if entry.benchmarks is None or s.label in entry.benchmarks]
        for pairs in (pairs for s in benchmarks for pairs in s.pairs.values() if pairs.paired):
            check_names(pairs, entry.pooling or config.pooling, "pooling")
        for spec in resolve_model(entry, entry.display_name, entry.name, entry.revision):
            tasks += [Task(spec, method, s.label, *inputs) for s in benchmarks for inputs in _plan_tasks(config, s)]
            if config.controls.untrained:
                untrained = replace(spec, label=format_untrained_label(entry.display_name), untrained_seed=config.seed)
                tasks += [
                    Task(untrained, method, s.label, *inputs)
                    for s in benchmarks
                    for inputs in _plan_untrained(config, s)
                ]
        for checkpoint in entry.checkpoints:
            is_directory = Path(checkpoint).expanduser().is_dir() or Path(checkpoint).is_absolute()
            source = (checkpoint, None) if is_directory else (entry.name, checkpoint)
            for spec in resolve_model(entry, format_checkpoint_label(entry.display_name, checkpoint), *source):
                tasks += [
                    Task(spec, method, s.label, *inputs) for s in benchmarks for inputs in _plan_checkpoint(config, s)
                ]
    return Plan(config, stimuli, tuple(tasks), tuple(failures))


def format_untrained_label(model: str) -> str:
    return f"{model} (untrained)"


def format_checkpoint_label(model: str, checkpoint: str) -> str:
    return f"{model} at {Path(checkpoint).name}"


def format_ablation_name(fill: str, percent: float) -> str:
    return f"{fill} ablation at {percent:g}%"


def select_example_phenomena(stimuli: Stimuli) -> list[str]:
    """Return the first phenomenon of each agreement category or, without such categories, the first overall."""
    first_names = [names[0] for category, names in stimuli.categories.items() if category in stimuli.agreement]
    return first_names or stimuli.phenomena[:1]


_TaskInputs = tuple[str, Mapping[str, Pairs], tuple[Part, ...]]  # phenomenon, stimuli, parts


def _plan_tasks(config: Config, stimuli: Stimuli) -> Iterator[_TaskInputs]:
    for name, pairs in stimuli.pairs.items():
        parts = [Part("ranking", "ranking", {})]
        if name in stimuli.phenomena:
            parts += _plan_replication(config, stimuli, pairs)
            parts += _plan_ablations(config, pairs) if stimuli.entry.ablate else ()
            parts += _plan_controls(config, stimuli, name) if stimuli.runs_controls else ()
        yield name, {name: pairs}, tuple(parts)
    if stimuli.runs_controls and config.controls.specificity:
        yield from _plan_specificity(config, stimuli)


def _plan_replication(config: Config, stimuli: Stimuli, pairs: Pairs) -> Iterator[Part]:
    for folds in sorted({2, *config.folds}):
        yield Part(f"{folds} folds", "folds", {"folds": folds})
    if config.sublayers:
        yield Part("sublayers", "sublayers", {})
    if len(pairs) > (size := stimuli.get_equal_sample_size(config.languages.equal_pairs)):
        yield Part("equal pairs", "ranking", {"pairs": size})


def _plan_ablations(config: Config, pairs: Pairs) -> Iterator[Part]:
    settings = config.ablation
    fraction = min((settings.max_pairs or len(pairs)) / len(pairs), 0.5)
    for fill in dict.fromkeys(settings.fills):
        # Additional percentages use only the first fill, as in the paper.
        for percent in dict.fromkeys([config.percent, *(settings.percents if fill == settings.fills[0] else ())]):
            options = {"fill": fill, "percent": percent, "controls": settings.controls, "pairs": settings.max_pairs}
            yield Part(format_ablation_name(fill, percent), "ablation", options, (2 + settings.controls) * fraction)


def _plan_controls(config: Config, stimuli: Stimuli, name: str) -> Iterator[Part]:
    settings = config.controls
    pairs = stimuli.pairs[name]
    fraction = min(settings.max_pairs / len(pairs), 1)
    yield Part("disjoint words", "folds", {"folds": 2, "disjoint_words": True})
    yield from _plan_baseline(settings.max_pairs)
    for covariate in dict.fromkeys(settings.confounds):
        options: dict[str, object] = {"covariate": covariate, "pairs": settings.max_pairs}
        if covariate not in MEASURED:
            if not (columns := get_metadata_columns(pairs, covariate)):
                continue
            options["column"] = hashlib.sha256(repr([pairs.metadata[c] for c in columns]).encode()).hexdigest()
        yield Part(f"control for {covariate}", "confound", options, fraction * (covariate == "surprisal"))
    if settings.certainty:
        yield Part("certainty", "certainty", {"percent": config.percent})
    if settings.certainty and name in select_example_phenomena(stimuli):
        yield Part("consistency curve", "curve", {"percent": config.percent})
    if settings.dose and name in select_example_phenomena(stimuli):
        options = {"percent": config.percent, "pairs": settings.test_pairs}
        yield Part("dose", "dose", options, 10 * min(settings.test_pairs / len(pairs), 0.5))


def _plan_baseline(n_pairs: int) -> tuple[Part, ...]:
    """Return the uncontrolled parts that the controls are compared with, on the same `n_pairs` pairs."""
    return Part("baseline", "ranking", {"pairs": n_pairs}), Part(
        "baseline folds", "folds", {"folds": 2, "pairs": n_pairs}
    )


def _plan_specificity(config: Config, stimuli: Stimuli) -> Iterator[_TaskInputs]:
    paired = {c: [n for n in names if stimuli.pairs[n].paired] for c, names in stimuli.categories.items()}
    selected = []
    for is_agreement in (True, False):
        groups = [names for category, names in paired.items() if (category in stimuli.agreement) == is_agreement]
        selected += [name for name in chain.from_iterable(zip_longest(*groups)) if name][:_MAX_CROSS_ABLATED]
    names = [name for name in stimuli.phenomena if name in selected]
    categories = {c: included for c, members in paired.items() if (included := [n for n in members if n in names])}
    options = {
        "percent": config.percent,
        "pairs": config.controls.test_pairs,
        "names": names,
        "categories": categories,
        "agreement": [kind for kind in stimuli.agreement if kind in categories],
    }
    fraction = min(config.controls.test_pairs / max(len(stimuli.pairs[name]) for name in stimuli.phenomena), 0.5)
    parts = [
        Part(f"specificity by {method}", "specificity", options | {"method": method}, (len(names) + 3) * fraction)
        for method in dict.fromkeys(config.controls.specificity)
    ]
    if len(names) > 1:
        yield ALL_PHENOMENA, {name: stimuli.pairs[name] for name in names}, tuple(parts)


def _plan_untrained(config: Config, stimuli: Stimuli) -> Iterator[_TaskInputs]:
    for name in stimuli.phenomena if stimuli.runs_controls else ():
        sampled = stimuli.pairs[name].sample(config.controls.max_pairs, seed=config.seed)
        yield name, {name: sampled}, _plan_baseline(config.controls.max_pairs)


def _plan_checkpoint(config: Config, stimuli: Stimuli) -> Iterator[_TaskInputs]:
    for name in select_example_phenomena(stimuli):
        parts = Part("ranking", "ranking", {}), Part("2 folds", "folds", {"folds": 2})
        yield (
            name,
            {name: stimuli.pairs[name]},
            (*parts, Part("accuracy", "accuracy", {"pairs": config.controls.max_pairs}, 1)),
        )


def _check_confounds(config: Config, stimuli: tuple[Stimuli, ...]) -> None:
    all_pairs = [pairs for benchmark in stimuli for pairs in benchmark.pairs.values()]
    for name in config.controls.confounds:
        if name not in MEASURED and not any(get_metadata_columns(pairs, name) for pairs in all_pairs):
            raise InputError(
                f"controls.confounds: {name!r} is no metadata column of these benchmarks, nor one of: "
                f"{', '.join(MEASURED)}."
            )
