"""Distributed alignment search (Geiger et al. 2024), for all layers and regions at once.

Each step patches every subspace from a batch of good prompts into their bad partners, and updates it to raise the right
answer's logit. The fits share the clean pass and their batches, and each resumes at its own layer and token.
"""

import math

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import expit
from tqdm import tqdm

from tlloc.engine import UNTOUCHED, Edit, SubspaceBasis
from tlloc.interventions.cached_task import CachedTask
from tlloc.scoring.alignment import Alignment, check_patchable
from tlloc.scoring.metrics import Metric
from tlloc.scoring.model_context import ModelContext
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.positions import LAST_TOKEN_SUFFIX

Vectors = Float[np.ndarray, "layer region rank width"]

_PAIRS_PER_STEP = 4
_TEMPERATURE = 4  # at 1, the loss gradient vanishes once the logit difference is positive
_LEARNING_RATE = 0.25  # relative to 1 / sqrt(width), the RMS coordinate of a unit vector


def fit_das(
    context: ModelContext, pairs: Pairs, site: str, regions: tuple[str, ...], start: Vectors, steps: int, seed: int
) -> Vectors:
    """Optimize each cell of `start`. Empty cells, which are NaN, stay empty."""
    is_fitted = ~np.isnan(start[:, :, 0, 0])
    cells = np.argwhere(is_fitted).tolist()
    rng = np.random.default_rng(seed)
    widths = [context.adapter.get_feature_count(site, layer) for layer, _ in cells]
    task = CachedTask(context, pairs[rng.permutation(len(pairs))[: steps * _PAIRS_PER_STEP]], Metric())
    alignment = Alignment(task, 1)
    rows, tables = alignment.get_source_activations(context.make_grid(site).site_layers)
    masks = [task.get_step_mask(region + LAST_TOKEN_SUFFIX) for region in regions]
    check_patchable(is_affected := alignment.get_affected_pairs(np.any(masks, axis=0)))
    region_rows = [np.where(mask, rows, UNTOUCHED) for mask in masks]
    affected_indices = np.flatnonzero(is_affected)

    vectors = torch.tensor(start[is_fitted], device="cpu").requires_grad_()
    optimizer = torch.optim.Adam([vectors])
    for step in tqdm(range(steps), "Aligning", delay=2, leave=False):
        batch = affected_indices.take(range(step * _PAIRS_PER_STEP, (step + 1) * _PAIRS_PER_STEP), mode="wrap")
        with torch.enable_grad():
            padded_bases = _orthonormalize_vectors(vectors).to(context.adapter.device).unbind()
            cell_bases = [basis[:, :width] for basis, width in zip(padded_bases, widths, strict=True)]
            edits = [
                Edit([SubspaceBasis((site, layer), basis, basis.T)], tables=tables, rows=region_rows[column])
                for basis, (layer, column) in zip(cell_bases, cells, strict=True)
            ]
            (vectors.grad,) = task.compute_gradients(edits, batch, _compute_loss_gradients, [vectors])
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps) / math.sqrt(start.shape[-1])
        optimizer.step()
    fitted_vectors = start.copy()
    fitted_vectors[is_fitted] = _orthonormalize_vectors(vectors.detach()).numpy()
    return fitted_vectors


def _compute_loss_gradients(margins: np.ndarray) -> np.ndarray:
    """Return the gradient of the two-answer cross-entropy with respect to `margins`, up to a constant factor."""
    return np.asarray(-expit(-margins / _TEMPERATURE))


def _orthonormalize_vectors(vectors: Float[torch.Tensor, "... rank width"]) -> Float[torch.Tensor, "... rank width"]:
    basis: torch.Tensor = torch.linalg.qr(vectors.mT).Q.mT
    return basis
