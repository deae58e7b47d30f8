"""Checks that an SAELens SAE is compatible with a model, and applies it to the model's activations."""

from collections.abc import Callable

import torch
from einops import repeat
from jaxtyping import Float, Int
from torch import Tensor

from tlloc.core.errors import InputError
from tlloc.models.model_adapter import ModelAdapter
from tlloc.models.numerics import promote_to_float32
from tlloc.models.sources import get_hub_aliases
from tlloc.units.autoencoder import Autoencoder

Transform = Callable[[Float[Tensor, "slot feature"]], Tensor]

# What SAELens' encode stores on the SAE for the next decode.
_NORMALIZATION_STATE = ("ln_mu", "ln_std", "x_norm_coeff")


def check_sae_compatible(adapter: ModelAdapter, autoencoder: Autoencoder) -> None:
    info, (site, layer) = adapter.info, autoencoder.location
    if autoencoder.module is None:
        raise InputError(
            f"These features belong to {autoencoder.name}, which a loaded result lacks. "
            "Give it with units.with_sae(sae)."
        )
    cfg = autoencoder.module.cfg
    processing = autoencoder.module.cfg.metadata.model_from_pretrained_kwargs or {}
    trained_model = cfg.metadata.model_name
    if (
        layer >= info.n_layers
        or cfg.d_in != adapter.get_feature_count(site, layer)
        or _normalize_model_name(trained_model or info.name) != _normalize_model_name(info.name)
    ):
        raise InputError(
            f"{autoencoder.name} was made for {trained_model or 'another model'}, not for {info}. Use an SAE of this "
            "model; or, if it is that model under another name, set sae.cfg.metadata.model_name."
        )
    # Refactoring rotates each head's values, and in a masked model no norm precedes them that could be folded.
    changes_heads = processing.get("refactor_factored_attn_matrices") or (
        info.masked and processing.get("fold_value_biases")
    )
    if info.processed or (site == "head" and changes_heads):
        raise InputError(
            f"{autoencoder.name} and {info} may differ in how TransformerLens processed the weights. Load the model "
            "with tlloc.load_model, and use an SAE for unprocessed heads or for another site."
        )


def make_sae_encoder(adapter: ModelAdapter, autoencoder: Autoencoder) -> Transform:
    """Return a function from the model's activations to all the SAE's features."""
    sae = autoencoder.module
    transform_input = _make_input_transform(adapter, autoencoder)

    @torch.no_grad()
    def encode(x: Float[Tensor, "slot feature"]) -> Float[Tensor, "slot value"]:
        x = transform_input(x).to(sae.W_dec.device)
        state = {name: vars(sae)[name] for name in _NORMALIZATION_STATE if name in vars(sae)}
        try:
            values: Tensor = sae.encode(x.unflatten(1, (adapter.info.n_heads, -1)) if sae.hook_z_reshaping_mode else x)
        finally:
            for name in _NORMALIZATION_STATE:
                vars(sae).pop(name, None)
            vars(sae).update(state)
        return values.to_dense()

    return encode


def make_decoder_scale(adapter: ModelAdapter, autoencoder: Autoencoder) -> Transform | None:
    """Return a function that gives the factor by which `decode` undoes each token's normalization, if there is one."""
    normalization = autoencoder.module.cfg.normalize_activations
    if normalization == "none":
        return None
    transform_input = _make_input_transform(adapter, autoencoder)

    def compute_scale(x: Float[Tensor, "slot feature"]) -> Float[Tensor, "slot 1"]:
        x = transform_input(x.detach()).to(promote_to_float32(x.dtype))
        scale = x.std(-1, keepdim=True) if normalization == "layer_norm" else x.square().mean(-1, keepdim=True).sqrt()
        return scale.masked_fill(scale == 0, 1)  # writing to a zero vector then gives the decoder row itself

    return compute_scale


def _make_input_transform(adapter: ModelAdapter, autoencoder: Autoencoder) -> Transform:
    """Return a function from raw activations to those of the processed model on which the SAE was trained."""
    (site, layer) = autoencoder.location
    processing = autoencoder.module.cfg.metadata.model_from_pretrained_kwargs or {}
    if site == "head" and processing.get("fold_value_biases"):
        bias = _compute_value_bias(adapter, layer, with_norm_bias=bool(processing.get("fold_ln")))
        return lambda x: x - bias.to(x.device)
    has_layer_norms = adapter.model.cfg.normalization_type in ("LN", "LNPre")  # no others are centred
    if processing.get("center_writing_weights") and has_layer_norms and site not in ("head", "neuron"):
        return lambda x: x - x.mean(-1, keepdim=True)
    return lambda x: x


@torch.no_grad()
def _compute_value_bias(adapter: ModelAdapter, layer: int, *, with_norm_bias: bool) -> Float[Tensor, "feature"]:
    """Return the constant that `fold_value_biases` removes from every z, since each attention row sums to 1.

    Args:
        with_norm_bias: Include the values of the preceding norm's bias, which `fold_ln` first adds to the value bias.
    """
    block = adapter.model.blocks[layer]
    dtype = promote_to_float32(adapter.dtype)
    weight = block.attn.W_V.to(dtype)  # head, d_model, d_head
    bias = torch.zeros_like(weight[:, 0]) if block.attn.b_V is None else block.attn.b_V.to(dtype)
    norm_bias = getattr(block.ln1, "bias" if adapter.wraps_hugging_face else "b", None)
    if with_norm_bias and norm_bias is not None:
        bias = bias + norm_bias.to(weight) @ weight
    return repeat(bias, "group d_head -> (group head d_head)", head=adapter.info.n_heads // len(bias))


def get_decoder_rows(autoencoder: Autoencoder, indices: Int[Tensor, "value"] | None) -> Float[Tensor, "value feature"]:
    rows: Tensor = autoencoder.module.W_dec.detach()
    rows = rows if indices is None else rows[indices.to(rows.device)]
    is_rescaled = getattr(autoencoder.module.cfg, "rescale_acts_by_decoder_norm", False)
    return rows / rows.norm(dim=1, keepdim=True) if is_rescaled else rows


def _normalize_model_name(name: str) -> str:
    return get_hub_aliases().get(name.lower(), name).rstrip("/").rpartition("/")[2].lower()
