"""Faster implementations of some modules' forward methods."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

Forward = Callable[..., Tensor]

_TANH_GELUS = {"NewGELUActivation", "GELUTanh"}
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def iter_fused_replacements(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str, Forward]]:
    """Yield (module, attribute, replacement) for each function that a library implements as many operations."""
    for module in modules:
        class_name = type(module).__name__
        if class_name in _TANH_GELUS:
            yield module, "forward", apply_tanh_gelu
        elif class_name == "MLP" and getattr(vars(module).get("act_fn"), "__name__", None) == "gelu_new":
            yield module, "act_fn", apply_tanh_gelu  # a HookedTransformer's
        elif class_name == "NormalizationBridge" and type(module.original_component) is nn.LayerNorm:
            yield module, "forward", partial(_call_between_hook_points, module, module.original_component)
        elif class_name == "FalconLinear":  # to which the bridge gives a forward that copies the weight
            yield module, "forward", partial(nn.Linear.forward, module)  # type: ignore[arg-type]
        elif class_name == "RMSNormalizationBridge" and _is_llama_norm(module.original_component):
            yield (
                module,
                "forward",
                partial(_call_between_hook_points, module, partial(apply_rms_norm, module.original_component)),
            )


def _call_between_hook_points(bridge: Any, kernel: Forward, x: Tensor) -> Tensor:
    """Keep the hook points of `bridge`. In a post-norm family, a norm's output is a sublayer's output."""
    return bridge.hook_out(kernel(bridge.hook_in(x)))


def _is_llama_norm(norm: object) -> bool:
    """Recognize Llama's RMS norm. Gemma's adds one to its weight, and has another name for the epsilon."""
    return type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon")


def apply_rms_norm(norm: Any, x: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
    if torch.is_grad_enabled() or not (x.is_cpu and x.dtype == torch.float32):
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)
    # On the CPU, torch's rms_norm makes three temporary arrays of this size.
    mean_squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
    return (x * mean_squares.add_(norm.variance_epsilon).rsqrt_()).mul_(norm.weight)


def apply_tanh_gelu(x: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    if torch.is_grad_enabled() or not (x.is_cpu and x.dtype == torch.float32):
        return F.gelu(x, approximate="tanh")
    # (1 + tanh(u)) / 2 is sigmoid(2u), and the CPU's sigmoid is several times faster than its tanh.
    return torch.addcmul(x.new_tensor(_GELU_LINEAR), x, x, value=_GELU_CUBIC).mul_(x).sigmoid_().mul_(x)


def restrict_to_slots(slots: Int[Tensor, "slot"], forward: Forward) -> Forward:
    """Wrap the position-wise function `forward` to compute only `slots`, and return zeros elsewhere."""

    def forward_at_slots(x: Float[Tensor, "... in"], *routing: Tensor, **kwargs: Tensor) -> Float[Tensor, "... out"]:
        indices = slots.to(x.device)
        flat = x.flatten(0, -2)
        computed = forward(flat[indices], *(r[indices] for r in routing), **{k: r[indices] for k, r in kwargs.items()})
        scattered = computed.new_zeros(len(flat), computed.shape[-1]).index_copy_(0, indices, computed)
        return scattered.unflatten(0, x.shape[:-1])

    return forward_at_slots


def make_zero_forward(width: int) -> Forward:
    """Return a forward that outputs `width` zeros, to replace a projection whose output is unused."""
    return lambda x: x.new_zeros(*x.shape[:-1], width)
