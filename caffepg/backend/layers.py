"""Implements the heads' layers that stock Caffe lacks, as Python layers.

pycaffe imports this module by the name that prototxt/heads and stored runs give, so the module
cannot move. binding/ has the same layers in C++ for the C interface.
"""

from __future__ import annotations

from typing import Any

import caffe
import numpy as np

_NODES = (np.arange(32) + 0.5) / 32  # The midpoint rule on [0, 1] uses these points.


class GatherLoss(caffe.Layer):
    """Computes loss = −Σ weights[i, k] · terms[i, columns[i, k]]. A row's columns must differ."""

    def setup(self, bottom: Any, top: Any) -> None:
        if len(bottom) != 3 or list(bottom[1].shape) != list(bottom[2].shape):
            raise ValueError("GatherLoss takes terms, and then columns and weights of one shape")
        rows = bottom[0].shape[0]
        self.row_starts = np.arange(rows)[:, None] * (bottom[0].count // rows)
        top[0].reshape()

    def reshape(self, bottom: Any, top: Any) -> None:
        """Do nothing. The batch size is fixed, so `setup` has shaped the tops."""

    def forward(self, bottom: Any, top: Any) -> None:
        top[0].data[...] = -np.vdot(bottom[0].data.take(self._cells(bottom)), bottom[2].data)

    def backward(self, top: Any, propagate_down: Any, bottom: Any) -> None:
        if propagate_down[0]:
            diff = bottom[0].diff
            diff.fill(0)
            diff.put(self._cells(bottom), -top[0].diff * bottom[2].data)

    def _cells(self, bottom: Any) -> np.ndarray:
        return self.row_starts + bottom[1].data.astype(np.intp)


class VonMises(caffe.Layer):
    """Computes the log-density and the entropy of von Mises distributions, elementwise.

    The bottoms are the offsets d from the mean and the concentrations k. With u(d) = 1 − cos d:

        log-density = −k u(d) − log Z    entropy = log Z + k E[u]    Z = ∫ exp(−k u(θ)) dθ

    Z is 2π I₀(k) / eᵏ. The midpoint rule gives Z and the moments of u to float32's last bit, since
    the integrand is periodic, or has vanished by θ = 12 / √k.
    """

    def setup(self, bottom: Any, top: Any) -> None:
        if len(bottom) != 2 or len(top) != 2 or list(bottom[0].shape) != list(bottom[1].shape):
            raise ValueError("VonMises takes offsets and concentrations of one shape")
        top[0].reshape(*bottom[0].shape)
        top[1].reshape(*bottom[0].shape)

    def reshape(self, bottom: Any, top: Any) -> None:
        """Do nothing. The batch size is fixed, so `setup` has shaped the tops."""

    def forward(self, bottom: Any, top: Any) -> None:
        offset, k = bottom[0].data, bottom[1].data.astype(float)
        reach = 12 / np.sqrt(np.maximum(k, (12 / np.pi) ** 2))
        u = _versine(reach[..., None] * _NODES)
        density = np.exp(-k[..., None] * u)
        mass = density.mean(-1)
        self.mean = (density * u).mean(-1) / mass
        self.variance = (density * u * u).mean(-1) / mass - self.mean**2
        log_z = np.log(2 * reach * mass)
        top[0].data[...] = -k * _versine(offset) - log_z
        top[1].data[...] = log_z + k * self.mean

    def backward(self, top: Any, propagate_down: Any, bottom: Any) -> None:
        offset, k = bottom[0].data, bottom[1].data
        bottom[0].diff[...] = -top[0].diff * k * np.sin(offset)
        through_density = top[0].diff * (self.mean - _versine(offset))
        bottom[1].diff[...] = through_density - top[1].diff * k * self.variance


def _versine(angle: np.ndarray) -> np.ndarray:
    """Return 1 − cos(angle), in a form that stays precise near 0."""
    return 2 * np.sin(angle / 2) ** 2
