"""Finds the user's hooks, and mirrors those on a Hugging Face model to the bridge built from it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformer_lens.hook_points import HookPoint

from tlloc.core.errors import InputError
from tlloc.models.model_patcher import ModelPatcher

_REGISTER_METHODS = {
    "_forward_pre_hooks": "register_forward_pre_hook",
    "_forward_hooks": "register_forward_hook",
    "_backward_pre_hooks": "register_full_backward_pre_hook",
    "_backward_hooks": "register_full_backward_hook",
}

UserHook = tuple[nn.Module, str, int]  # a module, the name of its dictionary of hooks, and the key in that


def find_user_hooks(modules: Iterable[nn.Module]) -> Iterator[UserHook]:
    """Yield the hooks that neither tlloc, TransformerLens nor transformers registered for its own use."""
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            for hook_type in _REGISTER_METHODS:
                hooks = vars(module)[hook_type]
                yield from ((module, hook_type, key) for key in hooks if not _is_library_hook(module, key, hooks[key]))


def _is_library_hook(module: nn.Module, key: int, hook: object) -> bool:
    defining_module = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    if defining_module.startswith("tlloc."):
        return defining_module != __name__  # a mirrored hook is the user's
    if isinstance(module, HookPoint):
        # BERT has no MLP module, so the bridge passes activations to a placeholder with hooks.
        functions = (handle.user_hook for handle in module.fwd_hooks if handle.hook.id == key)
        return getattr(next(functions, None), "__module__", "") == "transformer_lens.model_bridge.component_setup"
    return defining_module.split(".")[0] in {"transformer_lens", "transformers"}


class HookMirror:
    """Keeps the hooks of the user's `original` model registered on the bridge's modules of the same names."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self._mirrored_hooks: list[UserHook] = []
        self._handles: list[RemovableHandle] = []

    def synchronize(self, bridge: Any) -> None:
        hooks = list(find_user_hooks(self._original.modules()))
        if hooks == self._mirrored_hooks:
            return
        self._mirrored_hooks = []
        while self._handles:
            self._handles.pop().remove()
        targets = self._find_targets(bridge, {module for module, _, _ in hooks})
        for module, hook_type, key in hooks:
            takes_kwargs = key in vars(module).get(f"{hook_type}_with_kwargs", ())
            register = getattr(targets[module], _REGISTER_METHODS[hook_type])
            hook = partial(_call_if_registered, (module, hook_type, key))
            self._handles.append(register(hook, **({"with_kwargs": True} if takes_kwargs else {})))
        self._mirrored_hooks = hooks

    def _find_targets(self, bridge: Any, modules: set[nn.Module]) -> dict[nn.Module, nn.Module]:
        """Map each of `modules` to its counterpart in `bridge`. Raise if a pass never calls the counterpart."""
        base_model = getattr(self._original, "get_base_model", lambda: self._original)()
        names = {module: name for name, module in base_model.named_modules()}
        targets = {module: _get_submodule(bridge.original_model, names.get(module)) for module in modules}
        called_modules = _find_called_modules(bridge, [target for target in targets.values() if target is not None])
        for module, target in targets.items():
            if target not in called_modules:
                raise InputError(
                    f"The model that was passed to load_model has a hook on {names.get(module, type(module).__name__)}"
                    ", which TransformerLens does not call. Remove the hook, or add it to a hook point of the model "
                    "that load_model returned."
                )
        return {module: target for module, target in targets.items() if target is not None}


def _call_if_registered(user_hook: UserHook, _: nn.Module, *args: object) -> object:
    module, hook_type, key = user_hook
    hook: Callable[..., object] | None = vars(module)[hook_type].get(key)
    return hook and hook(module, *args)


def _get_submodule(model: nn.Module, name: str | None) -> nn.Module | None:
    try:
        return None if name is None else model.get_submodule(name)
    except AttributeError:
        return None


def _find_called_modules(bridge: Any, modules: list[nn.Module]) -> set[nn.Module]:
    called_modules: set[nn.Module] = set()
    patcher = ModelPatcher()
    try:
        patcher.set_grad_enabled(False)
        for module in modules:
            patcher.add_pre_hook(module, lambda module, *_: called_modules.add(module))
        if modules:
            bridge(torch.arange(4, 6, device=bridge.cfg.device)[None])
    finally:
        patcher.undo()
    return called_modules
