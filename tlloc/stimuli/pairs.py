"""Minimal pairs."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
lazy import pandas as pd

from tlloc.core import storage
from tlloc.core.errors import InputError, NotApplicableError, check_count
from tlloc.core.files import PathLike, write_csv
from tlloc.core.protocol import DEFAULT, Protocol, resolve_protocol
from tlloc.core.storage import storable
from tlloc.results.interface import Tabular
from tlloc.stimuli.answers import Answer, classify_ending, normalize_answers, transfer_answer
from tlloc.stimuli.folds import Fold, compute_shuffle_key, divide_by_words, divide_items, divide_pairs
from tlloc.stimuli.metadata import match_metadata, parse_metadata
from tlloc.stimuli.regions import (
    DEFAULT_REGIONS,
    Layout,
    check_region_names,
    check_same_regions,
    get_region_names,
    split_regions,
)
from tlloc.stimuli.text_types import normalize_text_input, normalize_texts
from tlloc.stimuli.texts import Index, Texts
from tlloc.stimuli.words import canonicalize_text
lazy from tlloc.stimuli.readers.exported import make_export_frame


@storable
@dataclass(frozen=True, init=False, eq=False, repr=False)
class Pairs(Tabular):
    """Minimal pairs: good sentences, each with a bad counterpart. They are immutable, and slice like a list.

    Args:
        good: The grammatical sentences, or the clean prompts. A text may be a list of chat messages, or of token ids.
            If the sides are `Texts`, their regions, metadata and (right, wrong) answers are kept.
        bad: Their counterparts, in the same order.
        answers: For prompts, the (right, wrong) continuation of each good prompt, such as `("are", "is")`. An answer
            may also be a token id, or a list of acceptable answers. An answer that begins a new word gets a space
            before it.
        metadata: Columns with a value for each pair, for use in `where` and `to_frame`. For unpaired lists, give a
            value for each sentence, with the good sentences first.
        name: A name for displays and plots.
        paired: Pass False for two independent lists of any lengths, such as sentences and nonwords.
        exact_answers: Append the answers exactly as they are, as for the endings ("s", "ed").
        layouts: Where each text's regions end, good texts first. `from_regions` computes this.
    """

    good: tuple[str, ...]
    bad: tuple[str, ...]
    answers: tuple[tuple[Answer, Answer], ...] | None
    metadata: Mapping[str, tuple[Any, ...]]
    name: str
    paired: bool
    exact_answers: bool
    layouts: tuple[Layout, ...] | None

    def __init__(
        self,
        good: Iterable[Any],
        bad: Iterable[Any],
        answers: Iterable[Sequence[Any]] | None = None,
        *,
        metadata: Mapping[str, Iterable[Any]] | None = None,
        name: str = "",
        paired: bool = True,
        exact_answers: bool = False,
        layouts: Sequence[Layout] | None = None,
    ) -> None:
        sides = good, bad
        good, bad = normalize_texts("good", good), normalize_texts("bad", bad)
        if paired and len(good) != len(bad):
            raise InputError(
                f"The lists have unequal lengths: {len(good):,} good and {len(bad):,} bad sentences. Give "
                "each sentence its partner, or pass paired=False to contrast two independent lists."
            )
        if any(isinstance(side, Texts) for side in sides):
            first, second = (
                side if isinstance(side, Texts) else Texts(texts)
                for side, texts in zip(sides, (good, bad), strict=True)
            )
            _check_can_pair(first, second, paired, has_answers=answers is not None)
            if answers is None and first.answers:
                answers = first.answer_groups
                exact_answers = exact_answers or first.exact_answers
            metadata = _merge_metadata(first, second, paired) if metadata is None else metadata
            layouts = layouts or (first.layouts or ()) + (second.layouts or ())
        if answers is not None and not paired:
            raise InputError("Prompts with answers must be paired. Leave out answers, or paired=False.")
        # dataclasses.replace may pass other texts, which the old layouts do not describe.
        do_layouts_match = layouts and [layout[-1][1] for layout in layouts] == list(map(len, good + bad))
        vars(self).update(
            good=good,
            bad=bad,
            answers=None if answers is None else normalize_answers(answers, good, exact_answers),
            metadata=parse_metadata(metadata, len(good) if paired else len(good) + len(bad)),
            name=name,
            paired=paired,
            exact_answers=bool(exact_answers),
            layouts=tuple(layouts) if layouts and do_layouts_match else None,
        )

    @classmethod
    def from_regions(
        cls,
        good: Iterable[Mapping[str, str]],
        bad: Iterable[Mapping[str, str]],
        answers: Iterable[Sequence[Any]] | None = None,
        **options: Any,
    ) -> Pairs:
        """Pairs whose texts are named regions, joined exactly as given: `{"det": "The", "subject": " keys"}`.

        A region's name then serves as `pooling` or `positions`. The other arguments are those of `Pairs`.
        """
        (good_texts, good_layouts), (bad_texts, bad_layouts) = split_regions("good", good), split_regions("bad", bad)
        if options.get("paired", True):
            check_same_regions(good_layouts, bad_layouts)
        check_region_names(good_layouts + bad_layouts)
        return cls(good_texts, bad_texts, answers, layouts=good_layouts + bad_layouts, **options)

    @cached_property
    def regions(self) -> tuple[str, ...]:
        """The names of the regions. Pairs that were given none have "prefix", "difference" and "suffix"."""
        return get_region_names(self.layouts) if self.layouts else DEFAULT_REGIONS if self.paired else ()

    @property
    def strings(self) -> tuple[str, ...]:
        """The good texts, then the bad ones."""
        return self.good + self.bad

    @property
    def distinct_indices(self) -> Int[np.ndarray, "distinct"]:
        return self.without_repeats().good

    def to_texts(self) -> Texts:
        """Return the good texts and then the bad ones, each with its pair's answers and metadata."""
        answers = self.answers and tuple[tuple[Answer, ...], ...](self.answers) + tuple(
            group
            if self.exact_answers or classify_ending(good) == classify_ending(bad)
            else tuple(transfer_answer(answer, good, bad) for answer in group)
            for group, (good, bad) in zip(self.answers, self, strict=True)
        )
        return Texts.from_fields(
            texts=self.strings,
            answers=answers,
            score_positions=None,
            metadata={name: column * (1 + self.paired) for name, column in self.metadata.items()},
            name=self.name,
            exact_answers=self.exact_answers,
            layouts=self.layouts,
        )

    @cached_property
    def digest(self) -> str:
        """A hash that identifies the sentences, their order and any answers."""
        contents = json.dumps([self.good, self.bad, self.answers, self.paired])
        return hashlib.sha256(contents.encode()).hexdigest()[:16]

    def split(
        self, fraction: float = 0.5, *, disjoint_words: bool = False, seed: int = 0, protocol: Protocol | str = DEFAULT
    ) -> tuple[Pairs, Pairs]:
        """Split the pairs in two: `fraction` of them to select units on, and the rest to test the units on.

        By default the pairs are shuffled with the seed, and no sentence appears in both parts. `PAPER` cuts them in
        file order. If shared sentences link most of the pairs together, the sentences are divided instead. Pairs with a
        sentence in each part are then dropped, and a warning says how many. With `disjoint_words`, the parts also share
        no word in which a pair differs.
        """
        if not isinstance(fraction, Real) or not 0 < fraction < 1:
            raise InputError(f"fraction must be between 0 and 1, not {fraction!r}.")
        first, second = self.divide([fraction, 1 - fraction], resolve_protocol(protocol), seed, disjoint_words)
        return self.take(first), self.take(second)

    def where(self, **conditions: Any) -> Pairs:
        """Return the pairs whose metadata match. A condition is a value, a list of values or a function.

        For example, `pairs.where(lang="eng", distance=lambda d: d > 3)`.
        """
        is_match = match_metadata(self.metadata, conditions, len(self.good if self.paired else self.strings), "pair")
        good, bad = (is_match, is_match) if self.paired else np.split(is_match, [len(self.good)])
        return self.take(Fold(np.flatnonzero(good), np.flatnonzero(bad)))

    def to_frame(self) -> pd.DataFrame:
        """A row for each pair or, if unpaired, for each sentence."""
        columns: dict[str, Sequence[Any]] = {"good": self.good, "bad": self.bad}
        if not self.paired:
            labels = ["good"] * len(self.good) + ["bad"] * len(self.bad)
            columns = {"sentence": self.good + self.bad, "label": labels}
        if self.answers:
            columns["right_answer"], columns["wrong_answer"] = zip(*self.answers, strict=True)
        metadata_columns = {
            f"{key}_metadata" if key in columns else key: values for key, values in self.metadata.items()
        }
        return pd.DataFrame(columns | metadata_columns)

    def to_csv(self, path: PathLike) -> None:
        """Write a file from which `read_pairs` gets the same texts, chats, regions and answers."""
        write_csv(make_export_frame(self), path)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file that `tlloc.load` opens. Unlike `to_csv`, it keeps the name and metadata types."""
        storage.write(self, path, {"pairs_digest": self.digest})

    def divide(
        self, shares: Sequence[float], protocol: Protocol, seed: int, disjoint_words: bool = False
    ) -> list[Fold]:
        """Return the indices of one fold for each share. No fold is empty."""
        if disjoint_words:
            self.check_paired("disjoint_words")
            good = bad = divide_by_words(list(self), shares, seed)
        elif self.paired:
            good = bad = divide_pairs(list(self), shares, protocol, seed)
        else:
            good, bad = (divide_items([(s,) for s in side], shares, protocol, seed) for side in (self.good, self.bad))
        if not all(map(len, good + bad)):
            raise NotApplicableError(
                f"Too few pairs: {len(self):,} cannot be divided into these {len(shares)} parts. Pairs that "
                "share a sentence stay together and count as one. Use more pairs, or fewer or more even parts."
            )
        if dropped := len(self.good) - sum(map(len, good)):
            warnings.warn(
                f"{dropped:,} of these {len(self):,} pairs are dropped. Shared sentences chain the pairs together, "
                "so the sentences were divided, and these pairs have one in each of two parts.",
                stacklevel=3,
            )
        return [Fold(*sides) for sides in zip(good, bad, strict=True)]

    def without_repeats(self, fold: Fold | None = None) -> Fold:
        """Return the first copy of each pair, or of each unpaired sentence. Only these count in tests and intervals."""
        rows = fold or self.locate(slice(None))
        good, bad = self._first_occurrences
        return Fold(
            *(
                indices[np.sort(np.unique(first_indices[indices], return_index=True)[1])]
                for indices, first_indices in ((rows.good, good), (rows.bad, bad))
            )
        )

    def sharing_a_sentence(self, texts: Iterable[str]) -> Bool[np.ndarray, "pair"]:
        """Return a mask of the pairs that contain one of `texts`, ignoring spacing and letter case."""
        canonical_texts = set(map(canonicalize_text, texts))
        return np.array(
            [
                canonicalize_text(good) in canonical_texts or canonicalize_text(bad) in canonical_texts
                for good, bad in self
            ],
            dtype=bool,
        )

    def draw(self, n: int, seed: int = 0) -> Fold:
        """Draw the indices of `n` pairs, or of all if there are fewer. The draw does not depend on the pairs' order."""
        check_count("n", n, 1)
        sides = [[f"{g}\n{b}" for g, b in self]] * 2 if self.paired else [self.good, self.bad]
        # Salted, so that the draw is independent of the folds.
        keys = ([compute_shuffle_key(f"draw:{text}", seed) for text in side] for side in sides)
        return Fold(*(np.array(sorted(sorted(range(len(k)), key=k.__getitem__)[:n]), dtype=np.int64) for k in keys))

    def sample(self, n: int, *, seed: int = 0) -> Pairs:
        """Return `n` random pairs in their present order, or all of them if there are fewer."""
        return self.take(self.draw(n, seed))

    def locate(self, index: Index) -> Fold:
        """Return the sentences that an index, a slice, a list of indices or a mask selects."""
        if not self.paired and not isinstance(index, slice):
            raise InputError("Unpaired sentences have no common index. Use a slice, or where().")
        if isinstance(index, str):
            raise InputError(f"Pairs are picked by position, not by {index!r}. Use where(), or .metadata.")
        selector = index if isinstance(index, slice) else np.atleast_1d(index)
        if isinstance(selector, np.ndarray) and not selector.size:
            selector = slice(0)
        return Fold(np.arange(len(self.good))[selector], np.arange(len(self.bad))[selector])

    def take(self, fold: Fold, *, keep_order: bool = False) -> Pairs:
        """Return the pairs of a fold, in their present order or, with `keep_order`, in the fold's order."""
        good, bad = (side.tolist() if keep_order else sorted(side.tolist()) for side in (fold.good, fold.bad))
        text_indices = good + [len(self.good) + i for i in bad]
        subset = object.__new__(Pairs)  # skips __init__, since the fields are already validated
        vars(subset).update(
            {field.name: getattr(self, field.name) for field in fields(self)},
            good=_take_rows(self.good, good),
            bad=_take_rows(self.bad, bad),
            answers=self.answers and _take_rows(self.answers, good),
            metadata={
                key: _take_rows(values, good if self.paired else text_indices) for key, values in self.metadata.items()
            },
            layouts=self.layouts and _take_rows(self.layouts, text_indices),
        )
        return subset

    def swapped(self, rows: Int[np.ndarray, "row"]) -> Pairs:
        """Return a copy in which the good and bad texts of `rows` are exchanged. The answers are unchanged."""
        order = np.arange(2 * len(self)).reshape(2, -1)
        order[:, rows] = order[::-1, rows]
        good, bad = (_take_rows(self.good + self.bad, side.tolist()) for side in order)
        layouts = self.layouts and _take_rows(self.layouts, order.ravel().tolist())
        swapped = replace(self, good=good, bad=bad, exact_answers=True, layouts=layouts)
        # exact_answers=True kept the answers from being spaced again, but it also decides how prompts are tokenized.
        vars(swapped)["exact_answers"] = self.exact_answers
        return swapped

    def check_paired(self, purpose: str) -> None:
        if not self.paired:
            raise NotApplicableError(
                f"{purpose} needs pairs, and these sentences are unpaired. Use minimal pairs for it; "
                "localize, capture and cross_validate take unpaired sentences."
            )

    def __getitem__(self, index: Index) -> Pairs:
        return self.take(self.locate(index), keep_order=True)

    def __len__(self) -> int:
        """The number of pairs or, if unpaired, of sentences on the longer side."""
        return max(len(self.good), len(self.bad))

    def __iter__(self) -> Iterator[tuple[str, str]]:
        self.check_paired("Iterating")
        return zip(self.good, self.bad, strict=True)

    def __eq__(self, other: object) -> bool:
        return self.digest == other.digest if isinstance(other, Pairs) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def _first_occurrences(self) -> list[Int[np.ndarray, "row"]]:
        """For each good and each bad row, the index of its first occurrence."""
        sides: list[Any] = [[" ".join(text.split()) for text in side] for side in (self.good, self.bad)]
        if self.paired:
            sides = [list(zip(*sides, self.answers or [None] * len(self), strict=True))]
        index_by_key: list[dict[object, int]] = [{} for _ in sides]
        first_indices = [
            np.array(list(map(mapping.setdefault, keys, range(len(keys)), strict=True)), int)
            for mapping, keys in zip(index_by_key, sides, strict=True)
        ]
        return [first_indices[0], first_indices[-1]]

    @staticmethod
    def _migrate_fields(stored_fields: dict[str, Any], version: int) -> dict[str, Any]:
        return stored_fields | {"exact_answers": True} if version <= 2 else stored_fields


