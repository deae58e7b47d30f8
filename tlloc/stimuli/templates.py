"""Makes minimal pairs from patterns and word lists."""

import math
import random
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from tlloc.core.errors import InputError, check_choice, check_count
from tlloc.core.protocol import POOLINGS
from tlloc.stimuli.folds import compute_shuffle_key, group_by_shared_key
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.regions import DEFAULT_REGIONS, Layout, deduplicate_names
from tlloc.stimuli.words import split_words

Entry = str | Sequence[str] | Mapping[str, str]
Forms = dict[str | None, str]  # an entry's forms by name; a plain word has the one form None
Item = tuple[str, str, tuple[str, str] | None, list[Layout]]  # good, bad, answers, and the two texts' regions

_SLOT = re.compile(r"\{(\w+)(?:\.(\w+))?\}")
_CHOICE = re.compile(r"\[([^\[\]|]*)\|([^\[\]|]*)\]")
_ARROW = re.compile(r"\s*->")
_PART = re.compile(r"(\[[^\[\]]*\]|\{[^{}]*\})")
# During parsing, each escaped metacharacter is replaced by a code point of the private use area.
_PLACEHOLDERS = {character: chr(0xF0000 + index) for index, character in enumerate("|[]{}")}
_UNESCAPE_TABLE = str.maketrans({placeholder: character for character, placeholder in _PLACEHOLDERS.items()})


class Template:
    """Patterns with slots, and the words that fill them.

    In a pattern, `[are|is]` is what the good and the bad sentence have, and `{noun}` is an entry of
    the list `noun`. `{noun.pl}` is the form `pl` of an entry that is a dict, and `{noun.1}` the second
    of a tuple. `{noun2}` is a different entry of the same list. What follows `->` is the answer to a
    prompt, with `[right|wrong]` and its leading space. A backslash makes a bar, bracket or brace plain text.

    Each slot is a region of that name. So is a choice, named after its first slot or else "choice", and
    so is the text between them, named after itself. A name that comes again gets _2, _3 and so on.

        Template("The {noun.1} [are|is] here.", {"noun": [("key", "keys"), ("cup", "cups")]})
        Template("The [{noun.1}|{noun.0}] -> [are|is]", {"noun": [("key", "keys"), ("cup", "cups")]})

    Args:
        patterns: One pattern, or several that are used equally often.
    """

    def __init__(self, patterns: str | Sequence[str], words: Mapping[str, Sequence[Entry]], name: str = "") -> None:
        self.name = name
        self._lists = {key: _parse_entries(key, entries) for key, entries in words.items()}
        self._patterns = [
            _Pattern(text, self._lists) for text in ([patterns] if isinstance(patterns, str) else patterns)
        ]
        if len({pattern.answers is None for pattern in self._patterns}) != 1:
            raise InputError("Give at least one pattern, and an answer after '->' in all of them or in none.")

    def generate(self, n: int, *, seed: int = 0) -> Pairs:
        """Draw `n` distinct pairs at random. The metadata column `pattern` says which pattern made each."""
        return self._generate_pairs(n, seed, self._lists, "This template")

    def split(self, n: int, *, seed: int = 0, shared: Collection[str] = ()) -> tuple[Pairs, Pairs]:
        """Draw two sets of `n` pairs that share no word, apart from the fixed words of the patterns.

        Args:
            shared: Names of lists, or single words, that both halves may use: determiners, say.
        """
        shared = [shared] if isinstance(shared, str) else shared
        used_keys = [key for key in self._lists if any(key in pattern.slots for pattern in self._patterns)]
        shared_lists = {key: self._lists[key] for key in used_keys if key in shared}
        shared_words = _collect_words({None: " ".join(word for word in shared if word not in shared_lists)})
        entries = [(key, forms) for key in used_keys if key not in shared_lists for forms in self._lists[key]]

        halves: list[dict[str, list[Forms]]] = [{key: [] for key in used_keys} | shared_lists for _ in range(2)]
        groups = group_by_shared_key([_collect_words(forms) - shared_words for _, forms in entries])
        for group in sorted(groups, key=lambda group: (-len(group), compute_shuffle_key(str(entries[group[0]]), seed))):
            keys = [entries[index][0] for index in group]
            smaller_half = min(halves, key=lambda half: sum(len(half[key]) for key in keys))
            for key, forms in (entries[index] for index in group):
                smaller_half[key].append(forms)
        first, second = (self._generate_pairs(n, seed, half, "Half of the word lists") for half in halves)
        return first, second

    def _generate_pairs(self, n: int, seed: int, lists: Mapping[str, list[Forms]], description: str) -> Pairs:
        check_count("n", n, 1)
        check_count("seed", seed, 0)
        rng = random.Random(seed)
        streams = deque(enumerate(pattern.generate_items(lists, rng) for pattern in self._patterns))
        items: dict[tuple[str, str], tuple[tuple[str, str] | None, int, list[Layout]]] = {}
        while streams and len(items) < n:
            pattern_index, stream = streams.popleft()
            for good, bad, answers, layouts in stream:
                if good != bad and (good, bad) not in items and (answers is None or answers[0] != answers[1]):
                    items[good, bad] = answers, pattern_index, layouts
                    streams.append((pattern_index, stream))
                    break
        if len(items) < n:
            sizes = ", ".join(f"{key} {len(entries)}" for key, entries in lists.items())
            raise InputError(
                f"{description} gives only {len(items):,} distinct pairs, not {n:,} (entries: {sizes}). Add words "
                "or ask for fewer. In a split, name function words such as 'the' in shared=."
            )
        all_answers, pattern_indices, all_layouts = zip(*items.values(), strict=True)
        return Pairs(
            [good for good, _ in items],
            [bad for _, bad in items],
            all_answers if all_answers[0] else None,
            metadata={"pattern": pattern_indices},
            name=self.name,
            layouts=[pair[side] for side in (0, 1) for pair in all_layouts],
        )


