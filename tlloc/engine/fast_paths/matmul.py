"""Routes float32 matrix products on the CPU to a faster kernel than PyTorch's default, MKL, where there is one.

On some processors (AMD's with AVX-512) MKL runs at a quarter of oneDNN's rate; on others it is the
faster one. No public call reaches oneDNN's product with prepacked weights.
"""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_MIN_SPEEDUP = 1.5  # so that timing noise does not choose differently from run to run
_MIN_ROWS_TO_PACK = 96
_MIN_ELEMENTS_TO_PACK = 2**12
_SMALL_MODEL_BYTES = 2**30  # larger models get no packed copy that outlives one product


def pack_weight(weight: Float[Tensor, "out in"]) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 1024)
    return packed


def apply_onednn_linear(
    x: Float[Tensor, "... in"], packed: Tensor, bias: Float[Tensor, "out"] | None = None
) -> Float[Tensor, "... out"]:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return product


def apply_linear_uncached(x: Float[Tensor, "row in"], other: Float[Tensor, "out in"]) -> Float[Tensor, "row out"]:
    """Compute `F.linear(x, other)` for matrices that are used once and need no gradient."""
    use_onednn = x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.enabled and is_onednn_faster()
    return apply_onednn_linear(x, other) if use_onednn else F.linear(x, other)


@cache
def is_onednn_faster() -> bool:
    """Time both products once per process, which takes about 30 ms."""
    # Elsewhere the two are close, so timing noise would pick one at random and change the results' last digits.
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    x, weight = (torch.ones(rows, 768, dtype=torch.float32, device="cpu") for rows in (256, 768))
    try:
        packed = pack_weight(weight)
        apply_onednn_linear(x, packed)
    except AttributeError, RuntimeError:  # a build without oneDNN, or without these calls
        return False
    timings = [(_time_call(F.linear, x, weight), _time_call(apply_onednn_linear, x, packed)) for _ in range(6)]
    default_seconds, onednn_seconds = map(min, zip(*timings, strict=True))
    return default_seconds > _MIN_SPEEDUP * onednn_seconds


def _time_call(function: Callable[..., Tensor], *arguments: Tensor) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


class _OneDNNLinear(torch.autograd.Function):
    """oneDNN's product with a frozen weight. Its input's gradient is a product too, with the weight transposed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, bias: Tensor | None, transposed: Callable[[], Tensor]) -> Tensor:
        ctx.transposed = transposed
        return apply_onednn_linear(x, packed, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return apply_onednn_linear(gradient.contiguous(), ctx.transposed()), None, None, None


class OneDNNMatmulMode(TorchFunctionMode):
    """While entered, routes the products with weights to oneDNN.

    Attributes:
        reroutes: Whether any product would be routed. If not, entering this mode only slows down other operations.
        keeps_weights: Whether packed weights live as long as this object, which is then valid only while the
            parameters are unchanged.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        has_large_weight = any(weight.numel() >= _MIN_ELEMENTS_TO_PACK for weight in weights)
        self.reroutes = has_large_weight and torch.backends.mkldnn.enabled and is_onednn_faster()
        self._storages = {w.untyped_storage().data_ptr(): w.untyped_storage().nbytes() for w in weights}
        self.keeps_weights = self.reroutes and sum(self._storages.values()) <= _SMALL_MODEL_BYTES
        self._packed: dict[tuple[object, ...], Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        product = None
        if func is F.linear and not kwargs:
            product = self._route_linear(*args)
        elif func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:
            product = self._route_linear(args[1], args[2].T, args[0])
        elif func is torch._grouped_mm and not torch.is_grad_enabled():
            product = self._route_grouped_mm(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {})) if product is None else product

    def _route_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        is_supported = x.is_cpu and x.dtype == weight.dtype == torch.float32 and weight.ndim == 2
        if not is_supported or torch.is_autocast_enabled("cpu"):
            return None
        n_rows = x.shape[:-1].numel()
        has_graph = torch.is_grad_enabled()
        is_trainable = has_graph and any(tensor is not None and tensor.requires_grad for tensor in (weight, bias))
        if is_trainable or not self._should_pack(weight, n_rows):
            return None
        packed = self._get_packed_weight(weight)
        bias = None if bias is None else bias.contiguous()
        if has_graph and x.requires_grad:
            product: Tensor = _OneDNNLinear.apply(x, packed, bias, partial(self._get_packed_weight, weight.T))
            return product
        return apply_onednn_linear(x, packed, bias)

    def _route_grouped_mm(
        self, x: Tensor, weights: Tensor, offs: Tensor | None = None, **options: object
    ) -> Tensor | None:
        """Compute a grouped product. The rows of `x` are sorted by expert, and `offs` has each expert's end row."""
        if offs is None or (x.ndim, weights.ndim) != (2, 3) or any(v is not None for v in options.values()):
            return None
        *groups, unused = x.tensor_split(offs.tolist())
        products = []
        for rows, weight in zip(groups, weights.mT, strict=True):
            product = self._route_linear(rows, weight) if len(rows) else None
            products.append(F.linear(rows, weight) if product is None else product)
        return torch.cat([*products, x.new_zeros(len(unused), weights.shape[-1])])

    def _is_parameter(self, weight: Tensor) -> bool:
        return weight.untyped_storage().data_ptr() in self._storages

    def _should_pack(self, weight: Tensor, n_rows: int) -> bool:
        is_cached = self.keeps_weights and self._is_parameter(weight)
        return weight.numel() >= _MIN_ELEMENTS_TO_PACK and (is_cached or n_rows >= _MIN_ROWS_TO_PACK)

    def _get_packed_weight(self, weight: Tensor) -> Tensor:
        key = weight.data_ptr(), weight.shape, weight.stride()
        if (packed := self._packed.get(key)) is None:
            packed = pack_weight(weight)
            # A temporary's address may be reused for other values, so only parameters are kept.
            if self.keeps_weights and self._is_parameter(weight):
                self._packed[key] = packed
        return packed
