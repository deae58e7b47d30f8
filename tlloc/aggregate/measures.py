"""Similarity matrices of phenomena, computed from their units or from their stimuli."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
lazy from scipy.stats import rankdata

from tlloc.aggregate.inputs import Categories, Grouping, Overlaps, group_overlaps_by_model
from tlloc.aggregate.matrix import MEASURES, OverlapMatrix
from tlloc.controls.replication import FoldRankings
from tlloc.core.errors import InputError, NotApplicableError
from tlloc.localization.overlap import Overlap
from tlloc.localization.ranking import Ranking, check_ranking
from tlloc.stimuli.pairs import Pairs, check_phenomena
from tlloc.stimuli.words import find_first_difference, split_words

# In percentage points above chance. Dividing by a lower reliability would amplify noise into a large overlap.
_MIN_RELIABILITY = 10
_SIMILARITY_SAMPLE_SIZE = 200


def overlap_matrix(
    overlaps: Overlaps | Mapping[str, OverlapMatrix], categories: Categories | None = None
) -> OverlapMatrix:
    """Collect the pairwise overlaps of one or more models, ordered by category (the paper's Fig. 3)."""
    tables: dict[str, dict[str, pd.DataFrame]] = {}
    for model, overlap in (
        overlaps.items() if isinstance(overlaps, Mapping) else group_overlaps_by_model(overlaps).items()
    ):
        if isinstance(overlap, OverlapMatrix):
            tables[model] = {measure: overlap.average(measure) for measure in overlap.measures}
        else:
            tables[model] = {"overlap": group_overlaps_by_model({model: overlap})[model]}
    return _build_matrix(tables, categories)


def overlap_measures(
    rankings: Mapping[str, Ranking],
    halves: Mapping[str, FoldRankings] | None = None,
    equal: Mapping[str, Ranking] | None = None,
    percent: float | None = None,
    categories: Categories | None = None,
    *,
    n: int | None = None,
) -> OverlapMatrix:
    """Compute one model's overlaps, with their chance level and their corrections.

    - "overlap": the share of the top units that two phenomena have in common.
    - "layer_chance": what sets with the same numbers of units in each layer would share by chance.
    - "corrected": the overlap of one's half with the other's, above chance, as a share of what their own
      halves' consistency allows. Needs `halves`, and is NaN for a phenomenon whose halves hardly agree.
    - "equal_pairs": the overlap of the `equal` rankings, which are of equally many pairs.
    - "correlation": 100 times Spearman's rho of all units' scores, which needs no threshold.
    """
    for ranking in rankings.values():
        check_ranking(ranking)
    if len(rankings) < 2:
        raise NotApplicableError("Overlap needs at least two phenomena.")
    first = next(iter(rankings.values()))
    names = list(rankings)
    for name, ranking in rankings.items():
        first.model.check_same_model(ranking.model)
        if ranking.sites != first.sites:
            raise InputError(f"{name!r} is ranked at another site than {names[0]!r}. Use the same site for all.")

    k = first.grid.resolve_unit_count(percent, n)
    raw = _compute_overlap(rankings, k)
    ranks = [rankdata(ranking.values, axis=None) for ranking in rankings.values()]
    tables = {"overlap": raw.values, "layer_chance": raw.layer_chance, "correlation": 100 * np.corrcoef(ranks)}
    frames = {measure: pd.DataFrame(values, names, names) for measure, values in tables.items()}
    if halves:
        frames["corrected"] = _correct_attenuation(halves, k)
    if equal:
        frames["equal_pairs"] = pd.DataFrame(_compute_overlap(equal, k).values, list(equal), list(equal))
    return _build_matrix({str(first.model): frames}, categories)


def stimulus_similarity(
    benchmark: Mapping[str, Pairs], surprisal: Mapping[str, float] | None = None
) -> dict[str, pd.DataFrame]:
    """Measure how alike the stimuli of each pair of phenomena are, apart from grammar, for use as `partial_on`.

    Vocabulary is the Jaccard index of their words. The others are the negated differences of the mean
    length in words, of the mean number of words from the edit to the end, and of `surprisal`.

    Args:
        surprisal: By how much each phenomenon's bad sentences are more surprising, as `score(...).mean_difference`.
    """
    check_phenomena(benchmark)
    vocabularies, lengths, edit_offsets = [], [], []
    for pairs in benchmark.values():
        # Take equally many pairs, so that a large phenomenon's vocabulary does not contain the others'.
        sample = pairs.sample(_SIMILARITY_SAMPLE_SIZE)
        sentences = [split_words(text.lower()) for text in sample.good + sample.bad]
        vocabularies.append({word for sentence in sentences for word in sentence})
        lengths.append(np.mean(list(map(len, sentences))))
        spans = [(good, find_first_difference(good, bad)[0]) for good, bad in sample] if sample.paired else []
        edit_offsets.append(
            np.mean([len(split_words(good[span[1] :])) if span else 0 for good, span in spans] or np.nan)
        )
    features: dict[str, list] = {"length": lengths, "position of the edit": edit_offsets}
    if surprisal:
        features["surprisal"] = [surprisal.get(name, np.nan) for name in benchmark]
    tables = {"vocabulary": np.array([[len(a & b) / len(a | b) for b in vocabularies] for a in vocabularies])}
    tables |= {name: -np.abs(np.subtract.outer(values, values)) for name, values in features.items()}
    return {name: pd.DataFrame(values, list(benchmark), list(benchmark)) for name, values in tables.items()}


def _compute_overlap(rankings: Mapping[str, Ranking], k: int) -> Overlap:
    return Overlap(tuple(rankings), tuple(ranking.top(n=k) for ranking in rankings.values()))


def _correct_attenuation(halves: Mapping[str, FoldRankings], k: int) -> pd.DataFrame:
    """Apply Spearman's correction for attenuation, with every term computed from half of the pairs."""
    if any(len(folds.folds) != 2 for folds in halves.values()):
        raise InputError("halves must have two folds each. Use tlloc.rank_folds(activations, folds=2).")
    overlap = _compute_overlap({f"{name} {i}": folds.folds[i] for name, folds in halves.items() for i in (0, 1)}, k)
    assert overlap.chance is not None
    cross_half = (overlap.values - overlap.chance)[::2, 1::2]
    reliability = np.where(cross_half.diagonal() >= _MIN_RELIABILITY, cross_half.diagonal(), np.nan)
    corrected = 100 * (cross_half + cross_half.T) / 2 / np.sqrt(np.outer(reliability, reliability))
    return pd.DataFrame(corrected, list(halves), list(halves))


def _build_matrix(tables: Mapping[str, Mapping[str, pd.DataFrame]], categories: Categories | None) -> OverlapMatrix:
    grouping = Grouping.from_categories(categories)
    present = dict.fromkeys(name for frames in tables.values() for name in frames["overlap"].index)
    names = list(dict.fromkeys([*(name for name in grouping.list_phenomena() if name in present), *present]))
    if len(names) < 2:
        raise NotApplicableError("Overlap needs at least two phenomena.")
    measures = [measure for measure in MEASURES if any(measure in frames for frames in tables.values())]
    values = [
        [frames.get(measure, pd.DataFrame()).reindex(index=names, columns=names) for frames in tables.values()]
        for measure in measures
    ]
    labels = tuple(map(grouping.get_category, names))
    return OverlapMatrix(tuple(names), labels, tuple(tables), tuple(measures), np.array(values, dtype=float))
