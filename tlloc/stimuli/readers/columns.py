"""The recognized column headers, and the options with which a user selects other columns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tlloc.core.errors import InputError, format_option
from tlloc.stimuli.readers.table import Column, normalize_header


def _combine_words(adjectives: str, nouns: str) -> frozenset[str]:
    """Concatenate each of `adjectives` before and after each of `nouns`, in the form of `normalize_header`."""
    pairs = [(adjective, noun) for adjective in adjectives.split() for noun in nouns.split()]
    return frozenset(name for a, b in pairs for name in (a + b, b + a))


_TEXT = "sentence sentences sent sen text prompt"
_GOOD = "good grammatical gram acceptable clean"
_BAD = "bad ungrammatical ungram unacceptable corrupt corrupted patch counterfactual"
_RIGHT, _WRONG = "correct right", "incorrect wrong"
_BEGINNING, _END = "prefix preamble context", "continuation completion ending suffix"
_TOKEN_ID = "idx id ids tokenid tokenids answerid answerids answeridx"


def _make_side_headers(nouns: str) -> tuple[frozenset[str], frozenset[str]]:
    return _combine_words(f"{_GOOD} {_RIGHT}", nouns), _combine_words(f"{_BAD} {_WRONG}", nouns)


def _split_side_headers(good: str, bad: str) -> tuple[frozenset[str], frozenset[str]]:
    return frozenset(good.split()), frozenset(bad.split())


# Headers of the good and the bad column.
WHOLE = (
    _make_side_headers(_TEXT)[0] | set(_GOOD.split()),
    _make_side_headers(_TEXT)[1] | set(_BAD.split()) - {"patch", "counterfactual"},
)
BEGINNINGS = _make_side_headers(_BEGINNING)
ENDS = _make_side_headers(_END)
RIGHT_AND_WRONG = _split_side_headers(_RIGHT, _WRONG)
SIDES = (WHOLE, BEGINNINGS, _make_side_headers("problem"), RIGHT_AND_WRONG, ENDS)  # in order of precedence
PREFIX = frozenset([*_BEGINNING.split(), "prompt", "stem"])
ENDING = frozenset(_END.split())

# Headers of the right and the wrong answer. `POSSIBLE_ANSWERS` could also annotate whole sentences.
ANSWERS = _make_side_headers("answer answers")
TOKEN_IDS = _make_side_headers(_TOKEN_ID)
CERTAIN_ANSWERS = (
    _split_side_headers("cleancorrect", "cleanincorrect"),
    ANSWERS,
    _split_side_headers("baselabel", "srclabel"),  # CausalGym
)
POSSIBLE_ANSWERS = (
    _make_side_headers(f"{_END} token"),
    _split_side_headers("io ioname indirectobject", "s sname subject"),
    RIGHT_AND_WRONG,
    TOKEN_IDS,
)

# Words in a normalized header that mark its cells as prompts, as endings of a prefix, or as answers in text.
PROMPT_WORD = re.compile("clean(?!ed)|prompt|prefix|problem(?!atic)")
ENDING_WORD = re.compile("|".join(f"{_END} answer word token target {_RIGHT}".split()))
TEXT_ANSWER_WORD = re.compile("|".join(f"{_END} answer ^right$ ^correct$".split()))
# Columns that the sides may continue, although they are never joined without prefix=.
POSSIBLE_PREFIX = PREFIX | {"question", "instruction", "input", "query", "problem"}

# The good header, the bad header, and further headers without which those two are ambiguous.
BENCHMARK_COLUMNS = (
    ("sen", "wrongsen"),  # MultiBLiMP
    ("sourcesentence", "targetsentence", "pid"),  # RuBLiMP
    ("base", "src", "baselabel", "srclabel"),  # CausalGym
)

SENTENCE = frozenset([*_TEXT.split(), "stimulus", "stimuli"])
# Headers of acceptability labels, from the most to the least specific.
LABEL_RANKS = (
    frozenset(
        "grammatical grammaticality acceptable acceptability isgrammatical isacceptable good isgood "
        "judgment judgement".split()
    ),
    frozenset(["label"]),
    frozenset("condition class correct iscorrect".split()),
)
LABEL = frozenset().union(*LABEL_RANKS)
ITEM = _combine_words("item pair", "id number no index") | {"item", "pair"}
PHENOMENON = ("uid", "pid", "paradigm", "phenomenon", "task")  # the finest first
CATEGORY = ("category", "linguisticsterm", "phenomenon")
SENTENCE_COLUMNS = SENTENCE.union(*(names for header_pair in SIDES for names in header_pair))

_MEANINGFUL_HEADERS = SENTENCE_COLUMNS.union(
    PREFIX,
    ENDING,
    *BENCHMARK_COLUMNS,
    ["stim1"],
    *(side for header_pair in CERTAIN_ANSWERS + POSSIBLE_ANSWERS for side in header_pair),
)
_HEADER_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W_A-Z]+")


def is_meaningful_header(header: str) -> bool:
    """Whether a column with this header can affect how a table with one pair in each row is read."""
    return normalize_header(header) in _MEANINGFUL_HEADERS or "answer" in normalize_header(header)


def is_token_id_header(header: str) -> bool:
    return normalize_header(header) in TOKEN_IDS[0] | TOKEN_IDS[1] or _split_words(header)[-1:] in (
        ["id"],
        ["ids"],
        ["idx"],
    )


def split_adjective(header: str) -> tuple[str, bool]:
    """Return `header` without its good or bad adjectives, and whether it has a bad one."""
    words = _split_words(header)
    bad_words = {*_BAD.split(), *_WRONG.split(), "patched", "false", "distractor"}
    good_words = {*_GOOD.split(), *_RIGHT.split(), "true"}
    return "".join(word for word in words if word not in good_words | bad_words), not bad_words.isdisjoint(words)


def _split_words(header: str) -> list[str]:
    return [word.casefold() for word in _HEADER_WORD.findall(header)]


@dataclass(frozen=True)
class Columns:
    """The column options of `read_pairs`.

    Attributes:
        grouped_by: Further columns whose cells are identifiers, even if they look like numbers.
    """

    good: Column | None = None
    bad: Column | None = None
    answers: tuple[Column, Column] | Literal[False] | None = None
    exact_answers: bool = False
    token_ids: bool | None = None
    prefix: Column | None = None
    ending: Column | None = None
    sentence: Column | None = None
    label: Column | None = None
    item: Column | tuple[Column, ...] | None = None
    labels: tuple[object, object] | None = None
    first: Literal["good", "bad"] | None = None
    paired: bool = True
    header: bool | None = None
    grouped_by: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.is_wide and self.is_long:
            raise InputError(
                f"Name {format_option('good')} and {format_option('bad')} for one pair per row, or "
                f"{format_option('sentence')} and {format_option('label')} for one sentence per row, not both."
            )

    @property
    def is_wide(self) -> bool:
        return any(
            column is not None for column in (self.good, self.bad, self.answers or None, self.prefix, self.ending)
        )

    @property
    def is_long(self) -> bool:
        return any(column is not None for column in (self.sentence, self.label, self.item, self.labels, self.first))

    @property
    def may_have_one_column(self) -> bool | None:
        """Whether a delimited file without a header is a single column, whose commas are part of the texts."""
        return bool(self.first)

    @property
    def items(self) -> tuple[Column, ...]:
        return () if self.item is None else self.item if isinstance(self.item, tuple) else (self.item,)

    @property
    def specified_columns(self) -> list[Column]:
        columns = (self.good, self.bad, *(self.answers or ()), self.prefix, self.ending, self.sentence, self.label)
        return [column for column in (*columns, *self.items) if column is not None]

    @property
    def identifiers(self) -> set[str]:
        return {*PHENOMENON, *CATEGORY, *ITEM, "id", *map(normalize_header, (*self.grouped_by, *self.items))}

    def matches_header(self, cells: Iterable[object]) -> bool:
        """Whether the row `cells` contains the headers that are required to read pairs."""
        names = {normalize_header(cell) for cell in cells if isinstance(cell, str)}

        def has_header(given: Column | None, *known: frozenset[str]) -> bool:
            return (
                normalize_header(given) in names
                if isinstance(given, str)
                else any(names & headers for headers in known)
            )

        good, bad = zip(*SIDES, strict=True)
        given_names = {normalize_header(column) for column in self.specified_columns if isinstance(column, str)}
        return (
            (bool(given_names) and given_names <= names and len(names - {""}) > 1)
            or (has_header(self.good, *good) and has_header(self.bad, *bad))
            or (has_header(self.sentence, SENTENCE) and (has_header(self.label, LABEL) or self.first is not None))
            or any(names.issuperset(headers) for headers in (*BENCHMARK_COLUMNS, ("stim1", "stim2")))
        )
