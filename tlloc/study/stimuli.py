"""Reads and subsamples a study's benchmarks, and assigns each phenomenon its role."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import median_low

from tqdm import tqdm

import tlloc
from tlloc.core.errors import InputError, check_choice
from tlloc.stimuli.benchmarks.benchmark import LEXICAL_CONTROL, PROMPTS
from tlloc.stimuli.covariates import get_metadata_columns
from tlloc.stimuli.pairs import Pairs
from tlloc.study.config import BenchmarkEntry, Config

_MIN_LANGUAGES = 4
_SUFFICIENT_PAIRS = 100


@dataclass(frozen=True)
class Stimuli:
    """One benchmark.

    Attributes:
        pairs: The pairs of each phenomenon, ordered by category.
        unreadable: The error message of each phenomenon that could not be read.
    """

    entry: BenchmarkEntry
    name: str
    citation: str
    pairs: Mapping[str, Pairs]
    category_by_phenomenon: Mapping[str, str | None]
    language_by_phenomenon: Mapping[str, str | None]
    agreement: tuple[str, ...]
    unreadable: Mapping[str, str]

    @property
    def label(self) -> str:
        return self.entry.display_name

    @property
    def phenomena(self) -> list[str]:
        """The analysed phenomena. Lexical controls, and built-in prompts that were not named, are only ranked."""
        excluded = [PROMPTS] if self.name == "sample" and self.entry.phenomena is None else []
        return [name for name in self.pairs if self.category_by_phenomenon[name] not in (LEXICAL_CONTROL, *excluded)]

    @property
    def lexical_controls(self) -> list[str]:
        return [name for name in self.pairs if self.category_by_phenomenon[name] == LEXICAL_CONTROL]

    @property
    def categories(self) -> dict[str, list[str]]:
        names_by_category: dict[str, list[str]] = {}
        for name in self.phenomena:
            if (category := self.category_by_phenomenon[name]) is not None:
                names_by_category.setdefault(category, []).append(name)
        return names_by_category

    @property
    def languages(self) -> set[str]:
        return {language for name in self.phenomena if (language := self.language_by_phenomenon[name])}

    @property
    def is_multilingual(self) -> bool:
        return self.spans_languages(self.phenomena)

    def spans_languages(self, phenomena: Collection[str]) -> bool:
        return len({self.language_by_phenomenon[name] for name in phenomena} - {None}) >= _MIN_LANGUAGES

    @property
    def runs_controls(self) -> bool:
        """Whether the controls run. They require both agreement and non-agreement phenomena."""
        agreement_flags = {self.category_by_phenomenon[name] in self.agreement for name in self.phenomena}
        return self.entry.controls and len(agreement_flags) == 2

    def qualify_name(self, phenomenon: str) -> str:
        return f"{self.label}/{phenomenon}"

    def get_equal_sample_size(self, requested: int | None) -> int:
        """Return the number of pairs to sample per phenomenon: the minimum size, excluding very small phenomena."""
        sizes = sorted(len(self.pairs[name]) for name in self.phenomena) or [0]
        if requested and self.is_multilingual:
            return requested
        min_size = min(_SUFFICIENT_PAIRS, median_low(sizes) / 2, sizes[-_MIN_LANGUAGES:][0])
        return next(size for size in sizes if size >= min_size)


def read_stimuli(config: Config, known_languages: Collection[str]) -> Iterator[Stimuli]:
    """Read the benchmarks of `config`. A phenomenon with no language, named as one of `known_languages`, gets it."""
    for entry in config.benchmarks:
        benchmark = tlloc.load_benchmark(entry.name, **entry.options)
        for name in entry.phenomena or ():
            check_choice(f"{entry.display_name} phenomenon", name, benchmark)
        categories = [*benchmark.categories, None]
        names = [name for name in benchmark if entry.phenomena is None or name in entry.phenomena]
        names.sort(key=lambda name: categories.index(benchmark.category_of(name)))

        pairs, unreadable = {}, {}
        for name in tqdm(names, desc=f"Reading {entry.display_name}", unit=" phenomena", delay=2, leave=False):
            try:
                pairs[name] = _subsample_pairs(benchmark[name], entry.max_pairs or config.max_pairs, config)
            except (InputError, OSError) as error:
                unreadable[name] = str(error)
        languages = {
            name: entry.language or benchmark.get_language(name) or (name if name in known_languages else None)
            for name in names
        }
        category_of = {name: benchmark.category_of(name) for name in names}
        agreement = tuple(kind for kind in benchmark.agreement if any(category_of[name] == kind for name in pairs))
        yield Stimuli(entry, benchmark.name, benchmark.citation, pairs, category_of, languages, agreement, unreadable)


def _subsample_pairs(pairs: Pairs, max_pairs: int | None, config: Config) -> Pairs:
    """Sample at most `max_pairs` pairs, and drop metadata that no control uses, since each part stores its pairs."""
    used_columns = [column for name in config.controls.confounds for column in get_metadata_columns(pairs, name)]
    stripped = replace(pairs, metadata={column: pairs.metadata[column] for column in used_columns})
    return stripped if max_pairs is None or max_pairs >= len(stripped) else stripped.sample(max_pairs, seed=config.seed)
