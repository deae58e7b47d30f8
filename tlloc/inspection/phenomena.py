"""One unit's effect size on each phenomenon of a benchmark."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache

import numpy as np

from tlloc.core.errors import InputError
from tlloc.engine import Basis
from tlloc.inspection.inspection import compute_rectified_effect_size
from tlloc.inspection.responses import read_responses
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pooling import select_pooled_items
from tlloc.stats.contrast import MIN_SENTENCES
from tlloc.stimuli.benchmarks import load_benchmark
from tlloc.stimuli.benchmarks.benchmark import PROMPTS
from tlloc.stimuli.pairs import Pairs, check_pairs
from tlloc.stimuli.positions import Pooling

_PAIRS_PER_PHENOMENON = 32


def load_default_phenomena(context: ModelContext) -> dict[str, Pairs]:
    """Return the built-in phenomena, without those that exceed the model's context length."""
    phenomena = {}
    for name, pairs in _load_sampled_phenomena().items():
        with suppress(InputError):
            context.tokenizer.encode(pairs.strings)
            phenomena[name] = pairs
    return phenomena


def compute_phenomenon_effect_sizes(
    context: ModelContext, basis: Basis, site: str, benchmark: Mapping[str, Pairs], pooling: Pooling
) -> dict[str, float]:
    samples = {}
    for name, pairs in benchmark.items():
        check_pairs(pairs, f"benchmark[{name!r}]", function="inspect")
        if min(len(pairs.good), len(pairs.bad)) >= MIN_SENTENCES:
            samples[str(name)] = select_pooled_items(context, pairs.sample(_PAIRS_PER_PHENOMENON), pooling)
    sequences = [span.tokens for _, spans in samples.values() for span in spans]
    responses = iter(read_responses(context, basis, sequences) if samples else ())
    return {
        name: compute_rectified_effect_size(provenance, site, np.array([next(responses).pool_span(s) for s in spans]))
        for name, (provenance, spans) in samples.items()
    }


@cache
def _load_sampled_phenomena() -> dict[str, Pairs]:
    sample = load_benchmark("sample")
    return {name: sample[name].sample(_PAIRS_PER_PHENOMENON) for name in sample if sample.category_of(name) != PROMPTS}