class _Pattern:
    def __init__(self, text: str, lists: Mapping[str, list[Forms]]) -> None:
        escaped = re.sub(r"\\([|\[\]{}])", lambda match: _PLACEHOLDERS[match[1]], text)
        prompt, *answer = _ARROW.split(escaped, maxsplit=1)
        _expand_choices(prompt, text)
        parts = [part for part in _PART.split(prompt) if part]
        self.sides = [[_CHOICE.sub(side, part) for part in parts] for side in (r"\1", r"\2")]
        self.regions = _name_regions(parts)
        self.answers = _expand_choices(answer[0], text) if answer else None
        self.slots: dict[str, list[str]] = {}  # by word list
        for slot, form in _SLOT.findall(escaped):
            key = slot if slot in lists else slot.rstrip("0123456789")
            check_choice("word list", key, lists)
            for forms in lists[key]:
                if (form or None) not in forms:
                    suggestions = " or ".join(f"{{{slot}.{f}}}" if f else f"{{{slot}}}" for f in forms)
                    raise InputError(
                        f"In {text!r}, {list(forms.values())} lacks the form asked for. Write {suggestions}."
                    )
            if slot not in self.slots.setdefault(key, []):
                self.slots[key].append(slot)

    def generate_items(self, lists: Mapping[str, list[Forms]], rng: random.Random) -> Iterator[Item]:
        """Yield every assignment of entries of `lists` to the slots, in random order."""
        for code in _shuffle_range(math.prod(math.perm(len(lists[key]), len(s)) for key, s in self.slots.items()), rng):
            bindings = {}
            for key, slots in self.slots.items():
                remaining = list(lists[key])
                for slot in slots:
                    code, index = divmod(code, len(remaining))
                    bindings[slot] = remaining.pop(index)
            (good, good_layout), (bad, bad_layout) = (self._build_text(parts, bindings) for parts in self.sides)
            answers = self.answers and (
                _fill_slots(self.answers[0], bindings).rstrip(),
                _fill_slots(self.answers[1], bindings).rstrip(),
            )
            yield good, bad, answers, [good_layout, bad_layout]

    def _build_text(self, parts: list[str], bindings: Mapping[str, Forms]) -> tuple[str, Layout]:
        """Fill `parts` with `bindings`, and return the text and its layout.

        A space belongs to the following region. A word that spans two parts belongs to the slot, or else to the later
        part.
        """
        text = ""
        ends = []
        for part in parts:
            filled = _fill_slots(part, bindings)
            text += filled.removeprefix(" ") if text.endswith(" ") else filled  # as after an empty choice, [not|]
            ends.append(len(text.rstrip()))
        text = text.rstrip()
        layout = []
        start = 0
        for name, part, end in zip(self.regions, parts, ends, strict=True):
            while 0 < end < len(text) and _is_cased(text[end - 1]) and _is_cased(text[end]):
                end += 1 if part.endswith("}") else -1
            if name:
                layout.append((name, start := max(start, len(text[:end].rstrip()))))
        return text, tuple(layout)


