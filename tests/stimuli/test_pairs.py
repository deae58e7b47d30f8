import copy
import warnings
from collections import Counter

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import tlloc
from tlloc import Pairs

words = st.integers(0, 60).map(str)
rows = st.lists(st.tuples(words, words), min_size=4, max_size=20)
TAGGED = Pairs("a b c d".split(), "w x y z".split(), [(" 1", " 2")] * 4, metadata={"n": [1, 2, 3, None]}, name="mine")


def test_indexing():
    assert list(TAGGED[1:3]) == [("b", "x"), ("c", "y")]
    assert TAGGED[-1].good == ("d",)
    assert TAGGED[[2, 0]].metadata == {"n": (3, 1)}
    assert TAGGED[[True, False, False, True]].bad == ("w", "z")
    assert (TAGGED[:1].answers, TAGGED[:1].name, len(TAGGED[[]])) == (((" 1", " 2"),), "mine", 0)


def test_where_filters_by_metadata():
    assert TAGGED.where(n=2).good == TAGGED.where(n="2").good == ("b",)
    assert TAGGED.where(n=[1, 3]).good == ("a", "c")
    assert TAGGED.where(n=lambda n: n > 1).good == ("b", "c")
    with pytest.raises(tlloc.InputError, match="n has 1, 2, 3, None"):
        TAGGED.where(n=7)


def test_digest_depends_on_the_contents():
    assert copy.deepcopy(TAGGED) == Pairs(TAGGED.good, TAGGED.bad, TAGGED.answers)
    variants = [TAGGED, TAGGED[::-1], Pairs(TAGGED.good, TAGGED.bad), Pairs(TAGGED.bad, TAGGED.good)]
    assert len({pairs.digest for pairs in variants}) == 4


@pytest.mark.filterwarnings("ignore:.*pairs are dropped")
@given(rows, st.integers(0, 9))
def test_split_is_disjoint_and_independent_of_order(rows, seed):
    pairs = Pairs(*zip(*rows, strict=True))
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            train, test = pairs.split(seed=seed)
    except tlloc.InputError:
        assume(False)  # all are linked by common sentences
    # Pairs that link both halves are dropped, and the warning starts with their number.
    dropped_count = sum(int(str(warning.message).split()[0]) for warning in caught)
    assert Counter([*train, *test]) <= Counter(rows)
    assert len(train) + len(test) + dropped_count == len(rows)
    assert not {*train.good, *train.bad} & {*test.good, *test.bad}
    assert sorted(pairs[::-1].split(seed=seed)[0]) == sorted(train)


def test_splits(pairs):
    assert [len(part) for part in pairs.split(0.7)] == [28, 12]
    assert pairs.split() == pairs.split(seed=0) != pairs.split(seed=1)
    assert pairs.split(protocol=tlloc.PAPER) == (pairs[:20], pairs[20:]) != pairs.split()


def test_unpaired_split_filter_and_cross_validation(model, pairs):
    lists = Pairs(pairs.good, pairs.bad[:12], metadata={"row": range(52)}, paired=False)
    assert [(len(half.good), len(half.bad)) for half in lists.split()] == [(20, 6), (20, 6)]
    selected = lists.where(row=[1, 2, 40])
    assert (selected.good, selected.bad, selected.metadata["row"]) == (pairs.good[1:3], pairs.bad[:1], (1, 2, 40))
    check = tlloc.cross_validate(tlloc.capture(model, lists), n=10)
    assert list(check.folds) == [tlloc.localize(model, half).top(n=10) for half in lists.split()]
