"""Reading pairs from tables in common formats and dialects."""

import csv
import json

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_files import format_delimited, write_workbook

import tlloc
from tlloc import Pairs, read_pairs
from tlloc.stimuli.readers import table

GOOD = ['"No," she says.', "None", "nan", "他们是飞行员。", "It is; it's | so.", "Ils sont là."]
BAD = ['"No," she say.', "null", "NA", "他们是飞行员吗。", "It are; it's | so.", "Ils est là."]
EXPECTED = Pairs(GOOD, BAD)
WIDE = [["good", "bad"], *map(list, EXPECTED)]
LONG = [row for index, (good, bad) in enumerate(EXPECTED) for row in ([good, "+", index], [bad, "-", index])]
RECORDS = [{"Sentence Bad": bad, "n": index, "goodSentence": good} for index, (good, bad) in enumerate(EXPECTED)]


FILES = {
    "plain.csv": format_delimited(WIDE),
    "semicolons.CSV": "\ufeffsep=;\n" + format_delimited(WIDE, delimiter=";"),
    "tabs.txt": format_delimited(WIDE, delimiter="\t"),
    "unquoted.tsv": "\n".join(map("\t".join, WIDE)),
    "pasted.csv": format_delimited(WIDE).replace("It is", "It\xa0is").replace("None", "None\0"),
    "padded.csv": "\n".join(" , ".join('"' + cell.replace('"', '""') + '"' for cell in row) + " " for row in WIDE),
    "decomposed.csv": format_delimited(WIDE).replace("à", "a\u0300"),
    "old-mac.csv": format_delimited(WIDE, lineterminator="\r"),
    "doubled.csv": format_delimited(WIDE, lineterminator="\r\r\n"),
    "titled.csv": format_delimited([["My stimuli, good and bad"], [], WIDE[0], ["", ""], *WIDE[1:], [" "]]),
    "joined.csv": format_delimited(WIDE[:3] + WIDE[:1] + WIDE[3:]),
    "swapped.csv": format_delimited([[" UNACCEPTABLE", "Acceptable "], *([f" {b}", f"{g}\xa0 "] for g, b in EXPECTED)]),
    "indexed.csv": pd.DataFrame(RECORDS).to_csv(),
    "labelled.csv": format_delimited([["Sentence", "Label"], *(row[:2] for row in LONG)]),
    "by-item.csv": format_delimited([["text", "grammatical", "item"], *LONG[1::2], *LONG[::2][::-1]]),
    "by-id.csv": format_delimited([["text", "label", "id"], *LONG[::2], *LONG[1::2][::-1]]),
    "headless.tsv": format_delimited([[int(label == "+"), text] for text, label, _ in LONG], delimiter="\t"),
    "headless-items.csv": format_delimited(
        [[n, label == "+", text] for text, label, n in LONG[::2] + LONG[1::2][::-1]]
    ),
    "cells.csv": format_delimited(
        [[f"stim{n}" for n in range(1, 8)], *([1, *t.split(), label] for t, label, _ in LONG)]
    ),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "gaps.jsonl": "\ufeff\r\n" + "\r\n\r\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "pairs": RECORDS}),
    "columns.json": json.dumps({"good": GOOD, "bad": BAD}),
    "pandas.json": pd.DataFrame(RECORDS).to_json(),
}


@pytest.mark.parametrize("name", FILES)
def test_text_files(write_file, name):
    assert read_pairs(write_file(name, FILES[name])) == EXPECTED


def test_other_sources(tmp_path):
    frame = pd.DataFrame(RECORDS, index=range(10, 16))
    frame.to_parquet(tmp_path / "p.parquet")
    book = write_workbook(
        tmp_path / "p.xlsx", notes=[["About"]], data=[["A title"], [], *([None, *row] for row in WIDE)]
    )
    for source in (frame, datasets.Dataset.from_list(RECORDS), tmp_path / "p.parquet", book):
        assert read_pairs(source) == EXPECTED


def test_class_labels_are_read_by_name():
    features = datasets.Features(sentence=datasets.Value("string"), label=datasets.ClassLabel(names=["good", "bad"]))
    dataset = datasets.Dataset.from_dict({"sentence": ["It is.", "It are."], "label": [0, 1]}, features)
    assert read_pairs(dataset).good == ("It is.",)


def test_explicit_column_options(write_file):
    assert (
        read_pairs(write_file("p.csv", format_delimited([["Title"], ["A", "b"], *WIDE[1:]])), good="a", bad="B")
        == EXPECTED
    )
    assert (
        read_pairs(write_file("p.csv", format_delimited([["A", "b"], *WIDE[1:]])), good=0, bad=1, header=True)
        == EXPECTED
    )
    assert read_pairs(write_file("p.csv", format_delimited(WIDE[1:])), good=0, bad=1, header=False) == EXPECTED
    rows = [["s", "c", "k"], *([text, {"+": "match", "-": "clash"}[label], n] for text, label, n in LONG)]
    named = read_pairs(
        write_file("p.csv", format_delimited(rows)), sentence="s", label="c", item="k", labels=("match", "clash")
    )
    assert named == EXPECTED
    assert read_pairs(write_file("p.txt", FILES["tabs.txt"], "utf-16"), encoding="utf-16") == EXPECTED


