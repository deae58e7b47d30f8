"""Identifies a model: its name, its revision and whether its weights are unprocessed."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from tlloc.core.errors import InputError
from tlloc.models.checksums import compute_rounded_checksum, sum_rounded_bits
from tlloc.units.model_info import LayerSize, ModelInfo

# A TransformerBridge or a HookedTransformer. Not every TransformerLens release has both classes.
Model = Any


@dataclass(frozen=True)
class SpecialTokens:
    """`before` and `after` are the tokens that the unmodified tokenizer adds to a text. `start` serves as BOS."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    start: tuple[int, ...]
    has_bos: bool  # TransformerLens gives a tokenizer without a bos_token its eos_token


@dataclass(frozen=True)
class Origin:
    """Model metadata that TransformerLens does not record. It is partial unless `load_model` loaded the model.

    Attributes:
        layer_sizes: The result of `measure_unequal_layers`, stored because reading it through bridges is slow.
        sync: For a model that shares weights with the user's original model, propagates changes from the original.
    """

    name: str
    revision: str | None
    digest: str
    layer_sizes: tuple[LayerSize, ...]
    special_tokens: SpecialTokens | None = None
    same_units_as: tuple[str, ...] = ()
    sync: Callable[[Model], None] | None = None


ORIGINS: WeakKeyDictionary[nn.Module, Origin] = WeakKeyDictionary()


def is_hooked(model: Model) -> bool:
    """Return True for a HookedTransformer and False for a TransformerBridge. Raise InputError otherwise."""
    class_names = {cls.__name__ for cls in type(model).__mro__}
    if not class_names & {"HookedTransformer", "TransformerBridge"}:
        raise InputError(
            f"Expected a TransformerLens model, not {type(model).__name__}. "
            "Get one with tlloc.load_model('gpt2') or tlloc.load_model(model, tokenizer=tokenizer), and pass it first."
        )
    return "HookedTransformer" in class_names


def get_origin(model: Model) -> Origin:
    if model not in ORIGINS:
        if is_hooked(model) or _is_processed(model):
            digest = compute_weight_digest(model.parameters(), type(model).__name__)
        else:
            copy_ids = {id(weight) for projection in get_split_projections(model) for weight in projection.parameters()}
            digest = compute_weight_digest(
                weight for weight in model.original_model.parameters() if id(weight) not in copy_ids
            )
        ORIGINS[model] = Origin(str(model.cfg.model_name), None, digest, measure_unequal_layers(model))
    return ORIGINS[model]


def describe_model(model: Model) -> ModelInfo:
    cfg = model.cfg
    origin = get_origin(model)
    return ModelInfo(
        name=origin.name,
        revision=origin.revision,
        digest=origin.digest,
        same_units_as=origin.same_units_as,
        fingerprint=compute_fingerprint(model),
        processed=_is_processed(model),
        dtype=str(get_weight_dtype(model)).removeprefix("torch."),
        n_layers=cfg.n_layers,
        d_model=cfg.d_model,
        d_mlp=_get_mlp_width(model),
        n_heads=cfg.n_heads,
        masked=_is_masked(model),
        parallel=bool(getattr(cfg, "parallel_attn_mlp", False)),
        layer_sizes=origin.layer_sizes,
        gated=_is_gated(model),
    )


def get_weight_dtype(model: Model) -> torch.dtype:
    """Read the dtype from the weights, since `cfg.dtype` is stale after `model.double()`."""
    dtype: torch.dtype = next(p.dtype for p in model.embed.parameters() if p.is_floating_point())
    return dtype


def compute_weight_digest(weights: Iterable[Tensor], layout: str = "hf") -> str:
    """Hash `weights`, in any order. The digest is prefixed with `layout`, and is comparable only within a layout."""
    checksums = sorted({compute_rounded_checksum(weight) for weight in weights if not weight.is_meta})
    return f"{layout}:{_hash_checksums(checksums)}"


