"""The paper's analyses of single phenomena: the consistency of their units, and the effect of ablating them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tlloc import aggregate
from tlloc.aggregate.breakdown import Breakdown, Relation
from tlloc.aggregate.views import describe_condition, describe_outcome
from tlloc.core.errors import NotApplicableError
from tlloc.results.formatting import join_phrases
from tlloc.study.benchmark_results import BenchmarkResults, FindingDraft
from tlloc.study.finding_text import describe_scope, format_estimate, format_mean_percents, format_percents


def analyze_consistency(results: BenchmarkResults) -> Iterator[FindingDraft]:
    for folds in sorted({2, *results.config.folds}):
        table = results.consistency if folds == 2 else results.get_consistency(f"{folds} folds")
        means = table.means
        subject = "Two halves" if folds == 2 else f"All {folds} folds"
        chance = f"{means['chance']:.2g}%" if means["chance"] >= 0.01 else "under 0.01%"
        yield FindingDraft(
            "consistency" if folds == 2 else f"consistency_{folds}_folds",
            "Consistency" if folds == 2 else f"Consistency over {folds} folds",
            table,
            f"{subject} of the pairs share {means['consistency']:.1f}% of their {results.top} of units, on average "
            f"over {describe_scope(table)}; the control gives {means['control']:.1f}%, and chance {chance}.",
            f"The share of the {results.top} that each of {folds} folds selects on its own. The control labels the "
            "good sentences good and bad in turn, so that there is nothing to find.",
            headline=folds == 2,
            conclusion=_conclude_consistency(table) if folds == 2 else "",
        )


def _conclude_consistency(table: Breakdown) -> str:
    estimate_text, (low, _) = format_estimate(table, table.averages()["consistency"])
    claim = (
        "The same units are found again"
        if low > table.means["control"]
        else "It is unclear whether the units replicate"
    )
    return f"{claim} on other sentences: two halves of the pairs share {estimate_text} of their units."


def _conclude_ablation(table: Breakdown) -> str:
    rows = table.averages()
    baseline = "random" if "random" in table.means else "intact"
    estimate_text, (low, high) = format_estimate(table, rows[baseline] - rows["ablated"], " points")
    claim = "lowers accuracy" if low > 0 else "raises accuracy" if high < 0 else "has no clear effect on accuracy"
    baseline_clause = " beyond that for random units" if baseline == "random" else ""
    return f"Switching these units off {claim}: the drop{baseline_clause} is {estimate_text}."


def analyze_ablation(results: BenchmarkResults) -> Iterator[FindingDraft]:
    fills = _get_fills(results)
    for fill in fills:
        table = results.get_ablation(fill)
        means = table.means
        pair_counts = table.to_frame()["pairs"]
        random_clause = f", and random units take it to {means['random']:.1f}%" if "random" in means else ""
        damage_clause = (
            f" Loss on unrelated text rises by {means['damage']:z.2f} nats per token." if "damage" in means else ""
        )
        yield FindingDraft(
            f"{fill}_ablation",
            f"{fill.capitalize()} ablation",
            replace(table, title=f"Accuracy under {fill} ablation"),
            f"{fill.capitalize()} ablation of a phenomenon's units takes held-out accuracy from {means['intact']:.1f}% "
            f"to {means['ablated']:.1f}%{random_clause}.{damage_clause}",
            f"Units are selected on one half of the pairs, and ablated on up to {pair_counts.max():,} pairs of the "
            f"other. The table has each drop's interval, and as damage the rise in loss on unrelated text. "
            + " ".join(note + "." for note in table.notes),
            headline=fill == fills[0],
            conclusion=_conclude_ablation(table) if fill == fills[0] else "",
        )


def analyze_zero_vs_mean(results: BenchmarkResults) -> Iterator[FindingDraft]:
    if {"zero", "mean"} <= set(_get_fills(results)):
        relation = aggregate.zero_vs_mean(results.get_ablation("zero"), results.get_ablation("mean"))
        yield _draft_correlation("zero_vs_mean", relation, "the drops under zero and under mean ablation")


def analyze_consistency_vs_ablation(results: BenchmarkResults) -> Iterator[FindingDraft]:
    relation = aggregate.consistency_vs_ablation(results.consistency, results.get_ablation(_get_fills(results)[0]))
    yield _draft_correlation("consistency_vs_ablation", relation, "consistency and the drop under ablation")


def analyze_percentages(results: BenchmarkResults) -> Iterator[FindingDraft]:
    def compute_category_overlap(percent: float) -> Breakdown:
        results.check_categories()
        overlaps = results.stored.compute_overlaps(results.stimuli, percent=percent)
        return aggregate.category_overlap(overlaps, results.categories, permutations=0)

    config = results.config
    # Values are (analysis, the condition reported in the sentence, that condition's label).
    analyses: dict[str, tuple[Callable[[float], Breakdown], str, str]] = {
        "consistency": (partial(results.get_consistency, "2 folds"), "consistency", "Consistency"),
        "ablation": (
            lambda percent: results.get_ablation(_get_fills(results)[0], percent),
            "ablated",
            "Ablated accuracy",
        ),
        "category_overlap": (compute_category_overlap, "within", "Overlap within a category"),
    }
    for name, (analysis, condition, label) in analyses.items():
        tables = {}
        for percent in sorted({*results.stored.percents, *config.ablation.percents}):
            with suppress(NotApplicableError):
                tables[f"{percent:g}%"] = analysis(percent)
        if len(tables) > 1 and condition in (table := aggregate.compare_settings(tables, "percentage")).conditions:
            values = format_percents(
                dict(table.averages()[condition]), {percent: f"at the top {percent}" for percent in tables}
            )
            title = f"{describe_condition(name).capitalize()} by percentage"
            caption = "The same analysis, selecting other shares of the units."
            yield FindingDraft(f"{name}_by_percentage", title, table, f"{label} is {values}.", caption)


def analyze_sublayers(results: BenchmarkResults) -> Iterator[FindingDraft]:
    if not results.config.sublayers:
        return
    if not (sets := results.get_unit_sets("sublayers")):
        raise NotApplicableError("No phenomenon has this result.")
    table = aggregate.site_shares(sets)
    shares = format_mean_percents(table, {"attn_out": "are attention outputs", "mlp_out": "are MLP outputs"})
    caption = "One ranking of the attention outputs and the MLP outputs of all layers together."
    yield FindingDraft(
        "attention_vs_mlp", "Attention against MLP", table, f"Of the {results.top} of both, {shares}.", caption
    )
    yield _draft_depth("depth_of_attention_and_mlp", "Attention and MLP units by depth", aggregate.depth_profile(sets))


def analyze_depth(results: BenchmarkResults) -> Iterator[FindingDraft]:
    yield _draft_depth("depth", "Units by depth", aggregate.depth_profile(results.get_unit_sets()))


def _draft_depth(name: str, title: str, table: Breakdown) -> FindingDraft:
    shares = table.averages()[list(table.conditions)]
    means = [(site, (shares[site] * shares.index).sum() / total) for site, total in shares.sum().items() if total]
    sentence = join_phrases(f"{mean:.2f} for {describe_condition(site)}" for site, mean in means)
    caption = "Where the selected units of all phenomena lie, from the first block (0) to the last (1)."
    return FindingDraft(name, title, table, f"The mean relative depth of the selected units is {sentence}.", caption)


def _draft_correlation(name: str, relation: Relation, label: str) -> FindingDraft:
    test = relation.tests[0]
    sentence = f"The correlation over {test.n} phenomena between {label}: {describe_outcome(test)}."
    caption = "A point for each phenomenon. Those of one category are alike, so the p-value is on the low side."
    return FindingDraft(name, relation.title, relation, sentence, caption)


def _get_fills(results: BenchmarkResults) -> list[str]:
    if not results.config.ablation.fills or not results.stimuli.entry.ablate:
        raise NotApplicableError("Ablation is switched off in the configuration.")
    return list(dict.fromkeys(results.config.ablation.fills))