def _is_cased(character: str) -> bool:
    """Return whether `character` has letter case. Scripts without case often have no word boundaries either."""
    return character.lower() != character.upper()


def _name_regions(parts: list[str]) -> list[str]:
    """Return the region name of each of `parts`. Whitespace between two slots gets an empty name."""
    slots = [_SLOT.search(part) for part in parts]
    names = [
        slot[1] if slot else "choice" if part.startswith("[") else part.strip().translate(_UNESCAPE_TABLE)
        for part, slot in zip(parts, slots, strict=True)
    ]
    reserved = list(dict.fromkeys((*POOLINGS, *DEFAULT_REGIONS)))
    unique_names = islice(deduplicate_names([*reserved, *filter(None, names)]), len(reserved), None)
    return [name and next(unique_names) for name in names]


def _expand_choices(text: str, pattern: str) -> tuple[str, str]:
    good, bad = (_CHOICE.sub(side, text) for side in (r"\1", r"\2"))
    if good == bad or re.search(r"[\[\]{}|]", _SLOT.sub("", good + bad)):
        raise InputError(
            f"Cannot use the pattern {pattern!r}. Mark what differs as [good|bad], also after any '->', "
            "and write slots as {list} or {list.form}."
        )
    return good, bad


def _fill_slots(text: str, bindings: Mapping[str, Forms]) -> str:
    return re.sub(" +", " ", _SLOT.sub(lambda match: bindings[match[1]][match[2]], text)).translate(_UNESCAPE_TABLE)


def _shuffle_range(size: int, rng: random.Random) -> Iterator[int]:
    """Yield a lazy Fisher-Yates shuffle of `range(size)`, which may be too large to materialize."""
    swaps: dict[int, int] = {}
    for last in reversed(range(size)):
        index = rng.randrange(last + 1)
        yield swaps.get(index, index)
        swaps[index] = swaps.get(last, last)


def _parse_entries(key: str, entries: Sequence[Entry]) -> list[Forms]:
    if isinstance(entries, str) or not len(entries):
        raise InputError(f"The word list {key!r} must be a list with at least one entry.")
    all_forms: list[Forms] = []
    for entry in entries:
        if isinstance(entry, Mapping):
            all_forms.append({str(name): str(form) for name, form in entry.items()})
        elif isinstance(entry, tuple | list):
            all_forms.append({str(index): str(form) for index, form in enumerate(entry)})
        else:
            all_forms.append({None: str(entry)})
    return list({str(forms): forms for forms in all_forms}.values())


def _collect_words(forms: Forms) -> set[str]:
    return {word.casefold() for form in forms.values() for word in split_words(form) if any(map(str.isalnum, word))}
