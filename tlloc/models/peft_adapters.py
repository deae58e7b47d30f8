"""PEFT adapters such as LoRA, which TransformerLens does not support. PEFT is imported only to load one."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from tlloc.core.errors import InputError, format_missing_extra_message


def is_peft_adapter(module: nn.Module) -> bool:
    return any(cls.__name__ in ("BaseTunerLayer", "AuxiliaryTrainingWrapper") for cls in type(module).__mro__)


def get_peft_adapter_state(modules: Iterable[nn.Module]) -> tuple[str, ...]:
    """Return the settings that change the adapters' output without changing any weight."""
    settings = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
    adapters = (module for module in modules if type(module).__module__.startswith("peft."))
    return tuple(
        repr([getattr(module, name, None) for name in settings]) for module in adapters if is_peft_adapter(module)
    )


def load_peft_adapter(weights: Any, directory: Path) -> Any:
    try:
        from peft import PeftModel
    except ImportError:
        raise InputError(format_missing_extra_message("An adapter", "adapters")) from None
    return PeftModel.from_pretrained(weights, str(directory))


def merge_peft_adapters(model: Any) -> Any:
    """Return the base model of `model`, with active adapters merged into new weights. Mutates `model`."""
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise InputError("This adapter is a learned prompt, which changes no unit. Pass model.get_base_model().")
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    for name, module in list(model.named_children()):
        setattr(model, name, _merge_layer(module) if is_peft_adapter(module) else merge_peft_adapters(module))
    return model


def _merge_layer(layer: Any) -> nn.Module:
    base_layer: nn.Module
    if not hasattr(type(layer), "get_base_layer"):  # a fully fine-tuned module
        base_layer = layer.unload_and_optionally_merge_module(not layer.disable_adapters, True, None)
        return base_layer
    base_layer = layer.get_base_layer()
    # Merging writes to these weights in place, and they may be shared with the user's model, or tied.
    for name, weight in list(base_layer.named_parameters(recurse=False)):
        setattr(base_layer, name, copy.deepcopy(weight))
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    elif not layer.disable_adapters and not layer.merged:
        layer.merge()
    return base_layer
