"""The direct path from a unit to the logits, measured in a forward pass and verified against it.

At one position, with every scale held fixed, a model is linear:

1. A sublayer's write is `scale * post_norm(projection(units))`. The scale covers a residual multiplier too.
2. A block's output is `scale * (its input + its sublayers' writes)`. The scale is 1 unless the block multiplies it.
3. The unembedding's input is `scale * final_norm(the last block's output)`.
4. A logit difference is `scale * (the difference of the unembedding's outputs)`: a logit multiplier and a soft cap.

No scale is read from a configuration. Each is fitted to the activations on both sides of its step, and the fit's
residual shows whether the step is really of that form. If one is not, NotApplicableError is raised.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from tqdm import tqdm

from tlloc.core.errors import NotApplicableError
from tlloc.engine.attention import KVCacheCallback
from tlloc.engine.bases import Basis, make_grid_bases
from tlloc.engine.edited_batches import EditedBatch
from tlloc.engine.execution import execute_batch
from tlloc.engine.linear import Norm, fit_scale, get_final_norm, get_output_projection, get_post_norm, get_unembedding
from tlloc.engine.packing import Batch
from tlloc.engine.readout import Readout
from tlloc.engine.runner import Runner
from tlloc.engine.trace import Trace
from tlloc.models.model_adapter import HookLocation, MissingSiteError, ModelAdapter
from tlloc.models.model_patcher import ModelPatcher
from tlloc.models.numerics import check_finite, promote_to_float32
from tlloc.units.grid import Grid
from tlloc.units.sites import describe_site

Stream = Float[Tensor, "prompt d_model"]

# The site at which the units of a site write to the residual stream.
_WRITE_SITES = {"head": "attn_out", "attn_out": "attn_out", "neuron": "mlp_out", "mlp_out": "mlp_out"}
# TransformerLens' names for the other sublayers that write there: recurrent, convolutional and per-layer embeddings.
_OTHER_SUBLAYERS = ("linear_attn", "mamba", "mixer", "ssm", "conv", "post_per_layer_input_norm")
_PART_NAMES = {"attn_out": "attention", "mlp_out": "MLPs"} | dict.fromkeys(_OTHER_SUBLAYERS, "other sublayers")

_MIN_HALF_WIDTH = 0.01  # of the interval over which the slope of the logit transform is measured, in logits
_QUANTIZED_TOLERANCE = 0.05  # int8 products round their inputs differently in each batch
_PROBE_TOKENS = (5, 6, 7, 8)


@dataclass(frozen=True)
class Decomposition:
    """Each prompt's logit difference, as the effects of one site's units and the totals of all other parts."""

    effects: Float[np.ndarray, "prompt layer unit"]
    other_parts: dict[str, Float[np.ndarray, "prompt"]]


def decompose_margins(
    runner: Runner,
    trace: Trace,
    answers: Int[np.ndarray, "prompt answer"],
    margins: Float[np.ndarray, "prompt"],
    grid: Grid,
    progress: tqdm,
) -> Decomposition:
    """Split each prompt's logit difference into direct effects, and verify that they sum to the model's `margins`.

    It is the difference between two `answers`, or between a single one and the mean logit. `trace` has a span for
    each answer, and supplies the keys of all tokens but the last.
    """
    adapter = runner.adapter
    (site,) = grid.sites
    bases = make_grid_bases(adapter, grid)

    prompt_count, answer_count = answers.shape

    def decompose_batch(edited: EditedBatch, kv_cache_callback: KVCacheCallback | None) -> tuple[np.ndarray, Any]:
        batch = edited.batch
        prompt_indices = edited.spans // answer_count
        locations = [basis.location for basis in bases.values()]
        positions = trace.scored.start[edited.spans]
        recording = _Recording(runner, batch, locations, answers[prompt_indices], positions, kv_cache_callback)

        def decompose(patcher: ModelPatcher) -> tuple[Tensor, dict[str, Tensor], Tensor, _FitErrors]:
            path = _DirectPath(adapter, recording)
            effects = recording.hidden.new_zeros(len(batch.members), *grid.shape)
            for (_, layer), basis in bases.items():
                activations = recording.activations[basis.location]
                slots = torch.arange(len(activations), device=activations.device)
                gradient = basis.project_gradient(path.compute_gradient(basis.location), activations, slots)
                totals = basis.sum_per_unit(basis.read(activations, slots) * gradient)
                effects[:, grid.layers.index(layer), : totals.shape[1]] = totals
            return effects, path.compute_other_parts(site), recording.logits.abs().amax(dim=1), path.errors

        return prompt_indices, runner.call(decompose)

    # The copies are asynchronous on CUDA. They are complete once `errors` has been read.
    copy_to_host = partial(Tensor.to, device="cpu", non_blocking=adapter.device.type == "cuda")
    outputs: list[tuple[Any, ...]] = []
    errors = _FitErrors()
    batches = trace.map_predictions(runner, decompose_batch, answer_count * np.arange(prompt_count), progress)
    for members, (effects, parts, magnitudes, batch_errors) in batches:
        host_parts = {name: copy_to_host(part) for name, part in parts.items()}
        outputs.append((members, copy_to_host(effects), host_parts, copy_to_host(magnitudes)))
        errors.merge(batch_errors)
    errors.check(adapter)

    result = Decomposition(
        np.empty((prompt_count, *grid.shape), np.float32),
        {name: np.empty(prompt_count, np.float32) for name in outputs[0][2]},
    )
    logit_magnitudes = np.empty(prompt_count)
    while outputs:
        members, effects, parts, magnitudes = outputs.pop()
        result.effects[members] = effects.numpy()
        logit_magnitudes[members] = magnitudes.numpy()
        for name, part in parts.items():
            result.other_parts[name][members] = part.numpy()
    _check_sum(adapter, site, result, margins, logit_magnitudes)
    return result


def compute_direct_logits(runner: Runner, basis: Basis, values: Float[np.ndarray, "value"]) -> Float[np.ndarray, "v"]:
    """Return the logits that units with these `values` write directly, before a soft cap, up to a positive factor."""
    adapter = runner.adapter
    runner = copy.copy(runner)
    runner.persistent_edits = ()  # the result depends on the weights alone
    record = partial(
        _Recording,
        runner,
        locations=[basis.location],
        answers=np.array([_PROBE_TOKENS[:2]]),
        positions=np.array([len(_PROBE_TOKENS) - 1]),
    )
    ((_, recording),) = runner.map_batches(record, [_PROBE_TOKENS], None, equal_lengths=True)

    def compute(patcher: ModelPatcher) -> Tensor:
        path = _DirectPath(adapter, recording)
        activations = torch.zeros_like(recording.activations[basis.location]).repeat(2, 1)
        active_and_zero = adapter.to_tensor(np.stack([values, 0 * values]), activations.dtype)
        basis.write(activations, torch.arange(2, device=activations.device), active_and_zero)
        logits = path.compute_logits(basis.location, activations[:1] - activations[1:])
        path.errors.check(adapter)
        return logits[0]

    return runner.call(compute).float().cpu().numpy()


class _Recording(Readout):
    """Runs a batch, and records the direct path's inputs at each prompt's last token, as that pass's readout.

    Attributes:
        activations: At the embedding, each block's output and writes, and `locations`. On the model's first device.
        hidden: The unembedding's input.
        logits: The answers' logits before the model's logit transform. With one answer, the second is the mean.
        slope: The secant of the model's logit transform between those two logits.
        soft_cap_gap: For one answer under a soft cap, the capped mean logit minus the mean of the capped logits.
    """

    hidden: Stream
    logits: Float[Tensor, "prompt 2"]
    slope: Float[Tensor, "prompt 1"]
    answer_weights: Float[Tensor, "prompt 2 d_model"]
    answer_biases: Float[Tensor, "prompt 2"]
    soft_cap_gap: Float[Tensor, "prompt"] | None = None

    def __init__(
        self,
        runner: Runner,
        batch: Batch,
        locations: Sequence[HookLocation],
        answers: Int[np.ndarray, "prompt answer"],
        positions: Int[np.ndarray, "prompt"],
        kv_cache_callback: KVCacheCallback | None = None,
    ) -> None:
        adapter = runner.adapter
        if adapter.info.masked or get_final_norm(adapter) is None:
            raise _make_not_applicable_error(adapter, "its last block is not followed by a norm and the unembedding")
        slots = batch.get_slots(batch.distinct, positions, positions + 1)
        super().__init__(adapter, adapter.to_tensor(slots))
        self.activations: dict[HookLocation, Tensor] = {}
        self._answers = adapter.to_tensor(answers)
        layers = range(adapter.info.n_layers)
        writes = [
            (site, layer)
            for layer in layers
            for site in ("attn_out", "mlp_out")
            if _has_hook_point(adapter, site, layer)
        ]
        recorded = [("embed", 0), *(("resid", layer) for layer in layers), *writes, *locations]
        reads = [(location, partial(self._record, location)) for location in dict.fromkeys(recorded)]
        needed = adapter.to_tensor(np.unique(slots))
        self.slope = execute_batch(
            runner, batch, reads=reads, readout=self, needed_slots=needed, kv_cache_callback=kv_cache_callback
        )[:, None]

    def install(self, patcher: ModelPatcher) -> None:
        for layer, block in enumerate(self._adapter.model.blocks):
            for name in _OTHER_SUBLAYERS:
                if hook_point := getattr(getattr(block, name, None), "hook_out", None):
                    patcher.add_hook(hook_point, partial(self._record, (name, layer)))
        patcher.override_attribute(self._adapter.model.unembed, "forward", self._unembed_answers)

    def compute_scores(self, logits: Float[Tensor, "1 prompt output"] | None) -> Float[Tensor, "prompt"]:
        """Return the slope of the transform that the model applied to the output of `_unembed_answers`."""
        assert logits is not None
        outputs = logits[0].to(self._interval)
        if outputs.shape[1] > 2:
            self.soft_cap_gap = outputs[:, 2] - outputs[:, 3:].mean(dim=1)
        return outputs[:, :2].diff()[:, 0] / self._interval.diff()[:, 0]

    def _record(self, location: HookLocation, activations: Float[Tensor, "*slot feature"]) -> None:
        self.activations[location] = self._gather(activations)

    def _gather(self, activations: Float[Tensor, "*slot feature"]) -> Float[Tensor, "prompt feature"]:
        gathered = activations.flatten(0, -2)[self.slots.to(activations.device)]
        return gathered.to(self._adapter.device, promote_to_float32(gathered.dtype))

    def _unembed_answers(self, normalized: Float[Tensor, "row column d_model"]) -> Float[Tensor, "1 prompt output"]:
        """Replace the unembedding. The model applies its own multiplier and soft cap to the returned logits."""
        if normalized.shape[-1] != self._adapter.info.d_model:
            raise _make_not_applicable_error(
                self._adapter, "a projection lies between its final norm and its unembedding"
            )
        self.hidden = self._gather(normalized)
        unembedding = get_unembedding(self._adapter)
        self.answer_weights, self.answer_biases = unembedding.select_outputs(self._answers, self.hidden)
        if is_single := self._answers.shape[1] == 1:
            mean_weights, mean_bias = unembedding.average_outputs(self.hidden)
            self.answer_weights = torch.cat([self.answer_weights, mean_weights.expand_as(self.answer_weights)], dim=1)
            self.answer_biases = torch.cat([self.answer_biases, mean_bias.expand_as(self.answer_biases)], dim=1)
        self.logits = (self.answer_weights * self.hidden[:, None]).sum(dim=-1) + self.answer_biases
        midpoint = self.logits.mean(dim=1, keepdim=True)
        half_width = (self.logits.diff().abs() / 2).clamp(min=_MIN_HALF_WIDTH)
        self._interval = torch.cat([midpoint - half_width, midpoint + half_width], dim=1)
        if is_single and self._adapter.get_unembedding()[2]:
            return torch.cat([self._interval, self.logits[:, 1:], unembedding.apply(self.hidden)], dim=1)[None]
        return self._interval[None].clone()


def _has_hook_point(adapter: ModelAdapter, site: str, layer: int) -> bool:
    try:
        adapter.get_hook_point(site, layer)
    except MissingSiteError:
        return False
    return True


class _FitErrors:
    """The sums of squares of each fit's residual and target, keyed by the error message for a failed fit."""

    def __init__(self) -> None:
        self._squares: dict[str, Float[Tensor, "2"]] = {}

    def fit_scale(self, target: Stream, source: Stream, reason: str, bias: Tensor | float = 0) -> Float[Tensor, "p 1"]:
        """Fit `target = scale * source + bias`, and record the residual."""
        scale = fit_scale(unbiased := target - bias, source)
        self._squares[reason] = torch.stack([unbiased - scale * source, target]).square().sum(dim=(1, 2))
        return scale

    def merge(self, other: _FitErrors) -> None:
        for reason, squares in other._squares.items():
            self._squares[reason] = self._squares.get(reason, 0) + squares

    def check(self, adapter: ModelAdapter) -> None:
        squares = torch.stack(list(self._squares.values())).cpu()
        check_finite(adapter, squares)
        tolerance = _get_tolerance(adapter)
        for reason, (residual, target) in zip(self._squares, squares.sqrt().tolist(), strict=True):
            if residual > tolerance * target:
                raise _make_not_applicable_error(
                    adapter, f"{reason} (relative error {residual / max(target, residual):.2g})"
                )


