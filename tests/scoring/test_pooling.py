"""Pooling positions and the tokenization report."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tlloc
from tlloc.stimuli.words import find_first_difference, mark_differences

# Each sentence, cut after the first word in which it differs from its partner.
CUTS = [
    (("The pilots complain", " a lot."), ("The pilots complains", " a lot.")),
    (("Those", " keys fit."), ("That", " keys fit.")),
    (("She hurt herself", "."), ("She hurt themselves", ".")),
    (("他们是", "飞行员。"), ("他们有", "飞行员。")),
]
PAIRS = tlloc.Pairs(["".join(good) for good, _ in CUTS], ["".join(bad) for _, bad in CUTS])


@pytest.mark.parametrize("protocol", [tlloc.DEFAULT, tlloc.PAPER], ids=str)
@pytest.mark.parametrize("site", ["resid", "head"])
@pytest.mark.parametrize("pooling", ["mean", "difference", "after_difference"])
def test_pooling(model, get_reference_model, pooling, site, protocol):
    reference_model = get_reference_model("gpt2")
    paper = protocol == tlloc.PAPER
    activations = tlloc.capture(model, PAIRS, site, pooling=pooling, protocol=protocol)
    for index, cuts in enumerate(CUTS):
        for actual, (start, rest) in zip((activations.good, activations.bad), cuts, strict=True):
            units = reference_model.read_units(start + rest, site, paper)
            end = len(reference_model.encode_text(start, paper))
            expected = {
                "mean": units[not paper :].mean(0),
                "difference": units[end - 1],
                "after_difference": units[end],
            }
            assert_allclose(actual[index], expected[pooling], rtol=1e-4, atol=1e-4)
    ranking = tlloc.localize(model, PAIRS, site, pooling=pooling, protocol=protocol)
    assert_allclose(ranking.values, activations.contrast().values, atol=1e-9)
    assert ranking.pooling == pooling


@pytest.mark.parametrize("pooling", ["difference", "after_difference"])
def test_identical_pair_is_read_at_its_end(model, pooling):
    # A set needs one pair that differs. This one is also read at its last token, so both calls run the same batch.
    ending = "" if pooling == "difference" else "."
    pairs = tlloc.Pairs(["It is.", f"We are{ending}"], ["It is.", f"We is{ending}"])
    assert np.array_equal(tlloc.capture(model, pairs, pooling=pooling).good, tlloc.capture(model, pairs).good)


def test_word_level_differences():
    assert find_first_difference("It isn't so.", "It aren't so.") == ((3, 8), (3, 9))
    assert find_first_difference("लड़का आता है", "लड़का आती है") == ((6, 9), (6, 9))
    assert find_first_difference("It is", "It is so") == (None, (6, 8))
    assert mark_differences("The old key is here.", "The key are here.") == [
        ("The ", False),
        ("old", True),
        (" key ", False),
        ("is", True),
        (" here.", False),
    ]


def test_token_report(model):
    good = ["The pilot is late.", "The pilot is", "The pilot is late.", "Same."]
    bad = ["The pilot are late.", "The pilot ~~", "The pilot are late.", "Same."]
    report = tlloc.tokenize(model, tlloc.Pairs(good, bad))
    assert report.good[0] == ("<s>", "The", " pilot", " is", " la", "te", ".")
    assert report.first_difference.tolist() == [3, 3, 3, -1]
    assert report.extra_tokens.tolist() == [0, -2, 0, 0]
    assert report.differs_where_read.tolist() == [False, True, False, False]
    assert report.duplicate.tolist() == [False, False, True, False]
    assert report.identical.tolist() == [False, False, False, True]
    assert tlloc.tokenize(model, report.pairs, pooling="difference").differs_where_read.sum() == 3
