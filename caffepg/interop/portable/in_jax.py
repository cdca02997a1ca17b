"""Runs a net as a JAX function. Importing this module imports JAX."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from caffepg.backend.params import Params
from caffepg.interop.portable.framework import Array, Framework, Sizes
from caffepg.interop.portable.program import Portable


class Jax(Framework):
    xp = jnp

    def __init__(self, like: Array) -> None:
        self._dtype = like.dtype

    def floats(self, values: Any) -> Array:
        return jnp.asarray(values, self._dtype)

    def stopgradient(self, x: Array) -> Array:
        return lax.stop_gradient(x)

    def sigmoid(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)

    def softmax(self, x: Array, axis: int) -> Array:
        return jax.nn.softmax(x, axis)

    def padded(self, x: Array, pads: Sizes, value: float) -> Array:
        above, left, below, right = pads
        return jnp.pad(x, [(0, 0), (0, 0), (above, below), (left, right)], constant_values=value)

    def window_max(self, x: Array, kernel: Sizes, strides: Sizes) -> Array:
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, *kernel), (1, 1, *strides), "VALID")

    def window_mean(self, x: Array, kernel: Sizes, strides: Sizes) -> Array:
        sums = lax.reduce_window(x, 0.0, lax.add, (1, 1, *kernel), (1, 1, *strides), "VALID")
        return sums / (kernel[0] * kernel[1])

    def convolved(self, x: Array, w: Array, group: int, strides: Sizes, dilations: Sizes) -> Array:
        more = {"rhs_dilation": dilations, "feature_group_count": group}
        return lax.conv_general_dilated(x, w, strides, "VALID", **more)

    def deconvolved(self, x: Array, w: Array, group: int, strides: Sizes) -> Array:
        """Transpose the convolution that would map the result to `x`."""
        sizes = [(n - 1) * s + k for n, s, k in zip(x.shape[2:], strides, w.shape[2:])]
        result = jax.ShapeDtypeStruct((len(x), w.shape[1] * group, *sizes), x.dtype)
        back = jax.linear_transpose(lambda y: self.convolved(y, w, group, strides, (1, 1)), result)
        return back(x)[0]


def function(
    net: Portable, params: Params
) -> tuple[Callable[..., dict[str, Array]], dict[str, Array]]:
    """Return the pure function `apply`, and a copy of the parameters to call it with."""

    def apply(params: Mapping[str, Array], *inputs: Any, **named: Any) -> dict[str, Array]:
        framework = Jax(like=jnp.asarray(next(iter(params.values()))))
        given = {**net.constants, **params}
        arrays = {name: framework.floats(array) for name, array in given.items()}
        arrays.update({name: lax.stop_gradient(arrays[name]) for name in net.frozen})
        return net.run(framework, arrays, *inputs, **named)

    return apply, {name: jnp.array(params[name]) for name in net.first_names.values()}