class _DirectPath:
    """The scales of one recorded batch, and the linear maps that they complete."""

    def __init__(self, adapter: ModelAdapter, recording: _Recording) -> None:
        self._adapter = adapter
        self._recording = recording
        self.errors = _FitErrors()
        self._writes: dict[int, dict[str, Stream]] = defaultdict(dict)
        for (name, layer), write in recording.activations.items():
            if name in _PART_NAMES:
                self._writes[layer][name] = write

        stream = recording.activations["embed", 0]
        block_scales = []
        for layer in range(adapter.info.n_layers):
            total = sum(self._writes[layer].values(), stream)
            stream = recording.activations["resid", layer]
            reason = f"the output of block {layer} is not the sum of its input and its sublayers' outputs"
            block_scales.append(self.errors.fit_scale(stream, total, reason))
        self._final_norm = self._measure_norm(get_final_norm(adapter))
        reason = "the input of its unembedding is not a norm of the last block's output"
        final_scale = self.errors.fit_scale(
            recording.hidden, self._final_norm.apply_linear(stream), reason, self._final_norm.bias
        )
        # Entry i scales what enters block i or is written there. The last entry scales the last block's output.
        self._scales = torch.stack([*block_scales, final_scale * recording.slope]).flip(0).cumprod(0).flip(0)
        self._answer_direction = recording.answer_weights[:, 0] - recording.answer_weights[:, 1]
        self._readout = self._final_norm.apply_transposed(self._answer_direction)
        self._site_biases: list[Float[Tensor, "prompt"]] = []

    def compute_gradient(self, location: HookLocation) -> Float[Tensor, "prompt feature"]:
        """Return the logit difference's gradient with respect to the activations at `location`, along this path."""
        site, layer = location
        gradient = self._get_stream_scale(location) * self._readout
        if site not in ("head", "neuron"):
            return gradient
        projection = get_output_projection(self._adapter, site, layer)
        activations = self._recording.activations[location]
        norm, scale = self._fit_write(location, projection.apply(activations))
        if norm:
            self._site_biases.append((gradient * norm.bias).sum(dim=-1))
            gradient = norm.apply_transposed(gradient)
        gradient = scale * gradient
        self._site_biases.append((gradient * projection.get_bias(activations)).sum(dim=-1))
        return projection.backpropagate(gradient, activations.shape[-1])

    def compute_logits(
        self, location: HookLocation, change: Float[Tensor, "prompt feature"]
    ) -> Float[Tensor, "prompt vocab"]:
        """Return the change in the logits for a `change` at `location`, with only the sign of each scale."""
        site, layer = location
        scale = self._get_stream_scale(location)
        if site in ("head", "neuron"):
            projection = get_output_projection(self._adapter, site, layer)
            norm, write_scale = self._fit_write(location, projection.apply(self._recording.activations[location]))
            change = projection.multiply(change)
            change = norm.apply_linear(change) if norm else change
            scale = scale * write_scale
        logits = get_unembedding(self._adapter).multiply(self._final_norm.apply_linear(change))
        return torch.where(scale < 0, -logits, logits)

    def compute_other_parts(self, site: str) -> dict[str, Float[Tensor, "prompt"]]:
        """Return the effects of all but `site`'s units. Call `compute_gradient` for each of their locations first."""
        recording = self._recording
        parts: dict[str, Tensor] = {}
        if site in _WRITE_SITES:
            parts["embedding"] = (self._scales[0] * self._readout * recording.activations["embed", 0]).sum(dim=-1)
            for layer, writes in self._writes.items():
                gradient = self._scales[layer] * self._readout
                for name, write in writes.items():
                    if name != _WRITE_SITES[site] or (site, layer) not in recording.activations:
                        part_name = _PART_NAMES[name]
                        parts[part_name] = parts.get(part_name, 0) + (gradient * write).sum(dim=-1)
        norm_bias = (self._answer_direction * self._final_norm.bias).sum(dim=-1)
        output_bias = norm_bias - recording.answer_biases.diff()[:, 0]
        if recording.soft_cap_gap is not None:
            parts["soft cap"] = recording.soft_cap_gap
        return parts | {"biases": sum(self._site_biases, recording.slope[:, 0] * output_bias)}

    def _get_stream_scale(self, location: HookLocation) -> Float[Tensor, "prompt 1"]:
        site, layer = location
        return self._scales[layer + 1 if site == "resid" else layer]

    def _fit_write(self, location: HookLocation, projected: Stream) -> tuple[Norm | None, Float[Tensor, "prompt 1"]]:
        """Return the post-norm and the scale that take a projection's output to its sublayer's write."""
        site, layer = location
        write = self._writes[layer][_WRITE_SITES[site]]
        reason = f"the {describe_site(site)} of block {layer} do not sum to their sublayer's output"
        if (module := get_post_norm(self._adapter, site, layer)) is None:
            return None, self.errors.fit_scale(write, projected, reason)
        norm = self._measure_norm(module)
        return norm, self.errors.fit_scale(write, norm.apply_linear(projected), reason, norm.bias)

    def _measure_norm(self, module: nn.Module | None) -> Norm:
        assert module is not None
        return Norm.from_module(module, self._recording.hidden[:1].to(self._adapter.dtype))


