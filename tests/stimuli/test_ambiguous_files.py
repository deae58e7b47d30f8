"""Files that are easily misread. Each file in cases/ is also tested in other formats and encodings."""

import csv
import json
import random
from pathlib import Path

import openpyxl
import pytest
from table_files import format_delimited, write_workbook

import tlloc
from tlloc import InputError, Pairs, load_benchmark, read_pairs

CASES = Path(__file__).parents[1] / "cases"
OWL, BEES, TIDE = (
    ("The owl hoots.", "The owl hoot."),
    ("The bees hum.", "The bees hums."),
    ("The tide turns.", "The tide turn."),
)

PAIRS = {
    "starred.csv": [OWL, BEES],
    "star-column.csv": [OWL, BEES],
    "joined.csv": [OWL, BEES, TIDE],
    "decimal-commas.csv": [OWL, BEES, TIDE],
    "leading-space.csv": [(" Oslo lies in", " Lima lies in")],
    "one-prefix.csv": [("The baker kneaded the dough", "The baker kneaded the ladder")],
    "one-ending.csv": [("An owl can fly.", "A spoon can fly.")],
    "two-by-two.csv": [(f"The owl by the {barn} hoots.", f"The owl by the {barn} hoot.") for barn in ("barn", "barns")],
    "merged-items.xlsx": [OWL, BEES],
    "unicode-text.txt": [("Die Bären brüllen.", "Die Bären brüllt.")],
}
REFUSALS = {
    "target-words.csv": "answers=",
    "two-labels.csv": "condition, grammaticality could each be the label",
    "two-row-header.xlsx": "row 2: .*one header row",
    "identical.csv": "no pair differs",
    "alternating.txt": "first='good' or first='bad'",
}
ANSWERS = {"sums.csv": ("7", "8"), "leading-space.csv": (" Norway", " Peru"), "token-ids.csv": (389, 318)}


@pytest.fixture(params=["as it is", "quoted", "semicolons", "UTF-16", "xlsx"])
def get_case_path(request, tmp_path):
    def convert_case(name):
        path = CASES / name
        variant = request.param
        if variant == "as it is" or name.endswith(".txt"):
            return path
        if name.endswith(".xlsx"):
            rows = list(openpyxl.load_workbook(path).active.values)
        else:
            text = path.read_text(encoding="utf-8-sig")
            rows = list(csv.reader(text.splitlines(), delimiter=";" if ";" in text else ","))
        if variant == "xlsx":
            return write_workbook(tmp_path / "saved.xlsx", sheet=rows)
        separator, encoding = {"quoted": (",", "utf-8"), "semicolons": (";", "utf-8-sig"), "UTF-16": ("\t", "utf-16")}[
            variant
        ]
        quoting = csv.QUOTE_ALL if variant == "quoted" or "space" in name else csv.QUOTE_MINIMAL
        (tmp_path / "saved.csv").write_bytes(
            format_delimited(rows, delimiter=separator, quoting=quoting).encode(encoding)
        )
        return tmp_path / "saved.csv"

    return convert_case


def test_cases_yield_the_expected_pairs(get_case_path):
    assert {name: list(read_pairs(get_case_path(name))) for name in PAIRS} == PAIRS


def test_ambiguous_cases_are_refused(get_case_path):
    for name, message in REFUSALS.items():
        with pytest.raises(InputError, match=message):
            read_pairs(get_case_path(name))


def test_answers_and_metadata(get_case_path):
    assert {name: read_pairs(get_case_path(name)).answers[0] for name in ANSWERS} == ANSWERS
    assert read_pairs(get_case_path("token-ids.csv"), answers=("correct_idx", "incorrect_idx")).answers == ((389, 318),)
    assert read_pairs(get_case_path("decimal-commas.csv")).metadata == {"frequency": (3.25, None, -0.5)}
    assert read_pairs(get_case_path("two-by-two.csv")).metadata == {"item": (1, 1), "attractor": ("sg", "pl")}
    assert list(load_benchmark(get_case_path("numbered.csv"))) == ["2.1", "2.10"]
    assert read_pairs(get_case_path("one-prefix.csv")).regions == ("prefix", "difference")
    assert read_pairs(get_case_path("one-ending.csv")).regions == ("difference", "ending")


def test_options_resolve_ambiguous_files(write_file):
    assert read_pairs(CASES / "alternating.txt", first="bad").good == ("the owl hoots .", "the bees hum .")
    assert list(read_pairs(write_file("p.txt", "Yes, it is.\nYes, it are.\n"), first="good")) == [
        ("Yes, it is.", "Yes, it are.")
    ]
    assert list(read_pairs(CASES / "two-labels.csv", label="grammaticality", labels=("G", "U"))) == [OWL, BEES]
    rows = "item,subject,verb,label,sentence\n1,s,s,1,It is\n1,p,p,1,We are\n1,p,s,0,We is\n1,s,p,0,It are\n"
    with pytest.raises(InputError, match=r"item 1 has 2 good and 2 bad.*item=\("):
        read_pairs(write_file("p.csv", rows))
    assert list(read_pairs(write_file("p.csv", rows), item=("item", "subject"))) == [
        ("It is", "It are"),
        ("We are", "We is"),
    ]
    path = write_file("p.csv", "prefix,good,bad\nThe baker kneaded the,dough,ladder\n")
    with pytest.raises(InputError, match="prefix="):
        read_pairs(path)
    assert list(read_pairs(path, prefix="prefix")) == PAIRS["one-prefix.csv"]


