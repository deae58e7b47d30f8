"""Simulates a second device on the CPU: its tensors report `cpu:1`, and an operation on both devices raises."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

FIRST = torch.device("cpu")
SECOND = torch.device("cpu", 1)


class TwoDevices(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._on_second = WeakIdKeyDictionary()

    def dispatch(self, module, device):
        """Assign a module to `device` and move its inputs there, as accelerate does."""
        if device == SECOND:
            self._on_second.update(dict.fromkeys([*module.parameters(), *module.buffers()]))
        forward = module.forward

        def move_and_forward(*args, **kwargs):
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
            return forward(*args, **kwargs)

        vars(module)["forward"] = move_and_forward

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ == "device":
            return self._get_device(args[0])
        result = function(*args, **kwargs)
        if name == "grad":
            return tuple(self._assign(g, self._get_device(x)) for g, x in zip(result, args[1], strict=True))
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        if name in ("to", "cpu", "type_as"):
            device = FIRST if name == "cpu" else devices[0] if devices else self._get_device(tensors[-1])
            result = result if device == self._get_device(args[0]) else result.clone()
        elif name in ("__getitem__", "__setitem__", "copy_", "expand_as", "view_as"):  # these work across devices
            device = self._get_device(args[0])
        elif len(used := {self._get_device(t) for t in tensors if t.ndim or t in self._on_second}) > 1:
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device.")
        else:
            device = devices[0] if devices else next(iter(used), FIRST)
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._assign(leaf, device)
        return result

    def _get_device(self, tensor):
        return SECOND if tensor in self._on_second else FIRST

    def _assign(self, tensor, device):
        if device == SECOND:
            self._on_second[tensor] = None
        return tensor
