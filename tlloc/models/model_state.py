"""The state of a model, and the cache of values computed from it.

A cached value is reused only while the model's `ModelSignature` is unchanged, and never while the user has hooks on the
model, since a hook's closure can change undetected. Every other dependency of a value is in its key.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tlloc.models.checksums import compute_checksum


@dataclass(frozen=True, eq=False)
class ModelSignature:
    """Changes with any weight, hook, module or adapter. The host waits for the checksum only to compare it."""

    structure: tuple[object, ...]
    checksum: Tensor

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ModelSignature) or self.structure != other.structure:
            return False
        return self is other or torch.equal(self.checksum, other.checksum)


def compute_signature(tensors: Iterable[Tensor], structure: Iterable[object]) -> ModelSignature:
    """Sum every value of `tensors`. Version counters are faster, but miss an edit through `.data`."""
    storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors if not tensor.is_meta}
    return ModelSignature((*storages, *structure), compute_checksum(*storages.values()))


class ModelCache:
    """Values computed from a model in the state `signature`, by name and key. Keys are compared, not hashed."""

    def __init__(self, signature: ModelSignature | None = None) -> None:
        self.signature = signature
        self._entries: defaultdict[str, list[tuple[object, Any]]] = defaultdict(list)

    def get_or_compute[T](self, name: str, key: object, compute: Callable[[], T], max_entries: int = 1) -> T:
        """Return the value for `key`, and keep only the `max_entries` most recently used values of this `name`."""
        entries = self._entries[name]
        index = next((index for index, (other_key, _) in enumerate(entries) if other_key == key), None)
        if index is None:
            del entries[: max(len(entries) + 1 - max_entries, 0)]  # first, to free their memory
        entries.append((key, compute()) if index is None else entries.pop(index))
        return entries[-1][1]

    def discard(self, name: str) -> None:
        self._entries.pop(name, None)


def validate_cache(cache: ModelCache | None, signature: ModelSignature, has_user_hooks: bool) -> ModelCache:
    """Return `cache` if it is still valid, and otherwise an empty one."""
    if cache is not None and not has_user_hooks and cache.signature == signature:
        return cache
    return ModelCache(signature)


# A value must not refer to its model, or the model would never be freed.
MODEL_CACHES: WeakKeyDictionary[object, ModelCache] = WeakKeyDictionary()
