"""One small call of each function that runs a model, for parametrized tests."""

import numpy as np
import pytest

import tlloc

UNITS = "L1.N3 L1.H2 L2.R4"


def concatenate_sides(result):
    return np.concatenate([result.good, result.bad])


def make_ablation_call(**options):
    return lambda model, pairs: concatenate_sides(tlloc.ablate(model, pairs, UNITS, controls=1, **options).ablated)


def convert_to_prompts(pairs):
    return tlloc.Pairs(
        *([f"{text} They" for text in side] for side in (pairs.good, pairs.bad)), [(" are", " is")] * len(pairs)
    )


FUNCTIONS = {
    "localize": lambda model, pairs: tlloc.localize(model, pairs, ["neuron", "head"]).values,
    "capture": lambda model, pairs: concatenate_sides(tlloc.capture(model, pairs)),
    "score": lambda model, pairs: concatenate_sides(tlloc.score(model, pairs)),
    "prompts": lambda model, pairs: concatenate_sides(tlloc.score(model, convert_to_prompts(pairs))),
    "ablate": make_ablation_call(),
    "positions": make_ablation_call(positions="difference"),
    "resample": make_ablation_call(fill="resample"),
    "mean": lambda model, pairs: make_ablation_call(fill="mean", reference=pairs)(model, pairs),
    "attribute": lambda model, pairs: tlloc.attribute(model, pairs, "neuron").values,
    "estimates": lambda model, pairs: tlloc.check_estimates(model, pairs, tlloc.attribute(model, pairs), 2).actual,
    "patch": lambda model, pairs: tlloc.CachedRun(model, convert_to_prompts(pairs)).patch(UNITS).changes,
}
for_each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=list(FUNCTIONS))
