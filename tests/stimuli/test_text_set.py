"""`Texts` as a value: its forms of input, selection and saving."""

import copy
import dataclasses

import numpy as np
import pandas as pd
import pytest

import tlloc
from tlloc import InputError, Texts

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("value", "count"),
    [
        ("It is", 1),
        (["It", "is"], 2),
        (CHAT, 1),
        ([CHAT, CHAT], 2),
        ([5, 6], 1),
        ([[5, 6], [7]], 2),
        (np.ones((3, 2), int), 3),
        (pd.Series(["a", "b"]), 2),
    ],
)
def test_forms_of_input(value, count):
    assert len(Texts(value)) == count


@pytest.mark.parametrize("answer", ["Rome", 7, ["Rome", "Roma"], ("Rome", "Paris"), (["Rome", 7], "Paris")], ids=str)
def test_saving_keeps_every_field(answer, tmp_path):
    texts = Texts(["It is in", [5, 6], CHAT], [answer] * 3, metadata={"kind": ["string", "ids", "chat"]}, name="mixed")
    texts.save(tmp_path / "texts")
    for loaded in (tlloc.load(tmp_path / "texts"), copy.deepcopy(texts)):
        assert (loaded.texts, loaded.answers, loaded.metadata) == (texts.texts, texts.answers, texts.metadata)
        assert list(map(type, loaded)) == list(map(type, texts))
        assert loaded.has_wrong_answers == isinstance(answer, tuple)
        assert repr(loaded) == repr(texts)


def test_selection_keeps_answers_regions_and_metadata():
    regions = [{"subject": f"Pilot {index}", "verb": " is"} for index in range(6)]
    texts = Texts.from_regions(regions, list("abcdef"), metadata={"parity": [0, 1] * 3})
    odd = texts.where(parity=1)
    assert (odd.answers, odd.regions, odd.texts[0]) == ((" b", " d", " f"), ("subject", "verb"), "Pilot 1 is")
    train, test = texts.split()
    assert sorted([*train, *test]) == list(texts)
    assert len(train) == len(texts.sample(3)) == 3
    assert list(texts[-1].to_frame().iloc[0]) == ["Pilot 5 is", " f", 1]


def test_two_parsed_answers_are_not_ambiguous(tmp_path):
    texts = Texts(["The keys", "The dog"], [" are", " is"])
    texts.save(tmp_path / "texts")
    texts.to_csv(tmp_path / "texts.csv")
    loaded = tlloc.load(tmp_path / "texts")
    for variant in (texts, texts[:], copy.deepcopy(texts), loaded, tlloc.read_texts(tmp_path / "texts.csv")):
        assert dataclasses.replace(variant, name="renamed").answers == (" are", " is")


def test_replacing_a_single_text_keeps_its_wrong_answer():
    assert dataclasses.replace(Texts("The keys", (" are", " is")), texts="The dogs").has_wrong_answers


def test_constructors_keep_the_fields_of_texts():
    good, bad = (
        Texts.from_regions([{"det": "The", "noun": noun}], [(" are", " is")], metadata={"id": [1], "noun": [noun]})
        for noun in (" keys", " key")
    )
    assert vars(Texts(good)).items() >= {(name, getattr(good, name)) for name in ("answers", "layouts")}
    assert Texts(good, [" were"]).metadata == good.metadata
    pairs = tlloc.Pairs(good, bad)
    assert pairs.answers == ((" are", " is"),)
    assert pairs.layouts == good.layouts + bad.layouts
    assert pairs.metadata == {"id": (1,), "noun": (" keys",), "noun_bad": (" key",)}
    unpaired = tlloc.Pairs(Texts(["a", "b"], metadata={"id": [1, 2]}), ["c"], paired=False)
    assert unpaired.metadata == {"id": (1, 2, None)}


def test_repeats_count_once():
    assert Texts(["a b", "c", "a  b", "a b"], ["x", "x", "x", "y"]).distinct_indices.tolist() == [0, 1, 3]


def test_pairs_are_two_texts():
    pairs = tlloc.Pairs(["The keys "], ["The key"], [("are", "is")], metadata={"number": ["plural"]})
    texts = pairs.to_texts()
    assert texts == Texts(["The keys ", "The key"], [("are", "is")] * 2)
    assert texts.metadata == {"number": ("plural", "plural")}


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: Texts(["a", "b"], ["x"]), "answers has 1 entries for 2 texts"),
        (lambda: Texts(["a", "b"], ("x", "y")), r"ambiguous.*\['x', 'y'\].*\[\('x', 'y'\)\] \* 2"),
        (lambda: Texts(["a", "b"], (["x", "z"], "y")), "ambiguous"),
        (lambda: Texts(["a", "b", "c"], ("x", "y")), r"\[\('x', 'y'\)\] \* 3"),
        (lambda: Texts("a", ["x", "y"]), r"\[\('x', 'y'\)\] \* 1.*\[\['x', 'y'\]\] \* 1"),
        (lambda: Texts("a", ""), "Give a string that is not blank"),
        (lambda: tlloc.Pairs(Texts("a", "x"), Texts("b", "y")), "have answers.*answers="),
        (lambda: tlloc.Pairs(Texts("a", ("x", "y")), Texts("b", ("y", "x"))), "have answers"),
        (lambda: tlloc.Pairs(Texts.from_regions([{"noun": "a"}]), ["b"]), "regions on one side"),
        (lambda: tlloc.Pairs(["a"], Texts("b", score_positions=1)), "score_positions"),
        (lambda: Texts(["a", "b"], "xy"), "answers is 'xy'"),
        (lambda: Texts(["a", "b"], ["x", ("y", "z")]), "cannot be compared"),
        (lambda: Texts("a", "x", score_positions=1), "score_positions=1 is for texts without answers"),
        (lambda: Texts("a", score_positions="verb"), "Unknown region 'verb'"),
        (lambda: Texts(pd.DataFrame({"text": ["a"]})), "read_texts"),
        (lambda: Texts([("good", "bad")]), r"texts\[0\] is \('good', 'bad'\)"),
        (lambda: Texts([[]]), r"texts\[0\] is \[\]"),
    ],
)
def test_invalid_input_is_refused(construct, message):
    with pytest.raises(InputError, match=message):
        construct()
