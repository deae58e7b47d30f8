"""Loads a model from the hub or a directory, or wraps a loaded one, without processing its weights."""

import copy
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from transformer_lens.utilities.multi_gpu import resolve_device_map
from transformers import PreTrainedTokenizerBase

from tlloc.core.errors import InputError, check_choice, check_count
from tlloc.models import hooked as hooked_class
from tlloc.models.fetching import check_predicts_tokens, fetch_tokenizer, fetch_weights
from tlloc.models.identity import (
    ORIGINS,
    Model,
    Origin,
    compute_weight_digest,
    describe_model,
    is_hooked,
    measure_unequal_layers,
)
from tlloc.models.sources import ModelSource
from tlloc.models.tokenizer import get_special_tokens
from tlloc.models.user_hooks import find_user_hooks
from tlloc.models.wrapping import (
    WeightSync,
    copy_with_shared_weights,
    has_equal_predictions,
    prepare_tokenizer,
    wrap_model,
)
from tlloc.units.model_info import ModelInfo

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


def load_model(
    name: Any,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    n_devices: int = 1,
    device_map: str | dict[str, Any] | None = None,
    hooked: bool = False,
    untrained: bool = False,
    seed: int = 0,
    same_units_as: Any = None,
) -> Model:
    """Load a left-to-right or a masked language model as an ordinary TransformerLens model, with raw weights.

    Only safetensors weights are read, and no code from the model's repository is run. A model that you have
    loaded yourself shares its weights with the result, and is not modified.

    Args:
        name: A hub name, a TransformerLens alias such as "gpt2-small", or a directory. It may contain a model or a
            PEFT adapter. You can also pass a Hugging Face or PEFT model that is already loaded.
        tokenizer: A loaded tokenizer. By default, the one that is stored with the model.
        device: By default CUDA if there is any, then MPS, then the CPU. A loaded model stays on its device.
        dtype: By default "float32", or a loaded model's dtype. "bfloat16" halves the memory, but shifts small
            models' log-probabilities by whole nats.
        revision: A branch, tag or commit on the hub.
        n_devices: Spread the layers over this many GPUs.
        device_map: A Hugging Face device map, instead of `device` and `n_devices`.
        hooked: Return a `HookedTransformer` (needs the extra `hooked`), not a `TransformerBridge`.
        untrained: Keep the architecture and the tokenizer, but initialize the weights as at the start of training.
        seed: The seed for an untrained model's weights.
        same_units_as: Another model of the same shape whose units should count as this model's, such as the model that
            this one was fine-tuned from. The `.model` of any of its results works too.
    """
    if dtype is not None:
        check_choice("dtype", dtype := str(dtype).removeprefix("torch."), _DTYPES)
    check_count("seed", seed, 0)
    placement = _resolve_placement(device, n_devices, device_map)
    if hooked:
        hooked_class.check_hooked_available(device_map)
    if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
        raise InputError(f"tokenizer must be a Hugging Face tokenizer, not {type(tokenizer).__name__}.")
    if not isinstance(same_units_as, ModelInfo | None):
        is_hooked(same_units_as)  # raises unless it is a model
        same_units_as = describe_model(same_units_as)

    if isinstance(name, str | PathLike):
        source = ModelSource.resolve(name, revision)
        original = None
        display_name = source.name
        weights = fetch_weights(
            source, _DTYPES[dtype or "float32"], {} if hooked else placement, seed if untrained else None
        )
        commit = None if untrained or source.peft_adapter else source.commit
    else:
        _check_loaded(name, tokenizer, revision or n_devices > 1 or device_map or untrained)
        if hooked and any(find_user_hooks(name.modules())):
            raise InputError(
                "A HookedTransformer cannot follow the hooks on this model. Remove them, or leave out hooked."
            )
        original = name
        display_name = _get_display_name(name)
        commit = None
        conversion = (_resolve_device(device) if device else None, _DTYPES[dtype] if dtype else None)
        weights = copy_with_shared_weights(original, *conversion)
    if tokenizer is None:
        tokenizer = fetch_tokenizer(source if original is None else ModelSource.resolve(original.name_or_path))
    else:
        tokenizer = copy.deepcopy(tokenizer)  # TransformerLens mutates it

    digest = compute_weight_digest(weights.parameters())
    special_tokens = get_special_tokens(tokenizer, weights.config)
    prepare_tokenizer(tokenizer)
    if hooked:
        model = hooked_class.convert_to_hooked_transformer(
            weights, tokenizer, display_name, _resolve_device(device), n_devices
        )
    else:
        model = wrap_model(weights, tokenizer, display_name).eval()
    origin = Origin(
        display_name + " (untrained)" * untrained,
        commit or digest,
        digest,
        measure_unequal_layers(model),
        special_tokens,
    )
    if original is not None and not hooked:
        sync = WeightSync(
            original, model, lambda: wrap_model(copy_with_shared_weights(original, *conversion), None, display_name)
        )
        sync(model)
        origin = replace(origin, sync=sync)
    if original is not None and not has_equal_predictions(model, original):
        raise InputError(
            f"Wrapped by TransformerLens, {display_name} predicts differently. If it has an adapter, or code or hooks "
            "of your own, make it a plain model first, as merge_and_unload() does."
        )
    ORIGINS[model] = origin
    if same_units_as:
        ORIGINS[model] = replace(
            origin, same_units_as=describe_model(model).share_units_with(same_units_as).same_units_as
        )
    return model.eval()


def _check_loaded(model: Any, tokenizer: Any, has_loading_options: object) -> None:
    class_names = {cls.__name__ for cls in type(model).__mro__}
    if class_names & {"TransformerBridge", "HookedTransformer"}:
        raise InputError("This is a TransformerLens model already. Pass it to tlloc's functions as it is.")
    if not class_names & {"PreTrainedModel", "PeftModel"} or model.get_output_embeddings() is None:
        raise InputError(
            f"load_model takes a name, a directory, or a Hugging Face or PEFT model that predicts tokens, not "
            f"this {type(model).__name__}. Load it with AutoModelForCausalLM or AutoModelForMaskedLM."
        )
    check_predicts_tokens(model.config, _get_display_name(model))
    if tokenizer is None and not model.name_or_path:
        raise InputError("This model does not say where its tokenizer is. Pass tokenizer= too.")
    if has_loading_options:
        raise InputError("revision, n_devices, device_map and untrained are for a model that is not loaded yet.")


def _get_display_name(model: Any) -> str:
    return str(model.name_or_path or type(model).__name__) + " with an adapter" * bool(
        getattr(model, "peft_config", None)
    )


def _resolve_device(requested: str | torch.device | None) -> torch.device:
    if requested is None:
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        return torch.zeros(1, device=requested).cpu().to(requested).device  # .cpu() rejects "meta"
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # the type depends on the backend
        raise InputError(
            f"The device {str(requested)!r} is not available here. Use 'cpu', or leave device out."
        ) from error


def _resolve_placement(device: str | torch.device | None, n_devices: int, device_map: Any) -> dict[str, Any]:
    check_count("n_devices", n_devices, 1)
    if (device is not None) + (n_devices > 1) + (device_map is not None) > 1:
        raise InputError("Give only one of device, n_devices and device_map.")
    if n_devices == 1 and device_map is None:
        resolved = _resolve_device(device)
        return {} if resolved.type == "cpu" else {"device_map": resolved}
    try:
        device_map, max_memory = resolve_device_map(n_devices, device_map, None)
    except ValueError as error:
        raise InputError(f"{error} Change n_devices or device_map, or leave them out.") from error
    return {"device_map": device_map, "max_memory": max_memory}
