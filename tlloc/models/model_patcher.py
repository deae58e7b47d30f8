"""Temporary changes to the user's model and to torch, which an interrupt cannot leave behind.

Each change registers its undo callback before it is made, and the callbacks are idempotent. `undo` can therefore be
called in two nested `finally` blocks, of which a KeyboardInterrupt can abort only one.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode

# Heads are flattened, so that every site has the same shape. A hook returns None to change nothing.
Hook = Callable[[Float[Tensor, "row column feature"]], Float[Tensor, "row column feature"] | None]

_ABSENT = sentinel("_ABSENT")


class ModelPatcher:
    """The patches of one pass. `unfired_locations` has the site and layer of each hook that has not been called."""

    def __init__(self) -> None:
        self._undo_stack: list[Callable[[], object]] = []
        self.unfired_locations: set[tuple[str, int]] = set()

    def defer(self, undo: Callable[[], object]) -> None:
        self._undo_stack.append(undo)

    def undo(self) -> None:
        while self._undo_stack:
            self._undo_stack[-1]()
            self._undo_stack.pop()

    def add_hook(self, point: Any, hook: Hook, *, persistent: bool = False) -> None:
        """Add `hook` to the TransformerLens hook point `point`, after the user's hooks.

        With `persistent`, register a torch forward hook, which `reset_hooks` does not remove.
        """

        def on_forward(activation: Tensor, hook: object = None, call: Hook = hook) -> Tensor | None:
            edited = call(activation.flatten(2))
            return None if edited is None else edited.view(activation.shape)

        def on_output(module: nn.Module, inputs: object, output: Tensor) -> Tensor | None:
            conversion = getattr(point, "hook_conversion", None)
            edited = on_forward(conversion.convert(output) if conversion else output)
            return conversion.revert(edited) if conversion and edited is not None else edited

        if persistent:
            self._register_hook(point._forward_hooks, on_output, point.register_forward_hook)
            return
        # A unique level lets `remove_hooks` remove only this hook. The user's levels are small integers.
        level = id(on_forward)
        self._undo_stack.append(lambda: point.remove_hooks("fwd", level=level))
        point.add_hook(on_forward, level=level)

    def add_pre_hook(self, module: nn.Module, callback: Callable[..., None]) -> None:
        """Call `callback` with the module's arguments before each of its calls."""
        self._register_hook(
            module._forward_pre_hooks, callback, partial(module.register_forward_pre_hook, with_kwargs=True)
        )

    def _register_hook(self, hooks: dict[int, Any], hook: Callable[..., Any], register: Callable[..., Any]) -> None:
        self._undo_stack.append(lambda: [hooks.pop(key) for key, other in list(hooks.items()) if other is hook])
        handle = register(hook)
        self._undo_stack.append(handle.remove)

    def override_attribute(self, module: object, attribute: str, value: object) -> None:
        """Shadow `attribute` on `module` only. A bridge would forward `setattr` to the module that it wraps."""
        attributes = vars(module)
        previous_value = attributes.get(attribute, _ABSENT)
        if previous_value is _ABSENT:
            self._undo_stack.append(lambda: attributes.pop(attribute, None))
        else:
            self._undo_stack.append(lambda: attributes.update({attribute: previous_value}))
        attributes[attribute] = value

    def set_grad_enabled(self, enabled: bool) -> None:
        was_enabled = torch.is_grad_enabled()
        self._undo_stack.append(lambda: torch.set_grad_enabled(was_enabled))
        torch.set_grad_enabled(enabled)

    def freeze_weights(self, weights: Iterable[Tensor]) -> None:
        """Freeze `weights`, so that a pass saves no tensors for their gradients."""
        trainable = [weight for weight in weights if weight.requires_grad and not weight.is_inference()]
        self._undo_stack.append(lambda: [weight.requires_grad_(True) for weight in trainable])
        for weight in trainable:
            weight.requires_grad_(False)

    def enter_mode(self, mode: TorchFunctionMode) -> None:
        self._undo_stack.append(lambda: _get_current_function_mode() is mode and mode.__exit__(None, None, None))
        mode.__enter__()
