"""`read_texts` on each kind of source, and on what `Texts.to_csv` writes."""

import gzip
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

from tlloc import Chat, InputError, Pairs, Texts, read_pairs, read_texts

CASES = Path(__file__).parents[1] / "cases"
STRINGS = ["Well, Oslo is in", 'The word "café" is']
FRAME = pd.DataFrame({"prompt": STRINGS, "right": ["Norway", "French"], "wrong": ["Peru", "Thai"], "year": [1, 2]})
MESSAGES = [{"role": "user", "content": "Name a bird."}]


@pytest.mark.parametrize(
    ("name", "text", "answer", "count", "first"),
    [
        ("prompt_and_one_answer.json", "prompt", "attribute", 2, ("Oslo is the capital of", " Norway")),
        ("input_and_output.json", "input", "output", 3, ("wet", " dry")),
    ],
)
def test_case_files(name, text, answer, count, first):
    texts = read_texts(CASES / name, text=text, answer=answer)
    assert len(texts) == count
    assert (texts.texts[0], texts.answers[0]) == first


@pytest.mark.parametrize(
    "kind", ["csv", "tsv", "txt", "xlsx", "parquet", "jsonl", "jsonl.gz", "frame", "dataset", "dict"]
)
def test_tables_give_texts_answers_and_metadata(kind, tmp_path):
    source = tmp_path / f"facts.{kind}"
    if kind in ("csv", "tsv", "txt"):
        FRAME.to_csv(source, sep="," if kind == "csv" else "\t", index=False)
    elif kind.startswith("jsonl"):
        FRAME.to_json(source, orient="records", lines=True)
    elif kind in ("xlsx", "parquet"):
        (FRAME.to_excel if kind == "xlsx" else FRAME.to_parquet)(source, index=False)
    else:
        source = {"frame": FRAME, "dataset": datasets.Dataset.from_pandas(FRAME), "dict": FRAME.to_dict("list")}[kind]
    assert read_texts(source) == Texts(STRINGS)
    assert read_texts(source, "prompt", "right") == Texts(STRINGS, [" Norway", " French"])
    texts = read_texts(source, answer=("right", "wrong"))
    assert texts.answers == ((" Norway", " Peru"), (" French", " Thai"))
    assert texts.metadata == {"year": (1, 2)}


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("lines.txt", "\r\n\r\n".join(STRINGS).encode("utf-16"), {}),
        ("lines.txt", "\n".join(STRINGS).encode("cp1252"), {"encoding": "cp1252"}),
        ("lines.txt.gz", gzip.compress("\n".join(STRINGS).encode(), mtime=0), {}),
        ("column.csv", "\n".join(["sentence", *STRINGS]).encode(), {}),
        ("strings.json", json.dumps(STRINGS).encode(), {}),
        ("strings.jsonl", "\n".join(map(json.dumps, STRINGS)).encode(), {}),
    ],
)
def test_files_of_bare_texts(name, content, options, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert list(read_texts(tmp_path / name, **options)) == STRINGS


@pytest.mark.parametrize("options", [{}, {"header": True}])
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_numeric_columns_identify_the_header_and_are_not_texts(suffix, options, tmp_path):
    frame = pd.DataFrame({"id": [1, 2], "review": STRINGS, "rating": [0.5, None]})
    (frame.to_csv if suffix == "csv" else frame.to_excel)(tmp_path / f"reviews.{suffix}", index=False)
    texts = read_texts(tmp_path / f"reviews.{suffix}", **options)
    assert list(texts) == STRINGS
    assert texts.metadata["id"] == (1, 2)


@pytest.mark.parametrize(
    ("content", "header"),
    [
        ("review\nWell, it ran.\nBirds fly.\n", True),
        ("Well, it ran.\nBirds fly.\n", False),
        ('1,"Well, it ran."\n2,Birds fly.\n', False),
        (',review\n0,"Well, it ran."\n1,Birds fly.\n', True),
    ],
)
def test_advice_for_an_ambiguous_header_loads_the_file(content, header, tmp_path):
    (tmp_path / "reviews.csv").write_text(content)
    with pytest.raises(InputError, match=f"header={header}"):
        read_texts(tmp_path / "reviews.csv")
    assert list(read_texts(tmp_path / "reviews.csv", header=header)) == ["Well, it ran.", "Birds fly."]


@pytest.mark.parametrize(
    ("name", "content"), [("ids.json", "[[464,3290],[464,3797,318]]"), ("ids.jsonl", "[464,3290]\n[464,3797,318]")]
)
def test_json_arrays_of_integers_are_token_ids(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    assert [text.ids for text in read_texts(tmp_path / name)] == [(464, 3290), (464, 3797, 318)]


def test_nested_fields_and_subject_templates():
    record = {"id": 7, "rewrite": {"prompt": "The home of {} is", "subject": "Ada", "target": {"str": "London"}}}
    texts = read_texts([record], "rewrite.prompt", "rewrite.target.str")
    assert texts == Texts("The home of Ada is", " London")
    assert texts.layouts == ((("before", 12), ("subject", 15), ("after", 18)),)
    assert texts.metadata == {"id": (7,), "rewrite.subject": ("Ada",)}


def test_chats_token_ids_and_answer_sets(tmp_path):
    frame = pd.DataFrame({"messages": [MESSAGES], "input_ids": [[5, 6]], "answers": [["owl", "hen"]]})
    frame.to_csv(tmp_path / "chats.csv", index=False)
    for source in (frame, tmp_path / "chats.csv"):
        assert read_texts(source, answer="answers") == Texts([MESSAGES], [["owl", "hen"]])
        assert read_texts(source).texts[0].messages == tuple(MESSAGES)
        assert read_texts(source, "input_ids").texts[0].ids == (5, 6)


def test_blank_texts_are_skipped_with_their_metadata():
    assert read_texts({"text": ["A b", " ", None, "C d"], "row": [0, 1, 2, 3]}).metadata == {"row": (0, 3)}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("input,output\nwet,dry\n", {}, "Row 1 has 'input', 'output'.*header=True.*text="),
        ("input,output\nwet,dry\n", {"header": True}, "which of the columns input, output"),
        ("text,output\nwet,dry\n", {"answer": "result"}, "no column 'result'"),
        ("text,output\nwet,dry\n,hot\n", {"answer": "output"}, "row 3.*'text' is empty"),
        ("text,output\nwet,dry\ncold,\n", {"answer": "output"}, "row 3.*'output' is empty"),
        ("text,label\nwet,4881\n", {"answer": "label"}, "column 'label' holds only integers.*token_ids=True"),
        ("text,output\nwet,dry\n", {"answer": "text"}, "same column"),
        ("text,output\nwet,dry\n", {"answer": ("a", "b", "c")}, "answer must be"),
        ("text\n", {}, "no rows"),
        ("\n", {}, "is empty. Give it a header row, and a row for each text"),
    ],
)
def test_ambiguous_or_incomplete_tables_are_refused(content, options, message, tmp_path):
    (tmp_path / "texts.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_texts(tmp_path / "texts.csv", **options)


MIXED = ["=1+1 ", " two\nlines", "[5, 6]", [5, 6], '{"token_ids": [5]}', "text", Chat(MESSAGES, {"date": "2025-01-31"})]


@pytest.mark.parametrize(
    "texts",
    [
        Texts(MIXED, metadata={"answer": list("abcdefg")}),
        Texts(MIXED, ["12", 12, ["a", 7], "\n", "-x", "['a', 'b']", "hen"]),
        Texts(STRINGS, [("way", "ish"), (["a", "b"], 9)], exact_answers=True),
        Texts(STRINGS, score_positions=slice(2, None)),
        Texts(STRINGS, score_positions=[-2, -1]),
        Texts.from_regions([{"subject": "Oslo", "rest": " is in"}], score_positions="rest"),
    ],
)
def test_csv_round_trip(texts, tmp_path):
    texts.to_csv(tmp_path / "texts.csv")
    loaded = read_texts(tmp_path / "texts.csv")
    assert list(map(type, loaded)) == list(map(type, texts))
    for field in ("texts", "answers", "score_positions", "metadata", "exact_answers", "layouts"):
        assert getattr(loaded, field) == getattr(texts, field)


def test_pairs_of_token_ids_round_trip(tmp_path):
    Pairs([[5, 6]], [[5, 7]]).to_csv(tmp_path / "pairs.csv")
    assert read_pairs(tmp_path / "pairs.csv").bad[0].ids == (5, 7)


def test_typed_tables_lose_only_padding_on_both_sides():
    assert list(read_texts([" A b ", "    return x", "C d\n"])) == ["A b", "    return x", "C d\n"]
