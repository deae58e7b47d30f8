"""Texts without partners."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any, NoReturn

import numpy as np
from jaxtyping import Bool, Int
lazy import pandas as pd

from tlloc.core import storage
from tlloc.core.errors import InputError, NotApplicableError, check_count, format_excerpt
from tlloc.core.files import PathLike, write_csv
from tlloc.core.protocol import DEFAULT, Protocol, resolve_protocol
from tlloc.core.storage import storable
from tlloc.results.interface import Tabular
from tlloc.stimuli.answers import Answer, Member, ParsedAnswers, parse_text_answers
from tlloc.stimuli.folds import compute_shuffle_key, divide_items
from tlloc.stimuli.metadata import Metadata, match_metadata, parse_metadata
from tlloc.stimuli.positions import Positions, PositionsLike, check_names, normalize_positions
from tlloc.stimuli.regions import Layout, check_region_names, get_region_names, split_regions
from tlloc.stimuli.text_types import is_single_text, normalize_text_input
from tlloc.stimuli.words import canonicalize_text
lazy from tlloc.stimuli.readers.exported import make_texts_export_frame

Index = int | slice | Sequence[int] | Sequence[bool] | np.ndarray


@storable
@dataclass(frozen=True, init=False, eq=False, repr=False)
class Texts(Tabular):
    """Texts to score, read or edit, with no partners. They are immutable, and slice like a list.

    Without answers, a text's score is its own log-probability. A function that takes `Texts` also takes what their
    first argument does.

    Args:
        texts: One text, or a list of them. A text is a string, a list of chat messages or a list of token ids. Ids get
            a BOS, as any text does.
        answers: An answer for each text, whose score is then log p(answer | text). A list is a set of answers, any of
            which counts. A tuple `(right, wrong)` gives the difference of the two. An answer may be a token id. One
            that begins a new word gets a space before it.
        score_positions: Without answers, the only tokens to score: positions, a slice or regions, as for `positions`.
        metadata: Columns with a value for each text, for use in `where` and `to_frame`.
        name: A name for displays and plots.
        exact_answers: Append the answers exactly as they are.
        layouts: Where each text's regions end. `from_regions` works this out.
    """

    texts: tuple[str, ...]
    answers: tuple[Member | tuple[Answer, ...], ...] | None
    score_positions: Positions
    metadata: Metadata
    name: str
    exact_answers: bool
    layouts: tuple[Layout, ...] | None

    def __init__(
        self,
        texts: Any,
        answers: Any = None,
        *,
        score_positions: PositionsLike = None,
        metadata: Mapping[str, Iterable[Any]] | None = None,
        name: str = "",
        exact_answers: bool = False,
        layouts: Sequence[Layout] | None = None,
    ) -> None:
        texts = texts.tolist() if hasattr(texts, "tolist") else texts
        if isinstance(texts, Texts):
            if answers is None and score_positions is None:
                answers = texts.answers
                score_positions = texts.score_positions
                exact_answers = exact_answers or texts.exact_answers
            metadata = texts.metadata if metadata is None else metadata
            layouts = layouts or texts.layouts
            name = name or texts.name
        is_answer_pair = isinstance(answers, tuple) and not isinstance(answers, ParsedAnswers) and len(answers) != 1
        if is_single_text(texts) and (is_answer_pair or isinstance(answers, str | int)):
            answers = [answers]
        texts = normalize_text_input("texts", texts)
        if answers is not None and score_positions is not None:
            raise InputError(
                f"score_positions={score_positions!r} is for texts without answers. Leave out one of them."
            )
        # dataclasses.replace may give other texts, which the old regions do not describe.
        has_layouts = layouts and [layout[-1][1] for layout in layouts] == list(map(len, texts))
        vars(self).update(
            texts=texts,
            answers=None if answers is None else parse_text_answers(answers, texts, exact_answers),
            score_positions=normalize_positions(score_positions),
            metadata=parse_metadata(metadata, len(texts)),
            name=name,
            exact_answers=bool(exact_answers),
            layouts=tuple(layouts) if layouts and has_layouts else None,
        )
        check_names(self, self.score_positions, "score_positions")

    @classmethod
    def from_regions(cls, texts: Iterable[Mapping[str, str]], answers: Any = None, **options: Any) -> Texts:
        """Make texts of named regions, joined exactly as given: `{"subject": "Rome", "rest": " lies in"}`.

        A region's name then serves as `pooling` or `positions`. The other arguments are those of `Texts`.
        """
        strings, layouts = split_regions("texts", texts)
        check_region_names(layouts)
        return cls(strings, answers, layouts=layouts, **options)

    @classmethod
    def from_fields(cls, **values: Any) -> Texts:
        """Make texts of a valid value for each field, without checking them again."""
        texts = object.__new__(cls)
        vars(texts).update(values, answers=None if values["answers"] is None else ParsedAnswers(values["answers"]))
        return texts

    @property
    def strings(self) -> tuple[str, ...]:
        return self.texts

    @cached_property
    def regions(self) -> tuple[str, ...]:
        """The names of the regions, if the texts were given any."""
        return get_region_names(self.layouts or ())

    @cached_property
    def answer_groups(self) -> tuple[tuple[Answer, ...], ...]:
        """For each text, `(right,)` or `(right, wrong)`; nothing if there are no answers."""
        return tuple(answer if isinstance(answer, tuple) else (answer,) for answer in self.answers or ())

    @property
    def has_wrong_answers(self) -> bool:
        return bool(self.answers) and len(self.answer_groups[0]) == 2

    @cached_property
    def digest(self) -> str:
        """A hash that identifies the texts, their order, their answers and `score_positions`."""
        contents = json.dumps([self.texts, self.answers, repr(self.score_positions)])
        return hashlib.sha256(contents.encode()).hexdigest()[:16]

    @cached_property
    def distinct_indices(self) -> Int[np.ndarray, "distinct"]:
        """The first copy of each text. Only these count in intervals."""
        keys = zip((" ".join(text.split()) for text in self), self.answers or [None] * len(self), strict=True)
        return np.sort(list({key: index for index, key in reversed(list(enumerate(keys)))}.values()))

    def split(self, fraction: float = 0.5, *, seed: int = 0, protocol: Protocol | str = DEFAULT) -> tuple[Texts, Texts]:
        """Split at random: `fraction` of the texts to select units on, the rest to test on. Copies stay together."""
        if not isinstance(fraction, Real) or not 0 < fraction < 1:
            raise InputError(f"fraction must be between 0 and 1, not {fraction!r}.")
        first, second = divide_items(
            [(text,) for text in self], [fraction, 1 - fraction], resolve_protocol(protocol), seed
        )
        if not (len(first) and len(second)):
            raise NotApplicableError(f"Too few texts: {len(self):,} cannot be split at fraction={fraction}.")
        return self[np.sort(first)], self[np.sort(second)]

    def where(self, **conditions: Any) -> Texts:
        """Return the texts whose metadata match. A condition is a value, a list of values or a function."""
        return self[match_metadata(self.metadata, conditions, len(self), "text")]

    def sample(self, n: int, *, seed: int = 0) -> Texts:
        """Return `n` random texts in their present order, or all of them if there are fewer."""
        check_count("n", n, 1)
        keys = [compute_shuffle_key(f"draw:{text}", seed) for text in self]
        return self[sorted(sorted(range(len(self)), key=keys.__getitem__)[:n])]

    def sharing_a_sentence(self, texts: Iterable[str]) -> Bool[np.ndarray, "text"]:
        """Mark the texts that are among `texts`, ignoring spacing and letter case."""
        other_texts = set(map(canonicalize_text, texts))
        return np.array([canonicalize_text(text) in other_texts for text in self], dtype=bool)

    def to_frame(self) -> pd.DataFrame:
        """A row for each text."""
        columns: dict[str, Sequence[Any]] = {"text": self.texts}
        columns |= zip(("answer", "wrong_answer"), zip(*self.answer_groups, strict=True), strict=False)
        extra = {f"{key}_metadata" if key in columns else key: values for key, values in self.metadata.items()}
        return pd.DataFrame(columns | extra)

    def to_csv(self, path: PathLike) -> None:
        """Write a file from which `read_texts` gets the same texts, answers, regions and `score_positions`."""
        write_csv(make_texts_export_frame(self), path)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file that `tlloc.load` opens."""
        storage.write(self, path, {"pairs_digest": self.digest})

    def check_paired(self, purpose: str, argument: str = "pairs") -> NoReturn:
        example = f", such as {format_excerpt(self.texts[0], 40)}" if self.texts else ""
        raise NotApplicableError(
            f"{purpose} needs minimal pairs, but the argument {argument} is Texts{example}. Give each text a partner "
            "that differs in what you study: tlloc.Pairs(['The keys'], ['The key'], answers=[(' are', ' is')]). To "
            "contrast two independent lists, use tlloc.Pairs(first, second, paired=False)."
        )

    def __getitem__(self, index: Index) -> Texts:
        if isinstance(index, str):
            raise InputError(f"Texts are selected by position, not by {index!r}. Use where(), or .metadata.")
        if not isinstance(index, slice):
            index = np.atleast_1d(index) if np.size(index) else slice(0)
        rows = np.arange(len(self))[index].tolist()

        def select(values: Sequence[Any] | None) -> tuple[Any, ...] | None:
            return None if values is None else tuple(map(values.__getitem__, rows))

        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values |= {name: select(values[name]) for name in ("texts", "answers", "layouts")}
        return self.from_fields(**values | {"metadata": {key: select(column) for key, column in self.metadata.items()}})

    def __len__(self) -> int:
        return len(self.texts)

    def __iter__(self) -> Iterator[str]:
        return iter(self.texts)

    def __eq__(self, other: object) -> bool:
        return self.digest == other.digest if isinstance(other, Texts) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.digest)
