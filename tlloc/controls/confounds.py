"""Ranks units by their contrast after controlling for covariates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tlloc.controls.covariates import Covariates
from tlloc.core.errors import (
    InputError,
    NotApplicableError,
    UnknownNameError,
    check_count,
    format_excerpt,
    format_name_list,
)
from tlloc.localization.activations import Activations, check_activations
from tlloc.localization.contrast import Contrast, ContrastScores, StatisticLike
from tlloc.localization.ranking import Ranking
from tlloc.stats.confounds import Covariate, Regression, is_continuous, select_matched_rows
from tlloc.stats.contrast import estimate_rounding_noise
from tlloc.stimuli.covariates import MEASURED, find_first_differing_words, get_metadata_columns
from tlloc.stimuli.folds import Fold
from tlloc.stimuli.readers.cells import is_numeric_text
lazy from tlloc.controls import measure

# Below this fraction of residual information, or this effective sample size, a ranking is mostly noise.
_MIN_INFORMATION = 0.1
_MIN_SENTENCES = 10
_MAX_LEVELS = 5000
_MAX_NUMERIC_CATEGORIES = 4


def control_for(
    activations: Activations,
    covariates: str | Iterable[str],
    *,
    model: Any = None,
    values: Covariates | Mapping[str, Sequence[Any]] | None = None,
    matched: bool = False,
    statistic: StatisticLike = "welch_t",
    absolute: bool | None = None,
    tail: str = "good",
    seed: int = 0,
) -> Ranking:
    """Rank units by the effect of grammaticality that remains when covariates are held equal.

    Raises `NotApplicableError` if the covariates predict good and bad so well that their effects cannot be separated.

    Args:
        covariates: Any of "length", "last_token", "word", "surprisal" and "word_surprisal"; a metadata
            column, or "x" for the two columns good_x and bad_x; or a name in `values`.
        model: The model with which to measure the five built-in covariates. "word" needs none.
        values: The result of `tlloc.covariates`, in place of the model. Or a dict of your own covariates, each with a
            value for every good sentence and then for every bad one.
        matched: Instead of a regression, contrast a subset in which good and bad sentences have the same values.
        statistic: "welch_t" or "paired_t" for a regression; for a matched subset, any that needs no pairs.
        seed: The seed for choosing among equally good matches.
    """
    check_activations(activations, "control_for")
    check_count("seed", seed, 0)
    contrast = Contrast(statistic, absolute, tail)
    pairs = activations.pairs
    contrast.check_pairs(pairs)
    if contrast.kind.needs_pairs if matched else statistic not in ("welch_t", "paired_t"):
        raise InputError(
            "A regression gives 'welch_t' or 'paired_t'; a matched subset, any statistic of unpaired sentences."
        )
    names = [covariates] if isinstance(covariates, str) else list(covariates)
    if not names:
        raise InputError(f"No covariate was given. Choose from: {format_name_list([*MEASURED, *pairs.metadata])}.")
    columns = _resolve_covariates(activations, names, model, values)

    def score_units(acts: Activations, covariates: list[Covariate]) -> tuple[ContrastScores | None, float]:
        return (
            _score_by_matching(acts, covariates, contrast, seed)
            if matched
            else _score_by_regression(acts, covariates, contrast)
        )

    scored, information = score_units(activations, columns)
    unique = pairs.without_repeats()
    if scored and len(rows := [*unique.good, *(len(pairs.good) + unique.bad)]) < len(columns[0]):
        scored = scored.replace_tests(
            score_units(activations.take(unique), [[c[row] for row in rows] for c in columns])[0]
        )
    if scored is None:
        raise NotApplicableError(
            f"In these pairs, {' and '.join(MEASURED.get(name, name) for name in names)} cannot be separated from "
            f"grammaticality: holding it equal leaves {information:.0%} of the information in {len(pairs):,} pairs. "
            "Add pairs in which it is equal, or goes the other way."
        )
    ranking = Ranking.from_contrast(
        activations.provenance, activations.sites, activations.pooling, contrast, scored, activations.means
    )
    settings = {"controlled_for": tuple(names), "matched": matched, "information": information}
    return replace(ranking, settings={**ranking.settings, **settings})


def _score_by_regression(
    acts: Activations, covariates: list[Covariate], contrast: Contrast
) -> tuple[ContrastScores | None, float]:
    if (n_levels := sum(len(set(values)) for values in covariates if not is_continuous(values))) > _MAX_LEVELS:
        raise InputError(f"A regression takes {_MAX_LEVELS:,} levels, and these have {n_levels:,}. Pass matched=True.")
    regression = Regression.from_covariates(covariates, len(acts.good))
    if regression.information < _MIN_INFORMATION or regression.degrees_of_freedom < _MIN_SENTENCES - 2:
        return None, regression.information
    sample = acts.sample(contrast)
    noise = estimate_rounding_noise(sample.moments, acts.grid.columns.values()).ravel()
    by_sentence, by_pair, is_constant = sample.map(
        lambda good, bad, columns: regression.compute_t(good, bad, noise[columns], sample.paired), uses_matmul=True
    )
    tests = [[by_sentence, np.full_like(by_pair, regression.degrees_of_freedom)]] * (contrast.statistic == "welch_t")
    tests += [[by_pair, np.full_like(by_pair, regression.degrees_of_freedom / 2)]] * sample.paired
    return ContrastScores(contrast.apply_tail(tests[0][0]), is_constant > 0, np.array(tests)), regression.information


def _score_by_matching(
    acts: Activations, covariates: list[Covariate], contrast: Contrast, seed: int
) -> tuple[ContrastScores | None, float]:
    subset = Fold(*select_matched_rows(covariates, len(acts.good), np.random.default_rng(seed)))
    fraction = len(subset.good) / min(len(acts.good), len(acts.bad))
    is_sufficient = fraction >= _MIN_INFORMATION and 2 * len(subset.good) >= _MIN_SENTENCES
    return acts.scored(contrast, subset) if is_sufficient else None, fraction


def _resolve_covariates(
    acts: Activations, names: list[str], model: Any, supplied: Covariates | Mapping[str, Sequence[Any]] | None
) -> list[Covariate]:
    pairs = acts.pairs
    texts = acts.pairs.good + acts.pairs.bad
    if isinstance(supplied, Covariates) and supplied.pairs != pairs:
        raise InputError("These covariates are of other pairs than the activations. Measure them on activations.pairs.")
    resolved = dict(supplied.values if isinstance(supplied, Covariates) else {} if supplied is None else supplied)
    if "word" in names and "word" not in resolved:
        resolved["word"] = find_first_differing_words(pairs)
    if missing := [name for name in names if name in MEASURED and name not in resolved]:
        if model is None:
            raise InputError(f"Measuring {format_name_list(missing)} takes the model. Pass model=, or values=.")
        resolved |= measure.covariates(model, pairs, missing, protocol=acts.protocol).values

    for name in names:
        if name not in resolved:
            if not (columns := get_metadata_columns(pairs, name)):
                raise UnknownNameError("covariate", name, [*MEASURED, *pairs.metadata, *resolved])
            cells = [cell for column in columns for cell in pairs.metadata[column]]
            resolved[name] = cells * (len(texts) // len(cells))
        resolved[name] = [value.item() if isinstance(value, np.generic) else value for value in resolved[name]]
        if len(resolved[name]) != len(texts):
            raise InputError(
                f"{name!r} has {len(resolved[name]):,} values. "
                f"Give {len(texts):,}: for each good sentence, then each bad."
            )
        for text, value in zip(texts, resolved[name], strict=True):
            if not isinstance(value, str | int | float) or (isinstance(value, float) and not math.isfinite(value)):
                raise InputError(
                    f"{name!r} is {value!r} for {format_excerpt(text)}. Give a number or text, or drop that pair."
                )
        if name not in MEASURED:
            _check_not_numbers_as_text(name, resolved[name])
    return [resolved[name] for name in names]


def _check_not_numbers_as_text(name: str, values: Sequence[Any]) -> None:
    """Reject `values` that are mostly numeric strings.

    One non-numeric cell makes a whole column text, and each number would then be a separate category.
    """
    texts = sorted({value for value in values if isinstance(value, str)})
    non_numeric = [text for text in texts if not is_numeric_text(text)]
    if len(texts) > _MAX_NUMERIC_CATEGORIES and 2 * len(non_numeric) < len(texts):
        raise InputError(
            f"{name!r} looks like numbers, but is text, such as {(non_numeric or texts)[0]!r}. Write each as a plain "
            "number, such as 1234.5; or, if they name categories, begin each with a letter."
        )
