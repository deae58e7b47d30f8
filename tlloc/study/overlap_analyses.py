"""The paper's analyses of what phenomena, benchmarks and languages share."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

import tlloc
from tlloc import aggregate
from tlloc.aggregate.breakdown import Relation
from tlloc.aggregate.views import describe_outcome
from tlloc.core.errors import NotApplicableError
from tlloc.results.formatting import format_correlation, join_phrases
from tlloc.study.benchmark_results import BenchmarkResults, FindingDraft
from tlloc.study.finding_text import (
    describe_scope,
    format_conclusion,
    format_mean_percents,
    format_percents,
    format_verdict,
)
from tlloc.study.stimuli import Stimuli
from tlloc.study.stored_results import SetsByModel

_CATEGORY_ALIASES = {"number_agreement": "subject_verb_agreement"}  # Gulordava's, as the paper uses it


def analyze_overlap_matrix(results: BenchmarkResults) -> Iterator[FindingDraft]:
    stored = results.stored
    stimuli = results.stimuli
    measures = {}
    for model, equal_sets in stored.get_equal_sample_unit_sets(stimuli).items():
        sets = results.get_unit_sets()[model]
        rankings = {n: replace(r, t_tests=None) for n, r in stored.iter_parts(model, stimuli, "ranking") if n in sets}
        consistencies = stored.get_consistency_table(stimuli)
        valid = set(consistencies["phenomenon"][consistencies["model"] == model]) if len(consistencies) else set()
        halves = {name: folds for name, folds in stored.iter_parts(model, stimuli, "2 folds") if name in valid}
        equal_rankings = {
            name: ranking for name, ranking in stored.iter_parts(model, stimuli, "equal pairs") if name in equal_sets
        }
        equal_rankings = {name: rankings[name] for name in equal_sets if name in rankings} | equal_rankings
        if len(rankings) > 1:
            measures[model] = aggregate.overlap_measures(rankings, halves, equal_rankings, results.config.percent)
    table = aggregate.overlap_matrix(measures, results.categories)
    cells = table.to_frame()
    yield FindingDraft(
        "overlap",
        "All pairwise overlaps",
        table,
        f"Two phenomena share {cells['overlap'].mean():.1f}% of their units on average, where their layer profiles "
        f"alone would give {cells['layer_chance'].mean():.1f}%.",
        "Categories are outlined. The menu shows other measures of the same cells; a blank cell cannot be measured.",
    )
    if stimuli.runs_controls and not stimuli.is_multilingual:
        tables = {
            m: aggregate.agreement_overlap(table.by_model(m), **results.kinds, permutations=0) for m in table.measures
        }
        summary = aggregate.compare_settings({m.replace("_", " "): t for m, t in tables.items()}, "measure")
        means = dict(summary.averages().get("other_agreement", {}))
        phrases = {
            "overlap": "as it is",
            "layer chance": "by layer profiles alone",
            "corrected": "corrected for reliability",
            "equal pairs": "with equal numbers of pairs",
        }
        if values := format_percents(means, phrases):
            yield FindingDraft(
                "agreement_overlap_by_measure",
                "Agreement overlap by other measures",
                replace(summary, measure="units shared (%), or correlation × 100"),
                f"The overlap of different kinds of agreement is {values}.",
                "Corrected: above chance, as a share of what the two sets' own consistency allows. Correlation: "
                "Spearman's rho of all units' scores, with no threshold.",
            )


def analyze_categories(results: BenchmarkResults) -> Iterator[FindingDraft]:
    results.check_categories()
    table = aggregate.category_overlap(
        results.overlaps, results.categories, partial_on=results.similarity, seed=results.config.seed
    )
    values = format_mean_percents(table, {"within": "of their units within a category", "across": "across categories"})
    simple_test, partial_test = table.tests
    yield FindingDraft(
        "category_overlap",
        "Within and across categories",
        table,
        f"Phenomena share {values}."
        + format_verdict(
            simple_test, "Random categories would rarely give that", "Random categories could well give that"
        )
        + format_verdict(
            partial_test,
            "The structure remains given what the stimuli share",
            "None is evident given what the stimuli share",
        ),
        "For each category: the mean overlap of each pair of its phenomena, and of its phenomena with all others.",
        headline=True,
        conclusion=format_conclusion(
            simple_test,
            "Phenomena of one category use more of the same units than unrelated ones do",
            "Phenomena of one category are not clearly more alike than unrelated ones",
            f"they share {format_mean_percents(table, {'within': 'of their units'})}",
        ),
    )


def analyze_agreement(results: BenchmarkResults) -> Iterator[FindingDraft]:
    results.check_categories()
    stimuli = results.stimuli
    english = results.reference
    with_english = None
    if english.languages == {"eng"} and stimuli.languages - {"eng"}:
        english_categories = {c: [english.qualify_name(n) for n in names] for c, names in english.categories.items()}
        short_names = {stimuli.qualify_name(name): name for name in stimuli.phenomena}
        tables = results.stored.compute_overlaps(stimuli, english)
        with_english = {model: table.rename(index=short_names) for model, table in tables.items()}, english_categories
    table = aggregate.agreement_overlap(
        results.overlaps, **results.kinds, english=with_english, partial_on=results.similarity, seed=results.config.seed
    )
    phrases = {
        "within": "of their units within a kind",
        "other_agreement": "with other kinds of agreement",
        "non_agreement": "with other phenomena",
    }
    phrases |= {"english_agreement": "with English agreement", "english_non_agreement": "with other English phenomena"}
    claims = (
        "Kinds of agreement share more than other categories do",
        "It is not evident that kinds of agreement share more than other categories do",
    )
    yield FindingDraft(
        "agreement_overlap",
        "The kinds of agreement",
        table,
        f"Agreement phenomena share {format_mean_percents(table, phrases)}." + format_verdict(table.tests[0], *claims),
        "For each kind of agreement, the mean overlap of its phenomena with each group.",
        headline=True,
        conclusion=format_conclusion(
            table.tests[0], *claims, f"they share {format_mean_percents(table, {'other_agreement': 'of their units'})}"
        ),
    )


def analyze_lexical_control(results: BenchmarkResults) -> Iterator[FindingDraft]:
    stimuli = results.stimuli
    sources = [other for other in results.stored.stimuli if other.lexical_controls]
    source = next(
        (other for other in sources if other is stimuli or (stimuli is results.reference and not other.phenomena)), None
    )
    if source is None or not stimuli.agreement:
        raise NotApplicableError("This needs agreement phenomena, and pairs in the category lexical_control.")
    controls = source.lexical_controls
    overlaps = results.overlaps
    if source is not stimuli:
        short_names = {s.qualify_name(name): name for s in (stimuli, source) for name in s.pairs}
        overlaps = {
            m: t.rename(index=short_names, columns=short_names)
            for m, t in results.stored.compute_overlaps(stimuli, source).items()
        }
    table = aggregate.lexical_overlap(overlaps, results.categories, controls, agreement=stimuli.agreement)
    if not set(controls) & set(table.conditions):
        raise NotApplicableError("No lexical control has a result.")
    phrases = {name: f"with {name}" for name in controls} | {"other_agreement": "with other kinds of agreement"}
    yield FindingDraft(
        "lexical_control",
        "The lexical control",
        table,
        f"Against the lexical controls, agreement phenomena share {format_mean_percents(table, phrases)}.",
        "In a lexical control a noun or a verb is swapped for another, and the sentence stays grammatical.",
        headline=True,
    )


def analyze_shared_units(results: BenchmarkResults) -> Iterator[FindingDraft]:
    if len(results.stimuli.phenomena) < 2:
        raise NotApplicableError("Overlap needs at least two phenomena.")
    table = aggregate.shared_units(results.get_unit_sets(), **results.kinds)
    top = table.to_frame().nlargest(1, "phenomena").iloc[0]
    sentence = (
        f"The most widely shared unit, {top['unit']} of {top['model']}, is selected by {top['phenomena']} of "
        f"{top['out_of']} phenomena."
    )
    yield FindingDraft(
        "shared_units", "Widely shared units", table, sentence, "How many phenomena have each unit in their top."
    )


def analyze_generalization(results: BenchmarkResults) -> Iterator[FindingDraft]:
    first = results.stimuli
    if first is not results.reference:
        return
    others = [s for s in results.stored.stimuli if s is not first and s.phenomena and not s.is_multilingual]
    comparisons = {}
    for other in others:
        for category, names in other.categories.items():
            first_names = results.categories.get(category) or results.categories.get(
                _CATEGORY_ALIASES.get(category, "")
            )
            if first_names and (
                other_names := [
                    n
                    for n in names
                    if other.language_by_phenomenon[n] in (None, *first.languages) or not first.languages
                ]
            ):
                comparisons[f"{other.label}: {category}"] = (
                    list(map(first.qualify_name, first_names)),
                    list(map(other.qualify_name, other_names)),
                )
    if not comparisons:
        raise NotApplicableError(
            "This needs a second benchmark in the same language, with a category of the same name."
        )
    rows = pd.concat([_get_qualified_consistency(results, stimuli) for stimuli in (first, *others)])
    table = aggregate.generalization(
        results.stored.compute_overlaps(first, *others),
        comparisons,
        consistency=aggregate.consistency(rows) if len(rows) else None,
        chance=rows["chance"].mean() if len(rows) else None,
    )
    phrases = {
        "across": "of their units across benchmarks",
        "within_first": f"within {first.label}",
        "within_second": "within the other",
    }
    yield FindingDraft(
        "generalization",
        "Generalization to other benchmarks",
        table,
        f"Phenomena of the same category share {format_mean_percents(table, phrases)}, on average over "
        f"{describe_scope(table)}.",
        f"The first benchmark is {first.label}. Within a side of one phenomenon, the figure is its consistency.",
        headline=True,
    )


def analyze_languages(results: BenchmarkResults) -> Iterator[FindingDraft]:
    stimuli, config = results.stimuli, results.config
    if not stimuli.is_multilingual:
        return
    size = stimuli.get_equal_sample_size(config.languages.equal_pairs)
    variants = [
        ("equal_pairs", f"{size:,} pairs of each language", results.stored.get_equal_sample_unit_sets(stimuli)),
        ("all_pairs", "all pairs of each language", results.get_unit_sets()),
    ]
    groups = {
        c: names
        for c, names in (results.categories or {"": stimuli.phenomena}).items()
        if stimuli.spans_languages(names)
    }
    for category, names in groups.items():
        for rank, (variant, pairs, sets) in enumerate(variants[::-1] if config.protocol == "paper" else variants):
            relation = _compare_languages(results, sets, names, use_sizes=variant == "all_pairs")
            sentence = _describe_languages(relation, pairs)
            yield FindingDraft(
                f"languages_{variant}" + (f"_{category}" if len(groups) > 1 else ""),
                f"Across languages{f', {category}' if category else ''}: {pairs}",
                relation,
                sentence,
                f"Each point is a pair of languages. {'. '.join(relation.notes)}.",
                headline=rank == 0,
                conclusion=_conclude_languages(relation) if rank == 0 else "",
            )


def _conclude_languages(relation: Relation) -> str:
    test = relation.tests[0]
    evidence = f"the correlation is {format_correlation(test.value)} over {test.n} languages"
    claims = "Languages with similar syntax share more units", "Similar languages do not clearly share more units"
    return format_conclusion(test, *claims, evidence)


def _describe_languages(relation: Relation, pairs: str) -> str:
    first, *others = relation.tests
    claim = format_verdict(
        first, "overlap rises with syntactic similarity", "overlap does not evidently follow syntactic similarity"
    )
    sentence = f"With {pairs}, over {first.n} languages," + (claim or " overlap does not vary enough to be correlated.")
    # The last partial test controls for all covariates.
    for test in [test for test in others if test.given][-1:]:
        sentence += f" Given {join_phrases(test.given)}: {describe_outcome(test)}."
    for test in (test for test in others if not test.given):
        sentence += f" Against the smaller language's number of pairs: {describe_outcome(test)}."
    return sentence


def _compare_languages(results: BenchmarkResults, sets: SetsByModel, names: list[str], *, use_sizes: bool) -> Relation:
    stimuli = results.stimuli
    source = results.config.languages.similarity
    codes = {code: name for name in names if (code := stimuli.language_by_phenomenon[name])}
    sets_by_model = {
        model: {code: model_sets[name] for code, name in codes.items() if name in model_sets}
        for model, model_sets in sets.items()
    }
    return aggregate.language_overlap(
        {model: tlloc.overlap(model_sets) for model, model_sets in sets_by_model.items() if model_sets},
        None if source.lower() == "uriel" else source,
        sizes={code: len(stimuli.pairs[name]) for code, name in codes.items()} if use_sizes else None,
        seed=results.config.seed,
    )


def _get_qualified_consistency(results: BenchmarkResults, stimuli: Stimuli) -> pd.DataFrame:
    rows = results.stored.get_consistency_table(stimuli)
    return rows.assign(phenomenon=rows["phenomenon"].map(stimuli.qualify_name)) if len(rows) else rows
