"""Estimates an edit's effect from gradients, for all of its units at once."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from tlloc.core.errors import InputError
from tlloc.engine.edited_batches import EditedBatch, map_edited_batches
from tlloc.engine.edits import Edit
from tlloc.engine.execution import execute_batch
from tlloc.engine.readout import SpanReadout
from tlloc.engine.runner import Runner
from tlloc.engine.spans import ScoredSpans
from tlloc.models.numerics import promote_to_float32

BACKWARD_BATCH_SCALE = 0.5  # of the default batch size, since the backward pass needs every layer's activations


def iter_first_order_losses(
    runner: Runner, scored: ScoredSpans, weights: Float[np.ndarray, "span"], edit: Edit, progress: tqdm
) -> Iterator[tuple[int, Float[Tensor, "slot unit"], Int[Tensor, "slot"]]]:
    """Yield, per batch and basis of `edit`, the first-order loss from replacing each unit at each token.

    The objective is the sum of the spans' scores times `weights`. The loss is the unit's value minus its replacement,
    times the objective's gradient, which is evaluated with `edit` applied at its `strength`. A token that sentences
    share gets the sum of their gradients. Each item has the basis' index, the losses, and each token's entry of
    `edit.rows`.
    """
    compute_losses = partial(_compute_batch_losses, runner, scored, weights)
    for losses, rows in map_edited_batches(
        runner, compute_losses, scored, [edit], progress, cached=False, batch_scale=BACKWARD_BATCH_SCALE
    ):
        yield from ((basis_index, losses.pop(basis_index), rows) for basis_index in list(losses))


def compute_gradients(
    scores: Float[Tensor, "computed"], weights: Float[Tensor, "computed"], inputs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Use autograd.grad, since backward() would also compute the weights' gradients and leave them on the model."""
    if not scores.requires_grad:
        raise InputError("The metric has no gradient. Compute it from the log-probabilities with torch's operations.")
    return torch.autograd.grad(scores, list(inputs), weights.to(scores), materialize_grads=True)


def _compute_batch_losses(
    runner: Runner, scored: ScoredSpans, weights: Float[np.ndarray, "span"], edited: EditedBatch
) -> tuple[dict[int, Float[Tensor, "slot unit"]], Int[Tensor, "slot"]]:
    (placement,) = edited.placements
    edit = placement.edit
    tracked = dict[int, Tensor]()
    clean_activations = dict[int, Tensor]()

    def track_activations(basis_index: int, activations: Float[Tensor, "slot feature"]) -> Tensor:
        clean_activations[basis_index] = activations.detach()
        if edit.strength:
            edit.apply_to_basis(basis_index, activations := activations.clone(), placement)
        # Nothing before the first location needs a graph, and a frozen model has none.
        tracked[basis_index] = (
            activations if tracked and activations.requires_grad else activations.detach().requires_grad_()
        )
        return tracked[basis_index]

    readout = SpanReadout(runner.adapter, scored, edited.batch, edited.spans)
    reads = [(basis.location, partial(track_activations, basis_index)) for basis_index, basis in enumerate(edit.bases)]
    # In the last block, the gradient is zero at every other slot.
    scores = execute_batch(
        runner, edited.batch, reads=reads, readout=readout, needed_slots=readout.slots, gradients=True
    )
    gradients = compute_gradients(
        scores, runner.adapter.to_tensor(weights[edited.spans[readout.members]], scores.dtype), list(tracked.values())
    )

    losses = {}
    for basis_index, gradient in zip(tracked, gradients, strict=True):
        basis = edit.bases[basis_index]
        activations = clean_activations.pop(basis_index)
        values = basis.read(activations, placement.slots)
        delta = values.to(promote_to_float32(values.dtype)).sub_(
            edit.get_added_values(basis_index, placement.rows).to(values.device)
        )
        slot_gradient = gradient[placement.slots.to(gradient.device)]
        losses[basis_index] = basis.sum_per_unit(
            delta.mul_(basis.project_gradient(slot_gradient, activations, placement.slots))
        )
    return losses, placement.rows
