"""The computed sentences of a unit's summary."""

from collections.abc import Iterable, Iterator
from textwrap import shorten

import numpy as np

from tlloc.inspection.classes import list_partitions
from tlloc.inspection.inspection import Inspection, get_unit_position
from tlloc.interventions.ablation import Ablation
from tlloc.scoring.scores import TextScores
from tlloc.scoring.views import describe_correctness
from tlloc.stimuli.pairs import Pairs, Stimuli
from tlloc.stimuli.positions import describe_positions

SALIENCE_THRESHOLD = 6  # a z-score over the vocabulary; in gpt2, 2% of random directions exceed it, and 27% exceed 5
_MIN_RELATIVE_EFFECT = 0.01  # of the good-bad difference
_MIN_TEXT_EFFECT = 0.001  # in nats
_MIN_RELATIVE_PEAK = 0.5  # of the highest peak
_MIN_HEAD_SCORE = 0.3
_SITE_NOUNS = {"head": "Attention head", "neuron": "Neuron", "feature": "Sparse feature", "direction": "The"}


def summarize_inspection(page: Inspection) -> str:
    sentences = [_describe_activity(page), *_describe_selectivity(page), *_describe_attention(page)]
    sentences += _describe_output(page)
    if page.effect:
        describe_effect = _describe_pair_effect if isinstance(page.stimuli, Pairs) else _describe_text_effect
        sentences += describe_effect(page.effect)
    elif not isinstance(page.stimuli, Pairs) or page.stimuli.paired:
        sentences.append("No scored token follows this position, so measuring its effect needs answers.")
    return " ".join(sentences)


def describe_score(stimuli: Stimuli) -> str:
    """Name the score that the ablation changes, in a noun phrase."""
    if isinstance(stimuli, Pairs):
        return "the log-probability of the good text or answer minus that of the bad one"
    if stimuli.has_wrong_answers:
        return "the log-odds of the right answer against the wrong one"
    if stimuli.answers:
        return "the log-probability of the answer"
    return "the log-probability of the text" + describe_positions(stimuli.score_positions).removeprefix(",")


def describe_pooling(page: Inspection) -> str:
    """Say where the unit is read, in a prepositional phrase."""
    if page.pooling in page.stimuli.regions:
        return f"in the region “{page.pooling}”"
    if isinstance(page.pooling, int):
        return f"at position {page.pooling}"
    phrases = {"last": "at the last token", "mean": "on average over tokens"}
    return phrases.get(str(page.pooling), f"with pooling={page.pooling!r}")


def describe_output_source(page: Inspection) -> str:
    """Say which activation `promoted` and `suppressed` are computed from, in a phrase that starts a sentence."""
    if page.unit.site != "head" and len(getattr(page.unit, "vectors", ())) < 2:
        return "When positive"
    if isinstance(page.stimuli, Pairs):
        return f"On “{shorten(page.pairs.good[0], 80, placeholder='…')}”"
    return f"At {_describe_read_token(page)}"


def _quote_tokens(tokens: Iterable[str]) -> str:
    distinct_tokens = dict.fromkeys(token.removeprefix(" ") for token in tokens)
    return ", ".join(f"“{token.strip() or repr(token)}”" for token in distinct_tokens)


def _describe_read_token(page: Inspection) -> str:
    example = page.examples[0]
    token = _quote_tokens([example.tokens[example.read_index or 0]])
    return token if len(page.activations) == 1 else f"{token} in the first text"


def _describe_activity(page: Inspection) -> str:
    name = f"{_SITE_NOUNS.get(page.unit.site, 'Unit')} {page.unit}"
    values = page.activations
    if get_unit_position(page.unit) is not None:
        if len(values) == 1:
            return f"{name} has an activation of {values[0]:z.3g}, on {_describe_read_token(page)}."
        return f"{name} has a mean activation of {values.mean():z.3g}, from {values.min():z.3g} to {values.max():z.3g}."
    texts = "this text" if len(values) + page.provenance.left_out == 1 else "these texts"
    if not any(example.values[1:].any() or example.peak for example in (*page.most, *page.least)):
        return f"{name} is never active on {texts}."
    if (peak := page.most[0].peak) <= 0:
        return f"{name} never rises above zero on {texts}."
    tokens = [example.tokens[example.peak_index] for example in page.most if example.peak >= _MIN_RELATIVE_PEAK * peak]
    return f"{name} is most active on {_quote_tokens(list(dict.fromkeys(tokens))[:3])}, at up to {peak:.3g}."


