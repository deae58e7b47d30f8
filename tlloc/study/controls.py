"""Control analyses, which test whether a result is specific to agreement."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from tlloc import aggregate
from tlloc.aggregate.breakdown import ConsistencyCurve, get_frame_columns
from tlloc.aggregate.cross_ablation import CrossAblation
from tlloc.aggregate.inputs import make_breakdown
from tlloc.core.errors import NotApplicableError
from tlloc.localization.statistics import STATISTICS
from tlloc.results.formatting import format_count, format_number, join_phrases
from tlloc.stimuli.covariates import MEASURED
from tlloc.study.benchmark_results import BenchmarkResults, FindingDraft
from tlloc.study.finding_text import format_conclusion, format_mean_percents, format_percents, format_verdict
from tlloc.study.plan import format_checkpoint_label, format_untrained_label, select_example_phenomena
from tlloc.units.model_info import check_checkpoints_differ

_MAX_HEADLINES = 2  # per analysis, one for each model


def analyze_confounds(results: BenchmarkResults) -> Iterator[FindingDraft]:
    _check_applicable(results)
    settings = results.config.controls
    controlled = {MEASURED.get(name, name): results.get_unit_sets(f"control for {name}") for name in settings.confounds}
    if settings.untrained:
        controlled["untrained model"] = results.get_unit_sets("baseline", label_of=format_untrained_label)
    if not controlled:
        return
    table = aggregate.overlap_survival(results.get_unit_sets("baseline"), controlled, **results.kinds)
    rows = table.averages()
    valid_rows = rows
    sentence = "There is one kind of agreement, so only its overlap with other phenomena is controlled."
    conclusion_text = ""
    if "other_agreement" in rows:
        valid_rows = rows.dropna(subset="other_agreement")
        sentence, conclusion_text = _describe_survival(valid_rows, results.config.percent)
    if missing := [name for name in controlled if name not in valid_rows.index]:
        sentence += f" Too few phenomena allow a control for the {join_phrases(missing)}."
    yield FindingDraft(
        "controls",
        "Overlap under controls",
        table,
        sentence,
        f"Units are ranked on up to {settings.max_pairs:,} pairs, with each covariate regressed out in turn, or in the "
        "same architecture untrained. A phenomenon in which a covariate cannot be separated from grammaticality is "
        "left out of both sides of that row; the table counts those that remain.",
        headline=True,
        conclusion=conclusion_text,
    )


def _describe_survival(rows: pd.DataFrame, chance: float) -> tuple[str, str]:
    """Return a detailed sentence and a conclusion about the control with the lowest remaining overlap."""
    overlaps = rows["other_agreement"]
    name = rows["other_agreement"].idxmin()
    mildest_clause = f", and {overlaps.max():.1f}% under the mildest of {len(rows)}" if len(rows) > 1 else ""
    outcome = "stays above chance" if overlaps.min() > chance else "falls to chance"
    return (
        f"The control for the {name} leaves least: the overlap of different kinds of agreement goes from "
        f"{rows.loc[name, 'uncontrolled_other_agreement']:.1f}% to {overlaps.min():.1f}%.",
        f"The overlap between kinds of agreement {outcome} under the strictest control, that for the {name}: they "
        f"share {overlaps.min():.1f}% of their units{mildest_clause}.",
    )


def analyze_controlled_consistency(results: BenchmarkResults) -> Iterator[FindingDraft]:
    _check_applicable(results)
    stored = results.stored
    stimuli = results.stimuli
    tables = {}
    comparisons = {"no differing word in common": (stored.get_consistency_table(stimuli, "disjoint words"), "2 folds")}
    if results.config.controls.untrained:
        comparisons["untrained model"] = (
            stored.get_consistency_table(stimuli, "baseline folds", label_of=format_untrained_label),
            "baseline folds",
        )
    for name, (rows, baseline_part) in comparisons.items():
        if len(rows) and len(baseline_rows := stored.get_consistency_table(stimuli, baseline_part)):
            tables[name] = aggregate.consistency(baseline_rows), aggregate.consistency(rows)
    table = aggregate.consistency_survival(tables)
    phrases = {
        "untrained model": "in an untrained model",
        "no differing word in common": "in halves that share no differing word",
    }
    changes = join_phrases(
        f"from {row.uncontrolled:.1f}% to {row.consistency:.1f}% {phrases[name]} ({row.phenomena:.0f} phenomena)"
        for name, row in table.averages().iterrows()
    )
    yield FindingDraft(
        "consistency_controls",
        "Consistency under controls",
        table,
        f"Consistency goes {changes}.",
        "A unit that responds to one word cannot replicate in halves that share no differing word. What replicates "
        "in an untrained model owes nothing to learned grammar.",
        headline=True,
    )


def analyze_certainty(results: BenchmarkResults) -> Iterator[FindingDraft]:
    _check_applicable(results)
    if not results.config.controls.certainty:
        return
    rows = results.stored.get_metric_table(results.stimuli, "certainty")
    measure = "share of the top units (%)"
    phrases = {
        "significant": "are significant at a false discovery rate of 5%",
        "significant_by_permutation": "are significant by a permutation test",
        "stable": "are in the top in 80% of resamples",
    }
    table = make_breakdown(rows, "How certain the top units are", "phenomenon", list(phrases), measure)
    caption = "Benjamini-Hochberg; 1,000 swaps of good and bad, against the largest value of any unit; 200 resamples."
    sentence = f"Of the {results.top}, {format_mean_percents(table, phrases)}."
    yield FindingDraft("significance", "Significance and stability", table, sentence, caption)

    phrases = {name: f"by {STATISTICS[name].title}" for name in ("welch_t", "paired_t", "auroc")} | {
        "signed": "on signed activations"
    }
    table = make_breakdown(rows, "Top units that other statistics select too", "phenomenon", list(phrases), measure)
    sentence = f"Of the {results.top}, the share that is also selected is {format_mean_percents(table, phrases)}."
    yield FindingDraft(
        "statistics", "Other statistics", table, sentence, "Signed activations are ranked in both tails."
    )


def analyze_consistency_curves(results: BenchmarkResults) -> Iterator[FindingDraft]:
    by_phenomenon: dict[str, dict[str, ConsistencyCurve]] = {}
    for model in results.stored.models:
        for name, curve in results.stored.iter_parts(model, results.stimuli, "consistency curve"):
            by_phenomenon.setdefault(name, {})[model] = curve
    for name, curve_by_model in by_phenomenon.items():
        rows = pd.concat(curve.to_frame().assign(model=model) for model, curve in curve_by_model.items())
        title = f"Consistency of the {results.top} against the pairs in each sample"
        table = replace(
            next(iter(curve_by_model.values())), title=title, columns=get_frame_columns(rows), notes=(name,)
        )
        points = list(table.averages()["consistency"].items())
        n_min, low = points[0]
        n_max, high = points[-1]
        sentence = (
            f"Two samples share {low:.0f}% of their units with {n_min:,} pairs each, and {high:.0f}% with {n_max:,}."
        )
        caption = "The mean of five seeded divisions. A curve that still rises asks for more pairs."
        yield FindingDraft(f"pairs_needed_{name}", f"How many pairs? {name}", table, sentence, caption)


def analyze_specificity(results: BenchmarkResults) -> Iterator[FindingDraft]:
    _check_applicable(results)
    is_multi_model = len(results.stored.models) > 1
    for method in dict.fromkeys(results.config.controls.specificity):
        for model in results.stored.models:
            for _, matrix in results.stored.iter_parts(model, results.stimuli, f"specificity by {method}"):
                yield FindingDraft(
                    f"specificity_by_{method}" + f"_{model}" * is_multi_model,
                    f"Is ablation specific? Units of {model} by {method}",
                    matrix,
                    _describe_specificity(model, method, matrix),
                    "Each row's units are selected on half of its phenomenon's pairs, and ablated on held-out pairs of "
                    "each column. Categories are outlined. The test leaves out each category's effect on itself.",
                    headline=len(results.stored.models) <= _MAX_HEADLINES,
                    conclusion="" if is_multi_model else _conclude_specificity(method, matrix),
                )


def analyze_dose_curves(results: BenchmarkResults) -> Iterator[FindingDraft]:
    _check_applicable(results)
    is_multi_model = len(results.stored.models) > 1
    for model in results.stored.models:
        for name, curve in results.stored.iter_parts(model, results.stimuli, "dose"):
            last = curve.to_frame().iloc[-1]
            intact = curve.effects[0].intact.accuracy
            phrases = {
                "accuracy": "without the top ones",
                "bottom": "without the bottom ones",
                "random": "without random ones",
            }
            values = format_percents({column: 100 * last[column] for column in phrases}, phrases)
            yield FindingDraft(
                f"dose_{name}" + f"_{model}" * is_multi_model,
                f"Dose curve: {name}, {model}",
                curve,
                f"With {format_count(int(last['k']), 'unit')} ablated, accuracy goes from {intact:.1%} to {values}. "
                f"The top ones cost {format_number(last['damage'])} nats per token on unrelated text.",
                "Zero ablation of more and more units, on held-out pairs, beside the rise in loss on unrelated text.",
            )


def analyze_training(results: BenchmarkResults) -> Iterator[FindingDraft]:
    stored, stimuli = results.stored, results.stimuli
    for entry in (entry for entry in results.config.models if entry.checkpoints):
        labels = {
            Path(checkpoint).name: format_checkpoint_label(entry.display_name, checkpoint)
            for checkpoint in entry.checkpoints
        }
        results_by_part = {
            part: {step: dict(stored.iter_parts(label, stimuli, part)) for step, label in labels.items()}
            for part in ("ranking", "2 folds", "accuracy")
        }
        for name in select_example_phenomena(stimuli) if any(results_by_part["ranking"].values()) else ():
            rankings, halves, scores = (
                {step: by_name[name] for step, by_name in part.items() if name in by_name}
                for part in results_by_part.values()
            )
            check_checkpoints_differ({step: ranking.model for step, ranking in rankings.items()})
            table = aggregate.training(rankings, halves, scores, results.config.percent, model=entry.display_name)
            overlap_with_last = pd.Series(table.columns["shared_with_last"], table.columns["checkpoint"])
            sentence = (
                f"The first checkpoint has {overlap_with_last.iloc[0]:.0f}% of the last one's units, and "
                f"{overlap_with_last.ge(50).idxmax()} is the first to have half."
            )
            caption = "Each checkpoint's top units, against the last one's and the previous one's."
            yield FindingDraft(
                f"training_{name}_{entry.display_name}",
                f"Across training: {name}, {entry.display_name}",
                table,
                sentence,
                caption,
            )


def _describe_specificity(model: str, method: str, matrix: CrossAblation) -> str:
    blocks = matrix.blocks()
    if blocks.empty:
        return (
            f"In {model}, a phenomenon's units cost it {100 * matrix.drop.diagonal().mean():z.1f} points. A test of "
            "specificity needs two categories of agreement and two others."
        )
    row = blocks.loc["agreement units"]
    return (
        f"In {model}, agreement units chosen by {method} cost {row.own_category:z.1f} points on their own kind, "
        f"{row.on_agreement:z.1f} on other kinds of agreement and {row.on_other:z.1f} on other phenomena, at "
        f"{row.damage:z.2f} nats per token."
    ) + format_verdict(
        matrix.tests[0], "The effect is specific to agreement", "No specificity to agreement as a class is evident"
    )


def _conclude_specificity(method: str, matrix: CrossAblation) -> str:
    if not matrix.tests:
        return ""
    units = f"The units that {method} finds for one kind of agreement"
    evidence = f"switching them off does {matrix.tests[0].value:z.1f} points of harm that is specific to agreement"
    claims = f"{units} also serve the other kinds", f"{units} do not clearly serve the other kinds"
    return format_conclusion(matrix.tests[0], *claims, evidence)


def _check_applicable(results: BenchmarkResults) -> None:
    if not results.stimuli.entry.controls:
        raise NotApplicableError("The controls are switched off in the configuration.")
    if not results.stimuli.runs_controls:
        raise NotApplicableError("The controls need a category with 'agreement' in its name, and other phenomena.")
