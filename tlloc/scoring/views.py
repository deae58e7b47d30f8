"""Text summaries of scores and tokenizations."""

from collections.abc import Sequence

import numpy as np

from tlloc.results.formatting import format_count
from tlloc.results.rendering import MAX_DISPLAY_ROWS, Cell, Summary, summarize
from tlloc.scoring.metrics import DIFFERENCE, FUNCTION, KL, PROBABILITY
from tlloc.scoring.scores import ItemScores, Scores, TextScores
from tlloc.scoring.tokenization import TextTokenization, Tokenization
from tlloc.stimuli.positions import describe_positions
from tlloc.stimuli.texts import Texts
from tlloc.units.views import describe_source

_MAX_POSITION_ROWS = 40
_METRICS = {
    DIFFERENCE: ("logit difference", "nats"),
    PROBABILITY: ("probability difference", ""),
    KL: ("KL divergence", "nats"),
    FUNCTION: ("custom metric", ""),
}


def describe_accuracy(scores: ItemScores) -> str:
    tie_count = scores.ties if isinstance(scores, Scores | TextScores) else 0
    ties = f"; {format_count(tie_count, 'tie')} counted as wrong" if tie_count else ""
    return f"{scores.accuracy:.1%}  (95% CI {100 * scores.interval.low:.1f} to {100 * scores.interval.high:.1f}{ties})"


def describe_metric(scores: ItemScores) -> tuple[str, str]:
    """Return the name of a text's score, and its unit."""
    stimuli = scores.stimuli
    if scores.metric == DIFFERENCE and stimuli.answers is None:
        position_clause = describe_positions(getattr(stimuli, "score_positions", None)).removeprefix(",")
        return (
            f"log-probability{position_clause}",
            "nats per token" if scores.protocol.sentence_score == "mean" else "nats",
        )
    if scores.metric == DIFFERENCE and isinstance(stimuli, Texts) and not stimuli.has_wrong_answers:
        return "log-probability of the answer", "nats"
    return _METRICS[scores.metric]


def describe_difference(scores: Scores) -> str:
    """Name the difference between the good and the bad score."""
    name = describe_metric(scores)[0]
    return "log-probability difference" if name == "log-probability" else f"good-bad gap in {name}"


@summarize.register
def _summarize_scores(scores: Scores) -> Summary:
    name, unit = describe_metric(scores)
    facts = [("accuracy", describe_accuracy(scores))] if scores.has_accuracy else []
    facts.append(
        (f"mean {name}", f"{scores.good.mean():z.3g} on good, {scores.bad.mean():z.3g} on bad {unit and f'({unit})'}")
    )
    return Summary("Scores", [("from", describe_source(scores)), *facts])


def describe_correctness(scores: TextScores) -> str:
    return "right answer likelier than wrong" if scores.is_greedy is None else "greedy decoding gives the answer"


def describe_fraction_correct(scores: TextScores) -> str:
    if len(scores.values) == 1:
        return "yes" if scores.accuracy else "no"
    return f"{scores.correct.sum():,} of {len(scores.values):,}: {describe_accuracy(scores)}"


@summarize.register
def _summarize_text_scores(scores: TextScores) -> Summary:
    name, unit = describe_metric(scores)
    facts = [("from", describe_source(scores)), (f"mean {name}", f"{scores.values.mean():z.3f} {unit}".rstrip())]
    if scores.loss is not None:
        facts.append(("loss", f"{scores.loss:.3f} nats per token"))
    if scores.has_accuracy:
        facts.append((describe_correctness(scores), describe_fraction_correct(scores)))
    rows = [
        [text, f"{value:z.3f}"]
        for text, value in zip(scores.stimuli.strings[:MAX_DISPLAY_ROWS], scores.values, strict=False)
    ]
    return Summary("Scores", facts, ["text", name], rows, len(scores.values) - len(rows))


@summarize.register
def _summarize_tokenization(report: Tokenization) -> Summary:
    flags = {
        "differ where units are read": report.differs_where_read,
        "unequal token counts": report.unequal_length,
        "identical": report.identical,
        "repeat an earlier pair": report.duplicate,
    }
    facts = [
        (label, f"{np.count_nonzero(flag):,} of {format_count(len(flag), 'pair')}") for label, flag in flags.items()
    ]
    if report.unknown is not None:
        total = sum(map(len, report.good + report.bad))
        facts.append(("unknown tokens", f"{report.unknown.sum():,} of {format_count(total, 'token')}"))
    rows = [
        [
            _format_tokens(report.good[index], report.read_good[index]),
            _format_tokens(report.bad[index], report.read_bad[index]),
            "none" if first < 0 else f"token {first}",
            *("·".join(side[index]) for side in (report.right, report.wrong) if side),
        ]
        for index, first in enumerate(report.first_difference[:MAX_DISPLAY_ROWS])
    ]
    header = [
        "good (marked where read)",
        "bad",
        "first difference",
        *(["right answer", "wrong answer"] if report.right else []),
    ]
    return Summary("Tokens", [("from", describe_source(report)), *facts], header, rows, len(report.good) - len(rows))


@summarize.register
def _summarize_text_tokenization(report: TextTokenization) -> Summary:
    token_count = sum(map(len, report.tokens))
    facts = [
        ("from", describe_source(report)),
        ("unknown tokens", f"{report.unknown.sum():,} of {format_count(token_count, 'token')}"),
    ]
    answers = {name: side for name, side in (("answer", report.right), ("wrong answer", report.wrong)) if side}
    rows: list[list[Cell]]
    if len(report.tokens) == 1 and token_count <= _MAX_POSITION_ROWS:
        facts += [(name, " ".join(map(repr, side[0]))) for name, side in answers.items()]
        rows = [
            [str(position), [(repr(token), position in range(*report.read[0]))], str(token_id)]
            for position, (token, token_id) in enumerate(zip(report.tokens[0], report.ids[0], strict=True))
        ]
        return Summary("Tokens", facts, ["position", "token (marked where read)", "id"], rows)
    rows = [
        [
            _format_tokens(tokens, report.read[index]),
            str(len(tokens)),
            *("·".join(side[index]) for side in answers.values()),
        ]
        for index, tokens in enumerate(report.tokens[:MAX_DISPLAY_ROWS])
    ]
    header = ["text (marked where read)", "tokens", *answers]
    return Summary("Tokens", facts, header, rows, len(report.tokens) - len(rows))


def _format_tokens(tokens: Sequence[str], read: Sequence[int]) -> Cell:
    pieces = [piece for i, token in enumerate(tokens) for piece in (("·", False), (token, read[0] <= i < read[1]))]
    return pieces[1:]
