"""Tables of prompts: the rule that they need answers, and the advice in each refusal."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import tlloc
from tlloc import InputError, Pairs, read_pairs
from tlloc.cli import app

CASES = Path(__file__).parents[1] / "cases"
CITY_IDS = ((4881, 4486), (8031, 2869), (8602, 2807), (3284, 4881))
ADVISED_OPTION = re.compile(r"(\w+)=(\('[^()]*'\)|'[^']*'|True|False)")


@pytest.fixture
def write_csv(tmp_path):
    def write(text):
        (tmp_path / "pairs.csv").write_text(text, encoding="utf-8")
        return tmp_path / "pairs.csv"

    return write


def get_refusal(source, **options):
    with pytest.raises(InputError) as raised:
        read_pairs(source, **options)
    return str(raised.value)


def get_advice(source, **options):
    """Return the first value that the refusal gives for each option."""
    matches = ADVISED_OPTION.findall(get_refusal(source, **options))
    return {name: ast.literal_eval(value) for name, value in reversed(matches)}


@pytest.mark.parametrize(
    "header",
    [
        "clean,corrupted",
        "Clean Text,Corrupted Text",
        "good_prompt,bad_prompt",
        "cleanPrefix,patchPrefix",
        "clean_problem,corrupted_problem",
    ],
)
@pytest.mark.parametrize("are_named", [False, True])
def test_prompt_headers_require_answers(write_csv, header, are_named):
    path = write_csv(f"{header}\nThe keys,The key\n")
    options = dict(zip(("good", "bad"), header.split(","), strict=True)) if are_named else {}
    assert "Pairs(good, bad, answers)" in get_refusal(path, **options)
    assert read_pairs(path, **options, **get_advice(path, **options)) == Pairs(["The keys"], ["The key"])
    assert not read_pairs(path, **options, paired=False).paired


def test_prompt_header_requires_answers_with_one_text_per_row(write_csv):
    path = write_csv("prompt,label\nThe keys,1\nThe key,0\n")
    assert get_advice(path) == {"paired": False, "answers": False}
    assert read_pairs(path, answers=False) == Pairs(["The keys"], ["The key"])
    assert read_pairs(path, paired=False) == Pairs(["The keys"], ["The key"], paired=False)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("good_prefix,bad_prefix,ending\nThe keys,The key,are", {}),
        ("clean,corrupted,completion\nThe keys,The key,are", {}),
        ("clean,corrupted,verb\nThe keys,The key,are", {"ending": "verb"}),
        ("prompt,clean_completion,corrupted_completion\nThe,keys are,key are", {}),
        (
            "one_prefix_prefix,one_prefix_word_good,one_prefix_word_bad\nThe,keys are,key are",
            {"prefix": "one_prefix_prefix", "good": "one_prefix_word_good", "bad": "one_prefix_word_bad"},
        ),
    ],
)
def test_ending_completes_prompts(write_csv, text, options):
    assert read_pairs(write_csv(text), **options) == Pairs(["The keys are"], ["The key are"])


def test_prefix_does_not_complete_prompts(write_csv):
    path = write_csv("instruction,clean,corrupted\nContinue:,The keys,The key\n")
    assert "marks its texts as prompts" in get_refusal(path, prefix="instruction")


@pytest.mark.parametrize(
    "headers", [("verb", "corrupted_verb"), ("completion", "patch_completion"), ("True Word", "False Word")]
)
def test_advised_answer_columns_load(write_csv, headers):
    path = write_csv(f"clean,corrupted,{headers[1]},number,{headers[0]}\nThe keys,The key,is,plural,are\n")
    assert read_pairs(path, answers=get_advice(path)["answers"]) == Pairs(["The keys"], ["The key"], [("are", "is")])


def test_advice_for_id_columns():
    path = CASES / "prompts_with_id_columns.csv"
    assert read_pairs(path, answers=get_advice(path)["answers"]).answers == CITY_IDS


def test_advice_for_ids_in_label_columns():
    path = CASES / "ids_in_label_columns.csv"
    answers = get_advice(path)["answers"]
    assert read_pairs(path, answers=answers, **get_advice(path, answers=answers)).answers == CITY_IDS
    assert read_pairs(path, answers=answers, token_ids=False).answers[0] == (" 4881", " 4486")


@pytest.mark.parametrize("command", ["localize", "circuit"])
def test_advised_flags_exist(command):
    arguments = [command, str(CASES / "ids_in_label_columns.csv"), "--model", "./never-loaded"]
    for flags in ("--answers label corrupted_label", "--token-ids"):
        assert flags in str(CliRunner().invoke(app, arguments).exception)
        arguments += flags.split()
    assert "ids_in_label_columns.csv" not in str(exception := CliRunner().invoke(app, arguments).exception)
    assert isinstance(exception, InputError | OSError)


@pytest.mark.parametrize("name", ["prompts_with_threshold.csv", "prompts_with_class_only.csv"])
def test_refusal_without_answer_columns_shows_the_constructor(name):
    assert "Pairs(good, bad, answers)" in get_refusal(CASES / name)


@pytest.mark.parametrize(
    ("headers", "row", "expected"),
    [
        ("right_answer,wrong_answer", "3+4=,3+5=,7,8", ("7", "8")),
        ("right_answer,wrong_answer", "Spiders have,Ants have,8,6", (" 8", " 6")),
        ("correct,incorrect", "300+4=,300+5=,304,305", ("304", "305")),
        ("correct_idx,incorrect_idx", "The keys,The key,389.0,318", (389, 318)),
        ("Verb ID,Other Verb ID", "The keys,The key,389,318", (389, 318)),
        ("year,other_year", "In 17,In 18,07,12", ("07", "12")),
        ("right_answer,wrong_answer", "The keys,The key,389,318", None),
        ("correct_token,incorrect_token", "The 2 keys,The 1 key,389,318", None),
    ],
)
def test_integer_answers(write_csv, headers, row, expected):
    path = write_csv(f"clean,corrupted,{headers}\n{row}\n")
    answers = tuple(headers.split(","))
    if expected:
        assert read_pairs(path, answers=answers).answers == (expected,)
    else:
        assert get_advice(path, answers=answers) == {"token_ids": True}


@pytest.mark.parametrize("encode", [list, tuple, set, json.dumps, np.array, lambda members: list(np.array(members))])
def test_lists_in_cells_are_answer_sets(tmp_path, encode):
    right = ["bird", "bird's"]
    wrong = ["tool"]
    frame = pd.DataFrame({"clean": ["An owl is a"], "corrupted": ["A saw is a"]})
    frame.assign(right_answer=str(encode(right)), wrong_answer=str(encode(wrong))).to_csv(tmp_path / "pairs.csv")
    ((right_set, wrong_answer),) = read_pairs(tmp_path / "pairs.csv").answers
    assert (sorted(right_set), wrong_answer) == ([" bird", " bird's"], " tool")


@pytest.mark.parametrize(
    ("headers", "cells", "expected"),
    [
        ("correct_ids,incorrect_ids", '"[389, 547]",[31]', ((389, 547), 31)),
        ("right_answer,wrong_answer", "[1],[2]", (" [1]", " [2]")),
        ("right_answer,wrong_answer", "(A),(1)", (" (A)", " (1)")),
        ("right_answer,wrong_answer", '"[""[a, b]""]",c', (" [a, b]", " c")),
    ],
)
def test_bracketed_answers(write_csv, headers, cells, expected):
    assert read_pairs(write_csv(f"clean,corrupted,{headers}\nThe keys,The key,{cells}\n")).answers == (expected,)


def test_word_endings_do_not_get_a_space(write_csv):
    path = write_csv("clean,corrupted,right_answer,wrong_answer\nOne wug. Two wu,Two wugs. One wu,gs,g\n")
    assert read_pairs(path, **get_advice(path)).answers == (("gs", "g"),)


@pytest.mark.parametrize("text", ["good,bad\n**It is**,It are", "sentence,label\n**It is**,1\nIt are,0"])
def test_advice_for_an_asterisk_that_is_text(write_csv, text):
    path = write_csv(text)
    assert read_pairs(path, **get_advice(path)) == Pairs(["**It is**"], ["It are"])


def test_unquoted_list_is_refused(write_csv):
    path = write_csv('clean,corrupted,right_answer,wrong_answer\nThe keys,The key,"[are, were]",is\n')
    assert "row 2: '[are, were]'" in get_refusal(path)


def test_equal_answer_columns_are_refused(write_csv):
    with pytest.raises(InputError, match="answer"):
        read_pairs(write_csv("clean,corrupted,right_answer,wrong_answer\nThe keys,The key,is,is\n"))


@pytest.mark.parametrize("metric", ["log_probability_difference", "probability_difference"])
@pytest.mark.parametrize("tied_answer", [" is", " is near", [" is", " are"]])
def test_equal_answers_are_a_tie(load, metric, tied_answer):
    pairs = Pairs(["The keys", "The dogs"], ["The key", "The dog"], [(" are", " is"), (tied_answer, tied_answer)])
    scores = tlloc.score(load("gpt2"), pairs, metric=metric)
    assert (scores.ties, scores.good[1], scores.bad[1]) == (1, 0, 0)
    assert scores.good[0] == pytest.approx(tlloc.score(load("gpt2"), pairs[:1], metric=metric).good[0], abs=1e-5)
    with pytest.raises(InputError, match="the right answer equals the wrong one"):
        tlloc.score(load("gpt2"), pairs[[1] * 20])


def test_exchanged_sides_do_not_keep_the_answers(write_csv):
    path = write_csv("clean,corrupted,clean_answer,corrupted_answer\nThe keys,The key,are,is\n")
    options = {"good": "corrupted", "bad": "clean"}
    assert read_pairs(path, **options | get_advice(path, **options)) == Pairs(
        ["The key"], ["The keys"], [("is", "are")]
    )


@pytest.mark.parametrize("title", ["", "My statements,\n"])
@pytest.mark.parametrize("header", ["statement,label", "claim,truth"])
def test_advice_for_an_unrecognized_sentence_header(write_csv, title, header):
    rows = (CASES / "statement_and_label.csv").read_text().splitlines()[1:] * 2
    path = write_csv("\n".join([title + header, *rows]))
    expected = Pairs(["Snow is cold.", "A week has seven days."] * 2, ["Snow is hot.", "A week has nine days."] * 2)
    assert read_pairs(path, **get_advice(path)) == expected
    sentence, label = header.split(",")
    assert f"sentence={sentence!r}" in get_refusal(path, label=label)


@pytest.mark.parametrize("question_header", ["question", "scenario"])
def test_options_are_not_read_without_their_question(question_header):
    frame = pd.read_json(CASES / "balanced_ab_questions.json").rename(columns={"question": question_header})
    assert "prefix=" in get_refusal(frame)
    options = {"good": "frugal", "bad": "other"}
    pairs = read_pairs(frame, **options, prefix=get_advice(frame, **options)["prefix"])
    assert pairs.good == tuple(frame[question_header] + " " + frame["frugal"])


def test_chats_that_pandas_wrote_stay_chats(tmp_path):
    good, bad = ([[{"role": "user", "content": text}]] for text in ("It's 1", "It's 2"))
    pd.DataFrame({"good": ["plain", *good], "bad": ["other", *bad]}).to_csv(tmp_path / "pairs.csv")
    for paired in (True, False):
        assert read_pairs(tmp_path / "pairs.csv", paired=paired).good[1].messages == tuple(good[0])


def test_published_prompt_files(data):
    for path in (data / "modularity").glob("*.json"):
        records = json.loads(path.read_text())
        pairs = read_pairs(path, **get_advice(path) if path.stem == "wug" else {})
        assert pairs.good == tuple(record["clean_problem"] for record in records)
        assert pairs.answers == tuple((record["clean_correct"], record["clean_incorrect"]) for record in records)
    assert "Pairs(good, bad, answers)" in get_refusal(data / "eap-ig/greater_than_data.csv")


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "options", "expected_margin"),
    [
        ("prompts_with_id_columns.csv", {"answers": ("nation_idx", "corrupted_nation_idx")}, 4.0231),
        ("ids_in_label_columns.csv", {"answers": ("label", "corrupted_label"), "token_ids": True}, 3.0168),
        ("answer_lists_in_cells.csv", {"answers": ("answers", "corrupted_answers")}, 7.0665),
    ],
)
def test_margins_equal_plain_hugging_face(name, options, expected_margin):
    scores = tlloc.score(tlloc.load_model("distilgpt2"), read_pairs(CASES / name, **options))
    assert (scores.accuracy, scores.good.mean()) == (1, pytest.approx(expected_margin, abs=1e-3))
