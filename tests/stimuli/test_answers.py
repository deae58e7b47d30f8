"""Spacing of answers, and their round trip through CSV files."""

import json
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import tlloc
from tlloc import InputError, Pairs, load_benchmark, read_pairs

CASES = Path(__file__).parents[1] / "cases"


@pytest.mark.parametrize(
    ("prompt", "answer", "joined"),
    [
        ("The keys to the door", "are", "The keys to the door are"),
        ("The keys ", "are", "The keys are"),
        ("The keys ", " are", "The keys are"),
        ("Answer:", "Yes", "Answer: Yes"),
        ("Answer:\n", "Yes", "Answer:\nYes"),
        ("3+4=", "7", "3+4=7"),
        ("3 + 4 =", "-7", "3 + 4 = -7"),
        ("the year 13", "52", "the year 1352"),
        ("It costs $", "5", "It costs $5"),
        ('She said "', "no", 'She said "no'),
        ('She said "no"', "and", 'She said "no" and'),
        ("Voici l'", "homme", "Voici l'homme"),
        ("The dogs'", "bowls", "The dogs' bowls"),
        ("It", "'s", "It's"),
        ("It rains", ".", "It rains."),
        ("他们", "是", "他们是"),
        ("เขา", "กิน", "เขากิน"),
        ("लड़के", "हैं", "लड़के हैं"),
    ],
)
def test_answer_spacing(write_file, prompt, answer, joined):
    record = {"good": prompt, "bad": f"x{prompt}", "right_answer": answer, "wrong_answer": "other"}
    for pairs in (Pairs([prompt], ["x"], [(answer, "other")]), read_pairs(write_file("p.jsonl", json.dumps(record)))):
        assert pairs.good[0] + pairs.answers[0][0] == joined
    assert Pairs([prompt], ["x"], [(answer, "other")], exact_answers=True)[:1].answers[0][0] == answer


words = st.text(" \na7=-'\"*,好\xa0", min_size=1, max_size=4).filter(str.strip)
answers = words | st.integers(0, 99) | st.lists(words, min_size=1, max_size=2)


@given(words, words, answers, answers, st.booleans())
def test_answers_round_trip_through_csv(tmp_path, good, bad, right, wrong, exact):
    try:
        pairs = Pairs([good], [bad], [(right, wrong)], exact_answers=exact)
    except InputError:
        assume(False)  # the answers are the same
    pairs.to_csv(tmp_path / "p.csv")
    loaded = read_pairs(tmp_path / "p.csv")
    assert (loaded.good, loaded.bad, loaded.answers, loaded.metadata) == (pairs.good, pairs.bad, pairs.answers, {})


@pytest.mark.real
def test_published_prompts_include_their_answers(data):
    model = tlloc.load_model("gpt2")
    assert tlloc.score(model, load_benchmark(data / "feature-circuits")["simple_test"]).accuracy == 1
    ids = read_pairs(CASES / "token-ids.csv")
    words = Pairs(["The owls by the barn"], ["The owl by the barn"], [("are", "is")])
    assert tlloc.score(model, ids).good == pytest.approx(tlloc.score(model, words).good)
    llama = read_pairs(data / "eap-ig/ioi_llama.csv")
    in_range = llama[[max(answer_ids) < 50257 for answer_ids in llama.answers]]
    for pairs in (llama, in_range):
        with pytest.raises(InputError, match="another tokenizer"):
            tlloc.score(model, pairs)
