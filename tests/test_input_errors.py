"""Each invalid call raises an error that names the cause and the remedy."""

import pytest
import tiny

import tlloc
from tlloc import Pairs, ablate, capture, cross_validate, localize, score

UNPAIRED = Pairs(["A b.", "C d.", "E f."], ["G h.", "I j."], paired=False)

INVALID_CALLS = {
    "Unknown site 'nueron'. Did you mean 'neuron'": lambda m, p: localize(m, p, site="nueron"),
    "Did you mean 'anaphor_number'": lambda m, p: tlloc.load_benchmark("sample")["anafor_number"],
    "Did you mean 'blimp'": lambda m, p: tlloc.load_benchmark("blmip"),
    "Unknown pooling": lambda m, p: localize(m, p, pooling="first"),
    "Unknown protocol": lambda m, p: score(m, p, protocol="papers"),
    "Unknown fill": lambda m, p: ablate(m, p, "L0.R0", fill="noise"),
    "unequal lengths: 2 good and 1 bad.*paired=False": lambda m, p: Pairs(["a", "b"], ["c"]),
    r"bad\[1\] is an empty sentence, ' '. Fill": lambda m, p: Pairs(["a", "b"], ["c", " "]),
    r"good\[0\] is nan, which is not text": lambda m, p: Pairs([float("nan")], ["c"]),
    "must be a list of sentences": lambda m, p: Pairs("ab", "cd"),
    r"answers\[0\] is ' is'. Give a right and a different wrong answer": lambda m, p: Pairs(
        ["a", "b"], ["c", "d"], answers=(" is", " be")
    ),
    "Too few pairs: Welch's t needs at least 2": lambda m, p: localize(m, p[:1]),
    "Too few pairs: each of 5 folds needs at least 4": lambda m, p: cross_validate(capture(m, p[:19]), 5, n=3),
    "Too few pairs: pairs is empty": lambda m, p: score(m, p[:0]),
    "Too few pairs.*share a sentence": lambda m, p: Pairs(["a", "a"], ["b", "c"]).split(),
    "1% of 96 units selects no unit. Raise percent to at least 1.042": lambda m, p: localize(m, p).top(),
    "good and bad are the same sentence": lambda m, p: localize(m, Pairs(p.good, p.good)).top(n=1),
    "at most 100": lambda m, p: localize(m, p).top(percent=101),
    "not both": lambda m, p: localize(m, p).top(percent=5, n=5),
    "n must be a whole number": lambda m, p: localize(m, p).top(n=0),
    "folds must be a whole number, 2 or more": lambda m, p: cross_validate(capture(m, p), 1),
    "holds 160. tlloc never truncates": lambda m, p: score(m, Pairs(["A"], ["~" * tiny.CONTEXT_LENGTH])),
    "single token.*default protocol": lambda m, p: score(m, Pairs(["A"], ["I"]), protocol=tlloc.PAPER),
    r"has no unit L3\.H0: it has 3 layers of 4": lambda m, p: ablate(m, p, "L3.H0"),
    r"has no unit L0\.N128": lambda m, p: ablate(m, p, "L0.N128"),
    "units is empty": lambda m, p: ablate(m, p, []),
    r"Pass ranking\.top": lambda m, p: ablate(m, p, localize(m, p)),
    "Pass reference=": lambda m, p: ablate(m, p, "L0.R0", fill="mean"),
    "only used with fill='mean'": lambda m, p: ablate(m, p, "L0.R0", reference=p),
    "pass controls=0": lambda m, p: ablate(m, p, localize(m, p, "head").top(n=7)),
    "Expected a TransformerLens model, not str": lambda m, p: localize("gpt2", p),
    "must be Pairs, not Benchmark": lambda m, p: localize(m, tlloc.load_benchmark("sample")),
    r"Pass it tlloc\.capture": lambda m, p: cross_validate(localize(m, p)),
    "Pass the protocol to capture too": lambda m, p: cross_validate(capture(m, p), protocol=tlloc.PAPER),
    "positions=9 is past the end of 'The.*negative ones": lambda m, p: ablate(m, p, "L0.R0", positions=9),
    "cannot change any score": lambda m, p: ablate(m, p, "L0.R0", positions=-1),
    "positions must be": lambda m, p: ablate(m, p, "L0.R0", positions=1.5),
    "would change nothing": lambda m, p: tlloc.steer(m, p, "L0.R0"),
    "must be finite": lambda m, p: tlloc.steer(m, p, "L0.R0", add=float("nan")),
    "2 entries for 1 units": lambda m, p: tlloc.steer(m, p, "L0.R0", add=[1, 2]),
    "cannot resample": lambda m, p: tlloc.ablating(m, "L0.R0", fill="resample").__enter__(),
    "Did you mean 'gradient'": lambda m, p: tlloc.attribute(m, p, method="gradients"),
    "estimates no effect": lambda m, p: tlloc.check_estimates(m, p, localize(m, p)),
    "different sites": lambda m, p: tlloc.compare(localize(m, p), localize(m, p, "head")),
    "shows one unit": lambda m, p: tlloc.inspect(m, p, "L0.R0 L0.R1"),
    "no site in common": lambda m, p: tlloc.overlap({"a": "L0.N0", "b": "L0.R0"}),
    "'b' is empty": lambda m, p: tlloc.overlap({"a": "L0.N0", "b": []}),
    "Scoring needs pairs": lambda m, p: ablate(m, UNPAIRED, "L0.R0"),
    "pooling='difference' needs pairs": lambda m, p: localize(m, UNPAIRED, pooling="difference"),
    "No token follows.*pair 0": lambda m, p: capture(m, Pairs(["It is"], ["It be"]), pooling="after_difference"),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_is_refused(model, pairs, message):
    with pytest.raises(tlloc.InputError, match=message):
        INVALID_CALLS[message](model, pairs)