def test_metadata(write_file):
    text = "sentence,label,item,code,word,long\nIt is.,1,7,007,nan,TRUE\nIt are.,0,7,007,NA,TRUE\n"
    expected = {"item": (7,), "code": ("007",), "word_good": ("nan",), "word_bad": ("NA",), "long": (True,)}
    assert read_pairs(write_file("p.csv", text)).metadata == expected


def test_item_numbers_are_scoped_by_phenomenon(write_file):
    text = "phenomenon,item,sentence,label\na,1,It is,+\nb,1,We are,+\na,1,It are,-\nb,1,We is,-\n"
    benchmark = tlloc.load_benchmark(write_file("p.csv", text))
    assert {name: list(pairs) for name, pairs in benchmark.items()} == {
        "a": [("It is", "It are")],
        "b": [("We are", "We is")],
    }


@pytest.mark.parametrize(
    "header",
    ["good,bad,right_answer,wrong_answer", "clean,corrupted,correct,incorrect", "Clean Prompt,corrupt_prompt,IO,S"],
)
def test_prompts_with_answers(write_file, header):
    pairs = read_pairs(write_file("p.csv", f"{header}\nThe keys ,The key,are,  is\n他们,他,是,有\nIt,They,'s,'re\n"))
    assert pairs.good == ("The keys", "他们", "It")
    assert pairs.answers == ((" are", " is"), ("是", "有"), ("'s", "'re"))


def test_causalgym_records():
    record = {"base": ["<|endoftext|>", "The", " keys"], "src": ["<|endoftext|>", "The", " key"], "task": "agr"}
    dataset = datasets.Dataset.from_list([record | {"base_label": " are", "src_label": " is"}])
    for source in (dataset, dataset.to_pandas()):
        assert tlloc.load_benchmark(source)["agr"] == Pairs(["The keys"], ["The key"], [(" are", " is")])


@pytest.mark.parametrize("ending", ["", ".", "।", "？", ".”"])
@pytest.mark.parametrize("sides", ["good,bad", "clean,corrupted"])
def test_punctuation_never_decides_between_prompts_and_sentences(write_file, sides, ending):
    path = write_file("p.csv", f"{sides},correct,wrong\nIt is{ending},It are{ending},is,are\n")
    with pytest.raises(tlloc.InputError, match=r"answers=\('correct', 'wrong'\) for prompts, or answers=False"):
        read_pairs(path)
    assert read_pairs(path, answers=False).metadata == {"correct": ("is",), "wrong": ("are",)}
    assert read_pairs(path, answers=("correct", "wrong")).answers


def test_unpaired(write_file):
    expected = Pairs(["a b", "c d"], ["x y"], paired=False)
    assert read_pairs(write_file("p.csv", "good,bad\na b,x y\nc d,\n"), paired=False) == expected
    assert read_pairs(write_file("p.csv", "sentence,label\na b,1\nx y,0\nc d,1\n"), paired=False) == expected


INVALID_FILES = [
    ("p.csv", "first,second\nIt is.,It are.\n", "Row 1 has 'first', 'second'.*good= and bad="),
    ("p.csv", "It is.,It are.\nWe are.,We is.\n", "never guessed from their order"),
    ("p.csv", "source_sentence,target_sentence\nIt is.,Es ist.\n", "good= and bad="),
    ("p.json", '[["It is.", "It are."]]', "row 1: expected an object"),
    ("p.jsonl", '{"a": "It is.", "b": "It are."}\n', "columns are a, b.*good= and bad="),
    ("p.csv", "good,sentence_good,bad\na,b,c\n", "could each be the good column.*good="),
    ("p.csv", "good,good,bad\na,b,c\n", "could each be the good column"),
    ("p.csv", "Title\n\ngood,bad\na,b\n\nc, \n", "row 6: the cell in column 'bad' is empty.*paired=False"),
    ("p.jsonl", '{"good": "a", "bad": "b"}\n\n{"good": "c"}\n', "row 3: the cell in column 'bad' is empty"),
    ("p.jsonl", '{"good": "a", "bad": true}\n', "row 1: column 'bad' holds 'True'"),
    ("p.jsonl", '{"good": "a", "bad": "b"}\n{"good": \'c\'}\n', "line 2, column 10: not valid JSON"),
    ("p.csv", "good,bad\nYes, it is.,It are.\n", "row 2: there are more cells than the header's 2"),
    ("p.csv", 'good,bad\na,b\n"It is.,It are.\nc,d\n', "row 3: the quotation marks"),
    ("p.csv", "sentence,label\na,+\nb,-\nc,+\n", "row 4: this sentence has no partner.*item=.*paired=False"),
    ("p.csv", "sentence,label\na,+\nb,+\nc,-\nd,-\n", "row 2: this sentence has no partner"),
    ("p.csv", "sentence,label,item\na,+,1\nb,-,1\nc,+,2\n", "row 4: item 2 has 1 good and 0 bad.*item="),
    ("p.csv", "sentence,label\na,+\nb,?\n", r"row 3: the label in column 'label' is '\?'.*labels="),
    ("p.csv", "good,bad,right_answer\na,b,c\n", "not the other answer.*answers="),
    ("p.csv", "prompt,correct,incorrect\nThe keys,are,is\n", "words or labels for 'prompt'"),
    ("p.csv", "sentence,grammatical,ungrammatical\nIt is,1,0\nIt are,0,1\n", "words or labels.*label="),
    ("p.csv", "good,bad\n", "no rows of data"),
    ("p.csv", "\n", "is empty"),
    ("p.xlsx", "good,bad\n", "not an xlsx workbook"),
    ("p.parquet", "good,bad\n", "not a Parquet file"),
    ("p.docx", "good,bad\n", "Cannot tell the format"),
]


