"""Runs every analysis on every benchmark, and collects the findings into a study."""

import json
from importlib.metadata import PackageNotFoundError, version
from importlib.resources import files
from platform import python_version
from typing import Any

from tqdm import tqdm

from tlloc.core.errors import InputError, NotApplicableError
from tlloc.study import controls, overlap_analyses, replication
from tlloc.study.benchmark_results import BenchmarkResults, FindingDraft
from tlloc.study.plan import Plan
from tlloc.study.result import Finding, Study, StudyFailure, sanitize_file_name
from tlloc.study.stimuli import Stimuli
from tlloc.study.store import Store
from tlloc.study.stored_results import StoredResults

# In the order of the report.
ANALYSES = {
    "consistency": replication.analyze_consistency,
    "ablation": replication.analyze_ablation,
    "zero against mean ablation": replication.analyze_zero_vs_mean,
    "consistency against ablation": replication.analyze_consistency_vs_ablation,
    "categories": overlap_analyses.analyze_categories,
    "kinds of agreement": overlap_analyses.analyze_agreement,
    "all pairwise overlaps": overlap_analyses.analyze_overlap_matrix,
    "lexical control": overlap_analyses.analyze_lexical_control,
    "shared units": overlap_analyses.analyze_shared_units,
    "generalization": overlap_analyses.analyze_generalization,
    "languages": overlap_analyses.analyze_languages,
    "other percentages": replication.analyze_percentages,
    "depth": replication.analyze_depth,
    "attention against MLP": replication.analyze_sublayers,
    "overlap under controls": controls.analyze_confounds,
    "consistency under controls": controls.analyze_controlled_consistency,
    "significance and stability": controls.analyze_certainty,
    "consistency curves": controls.analyze_consistency_curves,
    "specificity": controls.analyze_specificity,
    "dose curves": controls.analyze_dose_curves,
    "training": controls.analyze_training,
}
_LIBRARIES = ("tlloc", "transformer-lens", "transformers", "torch", "numpy", "scipy")


def build_study(plan: Plan, store: Store, failures: list[StudyFailure]) -> Study:
    stored = StoredResults(plan, store)
    findings = dict[str, Finding]()
    skipped = list[StudyFailure]()
    failures = [*plan.failures, *failures]
    by_benchmark = [BenchmarkResults(stored, stimuli) for stimuli in plan.stimuli if stimuli.phenomena]
    steps = [
        (results, *analysis)
        for results in by_benchmark
        if any(results.get_unit_sets().values())
        for analysis in ANALYSES.items()
    ]
    for results, name, analysis in tqdm(steps, desc="Summing up", unit=" analyses", delay=2, leave=False):
        label = results.stimuli.label
        try:
            for draft in analysis(results):
                finding = _finalize_draft(draft, results, findings)
                findings[finding.name] = finding
        except NotApplicableError as error:
            skipped.append(StudyFailure(str(error), name, benchmark=label))
        except Exception as error:  # a failed analysis must not abort the report
            message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            failures.append(StudyFailure(message, name, benchmark=label))
    if len(stored.models) < 2:
        skipped.append(StudyFailure("This needs at least two models.", "tests over models"))
    return Study(
        tuple(findings.values()),
        (*failures, *stored.failures),
        (*skipped, *stored.left_out),
        plan.config.model_dump(exclude_none=True),
        {model: _describe_model(model, plan, stored) for model in stored.models},
        {stimuli.label: _describe_benchmark(stimuli) for stimuli in plan.stimuli},
        {"python": python_version()} | {name: _get_library_version(name) for name in _LIBRARIES},
        stored.keys,
    )


def _finalize_draft(draft: FindingDraft, results: BenchmarkResults, findings: dict[str, Finding]) -> Finding:
    stem = f"{sanitize_file_name(results.stimuli.label)}/{sanitize_file_name(draft.name)}"
    stems = {finding.file_stem for finding in findings.values()}
    name = next(
        n for i in range(len(findings) + 1) if (n := f"{stem}_{i + 1}" if i else stem).replace("/", "_") not in stems
    )
    published = _read_published_values(results).get(draft.name, {})
    return Finding(
        name,
        results.stimuli.label,
        draft.title,
        draft.sentence,
        draft.caption.strip(),
        draft.result,
        draft.headline,
        published,
        draft.conclusion,
    )


def _read_published_values(results: BenchmarkResults) -> dict[str, Any]:
    """Return the paper's values, which apply only to the top 1%. The built-in sample is compared with BLiMP's."""
    name = results.stimuli.name.partition("-converted-")[0]
    values = json.loads(files(__package__).joinpath("published.json").read_bytes())
    return dict(values.get("blimp" if name == "sample" else name, {})) if results.config.percent == 1 else {}


def _describe_model(model: str, plan: Plan, stored: StoredResults) -> str:
    spec = next(task.spec for task in plan.tasks if task.spec.label == model)
    facts = [f"revision {spec.commit[:12]}", spec.dtype]
    rankings = (ranking for stimuli in plan.stimuli for _, ranking in stored.iter_parts(model, stimuli, "ranking"))
    if ranking := next(rankings, None):
        facts += [f"{ranking.grid.size:,} units at {ranking.sites[0]}", f"pooling {ranking.pooling}"]
        facts += ["scored by pseudo-log-likelihood"] * ranking.model.masked
    return ", ".join(facts)


def _describe_benchmark(stimuli: Stimuli) -> str:
    sizes = sorted(map(len, stimuli.pairs.values())) or [0]
    size_range = " to ".join(dict.fromkeys(f"{size:,}" for size in (sizes[0], sizes[-1])))
    count_text = f"{len(stimuli.pairs)} {'phenomenon' if len(stimuli.pairs) == 1 else 'phenomena'}"
    return f"{count_text} of {size_range} pairs" + (f". {stimuli.citation}" if stimuli.citation else "")


def _get_library_version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return "not installed"
