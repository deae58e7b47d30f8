"""The two classes of text that a unit's pooled activation separates."""

import warnings

import numpy as np
from jaxtyping import Float
lazy import pandas as pd
lazy from scipy.stats import mannwhitneyu, ttest_ind

from tlloc.inspection.inspection import Preference
from tlloc.stats.contrast import MIN_SENTENCES, compute_effect_size
from tlloc.stimuli.pairs import Pairs, Stimuli

Partition = dict[str, Float[np.ndarray, "text"]]  # the activations of each class, by its description

_MIN_EFFECT_SIZE = 0.8  # Cohen's d
_SIGNIFICANCE_LEVEL = 0.001  # for all partitions together


def list_partitions(stimuli: Stimuli, activations: Float[np.ndarray, "text"]) -> list[Partition]:
    """List the testable partitions: the sides of pairs, and each metadata column that has two values.

    Duplicate texts and missing values are excluded. Of pairs, a column partitions the good texts.
    """
    partitions = []
    if isinstance(stimuli, Pairs):
        distinct = stimuli.without_repeats()
        good, bad = np.split(activations, [len(stimuli.good)])
        partitions.append({"good texts": good[distinct.good], "bad texts": bad[distinct.bad]})
    has_columns = not isinstance(stimuli, Pairs) or stimuli.paired
    for name, column in stimuli.metadata.items() if has_columns else ():
        labels = pd.Series(column, dtype=object)[stimuli.distinct_indices].dropna().map(str)
        if labels.nunique() == 2:
            groups = labels.groupby(labels, sort=False)
            partitions.append({f"texts whose {name} is {label}": activations[rows.index] for label, rows in groups})
    return [partition for partition in partitions if min(map(len, partition.values())) >= MIN_SENTENCES]


def find_preference(partitions: list[Partition]) -> Preference | None:
    """Return the partition with the largest effect size, among those in which it is large and significant."""
    separated = [classes for classes in partitions if _is_separated(classes, _SIGNIFICANCE_LEVEL / len(partitions))]
    if not separated:
        return None
    best = max(separated, key=lambda classes: abs(compute_effect_size(*classes.values())))
    higher, lower = sorted(best, key=lambda name: -best[name].mean())
    return Preference((higher, lower), (float(best[higher].mean()), float(best[lower].mean())))


def _is_separated(classes: Partition, significance_level: float) -> bool:
    """Require both tests: Welch's alone is anti-conservative for a small class, and the rank test ignores the means."""
    first, second = classes.values()
    with warnings.catch_warnings(action="ignore"):  # scipy warns of a class with zero variance
        return bool(
            abs(compute_effect_size(first, second)) >= _MIN_EFFECT_SIZE
            and ttest_ind(first, second, equal_var=False).pvalue < significance_level
            and mannwhitneyu(first, second).pvalue < significance_level
        )


def get_histogram_classes(
    stimuli: Stimuli, activations: Float[np.ndarray, "text"], preference: Preference | None
) -> Partition:
    """Return the series of a histogram: the sides of pairs, the classes of `preference`, or all the texts."""
    if isinstance(stimuli, Pairs):
        return dict(zip(("good texts", "bad texts"), np.split(activations, [len(stimuli.good)]), strict=True))
    if preference is None:
        return {"all texts": activations}
    return next(classes for classes in list_partitions(stimuli, activations) if set(classes) == set(preference.classes))
