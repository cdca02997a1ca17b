"""Implements the ONNX operators on the arrays of an autodiff framework."""

from __future__ import annotations

import abc
import math
import operator
from typing import Any, Sequence

Array = Any
Sizes = Sequence[int]


class Framework(abc.ABC):
    """Each ONNX operator is a method here, under the operator's name in lower case.

    The abstract methods are the parts that differ between PyTorch and JAX. Integer constants are
    passed as lists.
    """

    xp: Any  # the framework's module with numpy's functions
    add, sub, mul = map(staticmethod, (operator.add, operator.sub, operator.mul))
    div, pow = map(staticmethod, (operator.truediv, operator.pow))

    @abc.abstractmethod
    def floats(self, values: Any) -> Array:
        """Return `values` as an array of the parameters' type."""

    @abc.abstractmethod
    def stopgradient(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def sigmoid(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def softmax(self, x: Array, axis: int) -> Array: ...

    @abc.abstractmethod
    def padded(self, x: Array, pads: Sizes, value: float) -> Array:
        """Pad the last two axes with `value`. The order of `pads` is top, left, bottom, right."""

    @abc.abstractmethod
    def window_max(self, x: Array, kernel: Sizes, strides: Sizes) -> Array: ...

    @abc.abstractmethod
    def window_mean(self, x: Array, kernel: Sizes, strides: Sizes) -> Array: ...

    @abc.abstractmethod
    def convolved(self, x: Array, w: Array, group: int, strides: Sizes, dilations: Sizes) -> Array:
        """Return the convolution of `x` with the kernel `w`, without padding."""

    @abc.abstractmethod
    def deconvolved(self, x: Array, w: Array, group: int, strides: Sizes) -> Array:
        """Return the transposed convolution of `x` with the kernel `w`, without cropping."""

    def tanh(self, x: Array) -> Array:
        return self.xp.tanh(x)

    def exp(self, x: Array) -> Array:
        return self.xp.exp(x)

    def log(self, x: Array) -> Array:
        return self.xp.log(x)

    def softplus(self, x: Array) -> Array:
        return self.xp.logaddexp(x, self.xp.zeros_like(x))

    # At a kink, the next five operators have the same slope as in Caffe.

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
        """Ignore `dilations`, because layers.py has already spread out a dilated kernel."""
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
