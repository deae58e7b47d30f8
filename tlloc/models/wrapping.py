"""Wraps a Hugging Face model in a TransformerBridge."""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from types import FunctionType, MethodType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.model_bridge.sources import build_bridge_from_module

from tlloc.core.errors import InputError
from tlloc.models.checksums import compute_checksum
from tlloc.models.identity import Model
from tlloc.models.model_patcher import ModelPatcher
from tlloc.models.peft_adapters import get_peft_adapter_state, merge_peft_adapters
from tlloc.models.user_hooks import HookMirror, find_user_hooks

# These have RoBERTa's modules, and no adapter of their own in TransformerLens.
_ARCHITECTURE_ALIASES = {"XLMRobertaForMaskedLM": "RobertaForMaskedLM", "CamembertForMaskedLM": "RobertaForMaskedLM"}
_INERT_SETTING = re.compile("^_|_token_id$|_cached$|drop")  # these cannot change a pass in evaluation mode


def wrap_model(weights: Any, tokenizer: Any, name: str) -> Model:
    """Build a bridge. This mutates the modules of `weights`, which cannot be used afterwards."""
    architecture = _ARCHITECTURE_ALIASES.get(type(weights).__name__, type(weights).__name__)
    try:
        # This avoids boot_transformers, which runs pip automatically when a multimodal model's processor does not load.
        with torch.random.fork_rng(devices=[]):  # TransformerLens initializes modules randomly before loading
            return build_bridge_from_module(
                weights, architecture, hf_config=weights.config, tokenizer=tokenizer, model_name=name
            )
    except (ValueError, NotImplementedError) as error:
        raise InputError(
            f"TransformerLens cannot wrap {name} ({architecture}): {error}. "
            "Upgrade transformer-lens, or use another model."
        ) from error


def prepare_tokenizer(tokenizer: Any) -> None:
    """Enable BOS, so that TransformerLens does not reload the tokenizer from the main branch to enable it."""
    # Enabling it replaces the tokenizer's post-processor template, which would drop RoBERTa's closing token.
    if tokenizer.is_fast and tokenizer.bos_token is not None and not tokenizer.num_special_tokens_to_add():
        with suppress(ValueError):  # a BOS that is invalid in a template; TransformerLens omits it too
            tokenizer.add_bos_token = True
    tokenizer.init_kwargs |= {"add_bos_token": True, "name_or_path": tokenizer.name_or_path}


def copy_with_shared_weights(original: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    """Copy the modules of `original` but share its weights. Merge any PEFT adapter, and use eager attention."""
    memo: dict[int, Any] = {id(buffer): buffer.detach() for buffer in original.buffers()}
    memo |= {
        id(weight): nn.Parameter(weight.detach(), weight.requires_grad)
        for weight in original.parameters()
        if type(weight) is nn.Parameter
    }
    user_hooks = list(find_user_hooks(original.modules()))
    memo |= {id(hook): hook for module, kind, key in user_hooks for hook in [vars(module)[kind][key]]}
    weights = copy.deepcopy(original, memo)
    for module, kind, key in user_hooks:  # `HookMirror` adds them for as long as they are on the original
        del vars(memo[id(module)])[kind][key]
    weights = merge_peft_adapters(weights).eval()
    weights.set_attn_implementation("eager")
    for weight in weights.parameters() if dtype else ():  # not the buffers: rotary frequencies need their precision
        weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
    return weights.to(device) if device else weights


class WeightSync:
    """Synchronizes a bridge with the user's original model, some of whose weights it merged, split or converted.

    Without this, training that model or disabling its adapter would reach only the weights that are shared.
    The hooks on that model are mirrored too.
    """

    def __init__(self, original: Any, bridge: Model, rebuild: Callable[[], Model]) -> None:
        self._original, self._rebuild = original, rebuild
        # If the bridge shares every storage, changes to the values need no synchronization.
        bridge_storages = {weight.untyped_storage().data_ptr() for weight in bridge.original_model.parameters()}
        original_storages = {weight.untyped_storage().data_ptr() for weight in original.parameters()}
        self._watches_values = not bridge_storages <= original_storages
        self._synced_state = self._compute_state()
        self._hook_mirror = HookMirror(original)
        self._module_settings = _get_module_settings(original)

    def __call__(self, bridge: Model) -> None:
        for name, settings in _get_module_settings(self._original).items():
            if self._module_settings.get(name, settings) != settings:
                raise InputError(
                    f"The original model has changed its modules: {name} has another class, function or "
                    "setting. Pass it to load_model again."
                )
        self._hook_mirror.synchronize(bridge)
        if self._compute_state() == self._synced_state:
            return
        current, rebuilt = (
            dict(chain(model.original_model.named_parameters(), model.original_model.named_buffers()))
            for model in (bridge, self._rebuild())
        )
        if current.keys() != rebuilt.keys():
            raise InputError("The original model has changed its modules. Pass it to load_model again.")
        for name, tensor in current.items():
            tensor.data = rebuilt[name].data
        self._watches_values = True
        self._synced_state = self._compute_state()

    def _compute_state(self) -> tuple[object, ...]:
        weights = [weight for weight in self._original.parameters() if not weight.is_meta]
        checksums = [int(compute_checksum(weight)) for weight in weights] if self._watches_values else []
        return *(weight.data_ptr() for weight in weights), *checksums, *get_peft_adapter_state(self._original.modules())


def _get_module_settings(model: Any) -> dict[str, object]:
    """Return what, besides weights, each module computes with: its class, its numbers and its replaced functions."""

    def get_settings(value: object, types: tuple[type, ...]) -> dict[str, object]:
        return {
            key: item for key, item in vars(value).items() if type(item) in types and not _INERT_SETTING.search(key)
        }

    return {"config": get_settings(model.config.get_text_config(), (int, float))} | {
        name: (type(module), get_settings(module, (int, float, FunctionType, MethodType, partial)))
        for name, module in model.named_modules()
        # The adapters' own state is followed. Trainers replace the top-level model's functions.
        if not (
            type(module).__module__.startswith("peft.")
            or hasattr(module, "base_model_prefix")
            or isinstance(module, nn.Dropout)
        )
    }


def has_equal_predictions(model: Model, original: Any) -> bool:
    """Whether `model` and the Hugging Face model `original` predict the same distributions on a few tokens."""
    tokens = torch.arange(4, min(20, model.cfg.n_ctx, model.cfg.d_vocab))[None]
    patcher = ModelPatcher()

    def compute_log_probs(logits: Tensor) -> Float[Tensor, "1 position vocab"]:
        return logits.float().cpu().log_softmax(-1)

    try:
        patcher.set_grad_enabled(False)
        for module in original.modules():
            patcher.override_attribute(module, "training", False)
        actual = compute_log_probs(
            model(tokens.to(model.cfg.device), attention_mask=torch.ones_like(tokens).to(model.cfg.device))
        )
        expected = compute_log_probs(original(tokens.to(original.device)).logits)
    finally:
        patcher.undo()
    min_itemsize = min(weight.dtype.itemsize for module in (model, original) for weight in module.parameters())
    return bool((actual - expected).abs().mean() <= (0.01 if min_itemsize >= 4 else 0.5) * expected.std())
