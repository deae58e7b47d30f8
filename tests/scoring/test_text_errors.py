"""Errors for `Texts` name the function and the argument that the user called and passed."""

import pytest

import tlloc
from tlloc import Direction, InputError, Texts

TEXTS = Texts(["The keys", "The dogs"], [(" are", " is")] * 2)
TIE = (" are", " are")

INVALID_CALLS = {
    "^prompt is an empty": lambda model: tlloc.generate(model, "", 3),
    r"^prompt\[1\] is an empty": lambda model: tlloc.generate(model, ["a", ""], 3),
    r"\(width 2\).*\(width 3\)": lambda _: Direction.from_vector([1, 2], 0).angle(Direction.from_vector([1, 2, 3], 0)),
    r"^explore needs minimal pairs.*tlloc\.Pairs": lambda model: tlloc.explore(model, TEXTS),
    "^localize needs minimal pairs": lambda model: tlloc.localize(model, TEXTS),
    "^check_circuit needs minimal pairs": lambda model: tlloc.check_circuit(model, TEXTS, []),
    "^rank_folds needs minimal pairs": lambda model: tlloc.rank_folds(tlloc.capture(model, TEXTS)),
    "^cross_validate needs.*control swaps.*split.*check_estimates": lambda model: tlloc.cross_validate(
        tlloc.attribute(model, TEXTS, site="head"), n=3
    ),
    "have no regions.*Texts.from_regions": lambda model: tlloc.ablate(model, "a b", "L1.H1@subject"),
    "Choose from: noun, last, mean.$": lambda model: tlloc.ablate(
        model, Texts.from_regions([{"noun": "a b"}]), "L1.H1@subject"
    ),
    "L1.H1@9: position=9 is past": lambda model: tlloc.inspect(model, "a b", "L1.H1@9"),
    "^positions=9 is past": lambda model: tlloc.CachedRun(model, "a b").activations(positions=9),
    "2 of these 2 texts, the right answer equals": lambda model: tlloc.score(model, Texts(TEXTS, [TIE] * 2)),
    "3 of these 4 texts": lambda model: tlloc.score(model, Texts(list("abcd"), [TIE, TIE, TIE, (" are", " is")])),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_is_refused(load, message):
    with pytest.raises(InputError, match=message):
        INVALID_CALLS[message](load("gpt2"))


def test_equal_answers_are_reported_as_a_tie(load):
    scores = tlloc.score(load("gpt2"), Texts(TEXTS, [TIE, (" are", " is")]))
    assert scores.ties == 1
    assert "1 tie counted as wrong" in repr(scores)