def _describe_selectivity(page: Inspection) -> Iterator[str]:
    where = describe_pooling(page)
    where = where[0].upper() + where[1:]
    if preference := page.preference:
        higher, lower = preference.classes
        high, low = preference.means
        yield f"{where} it is higher on {higher} than on {lower} ({high:z.2f} against {low:z.2f})."
    elif isinstance(page.stimuli, Pairs):
        if page.unit.site != "head" and page.by_region:
            yield f"{where} it does not clearly tell good texts from bad ones."
    elif list_partitions(page.stimuli, page.activations):
        yield f"{where}, these {len(page.activations):,} texts show no clear difference between two metadata classes."


def _describe_attention(page: Inspection) -> Iterator[str]:
    regions = page.by_region
    if regions and regions.attention is not None and page.pooling in regions.names:
        first, *shares = regions.attention[regions.names.index(str(page.pooling))]
        if not np.isnan(first):  # the region is empty in every sampled text
            yield _format_attention(f"“{page.pooling}”", first, shares, regions.names)
    elif page.attention and (query_index := page.examples[0].read_index):
        first, *shares = page.attention[0][query_index]
        yield _format_attention(_describe_read_token(page), first, shares, page.examples[0].tokens[1:])
    for kind, score in page.head_scores.items():
        if score > _MIN_HEAD_SCORE:
            yield f"On random text it acts like the {kind} heads, with {score:.0%} of its attention."


def _format_attention(query: str, first_share: float, shares: list[float], keys: tuple[str, ...]) -> str:
    best = int(np.argmax(shares))
    return (
        f"From {query}, {shares[best]:.0%} of its attention goes to {_quote_tokens([keys[best]])}, and "
        f"{first_share:.0%} rests on the first token."
    )


def _describe_output(page: Inspection) -> Iterator[str]:
    clauses = []
    for verb, scored_tokens in (("promotes", page.promoted), ("suppresses", page.suppressed)):
        if tokens := [token for token, score in scored_tokens[:3] if abs(score) > SALIENCE_THRESHOLD]:
            clauses.append(f"{verb} {_quote_tokens(tokens)}")
    if clauses:
        yield f"{describe_output_source(page)}, it directly {' and '.join(clauses)}."


def _describe_pair_effect(effect: Ablation) -> Iterator[str]:
    low, high = effect.difference_drop_interval
    drop = effect.difference_drop
    gap = effect.intact.mean_difference
    if max(abs(low), abs(high)) < _MIN_RELATIVE_EFFECT * abs(gap) or low == high == 0:
        yield "Removing it does nothing to this task: the model's preference for the good text moves by under 1%."
    elif low <= 0 <= high:
        yield f"Removing it has no clear effect here (95% CI {low:z.3f} to {high:z.3f} nats lost, of {gap:.2f})."
    else:
        yield (
            f"Removing it {'lowers' if drop > 0 else 'raises'} the model's preference for the good text by "
            f"{abs(drop):.2g} nats, from {gap:.2f}, and accuracy {_describe_accuracy_change(effect)}."
        )


def _describe_text_effect(effect: Ablation) -> Iterator[str]:
    """The threshold is absolute, since a text's log-probability grows with its length."""
    intact, ablated = effect.intact, effect.ablated
    score = describe_score(effect.stimuli)
    drop = effect.difference_drop
    low, high = effect.difference_drop_interval
    is_single = len(effect.stimuli.distinct_indices) == 1
    change = f"{'lowers' if drop > 0 else 'raises'} {score} by {abs(drop):.3g} nats"
    if np.abs(intact.values - ablated.values).max() < _MIN_TEXT_EFFECT:
        yield f"Removing it changes {score} by under {_MIN_TEXT_EFFECT} nats{'' if is_single else ' in every case'}."
    elif is_single:
        yield f"Removing it {change}, from {intact.values.mean():z.2f}."
    elif low <= 0 <= high:
        yield f"Removing it has no clear mean effect on {score} (95% CI {low:z.3f} to {high:z.3f} nats lost)."
    else:
        low, high = sorted((abs(low), abs(high)))
        yield f"Removing it {change} on average (95% CI {low:.3g} to {high:.3g}), from {intact.values.mean():z.2f}."
    if intact.has_accuracy and is_single:
        yield _describe_single_outcome(intact, ablated)
    elif intact.has_accuracy:
        yield f"Accuracy ({describe_correctness(intact)}) {_describe_accuracy_change(effect)}."


def _describe_accuracy_change(effect: Ablation) -> str:
    before, after = f"{effect.intact.accuracy:.1%}", f"{effect.ablated.accuracy:.1%}"
    return f"stays at {before}" if before == after else f"goes from {before} to {after}"


def _describe_single_outcome(intact: TextScores, ablated: TextScores) -> str:
    claim = "The right answer is the likelier" if intact.is_greedy is None else "Greedy decoding gives the answer"
    conditions = {
        (True, True): "both with and without it",
        (True, False): "only with it",
        (False, True): "only without it",
        (False, False): "neither with nor without it",
    }
    return f"{claim} {conditions[bool(intact.correct[0]), bool(ablated.correct[0])]}."
