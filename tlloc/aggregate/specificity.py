"""Tests whether the effect of ablating a phenomenon's units is specific to it or to its category."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from tqdm import tqdm

from tlloc.aggregate.cross_ablation import RANDOM, SHARED, CrossAblation
from tlloc.aggregate.inputs import Categories, Grouping
from tlloc.attribution.attribute import attribute
from tlloc.core.errors import NotApplicableError, check_choice
from tlloc.core.model_lock import locks_model
from tlloc.core.protocol import DEFAULT, FILLS, Protocol
from tlloc.interventions.damage import Text
from tlloc.interventions.intervene import run_intervention
from tlloc.interventions.intervention import Intervention
from tlloc.interventions.random_sets import random_controls
from tlloc.localization.capture import capture_on_device
from tlloc.localization.contrast import StatisticLike
from tlloc.models.identity import Model
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.benchmarks import Benchmark
from tlloc.stimuli.pairs import Pairs, check_phenomena, concatenate_pairs
from tlloc.stimuli.positions import Pooling
from tlloc.units.sets import Units, UnitsLike, check_named_sets


@locks_model
def specificity(
    model: Model,
    benchmark: Mapping[str, Pairs],
    site: str | Iterable[str] = "resid",
    *,
    percent: float | None = None,
    n: int | None = None,
    method: str = "contrast",
    test_pairs: int = 100,
    categories: Categories | None = None,
    agreement: Iterable[str] | None = None,
    fill: str = "zero",
    pooling: Pooling | None = None,
    statistic: StatisticLike = "welch_t",
    text: Text = None,
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
) -> CrossAblation:
    """Select each phenomenon's units on half of its pairs, and ablate them on the other half of every phenomenon.

    Two more sets are ablated: the units that at least two kinds of agreement select, and a random set
    like it. The work grows with the square of the number of phenomena.

    Args:
        method: Select by "contrast", or by "attribution" net of damage.
        test_pairs: At most this many of each phenomenon. None shares a sentence with any selecting pair.
        categories: The phenomena of each category; by default, the benchmark's.
        agreement: The categories that are kinds of agreement; by default the benchmark's, or those so named.
        text: As for `ablate`.
    """
    check_phenomena(benchmark)
    check_choice("method", method, ("contrast", "attribution"))
    check_choice("fill", fill, FILLS)
    grouping = _resolve_grouping(benchmark, categories, agreement)
    halves = {name: pairs.split(seed=seed, protocol=protocol) for name, pairs in benchmark.items()}
    train_texts = {text for train, _ in halves.values() for text in train.good + train.bad}
    attribution_fill = "zero" if fill == "zero" else "mean"  # resampling equals the mean in expectation
    sets, tests = {}, {}
    for name, (train, test) in tqdm(halves.items(), desc="Selecting", unit=" phenomena", delay=2, leave=False):
        if not (held_out := test[~test.sharing_a_sentence(train_texts)]):
            raise NotApplicableError(
                f"Every test pair of {name!r} also selects another phenomenon's units. Leave it out."
            )
        tests[name] = held_out.sample(test_pairs, seed=seed)
        if method == "contrast":
            ranking = capture_on_device(model, train, site, pooling=pooling, protocol=protocol).contrast(statistic)
        else:
            ranking = attribute(model, train, site, fill=attribution_fill, net_of_damage=True, protocol=protocol)
        sets[name] = ranking.top(percent, n=n)

    template = next(iter(sets.values()))
    if shared := _find_shared_units(sets, grouping):
        sets[SHARED] = template = shared
    (sets[RANDOM],) = random_controls(template, 1, seed=seed, protocol=protocol)
    reference = None if fill == "zero" else concatenate_pairs([train for train, _ in halves.values()])
    return cross_ablate(
        model,
        tests,
        sets,
        categories=benchmark if categories is None and isinstance(benchmark, Benchmark) else categories,
        agreement=grouping.agreement,
        fill=fill,
        reference=reference,
        text=text,
        seed=seed,
        protocol=protocol,
    )


@locks_model
def cross_ablate(
    model: Model,
    tests: Mapping[str, Pairs],
    sets: Mapping[str, UnitsLike],
    *,
    categories: Categories | None = None,
    agreement: Iterable[str] | None = None,
    fill: str = "zero",
    reference: Pairs | None = None,
    text: Text = None,
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
) -> CrossAblation:
    """Ablate each set on each phenomenon's pairs.

    To test specificity, give each phenomenon's own set the name of that phenomenon.
    """
    check_phenomena(tests)
    check_named_sets(sets, "cross_ablate")
    context = ModelContext(model, protocol)
    grouping = _resolve_grouping(tests, categories, agreement)
    intervention = Intervention.from_ablation(fill)
    effects = [
        run_intervention(
            ScoringTask(context, pairs, differences_only=True),
            list(sets.values()),
            intervention,
            0,
            reference,
            seed,
            text,
        )
        for pairs in tqdm(tests.values(), desc="Cross-ablating", unit=" phenomena", delay=2, leave=False)
    ]
    return CrossAblation(
        context.info,
        sets=tuple(sets),
        sizes=tuple(len(effect.units) for effect in effects[0]),
        phenomena=tuple(tests),
        n_pairs=tuple(map(len, tests.values())),
        categories=tuple(grouping.get_category(name) or name for name in tests),
        agreement=grouping.agreement,
        intact=np.array([column[0].intact.accuracy for column in effects]),
        ablated=np.array([[effect.ablated.accuracy for effect in column] for column in effects]).T,
        difference_drop=np.array([[effect.difference_drop for effect in column] for column in effects]).T,
        damage=np.array([effect.damage for effect in effects[0]]),
        leaked=np.array([[effect.leaked for effect in column] for column in effects]).T,
        excluded=tuple(name for name in tests if name in grouping.excluded),
    )


def _resolve_grouping(
    phenomena: Mapping[str, Pairs], categories: Categories | None, agreement: Iterable[str] | None
) -> Grouping:
    if categories is None:
        categories = phenomena if isinstance(phenomena, Benchmark) else {name: [name] for name in phenomena}
    return Grouping.from_categories(categories, agreement)


def _find_shared_units(sets: Mapping[str, Units], grouping: Grouping) -> Units:
    groups = [[sets[name] for name in grouping.members[category] if name in sets] for category in grouping.agreement]
    counts = Counter(unit for group in groups for unit in {unit for units in group for unit in units})
    selections = [selection for group in groups for units in group for selection in units.selections]
    return Units(
        sorted(unit for unit, count in counts.items() if count > 1), next(iter(sets.values())).model, selections
    )
