"""Summaries of the logit lens and of direct effects, for display."""

import numpy as np
lazy import pandas as pd

from tlloc.core.errors import format_excerpt
from tlloc.decoding.decoded import DirectEffects, LogitLens, TopTokens
from tlloc.results.rendering import MAX_DISPLAY_ROWS, Summary, summarize
from tlloc.scoring.metrics import DIFFERENCE
from tlloc.scoring.scores import TextScores
from tlloc.scoring.views import describe_metric
from tlloc.stimuli.texts import Texts
from tlloc.units.unit import format_unit_name
from tlloc.units.views import describe_sites, describe_source


def format_decoded_axis_label(result: LogitLens | DirectEffects) -> str:
    stimuli = result.stimuli
    name, unit = describe_metric(TextScores(result.provenance, np.zeros(0), getattr(result, "metric", DIFFERENCE)))
    if not isinstance(stimuli, Texts):
        name = f"{name} on the good prompt" if stimuli.answers else f"good-bad difference in {name}"
    elif isinstance(result, DirectEffects) and _has_single_answers(result):
        name = "answer's logit minus the mean logit"
    return name + f" ({unit})" * bool(unit)


def describe_prediction(lens: LogitLens, top: TopTokens) -> str:
    """Describe the position at which the first text's `top` tokens are predicted."""
    strings = lens.stimuli.strings
    if top.at_difference:
        return f"where {format_excerpt(strings[0], 45)} and {format_excerpt(strings[len(lens.stimuli)], 45)} diverge"
    return f"after {format_excerpt(strings[0], 70)}"


def _has_single_answers(effects: DirectEffects) -> bool:
    return isinstance(effects.stimuli, Texts) and not effects.stimuli.has_wrong_answers


def has_interval(result: LogitLens | DirectEffects) -> bool:
    return len(result.stimuli.distinct_indices) > 1


def _format_values(result: LogitLens | DirectEffects, frame: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """Return the header and the cells of each row's value and any interval."""
    header = ["value", "95% CI"][: 1 + has_interval(result)]
    return header, [
        [f"{row.value:z.3f}", f"{row.low:z.3f} to {row.high:z.3f}"][: len(header)] for row in frame.itertuples()
    ]


@summarize.register
def _summarize_logit_lens(lens: LogitLens) -> Summary:
    header, rows = _format_values(lens, lens.to_frame())
    facts = [
        ("from", describe_source(lens)),
        ("value", f"The {format_decoded_axis_label(lens)}, if the model ended after this block"),
    ]
    if top := lens.get_first_top_tokens():
        facts.append(("top tokens", f"The likeliest tokens {describe_prediction(lens, top)}, with their probabilities"))
        header.append("top tokens")
        for row, tokens, probabilities in zip(rows, top.tokens[0], top.probabilities[0], strict=True):
            row.append(", ".join(map("{!r} {:.1%}".format, tokens, probabilities, strict=True)))
    return Summary("Logit lens", facts, ["layer", *header], [[str(layer), *row] for layer, row in enumerate(rows)])


@summarize.register
def _summarize_direct_effects(effects: DirectEffects) -> Summary:
    frame = effects.to_frame()
    top_rows = frame.iloc[np.argsort(-frame["value"].abs().to_numpy(), kind="stable")[: 2 * MAX_DISPLAY_ROWS]]
    header, cells = _format_values(effects, top_rows)
    rows = [
        [format_unit_name(effects.site, row.layer, row.unit), *values]
        for row, values in zip(top_rows.itertuples(), cells, strict=True)
    ]
    facts = [
        ("from", describe_source(effects)),
        ("value", f"What the unit adds directly to the {format_decoded_axis_label(effects)}"),
    ]
    if effects.other_parts:
        is_stream = effects.site == "resid"
        unit_total = effects.values[-1].sum() if is_stream else np.nansum(effects.values)
        totals = {"the last layer's units" if is_stream else "these units": unit_total}
        totals |= {name: np.atleast_2d(values)[0].mean() for name, values in effects.other_parts.items()}
        quantity = "logit minus the mean" if _has_single_answers(effects) else "score"
        terms = ", ".join(f"{name} {total:+z.3f}" for name, total in totals.items())
        facts += [
            ("held fixed", "The scale of each norm, and of any soft cap on the logits"),
            ("sum", f"{sum(totals.values()):z.3f}, the model's own {quantity}: {terms}"),
        ]
    return Summary(
        f"Direct effects of {describe_sites([effects.site])}",
        facts,
        ["unit", *header],
        rows,
        len(frame) - len(rows),
    )
