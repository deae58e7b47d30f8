"""Checksums of a tensor's bits. Integer sums are exact, and therefore equal on every device."""

from collections.abc import Iterator

import torch
from torch import Tensor

_LANES = 4093  # a prime, so that a matrix's rows and columns both spread over many lanes
_ROWS_PER_BLOCK = 16  # so that each thread reads a contiguous range, which is faster


def compute_checksum(*weights: Tensor) -> Tensor:
    """Sum the storages' bits in lanes. Each lane has its own multiplier, so the sum depends on value order."""
    device = weights[0].device
    lane_sums = torch.cat([sums.to(device) for weight in weights for sums in _sum_lanes(weight)])
    lane_sums ^= lane_sums >> 29  # otherwise two flipped sign bits would cancel
    return (lane_sums * torch.arange(1, 2 * len(lane_sums), 2, device=device)).sum()


def _sum_lanes(weight: Tensor) -> Iterator[Tensor]:
    data = torch.empty(0, dtype=torch.uint8, device=weight.device).set_(weight.untyped_storage())
    n_words, n_extra_bytes = divmod(len(data), 8)
    rows, extra_words = _split_groups(data[: 8 * n_words].view(torch.int64), _LANES)
    if len(rows) and weight.is_cpu:
        blocks, extra_rows = _split_groups(rows, _ROWS_PER_BLOCK)
        yield blocks.sum(1).sum(0) + extra_rows.sum(0)
    else:
        yield rows.sum(0)
    yield extra_words
    if n_extra_bytes:
        yield data[-n_extra_bytes:].long()


def compute_rounded_checksum(weight: Tensor) -> int:
    """Sum the values after rounding to bfloat16, so that a model has one checksum in both dtypes."""
    dtype = torch.bfloat16 if weight.is_floating_point() else weight.dtype
    return int(compute_checksum(weight.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)))


def sum_rounded_bits(weight: Tensor) -> int:
    """Sum the bits of `weight` in bfloat16. The sum is independent of the matrix's memory layout."""
    chunks = weight.detach().permute(sorted(range(weight.ndim), key=weight.stride, reverse=True)).chunk(8)
    return int(sum(chunk.to(torch.bfloat16).view(torch.int16).sum(-1, dtype=torch.int32).sum() for chunk in chunks))


def _split_groups(items: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Split `items` along dimension 0 into complete groups of `size`, and the remainder."""
    n_groups = items.shape[0] // size
    return items[: n_groups * size].view(n_groups, size, *items.shape[1:]), items[n_groups * size :]
