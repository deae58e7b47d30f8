"""Checks that a ranking replicates on other pairs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tlloc.controls.consistency import Consistency
from tlloc.controls.replication import FoldRankings, iter_folds_with_controls, make_folds
from tlloc.core.errors import InputError, ModelUnavailableError, NotApplicableError
from tlloc.core.model_lock import locks_model
from tlloc.core.protocol import Protocol, resolve_protocol
from tlloc.localization.activations import Activations
from tlloc.localization.contrast import Contrast, StatisticLike
from tlloc.localization.ranking import Ranking
from tlloc.stimuli.folds import Fold
from tlloc.stimuli.texts import Texts
lazy from tlloc.attribution.attribute import compute_attribution
lazy from tlloc.scoring.model_context import ModelContext


@locks_model
def cross_validate(
    source: Activations | Ranking,
    folds: int = 2,
    percent: float | None = None,
    *,
    n: int | None = None,
    statistic: StatisticLike = "welch_t",
    absolute: bool | None = None,
    tail: str = "good",
    disjoint_words: bool = False,
    model: Any = None,
    seed: int = 0,
    protocol: Protocol | str | None = None,
) -> Consistency:
    """Select the top units in each fold separately, and count the units that every fold selects.

    Args:
        source: The result of `capture`, which needs no further passes, or that of `attribute`. An attribution is
            computed again for each fold and its control, on the model that it came from.
        percent: The share of all units that each fold selects (by default 1), unless `n` is given.
        statistic: As for `Activations.contrast`, like `absolute` and `tail`.
        disjoint_words: Make folds that share no word in which a pair differs, so that a unit cannot
            replicate by responding to such a word.
        model: The model, if the attribution was loaded from a file or its model is no longer in a variable.
        protocol: Decides how folds are made. By default, that of the source.
    """
    _check_source(source, "cross_validate")
    rankings = rank_folds(
        source,
        folds,
        statistic=statistic,
        absolute=absolute,
        tail=tail,
        disjoint_words=disjoint_words,
        model=model,
        seed=seed,
        protocol=protocol,
    )
    return rankings.consistency(percent, n=n)


@locks_model
def rank_folds(
    source: Activations | Ranking,
    folds: int = 2,
    *,
    statistic: StatisticLike = "welch_t",
    absolute: bool | None = None,
    tail: str = "good",
    disjoint_words: bool = False,
    model: Any = None,
    seed: int = 0,
    protocol: Protocol | str | None = None,
) -> FoldRankings:
    """Rank the units in each fold. This is the first step of `cross_validate`, and serves any percentage."""
    contrast = Contrast(statistic, absolute, tail)
    _check_source(source, "rank_folds")
    provenance = replace(source.provenance, protocol=_resolve_protocol(protocol, source.protocol))
    fold_rows = make_folds(source.pairs, folds, provenance.protocol, seed, disjoint_words)
    if isinstance(source, Activations):
        rankings = _contrast_folds(replace(source, provenance=provenance), fold_rows, contrast)
    elif contrast in (Contrast(), Contrast(absolute=True)):
        rankings = _attribute_folds(source, fold_rows, model)
    else:
        raise InputError("An attribution is computed again as it was. Leave out statistic, absolute and tail.")
    return FoldRankings(provenance, seed, disjoint_words, *zip(*rankings, strict=True))


def _check_source(source: object, function: str) -> None:
    if isinstance(texts := getattr(source, "stimuli", source), Texts):
        if isinstance(source, Ranking):
            raise NotApplicableError(
                f"{function} needs minimal pairs, since its control swaps good and bad, but source was computed on "
                "Texts. To test the units on held-out texts, use train, test = texts.split() and "
                "tlloc.ablate(model, test, tlloc.attribute(model, train).top(n=3)). To compare the estimates with "
                "real effects, use tlloc.check_estimates(model, texts, source)."
            )
        texts.check_paired(function, "source" if source is texts else "pairs of capture")
    if not isinstance(source, Activations) and not (isinstance(source, Ranking) and source.is_attribution):
        raise InputError(
            f"{function} takes activations or an attribution, not this {type(source).__name__}. "
            "Pass it tlloc.capture(model, pairs)."
        )


def _contrast_folds(acts: Activations, folds: list[Fold], contrast: Contrast) -> Iterator[tuple[Ranking, Ranking]]:
    contrast.check_pairs(acts.pairs)
    for fold, control_fold in iter_folds_with_controls(folds):
        provenance = replace(acts.provenance, stimuli=acts.pairs.take(fold))
        make_ranking = partial(Ranking.from_contrast, provenance, acts.sites, acts.pooling, contrast)
        yield make_ranking(acts.scored(contrast, fold)), make_ranking(acts.scored(contrast, control_fold, control=True))


def _attribute_folds(ranking: Ranking, folds: list[Fold], model: Any) -> Iterator[tuple[Ranking, Ranking]]:
    """Attribute each of `folds` and its control.

    Two good sentences have no objective or alignment, so the control swaps the sides of every other pair.
    """
    if ranking.positions:
        raise NotApplicableError("Folds may differ in their positions. Cross-validate a ranking without by_position.")
    if model is None and ranking.model_handle is None:
        raise ModelUnavailableError(
            "Cross-validating an attribution needs the model, which a loaded ranking lacks. Pass model=."
        )
    handle = ranking.model_handle if model is None else ModelContext(model, ranking.protocol).make_handle()
    with handle.open("Cross-validating an attribution") as context:
        ranking.model.check_same_model(context.info)
        context.register_autoencoders(ranking.model.autoencoders)
        attribute_pairs = partial(
            compute_attribution, context, sites=ranking.sites, method=ranking.statistic, settings=ranking.settings
        )
        for fold, control_fold in iter_folds_with_controls(folds):
            yield (
                attribute_pairs(ranking.pairs.take(fold)),
                attribute_pairs(ranking.pairs.swapped(control_fold.bad).take(fold)),
            )


def _resolve_protocol(requested: Protocol | str | None, captured: Protocol) -> Protocol:
    protocol = captured if requested is None else resolve_protocol(requested)
    if protocol.special_tokens != captured.special_tokens:
        raise InputError(
            f"These activations were captured under the {captured} protocol, which tokenizes differently. "
            "Pass the protocol to capture too."
        )
    return protocol