def test_sheet_for_each_phenomenon():
    assert {name: list(p) for name, p in load_benchmark(CASES / "sheet-each.xlsx").items()} == {
        "singular": [OWL],
        "plural": [BEES],
    }
    assert read_pairs(CASES / "sheet-each.xlsx", sheet="old").good == ("Draft.",)


def test_acceptability_marks_are_stripped(write_file):
    pairs = read_pairs(write_file("p.csv", "good,bad\n?It is.,?? It are.\n#tags are,#tags is\nIt is.,#It sings.\n"))
    assert list(pairs) == [("It is.", "It are."), ("#tags are", "#tags is"), ("It is.", "It sings.")]
    with pytest.raises(InputError, match=r"row 2: the good sentence '\*It are.' is starred"):
        read_pairs(write_file("p.csv", "good,bad\n*It are.,It is.\n"))


def test_embedded_header_is_refused(write_file):
    with pytest.raises(InputError, match=r"row 3: .* look like a header"):
        read_pairs(write_file("p.csv", "good,bad\nIt is.,It are.\nsentence_bad,sentence_good\nWe is.,We are.\n"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234,5", "2", "n/a"], (1234.5, 2, None)),
        (["1,234.5", ".5", "−3"], (1234.5, 0.5, -3)),
        (["12,345,678", "1,234", "7"], (12_345_678, 1234, 7)),
        (["1,234", "2,500", "7"], ("1,234", "2,500", "7")),  # ambiguous
        (["NA", "none", "nan"], ("NA", "none", "nan")),
    ],
)
def test_number_formats_in_metadata(write_file, cells, expected):
    rows = [["good", "bad", "x"], *([*pair, cell] for pair, cell in zip((OWL, BEES, TIDE), cells, strict=True))]
    assert read_pairs(write_file("p.csv", format_delimited(rows))).metadata["x"] == expected


def test_control_refuses_numbers_that_were_read_as_text(load, pairs):
    with_text_metadata = Pairs(
        pairs.good, pairs.bad, metadata={"frequency": [f"{i}.5" for i in range(39)] + ["see note"]}
    )
    with pytest.raises(InputError, match=r"looks like numbers.*'see note'"):
        tlloc.control_for(tlloc.capture(load("gpt2"), with_text_metadata), "frequency")


def test_workbook_cell_types_and_formulas(tmp_path):
    header = ["good", "bad", "right_answer", "wrong_answer"]
    book = write_workbook(
        tmp_path / "p.xlsx", one=[header, ["5/2=", "6/2=", 2.5, 3], ["1<2 is", "2<1 is", True, False]]
    )
    assert read_pairs(book).answers == (("2.5", "3"), (" TRUE", " FALSE"))
    book = write_workbook(tmp_path / "p.xlsx", one=[["good", "bad", "length"], [*OWL, "=LEN(A2)"]])
    assert read_pairs(book).metadata == {"length": (None,)}
    book = write_workbook(tmp_path / "p.xlsx", one=[["good", "bad"], [OWL[0], '=SUBSTITUTE(A2,"s","")']])
    with pytest.raises(InputError, match=r"p\.xlsx, row 2: .*'bad' holds a formula that was never computed"):
        read_pairs(book)


def test_corrupt_workbook_is_refused_or_read_correctly(tmp_path):
    original = (CASES / "merged-items.xlsx").read_bytes()
    rng = random.Random(0)
    refusal_count = 0
    for _ in range(60):
        offset = rng.randrange(len(original))
        (tmp_path / "p.xlsx").write_bytes(original[:offset] + rng.randbytes(8) + original[offset + 8 :])
        try:
            assert list(read_pairs(tmp_path / "p.xlsx")) == [OWL, BEES]
        except InputError:
            refusal_count += 1
    assert refusal_count > 20


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.jsonl", '{"good": "a", "bad": "b"}\n{"good": "a \\ud83d", "bad": "b"}', "row 2: .*lone surrogate"),
        ("p.csv", f"good,bad\na,{'b' * 200_000}\n", "row 2: a cell is longer than the limit"),
        ("p.csv", ",first,second\n0,It is.,It are.\n", "Row 1 has '', 'first', 'second'"),
        ("p.csv", "a,b,c,d\nIt,We,is,are\n", "good= and bad=.*answers="),
    ],
    ids=["surrogate", "long", "header", "answers"],
)
def test_error_names_the_root_cause(write_file, name, text, message):
    with pytest.raises(InputError, match=message):
        read_pairs(write_file(name, text))


@pytest.mark.parametrize("options", [{"answers": 3}, {"labels": "ab"}, {"encoding": 8}, {"good": [1]}, {"category": 3}])
def test_options_of_the_wrong_type(options):
    with pytest.raises(InputError, match=f"{next(iter(options))}="):
        load_benchmark(CASES / "starred.csv", **options)


def test_byte_order_mark_overrides_the_encoding(write_file):
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        assert read_pairs(write_file("p.csv", "\ufeffgood,bad\nlà,la", encoding), encoding="cp1252").good == ("là",)


def test_directory_benchmark_reads_categories_from_a_column(write_file, tmp_path):
    for name, category in (("ba_1", "BA"), ("ba_2", "BA"), ("npi", "NPI")):
        write_file(
            f"{name}.jsonl", json.dumps({"UID": name, "phenomenon": category, "good": "a", "bad": "b", "kind": "k"})
        )
    assert load_benchmark(tmp_path).categories == {"BA": ("ba_1", "ba_2"), "NPI": ("npi",)}
    assert load_benchmark(tmp_path, category="kind").categories == {"k": ("ba_1", "ba_2", "npi")}
