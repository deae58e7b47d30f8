"""Summaries of pairs, texts and benchmarks, for display."""

from collections.abc import Sequence

from tlloc.core.errors import format_name_list
from tlloc.results.formatting import format_count
from tlloc.results.rendering import MAX_DISPLAY_ROWS, Cell, Summary, summarize
from tlloc.stimuli.answers import Answer, get_answer_members
from tlloc.stimuli.benchmarks.benchmark import Benchmark
from tlloc.stimuli.pairs import Pairs, Stimuli
from tlloc.stimuli.positions import describe_positions
from tlloc.stimuli.texts import Texts
from tlloc.stimuli.words import mark_differences


def describe_amount(pairs: Stimuli) -> str:
    if isinstance(pairs, Texts):
        return format_count(len(pairs), "text")
    if pairs.paired:
        return format_count(len(pairs), "pair" if pairs.answers is None else "prompt pair")
    return f"{len(pairs.good):,} good and {len(pairs.bad):,} bad sentences, unpaired"


@summarize.register
def _summarize_pairs(pairs: Pairs) -> Summary:
    displayed_pairs = pairs[:MAX_DISPLAY_ROWS]
    header = ["good", "bad"]
    rows = list[list[Cell]]()
    for good, bad in zip(displayed_pairs.good, displayed_pairs.bad, strict=False):
        rows.append([mark_differences(good, bad), mark_differences(bad, good)] if pairs.paired else [good, bad])
    if displayed_pairs.answers:
        header += ["right answer", "wrong answer"]
        rows = [
            [*row, *map(_format_answer, answers)] for row, answers in zip(rows, displayed_pairs.answers, strict=True)
        ]
    title = f"{pairs.name}: {describe_amount(pairs)}" if pairs.name else describe_amount(pairs)
    facts = [("regions", format_name_list(pairs.regions))] if pairs.layouts else []
    facts += [("metadata", format_name_list(pairs.metadata))] if pairs.metadata else []
    return Summary(title, facts, header, rows, len(pairs) - len(rows))


@summarize.register
def _summarize_texts(texts: Texts) -> Summary:
    displayed_texts = texts[:MAX_DISPLAY_ROWS]
    groups = displayed_texts.answer_groups or [()] * len(displayed_texts)
    rows = [[text, *map(_format_answer, group)] for text, group in zip(displayed_texts, groups, strict=True)]
    header = ["text", "answer", "wrong answer"][: len(rows[0]) if rows else 1]
    facts = [("regions", format_name_list(texts.regions))] if texts.layouts else []
    facts += [("metadata", format_name_list(texts.metadata))] if texts.metadata else []
    if texts.score_positions is not None:
        facts.append(("scored", describe_positions(texts.score_positions).removeprefix(", ")))
    title = f"{texts.name}: {describe_amount(texts)}" if texts.name else describe_amount(texts)
    return Summary(title, facts, header, rows, len(texts) - len(rows))


@summarize.register
def _summarize_benchmark(benchmark: Benchmark) -> Summary:
    facts = {"language": benchmark.language, "by": benchmark.citation, "licence": benchmark.licence}
    groups = dict(benchmark.categories)
    if uncategorized := tuple(name for name in benchmark if benchmark.category_of(name) is None):
        groups["(none)"] = uncategorized
    rows = [
        [category, "yes" if category in benchmark.agreement else "", str(len(names)), _format_first_names(names)]
        for category, names in groups.items()
    ]
    return Summary(
        f"{benchmark.name}: {len(benchmark):,} {'phenomenon' if len(benchmark) == 1 else 'phenomena'}",
        [(label, text) for label, text in facts.items() if text],
        ["category", "agreement", "n", "phenomena"],
        rows,
    )


def _format_first_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def _format_answer(answer: Answer) -> str:
    labels = [f"token {member}" if isinstance(member, int) else repr(member) for member in get_answer_members(answer)]
    return labels[0] if len(labels) == 1 else f"any of {_format_first_names(labels)}"
