"""A named collection of phenomena."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

lazy import pandas as pd

from tlloc.core.errors import InputError, check_choice
from tlloc.results.interface import Tabular
from tlloc.stimuli.pairs import Pairs

LEXICAL_CONTROL = "lexical_control"  # the category of pairs that differ in a word, but not in grammar
PROMPTS = "prompts"  # the category of the built-in prompts, most of which repeat another phenomenon


@dataclass(frozen=True)
class BenchmarkInfo:
    """A benchmark's credits. Languages are ISO 639-3 codes, with "mul" for several."""

    name: str
    description: str = ""
    language: str | None = None
    citation: str = ""
    licence: str = ""
    agreement: tuple[str, ...] = ()  # the categories that are agreement without "agreement" in their name


@dataclass(frozen=True)
class Phenomenon:
    """A lazily read phenomenon. `category_source` is its category, or a function that reads that from its file."""

    name: str
    category_source: str | Callable[[], str | None] | None
    read: Callable[[], Pairs]
    language: str | None = None

    @cached_property
    def category(self) -> str | None:
        return self.category_source() if callable(self.category_source) else self.category_source

    @cached_property
    def pairs(self) -> Pairs:
        return replace(self.read(), name=self.name)


class Benchmark(Tabular, Mapping[str, Pairs]):
    """A mapping from each phenomenon's name to its `Pairs`, which are read or downloaded on first use."""

    def __init__(self, about: BenchmarkInfo, phenomena: Iterable[Phenomenon]) -> None:
        self._about = about
        self.name, self.description, self.language = about.name, about.description, about.language
        self.citation, self.licence = about.citation, about.licence
        self._phenomena: dict[str, Phenomenon] = {}
        for phenomenon in phenomena:
            if self._phenomena.setdefault(phenomenon.name, phenomenon) is not phenomenon:
                raise InputError(f"{self.name} has two files for {phenomenon.name!r}. Remove or rename one.")

    @property
    def categories(self) -> dict[str, tuple[str, ...]]:
        """The phenomena in each category."""
        names_by_category: dict[str, list[str]] = {}
        for name, phenomenon in self._phenomena.items():
            if phenomenon.category is not None:
                names_by_category.setdefault(phenomenon.category, []).append(name)
        return {category: tuple(names) for category, names in names_by_category.items()}

    @property
    def agreement(self) -> tuple[str, ...]:
        """The categories that are kinds of agreement."""
        return tuple(c for c in self.categories if "agreement" in c.lower() or c in self._about.agreement)

    def category_of(self, phenomenon: str) -> str | None:
        return self._get_phenomenon(phenomenon).category

    def get_language(self, phenomenon: str) -> str | None:
        return self._get_phenomenon(phenomenon).language or self.language

    def filter(self, category: str | Iterable[str] | None = None, *, agreement: bool | None = None) -> Benchmark:
        """Return the phenomena of some categories, or those that are (or are not) kinds of agreement."""
        selected = list(self._phenomena.values())
        if category is not None:
            requested_categories = [category] if isinstance(category, str) else list(category)
            for name in requested_categories:
                check_choice("category", name, self.categories)
            selected = [phenomenon for phenomenon in selected if phenomenon.category in requested_categories]
        if agreement is not None:
            agreement_categories = self.agreement
            selected = [
                phenomenon for phenomenon in selected if (phenomenon.category in agreement_categories) == agreement
            ]
        return Benchmark(self._about, selected)

    def to_frame(self) -> pd.DataFrame:
        """Return a table with a row for each phenomenon."""
        agreement_categories = self.agreement
        rows = [
            (name, p.category, p.category in agreement_categories, self.get_language(name))
            for name, p in self._phenomena.items()
        ]
        return pd.DataFrame(rows, columns=["phenomenon", "category", "agreement", "language"])

    def __getitem__(self, phenomenon: str) -> Pairs:
        return self._get_phenomenon(phenomenon).pairs

    def __contains__(self, phenomenon: object) -> bool:
        return phenomenon in self._phenomena

    def __iter__(self) -> Iterator[str]:
        return iter(self._phenomena)

    def __len__(self) -> int:
        return len(self._phenomena)

    def _get_phenomenon(self, phenomenon: str) -> Phenomenon:
        check_choice(f"{self.name} phenomenon", phenomenon, self._phenomena)
        return self._phenomena[phenomenon]
