"""Computes the moments of activations on the model's device, so that a GPU need not wait for the host."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tlloc.localization.activations import Activations
from tlloc.localization.contrast import Contrast
from tlloc.stats.moments import ContrastMoments, Moments, make_row_chunks
from tlloc.stats.rectifier import Rectifier
from tlloc.stats.sample import Sample
from tlloc.stimuli.folds import Fold

Side = Float[Tensor, "sentence layer unit"]

_GPU_CHUNK_MULTIPLIER = 32  # relative to the CPU's chunk size
_HOST_DEVICES = ("cpu",)  # where there is nothing to copy, and numpy's blocks stay in the cache


def compute_device_moments(good: Side, bad: Side, fold: Fold, rectifier: Rectifier, paired: bool) -> ContrastMoments:
    """Compute the moments of a fold's rows in float64, on the device."""

    def select_rows(side: Side, rows: Int[np.ndarray, "row"]) -> Side:
        selected = side[torch.as_tensor(rows).to(side.device, non_blocking=side.is_cuda)]
        selected = selected.cpu() if selected.is_mps else selected  # MPS has no float64
        rectifier.apply_to_tensor(selected)
        return selected

    total = ContrastMoments()
    size = good.shape[1:].numel() // (_GPU_CHUNK_MULTIPLIER if good.is_cuda else 1)
    for rows in make_row_chunks(max(len(fold.good), len(fold.bad)), max(size, 1)):
        good_values, bad_values = select_rows(good, fold.good[rows]), select_rows(bad, fold.bad[rows])
        samples = (good_values, bad_values, good_values - bad_values) if paired else (good_values, bad_values)
        total += ContrastMoments(
            *(Moments.from_sample(sample.double()) if len(sample) else Moments() for sample in samples)
        )
    return total


@dataclass(frozen=True)
class _DeviceSample(Sample):
    good: Any
    bad: Any

    @cached_property
    def moments(self) -> ContrastMoments:
        moments = compute_device_moments(
            self.good, self.bad, Fold(self.good_rows, self.bad_rows), self.rectifier, self.paired
        )
        return moments.map(lambda values: values.cpu().numpy())


@dataclass(frozen=True, eq=False, repr=False)
class DeviceActivations(Activations):
    """Activations as tensors. They support `at`, `take`, contrasts and folds; anything else needs `on_host`."""

    good: Any
    bad: Any

    @cached_property
    def means(self) -> Float[np.ndarray, "side layer unit"]:
        return torch.stack([self.good.mean(0), self.bad.mean(0)]).cpu().numpy()

    def sample(self, contrast: Contrast, fold: Fold | None = None, *, control: bool = False) -> Sample:
        if self.good.device.type in _HOST_DEVICES or not contrast.kind.compute_from_moments:
            return self.on_host.sample(contrast, fold, control=control)
        return _DeviceSample(**vars(super().sample(contrast, fold, control=control)))

    @staticmethod
    def _concatenate(samples: list[Any]) -> Any:
        return torch.cat(samples, dim=-1)

    @cached_property
    def on_host(self) -> Activations:
        good, bad = self.good.cpu().numpy(), self.bad.cpu().numpy()
        return Activations(self.provenance, self.sites, self.pooling, good, bad, self.head_vectors)
