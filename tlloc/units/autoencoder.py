"""Identifies the sparse autoencoder to which features belong."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tlloc.core.errors import InputError, format_name_list
from tlloc.core.storage import make_transient_field, storable
from tlloc.units.sites import SITES

# SAELens names hook points as either TransformerLens class does.
_SITE_BY_HOOK = {site.hook: name for name, site in SITES.items()} | {
    "hook_out": "resid",
    "attn.hook_out": "attn_out",
    "mlp.hook_out": "mlp_out",
}
_BLOCK_INPUT_HOOKS = ("hook_resid_pre", "hook_in")
_ARCHITECTURES = ("standard", "gated", "jumprelu", "topk", "abstopk")
# SAELens applies these at run time. It folds every other normalization into the weights of a published SAE.
_NORMALIZATIONS = ("none", "layer_norm", "constant_norm_rescale")


@storable(field_names={"location": "place"})
@dataclass(frozen=True)
class Autoencoder:
    """What a result records of an SAELens SAE.

    Attributes:
        layer: The layer in its features' names. It is that of its hook's name, unless `extract_autoencoders` renumbers
            it.
        location: The site and the layer that it reads.
        module: The SAE itself. Not saved.
    """

    name: str
    digest: str
    layer: int
    location: tuple[str, int]
    width: int
    module: Any = make_transient_field()

    @classmethod
    def from_sae(cls, sae: Any) -> Autoencoder:
        cfg = sae.cfg
        hook = str(sae.cfg.metadata.hook_name)
        if cfg.architecture() not in _ARCHITECTURES:
            raise InputError(
                f"This SAE has the architecture {cfg.architecture()!r}, which does not add one decoder row for each "
                f"feature. Use one of {format_name_list(_ARCHITECTURES)}."
            )
        if cfg.normalize_activations not in _NORMALIZATIONS:
            raise InputError(
                f"This SAE has normalize_activations={cfg.normalize_activations!r}, so its encode expects inputs that "
                "were scaled in training. Fold that into its weights, as with fold_activation_norm_scaling_factor."
            )
        match = re.fullmatch(r"blocks\.([0-9]+)\.(.+)", hook)
        if (
            not match
            or match[2] not in (*_SITE_BY_HOOK, *_BLOCK_INPUT_HOOKS)
            or cfg.metadata.hook_head_index is not None
        ):
            raise InputError(
                f"This SAE is for {hook!r}, or for one head of it. Use one for a block's hook_resid_pre or "
                f"{format_name_list([site.hook for site in SITES.values()])}."
            )
        layer = int(match[1])
        digest = hashlib.sha256()
        input_location = ("resid", layer - 1) if layer else ("embed", 0)
        for weight in sae.state_dict().values():  # a sample of each, which any training changes
            digest.update(weight.detach().flatten()[:: max(weight.numel() // 4099, 1)].float().cpu().numpy().tobytes())
        location = input_location if match[2] in _BLOCK_INPUT_HOOKS else (_SITE_BY_HOOK[match[2]], layer)
        return cls(sae.get_name(), digest.hexdigest()[:16], layer, location, cfg.d_sae, module=sae)


def extract_autoencoders(site: object, recorded: Iterable[Autoencoder] = ()) -> tuple[Autoencoder, ...]:
    """Return the SAEs in the argument `site`, if there are any.

    If they include the input and the output of one block, each block's output is numbered as the next block's input.
    An SAE that is among `recorded` keeps the number that it has there.
    """
    values = list(site) if isinstance(site, list | tuple) else [site]
    saes = [sae for sae in values if hasattr(sae, "W_dec") and hasattr(sae, "cfg")]
    if saes and len(saes) < len(values):
        raise InputError("SAEs go with no other site. Rank their features in a call of their own.")
    autoencoders = list(map(Autoencoder.from_sae, saes))
    input_layers = {sae.layer for sae in autoencoders if sae.location[0] == "embed" or sae.location[1] < sae.layer}
    shifts_outputs = any(sae.location == ("resid", sae.layer) and sae.layer in input_layers for sae in autoencoders)
    recorded_layers = {(sae.digest, sae.location): sae.layer for sae in recorded}

    def renumber(sae: Autoencoder) -> Autoencoder:
        layer = sae.layer + (shifts_outputs and sae.location == ("resid", sae.layer))
        return replace(sae, layer=recorded_layers.get((sae.digest, sae.location), layer))

    return merge_autoencoders(map(renumber, autoencoders))


def merge_autoencoders(autoencoders: Iterable[Autoencoder]) -> tuple[Autoencoder, ...]:
    """Return one of `autoencoders` for each layer, in order, with its module if any copy has it."""
    by_layer: dict[int, Autoencoder] = {}
    for sae in autoencoders:
        if (existing := by_layer.setdefault(sae.layer, sae)).digest != sae.digest or existing.location != sae.location:
            raise InputError(
                f"Layer {sae.layer} has two SAEs, {existing.name} ({existing.digest}) and {sae.name} ({sae.digest}), "
                "and the features of one are not those of the other. Use one at a time."
            )
        by_layer[sae.layer] = existing if sae.module is None else sae
    return tuple(by_layer[layer] for layer in sorted(by_layer))
