"""The state shared within one call of a function that runs a model: adapter, protocol, tokenizer and runner."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tlloc.core.errors import ModelUnavailableError
from tlloc.core.model_lock import lock_model
from tlloc.core.protocol import Protocol, resolve_protocol
from tlloc.engine import Runner, check_sae_compatible, make_validated_adapter
from tlloc.models.identity import Model
from tlloc.models.model_state import ModelSignature
from tlloc.models.tokenizer import Tokenizer
from tlloc.stimuli.pairs import Stimuli
from tlloc.stimuli.positions import Pooling
from tlloc.units.autoencoder import Autoencoder, extract_autoencoders
from tlloc.units.grid import Grid
from tlloc.units.provenance import Provenance
from tlloc.units.sites import FEATURE, normalize_sites


class ModelContext:
    """A model under a protocol, for the duration of one call."""

    def __init__(self, model: Model, protocol: Protocol | str) -> None:
        self.protocol = resolve_protocol(protocol)
        self.adapter = make_validated_adapter(model)
        self.info = self.adapter.info

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.adapter, self.protocol)

    @cached_property
    def runner(self) -> Runner:
        return Runner(self.adapter)

    @property
    def signature(self) -> ModelSignature:
        """The model's signature, extended by its persistent edits."""
        signature = self.adapter.signature
        return replace(signature, structure=(*signature.structure, self._edit_serial_numbers))

    @property
    def has_positional_hooks(self) -> bool:
        """Whether a hook or a persistent edit may make two texts' activations differ on their common prefix."""
        is_positional = any(persistent.positions is not None for persistent in self.runner.persistent_edits)
        return is_positional or bool(self.adapter.user_hooks)

    @property
    def _edit_serial_numbers(self) -> tuple[int, ...]:
        return tuple(persistent.serial_number for persistent in self.runner.persistent_edits)

    @property
    def first_edited_position(self) -> int:
        """The position from which an edit applies by default. BOS is the attention sink."""
        return len(self.tokenizer.before) if self.protocol.edited == "after_bos" else 0

    def register_autoencoders(self, autoencoders: Sequence[Autoencoder]) -> None:
        """Register the features of `autoencoders` as units of the model."""
        self.info = self.adapter.info = self.info.add_autoencoders(autoencoders)
        for autoencoder in self.info.autoencoders:
            check_sae_compatible(self.adapter, autoencoder)

    def make_grid(self, site: Any) -> Grid:
        """Make the grid of one site, of several, or of the features of SAEs."""
        self.register_autoencoders(autoencoders := extract_autoencoders(site))
        return Grid(self.info, (FEATURE,) if autoencoders else normalize_sites(site))

    def resolve_pooling(self, requested: Pooling | None) -> Pooling:
        """Fill in the default pooling. In a masked model no single token summarizes the sentence, so it is the mean."""
        return ("mean" if self.info.masked else "last") if requested is None else requested

    def make_provenance(self, stimuli: Stimuli, left_out: int = 0) -> Provenance:
        return Provenance(self.info, self.protocol, stimuli, left_out)

    def get_or_compute[T](self, name: str, key: object, compute: Callable[[], T], max_entries: int = 1) -> T:
        """Look up a value in the model's cache. Its key includes the protocol and the persistent edits."""
        full_key = self.protocol, self._edit_serial_numbers, key
        return self.adapter.cache.get_or_compute(name, full_key, compute, max_entries)

    def make_handle(self) -> ModelHandle:
        return ModelHandle(weakref.ref(self.adapter.model), self.protocol, self.signature)


def make_stimuli_key(stimuli: Stimuli) -> tuple[object, ...]:
    """Return everything about `stimuli` that a cached value can depend on. Their digest leaves out the regions."""
    chats_and_ids = [getattr(text, "__dict__", None) for text in stimuli.strings]
    return stimuli.digest, stimuli.layouts, stimuli.exact_answers, chats_and_ids


@dataclass(frozen=True)
class ModelHandle:
    """A weak reference from a result to its model, for values that are computed on first use."""

    model: Callable[[], Model | None]
    protocol: Protocol
    signature: ModelSignature

    @contextmanager
    def open(self, purpose: str) -> Iterator[ModelContext]:
        """Lock the model and yield a `ModelContext`. Raise if the model was freed or has changed."""
        model = self.model()
        with lock_model(model):
            context = None if model is None else ModelContext(model, self.protocol)
            if context is None or context.signature != self.signature:
                raise ModelUnavailableError(
                    f"{purpose} needs the model as it was, but it is gone, or its weights or hooks have changed. "
                    "Compute this result again."
                )
            yield context