Stimuli = Pairs | Texts
StimuliLike = Stimuli | str | Sequence[Any]


def as_stimuli(stimuli: StimuliLike, argument: str = "pairs") -> Stimuli:
    """Return the value of a parameter that takes `Pairs`, `Texts`, or whatever `Texts` takes."""
    if isinstance(stimuli, Pairs):
        check_pairs(stimuli, argument)
        return stimuli
    if not isinstance(stimuli, Texts | str | list | tuple) and not hasattr(stimuli, "tolist"):
        raise InputError(
            f"{argument} must be Pairs, Texts or a list of texts, not {type(stimuli).__name__}. Use "
            "tlloc.read_pairs(file), tlloc.read_texts(file) or one phenomenon of a benchmark, as in "
            "blimp['anaphor_number_agreement']."
        )
    if not (texts := stimuli if isinstance(stimuli, Texts) else Texts(normalize_text_input(argument, stimuli))):
        raise InputError(f"{argument} is empty. Give at least one text.")
    return texts


def concatenate_pairs(parts: Sequence[Pairs]) -> Pairs:
    """Concatenate `parts`. Regions are kept if all have them; answers and metadata are not."""
    layouts = [*(part.layouts or ())[: len(part.good)] for part in parts]
    layouts += [*(part.layouts or ())[len(part.good) :] for part in parts]
    good, bad = [*part.good for part in parts], [*part.bad for part in parts]
    return Pairs(good, bad, paired=all(part.paired for part in parts), layouts=layouts)


