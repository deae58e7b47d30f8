"""Checks, before a computation starts, that its result fits in memory."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from tlloc.core.errors import InputError

_OWN_CGROUP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    return min([psutil.virtual_memory().available, *_iter_cgroup_free_bytes()])


def check_fits_in_memory(n_bytes: int, device: torch.device, description: str, remedy: str) -> None:
    if n_bytes > (free_bytes := get_free_bytes(device)):
        raise InputError(
            f"{description} would take {n_bytes / 1e9:,.1f} GB of memory, and {free_bytes / 1e9:,.1f} GB is free. "
            f"{remedy}"
        )


def _iter_cgroup_free_bytes() -> Iterator[int]:
    """Yield the bytes remaining under each cgroup limit (container or Slurm job), which psutil does not report."""
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else []
    process_group = Path(next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), ""))
    for group in (process_group, *process_group.parents):
        limit_file = _CGROUPS / group / "memory.max"
        if limit_file.exists() and (limit := limit_file.read_text().strip()).isdecimal():
            yield max(int(limit) - psutil.Process().memory_info().rss, 0)
