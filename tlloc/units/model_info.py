"""Identifies the model to which a unit belongs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from tlloc.core.errors import InputError
from tlloc.core.storage import storable
from tlloc.units.autoencoder import Autoencoder, merge_autoencoders
from tlloc.units.sites import FEATURE, INDEXED_SITES


@storable
@dataclass(frozen=True)
class LayerSize:
    """One block's sizes. Without softmax attention it has 0 heads, and without a dense MLP 0 neurons."""

    n_heads: int
    d_head: int
    d_mlp: int
    has_mlp: bool


@storable
@dataclass(frozen=True)
class ModelInfo:
    """What a result records of its model.

    Attributes:
        revision: The hub commit, or for any other source the digest. None for a model that `load_model` did not load.
        fingerprint: A digest of six matrices as they are now, the same for either TransformerLens class.
        digest: A digest of every weight, from when tlloc first used the model. None in a file of format version 1 or 2.
        same_units_as: The digests of other models whose units the user declared to be the same as this one's.
        processed: Whether TransformerLens folded or centred the weights, which changes the units.
        masked: Whether it is a masked language model, such as BERT.
        parallel: Whether a block's attention and MLP read the same input, as in Pythia.
        autoencoders: The SAEs whose features are this result's units.
        layer_sizes: Each block's sizes if they differ, as in Gemma 4 and Qwen3.5. Otherwise empty.
        gated: Whether a neuron is the product of a gate and a linear unit, as in Llama, and so can act with either
            sign. None if that is unknown, as in a file of format version 1 to 3.
    """

    name: str
    revision: str | None
    fingerprint: str
    processed: bool
    dtype: str
    n_layers: int
    d_model: int
    d_mlp: int
    n_heads: int
    masked: bool = False
    digest: str | None = None
    same_units_as: tuple[str, ...] = ()
    parallel: bool = field(default=False, compare=False)
    autoencoders: tuple[Autoencoder, ...] = ()
    layer_sizes: tuple[LayerSize, ...] = field(default=(), compare=False)
    gated: bool | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.name + (" (processed weights)" if self.processed else "")

    @property
    def n_features(self) -> int:
        return max((sae.width for sae in self.autoencoders), default=0)

    def add_autoencoders(self, more: Sequence[Autoencoder]) -> ModelInfo:
        return replace(self, autoencoders=merge_autoencoders([*self.autoencoders, *more])) if more else self

    def get_autoencoder(self, layer: int) -> Autoencoder:
        for sae in self.autoencoders:
            if sae.layer == layer:
                return sae
        raise InputError(f"No SAE is known for the features of layer {layer}. Give it with units.with_sae(sae).")

    def get_site_width(self, site: str, layer: int | None = None) -> int:
        """Return the number of units that `layer` has at `site`; by default, the most that any layer has."""
        if not self.layer_sizes or site in ("resid", FEATURE):
            return int(getattr(self, INDEXED_SITES[site].width))
        if layer is None:
            return max(self.get_site_width(site, index) for index in range(self.n_layers))
        size = self.layer_sizes[layer]
        is_present = {"attn_out": size.n_heads > 0, "mlp_out": size.has_mlp}
        return self.d_model * is_present[site] if site in is_present else int(getattr(size, INDEXED_SITES[site].width))

    def get_layers(self, site: str) -> list[int]:
        """Return the layers that have units at `site`. It is an error if none has."""
        if site == FEATURE:  # an SAE on the last block's output may be numbered n_layers
            return [sae.layer for sae in self.autoencoders]
        if not (layers := [layer for layer in range(self.n_layers) if self.get_site_width(site, layer)]):
            raise InputError(f"{self} has no {INDEXED_SITES[site].description}. Use another site, such as 'resid'.")
        return layers

    def count_features(self, site: str, layer: int) -> int | None:
        """Return the width of one layer's activations, with heads flattened. None if all layers are alike."""
        if not self.layer_sizes:
            return None
        return self.get_site_width(site, layer) * (self.layer_sizes[layer].d_head if site == "head" else 1)

    def is_same_model(self, other: ModelInfo) -> bool:
        """Whether `other` has the same units. Its name, class, dtype and in-memory edits do not matter."""
        is_related = self.has_same_weights(other) or bool(self.compatible_digests & other.compatible_digests)
        return is_related and self.processed == other.processed and self._shape == other._shape

    def has_same_weights(self, other: ModelInfo) -> bool:
        if self.revision is not None and self.revision == other.revision:
            return True
        if self.digest and other.digest and self.digest.partition(":")[0] == other.digest.partition(":")[0]:
            return self.digest == other.digest
        return self.fingerprint == other.fingerprint

    @property
    def compatible_digests(self) -> set[str]:
        return {self.digest or self.fingerprint, *self.same_units_as}

    def share_units_with(self, other: ModelInfo) -> ModelInfo:
        if self._shape != other._shape:
            raise InputError(f"{self} and {other} differ in their layers or widths, so their units cannot be the same.")
        return replace(self, same_units_as=tuple(sorted({*self.same_units_as, *other.compatible_digests})))

    def check_same_model(self, other: ModelInfo) -> None:
        if self.is_same_model(other):
            self.add_autoencoders(other.autoencoders)
            return
        if self.processed != other.processed and self._shape == other._shape:
            raise InputError(
                f"Cannot mix {self} with {other}: processed and raw weights have different units. "
                "Localize again on the model that you use; tlloc.load_model gives raw weights."
            )
        other_name = "another model of that name, with other weights" if self.name == other.name else other
        raise InputError(
            f"These units belong to {self}, not to {other_name}. Localize again on the model that you use. "
            "For a model and its fine-tuned version, pass across_models=True to compare or overlap; or, for "
            "every function, same_units_as= to load_model."
        )

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.n_layers, self.d_model, self.d_mlp, self.n_heads


def check_checkpoints_differ(checkpoints: Mapping[str, ModelInfo]) -> None:
    for (first, first_model), (second, second_model) in combinations(checkpoints.items(), 2):
        if first_model.has_same_weights(second_model):
            raise InputError(
                f"The checkpoints {first!r} and {second!r} have identical weights, so no training lies between them. "
                "Some published branches are copies of another. Leave one out."
            )
