"""Sources of single texts."""

import gzip
import itertools
import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

import tlloc
from tlloc import InputError, Pairs
from tlloc.stimuli.readers.corpus import iterate_texts
from tlloc.stimuli.text import get_unrelated_text

TEXTS = ['"No," she said.', "Ils sont là; oui.", "他们是飞行员。"]
COLUMNS = {"id": [1, 2, 3], "title": ["a", "b", "c"], "text": TEXTS}
FRAME = pd.DataFrame(COLUMNS)
DATASET = datasets.Dataset.from_dict(COLUMNS)
JSON_LINES = FRAME.to_json(orient="records", lines=True)

OBJECTS = {
    "list": lambda: ["", TEXTS[0], None, *TEXTS[1:]],
    "generator": lambda: iter(TEXTS),
    "array": lambda: np.array(TEXTS),
    "records": lambda: FRAME.to_dict("records"),
    "DataFrame": lambda: FRAME,
    "only string column": lambda: pd.DataFrame({0: [1, 2, 3], 1: TEXTS}),
    "Series": lambda: pd.Series([*TEXTS, np.nan, pd.NA], index=list("abcde")),
    "dict": lambda: COLUMNS,
    "Dataset": lambda: DATASET,
    "formatted Dataset": lambda: DATASET.with_format("pandas"),
    "Dataset column": lambda: DATASET["text"],
    "IterableDataset": DATASET.to_iterable_dataset,
    "DatasetDict": lambda: datasets.DatasetDict(train=DATASET),
    "IterableDatasetDict": lambda: datasets.IterableDatasetDict(train=DATASET.to_iterable_dataset()),
}
WRITERS = {
    "lines.txt": lambda path: path.write_text("\n\n".join(TEXTS), encoding="utf-8"),
    "windows.TXT": lambda path: path.write_text("\r\n".join(TEXTS), encoding="utf-16"),
    "lines.txt.gz": lambda path: path.write_bytes(gzip.compress("\n".join(TEXTS).encode())),
    "table.txt": lambda path: FRAME.to_csv(path, sep="\t"),
    "my table.csv": FRAME.to_csv,
    "one_column.csv": lambda path: FRAME[["text"]].to_csv(path, index=False),
    "table.xlsx": FRAME.to_excel,
    "table.parquet": FRAME.to_parquet,
    "table.json": FRAME.to_json,
    "strings.json": lambda path: path.write_text(json.dumps(TEXTS)),
    "table.jsonl": lambda path: path.write_text(JSON_LINES, encoding="utf-8-sig"),
    "table.json.gz": lambda path: path.write_bytes(gzip.compress(JSON_LINES.encode())),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_objects_yield_their_texts(name):
    assert list(iterate_texts(OBJECTS[name]())) == TEXTS
    assert get_unrelated_text(OBJECTS[name](), "reporting") == tuple(TEXTS)


@pytest.mark.parametrize("name", WRITERS)
def test_files_yield_their_texts(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    for source in (path, str(path), [path], [str(path)]):
        assert list(iterate_texts(source)) == TEXTS
        assert get_unrelated_text(source, "reporting") == tuple(TEXTS)


def test_column_selects_the_texts(tmp_path):
    paths = [tmp_path / name for name in WRITERS if "table" in name]
    for path in paths:
        WRITERS[path.name](path)
    for source in (FRAME, DATASET, COLUMNS, *paths):
        assert list(iterate_texts(source, "Title")) == COLUMNS["title"]
        with pytest.raises(InputError, match="no column 'body'"):
            iterate_texts(source, "body")


def test_literal_texts_are_not_paths():
    assert list(iterate_texts("The owl hoots.")) == ["The owl hoots."]
    assert list(iterate_texts(["See notes.txt", "owl"])) == ["See notes.txt", "owl"]


def test_sources_are_streamed(tmp_path):
    assert next(iterate_texts({"text": f"Text {index}"} for index in itertools.count())) == "Text 0"
    (tmp_path / "texts.jsonl").write_text(JSON_LINES * 100 + "not JSON")
    texts = iterate_texts(tmp_path / "texts.jsonl")
    with pytest.raises(InputError, match="line 301: not valid JSON"):
        list(texts)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame({"question": ["a"], "reply": ["b"]}), r"columns question, reply .*corpus=table\['question'\]"),
        (datasets.DatasetDict(train=DATASET, test=DATASET), r"splits train, test.*corpus=dataset\['train'\]"),
        ({"first": "A text."}, "values are not columns"),
        (Pairs(["a"], ["b"]), "row 0: .* is not text"),
        (["A text.", 3], "row 1: '3' is not text"),
        ([{"text": "A text."}, {"body": "Another."}], "row 1: there is no field 'text'"),
        (iter([]), "corpus is empty"),
        (3, "not int"),
        ("missing.txt", "no file missing.txt"),
        ("Salesforce/wikitext", "datasets.load_dataset"),
        (Path(__file__).parent, "is the directory"),
    ],
)
def test_invalid_sources_are_refused(source, message):
    with pytest.raises((InputError, FileNotFoundError), match=message):
        list(iterate_texts(source))


@pytest.mark.parametrize("source", [FRAME, COLUMNS, DATASET, datasets.DatasetDict(train=DATASET), Path("good.txt")])
def test_pairs_refuse_a_table_or_a_path(source):
    with pytest.raises(InputError, match="good must be a list of sentences"):
        Pairs(source, TEXTS)


def test_metadata_refuses_a_string():
    with pytest.raises(InputError, match=r"metadata\['lang'\]"):
        Pairs(TEXTS, TEXTS[::-1], metadata={"lang": "eng"})


def test_inspect_searches_the_texts_of_a_table_or_a_file(load, pairs, tmp_path):
    texts = list(pairs.good[:3])
    (tmp_path / "corpus.txt").write_text("\n".join(texts))
    corpora = texts, pd.DataFrame({"text": texts}), str(tmp_path / "corpus.txt")
    pages = (tlloc.inspect(load("gpt2"), pairs[:4], "L1.N5", benchmark={}, corpus=corpus) for corpus in corpora)
    expected, *actual = ([example.tokens for example in page.in_corpus] for page in pages)
    assert len(expected) == 3
    assert actual == [expected, expected]
