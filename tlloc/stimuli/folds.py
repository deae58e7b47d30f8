"""Divides pairs into folds, so that units are selected on some and tested on others."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence, Sized
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import numpy as np
from jaxtyping import Int
lazy from scipy.cluster.hierarchy import DisjointSet

from tlloc.core.errors import NotApplicableError, check_count, format_name_list
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.stimuli.words import canonicalize_text, find_differing_words


@dataclass(frozen=True)
class Fold:
    """Indices of good and of bad sentences. For paired stimuli the two are the same."""

    good: Int[np.ndarray, "good"]
    bad: Int[np.ndarray, "bad"]


def divide_items(
    items: Sequence[tuple[str, ...]], shares: Sequence[float], protocol: Protocol, seed: int
) -> list[Int[np.ndarray, "item"]]:
    """Return the indices of `items` for each of `shares`. Shuffled folds keep items that share a text together.

    The shuffle is keyed on the texts, so the order of `items` affects neither fold membership nor the order within a
    fold.
    """
    check_count("seed", seed, 0)
    boundaries = [0, *(int(len(items) * total / sum(shares) + 1e-9) for total in accumulate(shares))]
    if protocol.folds == "contiguous":
        return [np.arange(start, stop) for start, stop in pairwise(boundaries)]

    groups = [sorted(group, key=items.__getitem__) for group in group_by_shared_text(items)]
    # Large groups first, so that single items can even out the sizes.
    groups.sort(key=lambda group: (-len(group), compute_shuffle_key(items[group[0]][0], seed)))
    folds: list[list[int]] = [[] for _ in shares]
    quotas = [stop - start + 1e-9 for start, stop in pairwise(boundaries)]
    for group in groups:
        fold_index = min(range(len(folds)), key=lambda i: (len(folds[i]) + len(group)) / quotas[i])
        folds[fold_index] += group
    return [np.array(fold, dtype=np.int64) for fold in folds]


def divide_pairs(
    pairs: Sequence[tuple[str, str]], shares: Sequence[float], protocol: Protocol, seed: int
) -> list[Int[np.ndarray, "pair"]]:
    """Like `divide_items`, but may drop pairs to balance the folds if one would be under half of its share."""
    folds = divide_items(pairs, shares, protocol, seed)
    if protocol.folds == "contiguous" or _get_effective_size(folds, shares) >= len(pairs) / 2:
        return folds
    return max(
        folds, _divide_sentences(pairs, shares, seed), key=lambda candidate: _get_effective_size(candidate, shares)
    )


def _get_effective_size(folds: Sequence[Sized], shares: Sequence[float]) -> float:
    """Return the minimum, over `folds`, of the fold's size divided by its fraction of `shares`."""
    return min(len(fold) * sum(shares) / share for fold, share in zip(folds, shares, strict=True))


def _divide_sentences(
    pairs: Sequence[tuple[str, str]], shares: Sequence[float], seed: int
) -> list[Int[np.ndarray, "pair"]]:
    """Assign each sentence to the relatively smallest fold, preferring partners of that fold's sentences.

    A pair is retained only if both of its sentences are assigned to the same fold.
    """
    partners = defaultdict(list)
    for index, pair in enumerate(pairs):
        good, bad = map(canonicalize_text, pair)
        partners[good].append((bad, index))
        partners[bad] += [(good, index)] * (good != bad)
    keys = {text: compute_shuffle_key(text, seed) for text in partners}
    unassigned = deque(sorted(keys, key=keys.__getitem__))
    fold_by_text: dict[str, int] = {}
    folds: list[list[int]] = [[] for _ in shares]
    queues: list[deque[str]] = [deque() for _ in shares]
    while len(fold_by_text) < len(keys):
        fold = min(range(len(shares)), key=lambda i: len(folds[i]) / shares[i])
        if (text := (queues[fold] or unassigned).popleft()) not in fold_by_text:
            fold_by_text[text] = fold
            folds[fold] += [index for partner, index in partners[text] if fold_by_text.get(partner) == fold]
            queues[fold] += sorted((p for p, _ in partners[text] if p not in fold_by_text), key=keys.__getitem__)
    return [np.array(sorted(fold, key=pairs.__getitem__), dtype=np.int64) for fold in folds]


def divide_by_words(
    pairs: Sequence[tuple[str, str]], shares: Sequence[float], seed: int
) -> list[Int[np.ndarray, "item"]]:
    """Return shuffled folds that share no sentence, and no word in which a pair differs."""
    words = [find_differing_words(good, bad) + find_differing_words(bad, good) for good, bad in pairs]
    folds = divide_items(
        [(*pair, *pair_words) for pair, pair_words in zip(pairs, words, strict=True)], shares, DEFAULT, seed
    )
    # A much smaller fold would have lower consistency merely because of its size.
    if _get_effective_size(folds, shares) < len(pairs) / 2:
        common_words = [word for word, _ in Counter(chain.from_iterable(words)).most_common(4)]
        raise NotApplicableError(
            f"These pairs cannot be divided into folds that share no differing word: a few words, such as "
            f"{format_name_list(common_words)}, link most of them. Add pairs that differ in other words."
        )
    return folds


def group_by_shared_text(items: Iterable[Iterable[str]]) -> list[list[int]]:
    """Group the indices of `items` into connected components, linking items that share a text."""
    return group_by_shared_key([map(canonicalize_text, texts) for texts in items])


def group_by_shared_key(items: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """Group the indices of `items` into connected components, linking items that share a key."""
    components = DisjointSet(range(len(items)))
    first_by_key: dict[Hashable, int] = {}
    for index, keys in enumerate(items):
        for key in keys:
            if (first := first_by_key.setdefault(key, index)) != index:
                components.merge(first, index)
    groups = defaultdict(list)
    for index in range(len(items)):
        groups[components[index]].append(index)
    return list(groups.values())


def compute_shuffle_key(text: str, seed: int) -> bytes:
    """Return a pseudorandom sort key for `text` that is stable across Python and numpy versions."""
    return hashlib.blake2b(f"{seed}:{text}".encode(), digest_size=8).digest()
