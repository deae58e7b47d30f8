"""A model as a graph: what each node reads from the residual stream, and what it writes there."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from tlloc.core.errors import NotApplicableError
from tlloc.core.sequences import Tokens
from tlloc.engine.execution import execute_batch
from tlloc.engine.fast_paths.kernels import Forward
from tlloc.engine.linear import Norm, get_output_matrix, get_post_norm, get_weight_matrix
from tlloc.engine.packing import Batch
from tlloc.engine.runner import Runner, StopForward
from tlloc.models.model_adapter import HookLocation, MissingSiteError, ModelAdapter
from tlloc.models.model_patcher import ModelPatcher
from tlloc.units.edge import INPUTS

Stream = Float[Tensor, "slot d_model"]
ByHead = Float[Tensor, "slot head d_head"]
Stage = tuple[str, int]  # the kind and the layer of the targets behind one norm; the logits' layer is 0
# A callback that receives a stage's input and the norm that follows, and returns the input to use.
OnInput = Callable[[Stage, Stream, Forward], Stream]
# The same for a layer's queries, keys or values, of which each query head has its own.
OnProjection = Callable[[int, str, ByHead], ByHead]


def get_source_locations(adapter: ModelAdapter) -> list[HookLocation]:
    return [("embed", 0), *((site, layer) for layer in range(adapter.info.n_layers) for site in ("head", "mlp_out"))]


def get_input_norm(adapter: ModelAdapter, stage: Stage) -> Any:
    kind, layer = stage
    block = adapter.model.blocks[layer]
    return adapter.model.ln_final if kind == "logits" else block.ln1 if kind == "head" else block.ln2


def intercept_node_inputs(
    adapter: ModelAdapter, on_input: OnInput, on_projection: OnProjection, patcher: ModelPatcher
) -> None:
    """Intercept every target's input for one pass."""
    n_heads = adapter.info.n_heads
    d_head = adapter.get_unit_width("head")

    def normalize(stage: Stage, forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return forward(on_input(stage, x.flatten(0, 1), forward).view(x.shape), *args, **kwargs)

    def project(layer: int, name: str, forward: Forward, projection: Tensor) -> Tensor:
        by_head = projection.reshape(projection.shape[:2].numel(), -1, d_head)
        if by_head.shape[1] < n_heads:
            by_head = by_head.repeat_interleave(n_heads // by_head.shape[1], dim=1)
        return forward(on_projection(layer, name, by_head).reshape(*projection.shape[:2], -1, *projection.shape[3:]))

    layers = range(adapter.info.n_layers)
    for stage in (*((kind, layer) for layer in layers for kind in ("head", "mlp")), ("logits", 0)):
        norm = get_input_norm(adapter, stage)
        patcher.override_attribute(norm, "forward", partial(normalize, stage, norm.forward))
    for layer, block in enumerate(adapter.model.blocks):
        for name in INPUTS:
            hook_point = (
                getattr(block.attn, f"hook_{name}")
                if adapter.is_hooked_transformer
                else getattr(block.attn, name).hook_out
            )
            patcher.override_attribute(hook_point, "forward", partial(project, layer, name, hook_point.forward))
        _ungroup_attention(adapter, block.attn, patcher)


def _ungroup_attention(adapter: ModelAdapter, attn: Any, patcher: ModelPatcher) -> None:
    """Patch grouped-query attention to expect a key and a value for each query head."""
    if adapter.is_hooked_transformer:
        patcher.override_attribute(attn.cfg, "ungroup_grouped_query_attention", True)
    else:
        patcher.override_attribute(attn.original_component, "num_key_value_groups", 1)
        patcher.override_attribute(attn.config, "n_key_value_heads", adapter.info.n_heads)


def get_input_matrices(adapter: ModelAdapter, layer: int, name: str) -> Float[Tensor, "group d_model d_head"]:
    """Return each head's query, key or value matrix. Consecutive heads share those of their group."""
    attn = adapter.model.blocks[layer].attn
    if adapter.is_hooked_transformer:
        matrices: Tensor = getattr(attn, f"W_{name.upper()}")
        return matrices.detach()
    matrix = get_weight_matrix(getattr(attn, name).original_component)
    return rearrange(matrix, "d_model (group d_head) -> group d_model d_head", d_head=adapter.get_unit_width("head"))


def get_head_output_matrices(adapter: ModelAdapter, layer: int) -> Float[Tensor, "head d_head d_model"]:
    """Return the matrices that map `scale_head_outputs` vectors to the residual stream."""
    matrix = get_output_matrix(adapter, "head", layer)
    if module := get_post_norm(adapter, "head", layer):
        matrix = Norm.from_module(module, matrix).apply_linear(matrix)
    return matrix.unflatten(0, (adapter.info.n_heads, -1))


def scale_head_outputs(adapter: ModelAdapter, layer: int, vectors: Float[Tensor, "slot feature"]) -> ByHead:
    """Multiply `vectors` by the factor of any norm after attention, so that the heads' outputs sum exactly."""
    if module := get_post_norm(adapter, "head", layer):
        matrix = get_output_matrix(adapter, "head", layer)
        vectors = vectors * Norm.from_module(module, matrix).compute_scale_factor(vectors @ matrix)
    return vectors.unflatten(1, (adapter.info.n_heads, -1))


def check_has_edges(runner: Runner, prompt: Tokens) -> None:
    """Run a few tokens, and raise an error unless the model's nodes are related as edges assume.

    A hook or a persistent edit may act at any position, so with one of those the check runs the whole `prompt`.
    """
    adapter = runner.adapter
    tokens = prompt if adapter.user_hooks or runner.persistent_edits else (5, 6, 7, 8)

    def run_check() -> bool:
        try:
            ((_, is_sum),) = runner.map_batches(partial(_is_sum_of_nodes, runner), [tokens], None, equal_lengths=True)
        except AttributeError, MissingSiteError, KeyError, RuntimeError:  # a part is missing, or has another shape
            return False
        return is_sum

    key = tokens, [persistent.serial_number for persistent in runner.persistent_edits]
    if adapter.info.masked or adapter.is_bidirectional or not adapter.cache.get_or_compute("has edges", key, run_check):
        raise NotApplicableError(
            f"{adapter.info} cannot be split into edges. They need a left-to-right model in which each attention "
            "layer and MLP reads the residual stream through a norm of its own and adds its output back, with no "
            "unmerged adapter or hook in between. Rank its heads or neurons with tlloc.attribute instead."
        )


def _is_sum_of_nodes(runner: Runner, batch: Batch) -> bool:
    adapter = runner.adapter
    recorded = dict[Any, Tensor]()
    layers = range(adapter.info.n_layers)
    tolerance = max(1e-3, 8 * torch.finfo(adapter.dtype).eps)

    def on_input(stage: Stage, x: Stream, forward: Forward) -> Stream:
        recorded["input", stage] = x
        recorded["normalized", stage] = forward(x[None])[0]
        if stage[0] == "logits":
            raise StopForward
        return x

    def on_projection(layer: int, name: str, projection: ByHead) -> ByHead:
        recorded[name, layer] = projection
        return projection

    def is_close(actual: Tensor, expected: Tensor) -> bool:
        """Check that two tensors are equal apart from a bias."""
        actual, expected = (tensor.to(adapter.device).flatten(1).float() for tensor in (actual, expected))
        return bool((actual - expected).diff(dim=0).norm() <= tolerance * expected.norm())

    locations = [*get_source_locations(adapter), *(("attn_out", layer) for layer in layers)]

    def record_output(location: HookLocation, activations: Tensor) -> None:
        recorded[location] = activations[0].clone()

    def prepare(patcher: ModelPatcher) -> None:
        intercept_node_inputs(adapter, on_input, on_projection, patcher)
        for location in locations:
            adapter.add_hook(*location, partial(record_output, location), patcher)

    execute_batch(runner, batch, prepare=prepare)
    stream = recorded["embed", 0]
    checks = []
    with torch.no_grad():
        for layer in layers:
            checks.append(is_close(stream, block_input := recorded["input", ("head", layer)]))
            for name in INPUTS:
                matrices = get_input_matrices(adapter, layer, name)
                by_group = (recorded["normalized", ("head", layer)] @ matrices).transpose(0, 1)
                expanded = by_group.repeat_interleave(adapter.info.n_heads // by_group.shape[1], dim=1)
                checks.append(is_close(expanded, recorded[name, layer]))
            head_vectors = scale_head_outputs(adapter, layer, recorded["head", layer]).flatten(1)
            written = head_vectors @ get_head_output_matrices(adapter, layer).flatten(0, 1)
            stream = block_input + recorded["attn_out", layer]
            checks.append(is_close(written, recorded["attn_out", layer]))
            checks.append(is_close(block_input if adapter.info.parallel else stream, recorded["input", ("mlp", layer)]))
            stream = stream + recorded["mlp_out", layer]
    return all(checks) and is_close(stream, recorded["input", ("logits", 0)])