def pool_stimuli(parts: Sequence[Stimuli]) -> Stimuli:
    """Concatenate `parts` as `concatenate_pairs` does, into `Texts` unless all are `Pairs`."""
    if len(pair_sets := [part for part in parts if isinstance(part, Pairs)]) == len(parts):
        return concatenate_pairs(pair_sets)
    return Texts([*part.strings for part in parts], layouts=[*(part.layouts or ()) for part in parts])


def check_pairs(pairs: object, argument: str = "pairs", *, function: str = "This analysis") -> None:
    """Check the value of a parameter of `function` that takes only `Pairs`."""
    if isinstance(pairs, Texts):
        pairs.check_paired(function, argument)
    if not isinstance(pairs, Pairs):
        raise InputError(
            f"{argument} must be Pairs, not {type(pairs).__name__}. Use tlloc.Pairs(good, bad), "
            "tlloc.read_pairs(file) or one phenomenon of a benchmark, as in blimp['anaphor_number_agreement']."
        )
    if not pairs.good or not pairs.bad:
        raise InputError(f"Too few pairs: {argument} is empty. Give at least one pair.")


def check_are_prompts(pairs: Pairs) -> None:
    if pairs.answers is None:
        raise NotApplicableError(
            "These pairs are sentences, and a circuit explains one prediction: pairs that differ in the scored word "
            "give the model the same input up to it, so no edge carries a difference. Write prompts that differ "
            "earlier, as in Pairs(['The keys to the door'], ['The key to the door'], answers=[(' are', ' is')]), or "
            "try load_benchmark('sample')['subject_verb_prompts']."
        )


