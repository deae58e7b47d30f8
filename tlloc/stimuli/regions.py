"""Named parts of a text, such as its subject."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from tlloc.core.errors import InputError, format_name_list
from tlloc.core.protocol import POOLINGS

# Each region's name and the character at which it ends. Text before the first region has the name "".
Layout = tuple[tuple[str, int], ...]

# The tokens before, in and after a pair's difference. User-defined regions of the same names override these.
DEFAULT_REGIONS = ("prefix", "difference", "suffix")


def split_regions(argument: str, texts: Iterable[Any]) -> tuple[list[str], list[Layout]]:
    """Return each of `texts` concatenated from its regions, and each text's layout."""
    if isinstance(texts, str | Mapping) or not isinstance(texts, Iterable):
        raise InputError(f"{argument} must be a list with a dict of regions for each text.")
    full_texts, layouts = [], []
    for index, regions in enumerate(texts):
        if not is_regions(regions):
            raise InputError(
                f"{argument}[{index}] is {regions!r}. Give a dict of texts by region, as in "
                "{'det': 'The', 'subject': ' keys'}, with '' for an empty region."
            )
        full_texts.append("".join(regions.values()))
        layouts.append(tuple(zip(regions, accumulate(map(len, regions.values())), strict=True)))
    return full_texts, layouts


def is_regions(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(item, str) for entry in value.items() for item in entry)


def check_region_names(layouts: Iterable[Layout]) -> None:
    if reserved := set(get_region_names(layouts)).intersection(POOLINGS).difference(DEFAULT_REGIONS):
        raise InputError(f"{min(reserved)!r} is a kind of pooling, and so cannot name a region. Rename it.")


def check_same_regions(good: Sequence[Layout], bad: Sequence[Layout]) -> None:
    for index, layouts in enumerate(zip(good, bad, strict=False)):
        good_names, bad_names = ([name for name, _ in layout] for layout in layouts)
        if set(good_names) != set(bad_names):
            raise InputError(
                f"good[{index}] and bad[{index}] have different regions: "
                f"{format_name_list(good_names)} against {format_name_list(bad_names)}. "
                "Give both the same names, with '' for a region that one of them lacks."
            )


def get_region_names(layouts: Iterable[Layout]) -> tuple[str, ...]:
    """Return all region names in text order. A name that only some `layouts` have follows its predecessor there."""
    names: list[str] = []
    for order in dict.fromkeys(tuple(name for name, _ in layout if name) for layout in layouts):
        for index, name in enumerate(order):
            if name not in names:
                names.insert(names.index(order[index - 1]) + 1 if index else 0, name)
    return tuple(names)


def deduplicate_names(names: Iterable[str]) -> Iterator[str]:
    """Yield `names` made unique, with the suffixes _2, _3 and so on for repeats."""
    used_names: set[str] = set()
    for name in names:
        used_names.add(
            unique_name := next(
                n for i in range(1, len(used_names) + 2) if (n := f"{name}_{i}" if i > 1 else name) not in used_names
            )
        )
        yield unique_name