@pytest.mark.parametrize(("name", "text", "message"), INVALID_FILES)
def test_errors_name_the_file_row_and_remedy(write_file, name, text, message):
    with pytest.raises(ValueError, match=message) as raised:
        read_pairs(write_file(name, text))
    assert name in str(raised.value)


def test_encoding_header_and_sheet_errors(write_file, tmp_path):
    with pytest.raises(ValueError, match=r"line 2: this is not UTF-8.*encoding="):
        read_pairs(write_file("p.csv", "good,bad\nIls sont là.,Ils est là.", "cp1252"))
    with pytest.raises(ValueError, match="header=True or header=False"):
        read_pairs(write_file("p.csv", "a,b\nc,d"), good=0, bad=1)
    with pytest.raises(ValueError, match="DataFrame, row 1: the cell in column 'bad' is empty"):
        read_pairs(pd.DataFrame({"good": ["a", "b"], "bad": ["c", None]}))
    book = write_workbook(tmp_path / "p.xlsx", one=WIDE, two=[*WIDE, ["#NAME?", "x"]])
    with pytest.raises(ValueError, match=r"sheets one, two.*sheet="):
        read_pairs(book)
    with pytest.raises(ValueError, match="row 8: the cell in column 'good'"):
        read_pairs(book, sheet="two")
    assert read_pairs(book, sheet="one") == EXPECTED


def test_size_limit(tmp_path, write_file):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(table.MAX_BYTES + 1)
    for path in (tmp_path / "huge.csv", write_file("long.csv", "a,b\n" * (table.MAX_ROWS + 1))):
        with pytest.raises(ValueError, match="too large: the limit is 1 GiB and 4,000,000 rows"):
            read_pairs(path)


def test_exported_csv_escapes_formulas(tmp_path):
    pairs = Pairs(["=1+1", "+a", "'=b"], ["-a", "@a", "'Tis"], metadata={"=name": ["=x", -1, "y"]})
    pairs.to_csv(tmp_path / "p.csv")
    with (tmp_path / "p.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.reader(file))
    assert cells == [["good", "bad", "'=name"], ["'=1+1", "'-a", "'=x"], ["'+a", "'@a", "-1"], ["''=b", "'Tis", "y"]]
    assert read_pairs(tmp_path / "p.csv") == pairs


texts = st.text("ab ,;|\t\n\r\"'=-好", min_size=1, max_size=8).filter(lambda text: not text.isspace()).map(str.strip)


@given(st.lists(st.tuples(texts, texts).filter(lambda pair: pair[0] != pair[1]), min_size=1, max_size=5))
def test_csv_round_trip(tmp_path, rows):
    pairs = Pairs(*zip(*rows, strict=True))
    pairs.to_csv(tmp_path / "p.csv")
    assert read_pairs(tmp_path / "p.csv") == pairs


def test_directory_is_a_lazy_benchmark(write_file, tmp_path):
    write_file("agreement/verbs.csv", FILES["plain.csv"])
    write_file("order.jsonl", "not JSON")
    for ignored_name in ("README.txt", "~$open.xlsx", ".hidden.csv", "notes.md"):
        write_file(ignored_name, "x")
    benchmark = tlloc.load_benchmark(tmp_path)
    assert list(benchmark) == ["verbs", "order"]
    assert (benchmark.categories, benchmark.agreement) == ({"agreement": ("verbs",)}, ("agreement",))
    assert (benchmark["verbs"], benchmark["verbs"].name, benchmark.get("nouns")) == (EXPECTED, "verbs", None)
    assert list(benchmark.filter("agreement")) == list(benchmark.filter(agreement=True)) == ["verbs"]
    with pytest.raises(ValueError, match=r"order\.jsonl, line 1"):
        benchmark["order"]


def test_table_is_a_benchmark(write_file):
    path = write_file("p.csv", "good,bad,Phenomenon,Category,set\na,b,one,x,p\nc,d,two,y,p\ne,f,one,x,q\n")
    benchmark = tlloc.load_benchmark(path)
    assert (benchmark["one"].good, benchmark.categories) == (("a", "e"), {"x": ("one",), "y": ("two",)})
    with pytest.raises(ValueError, match="'p' has several categories"):
        tlloc.load_benchmark(path, phenomenon="set")
