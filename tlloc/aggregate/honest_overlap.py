"""The overlap of phenomena, with its chance level and its corrections."""

from collections.abc import Iterable, Mapping

from tqdm import tqdm

from tlloc.aggregate.matrix import OverlapMatrix
from tlloc.aggregate.measures import overlap_measures
from tlloc.controls.cross_validate import rank_folds
from tlloc.core.model_lock import locks_model
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.localization.capture import capture
from tlloc.localization.contrast import StatisticLike
from tlloc.models.identity import Model
from tlloc.stimuli.benchmarks import Benchmark
from tlloc.stimuli.pairs import Pairs, check_phenomena
from tlloc.stimuli.positions import Pooling


@locks_model
def honest_overlap(
    model: Model,
    benchmark: Mapping[str, Pairs],
    site: str | Iterable[str] = "resid",
    *,
    percent: float | None = None,
    n: int | None = None,
    equal_pairs: int | None = None,
    pooling: Pooling | None = None,
    statistic: StatisticLike = "welch_t",
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
) -> OverlapMatrix:
    """Compute the overlap of each pair of phenomena, with its chance level and its corrections.

    These are the measures of `tlloc.aggregate.overlap_measures`, from one capture of each phenomenon.

    Args:
        equal_pairs: How many pairs of each phenomenon to draw for the measure of that name. By default, as many as the
            smallest phenomenon has.
    """
    check_phenomena(benchmark)
    size = min(map(len, benchmark.values())) if equal_pairs is None else equal_pairs
    rankings, halves, equal_rankings = {}, {}, {}
    for name, pairs in tqdm(benchmark.items(), desc="Localizing", unit=" phenomena", delay=2, leave=False):
        acts = capture(model, pairs, site, pooling=pooling, protocol=protocol)
        acts.grid.resolve_unit_count(percent, n)  # validate percent and n before any further work
        rankings[name] = acts.contrast(statistic).without_activations()
        halves[name] = rank_folds(acts, statistic=statistic, seed=seed).compact()
        if len(pairs) >= size:
            equal_rankings[name] = acts.take(pairs.draw(size, seed)).contrast(statistic).without_activations()
    categories = benchmark if isinstance(benchmark, Benchmark) else None
    return overlap_measures(rankings, halves, equal_rankings, percent, categories, n=n)