def _get_tolerance(adapter: ModelAdapter) -> float:
    """Return the relative error that rounding can explain. The floor allows for TensorFloat-32 products."""
    is_quantized = any(type(weight) is not nn.Parameter or weight.itemsize == 1 for weight in adapter.weights)
    return max(2e-3, 4 * torch.finfo(adapter.dtype).eps, _QUANTIZED_TOLERANCE * is_quantized)


def _check_sum(
    adapter: ModelAdapter,
    site: str,
    result: Decomposition,
    margins: Float[np.ndarray, "prompt"],
    logit_magnitudes: Float[np.ndarray, "prompt"],
) -> None:
    by_layer = result.effects.sum(axis=2, dtype=np.float64)
    terms = np.column_stack([by_layer if site in _WRITE_SITES else by_layer[:, -1], *result.other_parts.values()])
    # The margins come from another pass, whose activations and logits were rounded differently.
    rounding = 4 * torch.finfo(adapter.dtype).eps * logit_magnitudes
    tolerances = _get_tolerance(adapter) * (1 + np.abs(terms).sum(axis=1)) + rounding
    errors = np.abs(terms.sum(axis=1) - margins)
    if not np.linalg.norm(errors) <= np.linalg.norm(tolerances):
        worst_index = errors.argmax()
        raise _make_not_applicable_error(
            adapter,
            f"on one prompt they sum to {terms[worst_index].sum():.3f}, and the model's is {margins[worst_index]:.3f}",
        )


def _make_not_applicable_error(adapter: ModelAdapter, reason: str) -> NotApplicableError:
    hint = " A hook of yours that edits activations can cause this." if adapter.user_hooks else ""
    return NotApplicableError(
        f"Direct effects do not add up to the logit difference in {adapter.info}: {reason}.{hint} "
        "Use patch or attribute, which assume nothing of the architecture."
    )
