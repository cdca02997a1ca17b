"""ONNX's operators on a framework's arrays: one method for each, under its name in lower case.

Those that PyTorch and JAX spell alike are here. Constants of integers arrive as lists.
"""

from __future__ import annotations

import abc
import math
import operator
from typing import Any, Sequence

Array = Any
Sizes = Sequence[int]


class Framework(abc.ABC):
    xp: Any  # the module whose functions are numpy's
    add, sub, mul = map(staticmethod, (operator.add, operator.sub, operator.mul))
    div, pow = map(staticmethod, (operator.truediv, operator.pow))

    @abc.abstractmethod
    def floats(self, values: Any) -> Array:
        """As an array of the weights' type."""

    @abc.abstractmethod
    def stopgradient(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def sigmoid(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def softmax(self, x: Array, axis: int) -> Array: ...

    @abc.abstractmethod
    def padded(self, x: Array, pads: Sizes, value: float) -> Array:
        """`pads` are those above, left of, below and right of the last two axes."""

    @abc.abstractmethod
    def window_max(self, x: Array, kernel: Sizes, strides: Sizes) -> Array: ...

    @abc.abstractmethod
    def window_mean(self, x: Array, kernel: Sizes, strides: Sizes) -> Array: ...

    @abc.abstractmethod
    def convolved(self, x: Array, w: Array, group: int, strides: Sizes, dilations: Sizes) -> Array:
        """Without padding."""

    @abc.abstractmethod
    def deconvolved(self, x: Array, w: Array, group: int, strides: Sizes) -> Array:
        """Without cropping."""

    def tanh(self, x: Array) -> Array:
        return self.xp.tanh(x)

    def exp(self, x: Array) -> Array:
        return self.xp.exp(x)

    def log(self, x: Array) -> Array:
        return self.xp.log(x)

    def softplus(self, x: Array) -> Array:
        return self.xp.logaddexp(x, self.xp.zeros_like(x))

    # At a kink, these five have the slope that Caffe takes.

    def abs(self, x: Array) -> Array:
        return x * self.xp.sign(x)

    def relu(self, x: Array) -> Array:
        return self.xp.where(x > 0, x, 0)

    def prelu(self, x: Array, slope: Array) -> Array:
        return self.xp.where(x > 0, x, slope * x)

    def leakyrelu(self, x: Array, alpha: float) -> Array:
        return self.prelu(x, alpha)

    def elu(self, x: Array, alpha: float) -> Array:
        return self.xp.where(x > 0, x, alpha * self.xp.expm1(self.xp.where(x > 0, 0, x)))

    def max(self, x: Array, y: Array) -> Array:
        return self.xp.where(x > y, x, y)

    def reshape(self, x: Array, shape: Sizes) -> Array:
        return x.reshape(shape)

    def concat(self, *parts: Array, axis: int) -> Array:
        return self.xp.concatenate(parts, axis=axis)

    def slice(self, x: Array, starts: Sizes, ends: Sizes, axes: Sizes) -> Array:
        index = [slice(None)] * x.ndim
        for start, end, axis in zip(starts, ends, axes):
            index[axis] = slice(start, end)
        return x[tuple(index)]

    def gemm(self, x: Array, w: Array, bias: Array = 0, *, transB: int) -> Array:
        return x @ (w.T if transB else w) + bias

    def conv(self, x: Array, w: Array, bias: Array = None, *, pads: Sizes, **more: Any) -> Array:
        y = self.convolved(self.padded(x, pads, 0), w, **more)
        return y if bias is None else y + bias.reshape(-1, 1, 1)

    def convtranspose(
        self, x: Array, w: Array, bias: Array = None, *, pads: Sizes, dilations: Sizes, **more: Any
    ) -> Array:
        """layers.py has spread a dilated kernel out."""
        y = self.deconvolved(x, w, **more)
        y = y[..., pads[0] : y.shape[2] - pads[2], pads[1] : y.shape[3] - pads[3]]
        return y if bias is None else y + bias.reshape(-1, 1, 1)

    def maxpool(self, x: Array, kernel_shape: Sizes, strides: Sizes, pads: Sizes) -> Array:
        return self.window_max(self.padded(x, pads, -math.inf), kernel_shape, strides)

    def averagepool(
        self, x: Array, kernel_shape: Sizes, strides: Sizes, pads: Sizes, count_include_pad: int
    ) -> Array:
        return self.window_mean(self.padded(x, pads, 0), kernel_shape, strides)

    def globalmaxpool(self, x: Array) -> Array:
        return self.window_max(x, x.shape[2:], (1, 1))

    def globalaveragepool(self, x: Array) -> Array:
        return self.window_mean(x, x.shape[2:], (1, 1))

    def lrn(self, x: Array, size: int, alpha: float, beta: float, bias: float) -> Array:
        squares = (x * x).reshape(len(x), 1, x.shape[1], -1)
        nearby = self.averagepool(squares, (size, 1), (1, 1), (size // 2, 0) * 2, 1)
        return x * (bias + alpha * nearby.reshape(x.shape)) ** -beta
