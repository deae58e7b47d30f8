"""Stimuli, units, model parameters and tolerances that several test modules share."""

import pytest
import tiny

import tlloc
from tlloc import Pairs

CLOSE = {"rtol": 1e-4, "atol": 1e-4}

LONG = "The teachers near the old gate that the farmer painted last night were very tired."

AWKWARD = tlloc.Pairs(
    good=["The pilot is", "The pilots are late.", "The pilots are late.", "A", "Same.", LONG, "The ключ 钥匙 is."],
    bad=["The pilot is late.", "The pilots is late.", "The pilot is", "I", "Same.", LONG.replace("were", "was"), "No"],
)


MODELS = [pytest.param((family, False), id=family) for family in tiny.CONFIGS] + [
    pytest.param((family, True), id=f"hooked-{family}", marks=pytest.mark.hooked)
    for family in ("gpt2", "pythia", "llama", "qwen2", "bloom")
]
# The same cases, for a test that is parametrized by the family and by whether the model is a HookedTransformer.
FAMILY_ARGUMENTS = [pytest.param(*case.values[0], id=case.id, marks=case.marks) for case in MODELS]


# Each word is one token of the tiny vocabulary, and " ~" is two.
PROMPTS = Pairs(
    ["The pilot is ~ ^", "The are was ~ ^", "The pilot is ^ ^"],
    ["The are is ~ ^", "The are are ~ ^", "The pilot is ~ ~"],
    [(" are", " is"), (" is", " was"), (" a", " is")],
)

UNEQUAL = Pairs(
    ["The pilot is", f"{LONG} The are was"], ["The ~~ is", f"{LONG} The ^ was"], [(" late now", " calm")] * 2
)


MIXED = tlloc.Units("L0.H1 L1.A2 L1.N3 L2.M4 L1.R5 L2.R6 L2.H2")
