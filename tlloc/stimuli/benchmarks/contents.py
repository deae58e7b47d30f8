"""Converts each published benchmark's files to phenomena. Keyword arguments are `load_benchmark`'s options."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from tqdm import tqdm

from tlloc.core.errors import InputError, check_choice
from tlloc.stimuli.benchmarks import formats
from tlloc.stimuli.benchmarks.benchmark import Phenomenon
from tlloc.stimuli.benchmarks.custom import iter_table_phenomena
from tlloc.stimuli.benchmarks.files import Files
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.readers import read_pairs

Categories = Mapping[str, Sequence[str]]

_NUMBER_CONTRASTS = [("match_sing", "mismatch_sing"), ("match_plural", "mismatch_plural")]
_NUMBER_SUITES = {"pp": "number_prep", "subject_rc": "number_src", "object_rc": "number_orc"}
_GAP_SUITES = {
    "subject_extraction": ("fgd_subject", "nogap"),
    "object_extraction": ("fgd_object", "nogap"),
    "extraction_from_pp": ("fgd_pp", "nogap"),
    "3_sentential_embeddings": ("fgd-embed3", "no-gap"),
    "4_sentential_embeddings": ("fgd-embed4", "no-gap"),
}


def iter_file_phenomena(files: Files, categories: Categories) -> Iterator[Phenomenon]:
    """Yield a phenomenon for each file, named after it. Files not listed in `categories` get the category "other"."""
    category_by_name = {name: category for category, names in categories.items() for name in names}
    for file in files.list():
        if "raw_results/" not in file:  # BLiMP's repository keeps model scores there
            yield Phenomenon(
                _get_stem(file),
                category_by_name.get(_get_stem(file), "other"),
                _make_lazy_reader(read_pairs, files, file),
            )


def iter_sling_phenomena(files: Files, categories: Categories, *, everything: bool = False) -> Iterator[Phenomenon]:
    excluded_categories = () if everything else ("anaphor_baseline", "reflexive")
    return (
        phenomenon
        for phenomenon in iter_file_phenomena(files, categories)
        if phenomenon.category not in excluded_categories
    )


def iter_lexical_control_phenomena(files: Files, categories: Categories) -> Iterator[Phenomenon]:
    return (phenomenon for phenomenon in iter_file_phenomena(files, categories) if phenomenon.category != "other")


def iter_multiblimp_phenomena(
    files: Files, categories: Categories, *, language: str | list[str] | None = None, phenomenon: str | None = None
) -> Iterator[Phenomenon]:
    """Read the file of each requested `language` eagerly, since only the file lists that language's phenomena."""
    file_by_language = {PurePosixPath(file).parent.name or _get_stem(file): file for file in files.list()}
    language_codes = (
        list(file_by_language) if language is None else [language] if isinstance(language, str) else list(language)
    )
    for code in language_codes:
        check_choice("MultiBLiMP language", code, file_by_language)
    phenomena = [
        Phenomenon(f"{code}_{entry.name}", entry.name, entry.read, code)
        for code in tqdm(language_codes, desc="Reading MultiBLiMP", unit=" languages", delay=2, leave=False)
        for entry in iter_table_phenomena(
            read_pairs(files.open(file_by_language[code])), file_by_language[code], "phenomenon"
        )
    ]
    if phenomenon is not None:
        check_choice("MultiBLiMP phenomenon", phenomenon, {str(entry.category): None for entry in phenomena})
    return (entry for entry in phenomena if phenomenon in (None, entry.category))


def iter_syntaxgym_phenomena(
    files: Files, categories: Categories, *, suite: str | None = None, good: str | None = None, bad: str | None = None
) -> Iterator[Phenomenon]:
    """Yield the paper's contrasts or, given `suite`, the contrast of its conditions `good` and `bad`."""
    suites = {_get_stem(file): file for file in files.list((".json",))}
    pairings: list[tuple[str, str | None, str, list[tuple[str, str]]]] = []
    if suite is None and good is None and bad is None:
        for name, source in _NUMBER_SUITES.items():
            pairings.append((f"subject_verb_agreement_{name}", "subject_verb_agreement", source, _NUMBER_CONTRASTS))
        for name, (source, no_gap) in _GAP_SUITES.items():
            pairings.append((f"filler_gap_{name}_with_gap", "filler_gap", source, [("what_gap", "that_gap")]))
            pairings.append((f"filler_gap_{name}_no_gap", "filler_gap", source, [(f"that_{no_gap}", f"what_{no_gap}")]))
    elif suite is None or good is None or bad is None or good == bad:
        raise InputError("Give suite=, and two different conditions of it as good= and bad=; or none of the three.")
    else:
        check_choice("SyntaxGym suite", suite, suites)
        pairings.append((suite, None, suite, [(good, bad)]))
    for name, category, source, contrasts in pairings:
        if source in suites:
            yield Phenomenon(
                name, category, _make_lazy_reader(formats.read_syntaxgym, files, suites[source], contrasts)
            )


def iter_gulordava_phenomena(files: Files, categories: Categories) -> Iterator[Phenomenon]:
    language_codes = {"english": "eng", "italian": "ita", "hebrew": "heb", "russian": "rus"}
    for file in files.list((".tab",)):
        language = PurePosixPath(file).parent.name.lower() or "english"
        for name, kind in (("original", "original"), ("nonce", "generated")):
            read = _make_lazy_reader(formats.read_gulordava, files, file, kind)
            yield Phenomenon(f"{language}_{name}", "number_agreement", read, language_codes.get(language))


def iter_linzen_phenomena(files: Files, categories: Categories) -> Iterator[Phenomenon]:
    for file in files.list((".gold", ".tsv")):
        reader = formats.read_linzen_gold if file.endswith(".gold") else formats.read_linzen_lgd
        yield Phenomenon(_get_stem(file), "subject_verb_agreement", _make_lazy_reader(reader, files, file))


def iter_language_localizer_phenomena(
    files: Files, categories: Categories, *, lowercase: bool = False
) -> Iterator[Phenomenon]:
    def read_runs() -> Pairs:
        runs = [replace(read_pairs(files.open(file)), name=_get_stem(file)) for file in files.list()]
        good, bad = ([(text, run.name) for run in runs for text in getattr(run, side)] for side in ("good", "bad"))
        sentences, nonwords = ([text.lower() if lowercase else text for text, _ in side] for side in (good, bad))
        return Pairs(sentences, nonwords, metadata={"file": [name for _, name in good + bad]}, paired=False)

    if files.list():
        yield Phenomenon("sentences_vs_nonwords", "language", read_runs)


def _make_lazy_reader(reader: Callable[..., Pairs], files: Files, file: str, *arguments: Any) -> Callable[[], Pairs]:
    return partial(_read_file, reader, files, file, *arguments)


def _read_file(reader: Callable[..., Pairs], files: Files, file: str, *arguments: Any) -> Pairs:
    return reader(files.open(file), *arguments)


def _get_stem(file: str) -> str:
    return PurePosixPath(file).stem
