"""Runs a net as a PyTorch module. Importing this module imports PyTorch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from caffepg.backend.params import Params
from caffepg.interop.portable.framework import Array, Framework, Sizes
from caffepg.interop.portable.program import Portable


class Torch(Framework):
    xp = torch

    def __init__(self, like: torch.Tensor) -> None:
        self._like = like

    def floats(self, values: Any) -> Array:
        tensor = values if torch.is_tensor(values) else torch.tensor(np.array(values))
        return tensor.to(self._like)

    def stopgradient(self, x: Array) -> Array:
        return x.detach()

    def sigmoid(self, x: Array) -> Array:
        return x.sigmoid()

    def softmax(self, x: Array, axis: int) -> Array:
        return x.softmax(axis)

    def padded(self, x: Array, pads: Sizes, value: float) -> Array:
        above, left, below, right = pads
        return functional.pad(x, (left, right, above, below), value=value) if any(pads) else x

    def window_max(self, x: Array, kernel: Sizes, strides: Sizes) -> Array:
        return functional.max_pool2d(x, tuple(kernel), tuple(strides))

    def window_mean(self, x: Array, kernel: Sizes, strides: Sizes) -> Array:
        return functional.avg_pool2d(x, tuple(kernel), tuple(strides))

    def convolved(self, x: Array, w: Array, group: int, strides: Sizes, dilations: Sizes) -> Array:
        return functional.conv2d(x, w, stride=strides, dilation=dilations, groups=group)

    def deconvolved(self, x: Array, w: Array, group: int, strides: Sizes) -> Array:
        return functional.conv_transpose2d(x, w, stride=strides, groups=group)


class TorchNet(torch.nn.Module):
    """A copy of a net. Its parameters and its `state_dict` have the names of `params()`."""

    def __init__(self, net: Portable, params: Params) -> None:
        super().__init__()
        self._net = net
        unique = {
            name: torch.nn.Parameter(torch.tensor(params[name]), name not in net.frozen)
            for name in net.first_names.values()
        }
        for name, first_name in net.first_names.items():
            layer, _, index = name.rpartition(".")
            module = _submodule(self, layer)
            module.register_parameter(index, unique[first_name])
            module.shapes[index] = params[name].shape
        for name, constant in net.constants.items():
            self.register_buffer(name, torch.tensor(constant), persistent=False)

    def forward(self, *inputs: Any, **named: Any) -> dict[str, torch.Tensor]:
        params = dict(self.named_parameters(remove_duplicate=False))
        framework = Torch(like=next(iter(params.values())))
        arrays = {**params, **dict(self.named_buffers())}
        return self._net.run(framework, arrays, *inputs, **named)


class _Layer(torch.nn.Module):
    """Holds a layer's parameters, and gives them the layer's own shapes in a `state_dict`.

    With `share_mode: PERMISSIVE`, a parameter has another shape in each layer that shares it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shapes: dict[str, tuple[int, ...]] = {}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for index, shape in self.shapes.items():
            if destination[prefix + index].shape != shape:
                destination[prefix + index] = destination[prefix + index].reshape(shape)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *more: Any, **named: Any) -> None:
        for index, param in self.named_parameters(recurse=False, remove_duplicate=False):
            if getattr(state_dict.get(prefix + index), "shape", None) == self.shapes[index]:
                state_dict[prefix + index] = state_dict[prefix + index].reshape(param.shape)
        super()._load_from_state_dict(state_dict, prefix, *more, **named)


def _submodule(module: Any, name: str) -> _Layer:
    """Return the submodule with a dotted name, and create it if it is missing.

    `add_module` would refuse a layer that has the name of a method, such as "float".
    """
    for word in name.split("."):
        module = vars(module)["_modules"].setdefault(word, _Layer())
    return module