def compute_fingerprint(model: Model) -> str:
    """Hash three matrices from each of the first and last blocks. The result is the same in every layout."""
    names = ("attn", "W_Q"), ("attn", "W_O"), ("mlp", "W_out")
    matrices = (_get_matrix(block, *name) for block in (model.blocks[0], model.blocks[-1]) for name in names)
    return _hash_checksums([sum_rounded_bits(matrix) for matrix in matrices if matrix is not None])


def get_split_projections(bridge: Model) -> list[nn.Module]:
    """Return the modules that `bridge` creates by splitting a fused projection, such as GPT-2's c_attn."""
    return [
        child
        for module in bridge.original_model.modules()
        if any(cls.__name__.startswith(("JointQKV", "JointGateUp")) for cls in type(module).__mro__)
        for name, child in module.named_children()
        if name in ("q", "k", "v", "gate", "in")
    ]


def _hash_checksums(checksums: list[int]) -> str:
    return hashlib.sha256(str(checksums).encode()).hexdigest()[:16]


def _get_matrix(block: nn.Module, sublayer: str, name: str) -> Tensor | None:
    try:
        matrix = getattr(getattr(block, sublayer), name)
    except Exception:  # each architecture has its own error for a matrix that it lacks, or cannot split into heads
        return None
    return matrix if isinstance(matrix, Tensor) and not matrix.is_meta else None


def _get_mlp_width(model: Model) -> int:
    """Read the MLP's width from its weights. For some architectures, such as OPT, `cfg.d_mlp` is unreliable."""
    last_projection = getattr(getattr(model.blocks[0], "mlp", None), "out", None)
    return int(getattr(last_projection, "in_features", None) or model.cfg.d_mlp or 0)


def _is_gated(model: Model) -> bool | None:
    """Read from the modules whether the MLP is gated. Many bridges leave `cfg.gated_mlp` at its default."""
    if is_hooked(model):
        return bool(model.cfg.gated_mlp)
    mlp = getattr(model.blocks[0], "mlp", None)
    if not hasattr(mlp, "in") or not hasattr(mlp, "out"):
        return None
    # A gate that is fused with the input projection doubles that projection's width.
    is_fused = getattr(getattr(mlp, "in"), "out_features", None) == 2 * _get_mlp_width(model)
    return is_fused or getattr(mlp, "gate", None) is not None


def measure_unequal_layers(model: Model) -> tuple[LayerSize, ...]:
    """Return each block's sizes, or () if they are all equal. `cfg` has only one set of sizes."""
    if is_hooked(model):
        return ()
    sizes = tuple(_measure_layer(block, model.cfg.d_head) for block in model.blocks)
    return sizes if len(set(sizes)) > 1 else ()


def _measure_layer(block: nn.Module, default_d_head: int) -> LayerSize:
    attn = getattr(block, "attn", None)
    mlp = getattr(block, "mlp", None)
    d_head = getattr(attn, "v_head_dim", None) or getattr(attn, "head_dim", None) or default_d_head
    n_heads = getattr(getattr(attn, "o", None), "in_features", 0) // d_head
    d_mlp = getattr(getattr(mlp, "out", None), "in_features", 0)
    return LayerSize(n_heads, d_head if n_heads else 0, d_mlp, mlp is not None)


def _is_masked(model: Model) -> bool:
    return not is_hooked(model) and type(model.original_model).__name__.endswith("ForMaskedLM")


def _is_processed(model: Model) -> bool:
    if not is_hooked(model):
        return bool(model._weights_processed)
    is_folded = str(model.cfg.normalization_type).endswith("Pre")
    # Centring leaves each row of a matrix that writes to the residual stream with a mean of zero.
    output_weight = model.blocks[0].attn.W_O.detach()[0].float()
    is_centred = output_weight.mean(-1).abs().mean() < 0.02 * output_weight.std() / model.cfg.d_model**0.5
    return is_folded or bool(is_centred)
