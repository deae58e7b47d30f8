"""Precision for long sums, and the check for NaN and infinity."""

import torch
from torch import Tensor

from tlloc.core.errors import InputError, format_option
from tlloc.models.model_adapter import ModelAdapter


def promote_to_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def make_accumulator(adapter: ModelAdapter, *shape: int) -> Tensor:
    """Return zeros of `shape` for a long sum, in the widest float dtype that the model's device supports."""
    dtype = torch.float32 if adapter.device.type == "mps" else torch.float64
    return torch.zeros(shape, dtype=dtype, device=adapter.device)


def check_finite(
    adapter: ModelAdapter, values: Tensor, description: str = "activations", *, metric: bool = False
) -> None:
    if not torch.stack(values.aminmax()).isfinite().all():
        remedy = (
            f"float16 overflows easily: load the model with {format_option('dtype', 'float32')} or 'bfloat16'."
            if adapter.dtype == torch.float16
            else "Check its weights and any hooks on it, or load it again."
        )
        if metric:
            raise InputError(
                f"The metric is not finite (NaN or infinity) for some texts. Check it for a logarithm or a division "
                f"of zero. If it has none, {adapter.info} gave non-finite activations. {remedy}"
            )
        raise InputError(f"{adapter.info} gave non-finite {description} (NaN or infinity). {remedy}")