def check_phenomena(benchmark: object) -> None:
    if not isinstance(benchmark, Mapping) or not benchmark:
        raise InputError("Expected pairs by phenomenon, as tlloc.load_benchmark('blimp') gives, or a dict of Pairs.")
    for name, pairs in benchmark.items():
        check_pairs(pairs, repr(name))


def _check_can_pair(good: Texts, bad: Texts, paired: bool, *, has_answers: bool) -> None:
    """Raise if `Pairs` cannot hold what `good` and `bad` have. With `has_answers`, their answers are replaced."""
    are_answers_shared = paired and good.has_wrong_answers and bad.answers in (None, good.answers)
    if good.score_positions is not None or bad.score_positions is not None:
        problem = "score_positions, which Pairs lack"
    elif bool(good.layouts) != bool(bad.layouts):
        problem = "regions on one side only. Give both sides regions"
    elif (good.answers or bad.answers) and not (has_answers or are_answers_shared):
        problem = "answers, but Pairs hold only one (right, wrong) for both texts of a pair. Set these with answers="
    else:
        if paired:
            check_same_regions(good.layouts or (), bad.layouts or ())
        return
    raise InputError(f"The Texts in good and bad have {problem}. To use only the strings, pass list(good), list(bad).")


def _merge_metadata(good: Texts, bad: Texts, paired: bool) -> dict[str, tuple[Any, ...]]:
    """Return the columns of both sides. In pairs, a column of `bad` that differs from that of `good` ends in _bad."""
    if not paired:
        return {
            name: tuple(*side.metadata.get(name, [None] * len(side)) for side in (good, bad))
            for name in (*good.metadata, *bad.metadata)
        }
    return dict(good.metadata) | {
        name if good.metadata.get(name, column) == column else f"{name}_bad": column
        for name, column in bad.metadata.items()
    }


def _take_rows(values: Sequence[Any], rows: list[int]) -> tuple[Any, ...]:
    return tuple(map(values.__getitem__, rows))
