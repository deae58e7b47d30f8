"""The linear parts of a model: its norms with their scale held fixed, and its projections."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from tlloc.models.model_adapter import ModelAdapter

_PROBE_MAGNITUDE = 1e3  # large enough that a norm's epsilon is negligible
_WEIGHT_CHUNK_ROWS = 512


def get_input_device(module: nn.Module, default: torch.device) -> torch.device:
    """Return the device of `module`'s parameters, or `default` if it has none or they are offloaded."""
    return next((weight.device for weight in module.parameters() if not weight.is_meta), default)


def fit_scale(target: Float[Tensor, "... d"], source: Float[Tensor, "... d"]) -> Float[Tensor, "... 1"]:
    """Return the least-squares `scale` in `target = scale * source`, for each vector."""
    return (target * source).sum(-1, keepdim=True) / source.square().sum(-1, keepdim=True).clamp(min=1e-30)


@dataclass(frozen=True)
class Norm:
    """A layer norm or an RMS norm as `gain * centre(x) / scale(x) + bias`, measured by calling it.

    Attributes:
        centring: 1 if it subtracts the mean, else 0. It is a tensor, since a bool would synchronize the device.
    """

    module: nn.Module
    gain: Float[Tensor, "d_model"]
    bias: Float[Tensor, "d_model"]
    centring: Float[Tensor, ""]

    @classmethod
    def from_module(cls, module: nn.Module, like: Float[Tensor, "... d_model"]) -> Norm:
        """Measure `module`, on any device. The results have the device and the dtype of `like`."""
        device = get_input_device(module, like.device)
        signs = 1 - 2 * (torch.arange(like.shape[-1], device=device) % 2).to(like.dtype)
        with torch.no_grad():
            outputs = module(_PROBE_MAGNITUDE * torch.stack([0 * signs, signs**2, signs])[None])[0]
        bias, constant, alternating = outputs.to(like.device)
        gain = (alternating - bias) * signs.to(like.device)
        return cls(module, gain, bias, ((constant - bias).norm() < gain.norm() / 2).to(gain.dtype))

    def centre(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        return x - self.centring * x.mean(-1, keepdim=True)

    def apply_linear(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        return self.gain * self.centre(x)

    def apply_transposed(self, y: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        return self.centre(self.gain * y)

    def compute_scale_factor(self, x: Float[Tensor, "slot d_model"]) -> Float[Tensor, "slot 1"]:
        """Return the factor by which the module multiplies `apply_linear(x)`."""
        return fit_scale((self.module(x[None])[0] - self.bias).float(), self.apply_linear(x).float()).to(x)


class Projection:
    """An affine map, used through its module's `forward`. So it may be quantized, offloaded or have an adapter.

    Each method returns a tensor with the device and the dtype of its argument.
    """

    def __init__(self, module: Any, adapter: ModelAdapter) -> None:
        self._module = module
        self._dtype = adapter.dtype
        self._device = get_input_device(module, adapter.device)

    def apply(self, x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        output: Tensor = self._module(x.to(self._device, self._dtype))
        return output.to(x)

    def multiply(self, x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        """Apply the map without its bias."""
        return self.apply(x) - self.get_bias(x)

    def get_bias(self, like: Float[Tensor, "row in"]) -> Float[Tensor, "out"]:
        return self.apply(torch.zeros_like(like[:1]))[0]

    def backpropagate(self, gradient: Float[Tensor, "row out"], in_features: int) -> Float[Tensor, "row in"]:
        """Multiply `gradient` by the transposed weight."""
        return torch.cat([gradient @ rows.T for rows in self._measure_weight(gradient, in_features)], dim=1)

    def select_outputs(
        self, indices: Int[Tensor, "row column"], like: Float[Tensor, "row in"]
    ) -> tuple[Float[Tensor, "row column in"], Float[Tensor, "row column"]]:
        """Return the weights and the bias of each output in `indices`, with the device and the dtype of `like`."""
        indices = indices.to(like.device)
        weights = torch.cat([rows.T[indices] for rows in self._measure_weight(like, like.shape[-1])], dim=-1)
        return weights, self.get_bias(like)[indices]

    def average_outputs(self, like: Float[Tensor, "row in"]) -> tuple[Float[Tensor, "in"], Float[Tensor, ""]]:
        """Return the weights and the bias of the mean output, with the device and the dtype of `like`."""
        weights = torch.cat([rows.mean(dim=1, dtype=like.dtype) for rows in self._measure_weight(like, like.shape[-1])])
        return weights.to(like), self.get_bias(like).mean()

    def _measure_weight(self, like: Tensor, in_features: int) -> Iterator[Float[Tensor, "chunk out"]]:
        """Yield the weight in chunks of rows, as the outputs for unit vectors. Some quantizations have no backward."""
        for indices in torch.arange(in_features, device=like.device).split(_WEIGHT_CHUNK_ROWS):
            yield self.multiply(like.new_zeros(len(indices), in_features).scatter_(1, indices[:, None], 1))


class DenseProjection(Projection):
    """An affine map whose weight is an ordinary matrix, which is used directly."""

    def __init__(self, matrix: Float[Tensor, "in out"], bias: Float[Tensor, "out"] | None) -> None:
        self._matrix = matrix.detach()
        self._bias = None if bias is None else bias.detach()

    def apply(self, x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        return self.multiply(x) + self.get_bias(x)

    def get_bias(self, like: Float[Tensor, "row in"]) -> Float[Tensor, "out"]:
        return like.new_zeros(self._matrix.shape[1]) if self._bias is None else self._bias.to(like)

    def multiply(self, x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        return F.linear(x.to(self._matrix), self._matrix.T).to(x)

    def backpropagate(self, gradient: Float[Tensor, "row out"], in_features: int) -> Float[Tensor, "row in"]:
        return (gradient.to(self._matrix) @ self._matrix.T).to(gradient)

    def select_outputs(
        self, indices: Int[Tensor, "row column"], like: Float[Tensor, "row in"]
    ) -> tuple[Float[Tensor, "row column in"], Float[Tensor, "row column"]]:
        weights = self._matrix.T[indices.to(self._matrix.device)].to(like)
        return weights, self.get_bias(like)[indices.to(like.device)]

    def _measure_weight(self, like: Tensor, in_features: int) -> Iterator[Float[Tensor, "chunk out"]]:
        yield self._matrix


def get_output_projection(adapter: ModelAdapter, site: str, layer: int) -> Projection:
    """Return the projection that ends a block's attention (for "head") or its MLP (for "neuron")."""
    block = adapter.model.blocks[layer]
    if adapter.is_hooked_transformer:
        bias = block.attn.b_O if site == "head" else block.mlp.b_out
        return DenseProjection(get_output_matrix(adapter, site, layer), bias)
    return _make_projection((block.attn.o if site == "head" else block.mlp.out).original_component, adapter)


def get_unembedding(adapter: ModelAdapter) -> Projection:
    unembed = adapter.model.unembed
    if adapter.is_hooked_transformer:
        return DenseProjection(unembed.W_U, unembed.b_U)
    return _make_projection(unembed.original_component, adapter)


def _make_projection(module: Any, adapter: ModelAdapter) -> Projection:
    # A quantized weight is a subclass of Parameter, or has an integer or 8-bit dtype.
    weight = module.weight if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D" else None
    if type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1 and not weight.is_meta:
        return DenseProjection(get_weight_matrix(module), module.bias)
    return Projection(module, adapter)


def get_output_matrix(adapter: ModelAdapter, site: str, layer: int) -> Float[Tensor, "feature d_model"]:
    """Return the weight of the projection that ends a block's attention (for "head") or its MLP (for "neuron")."""
    block = adapter.model.blocks[layer]
    if adapter.is_hooked_transformer:
        matrix: Tensor = block.attn.W_O.flatten(0, 1) if site == "head" else block.mlp.W_out
        return matrix.detach()
    return get_weight_matrix((block.attn.o if site == "head" else block.mlp.out).original_component)


def get_weight_matrix(projection: Any) -> Float[Tensor, "in out"]:
    weight: Tensor = projection.weight.detach()
    return weight.T if isinstance(projection, nn.Linear) else weight  # GPT-2's Conv1D stores the transpose


def get_post_norm(adapter: ModelAdapter, site: str, layer: int) -> nn.Module | None:
    """Return the norm between a head or a neuron and the residual stream, as in Gemma 2 and OLMo 2."""
    name = {"head": "ln1_post", "neuron": "ln2_post"}.get(site)
    return _unwrap_norm(getattr(adapter.model.blocks[layer], name, None)) if name else None


def get_final_norm(adapter: ModelAdapter) -> nn.Module | None:
    return _unwrap_norm(getattr(adapter.model, "ln_final", None))


def _unwrap_norm(norm: nn.Module | None) -> nn.Module | None:
    """Return the module inside a bridge, since calling the bridge would call its hooks."""
    return getattr(norm, "original_component", norm)
