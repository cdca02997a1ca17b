"""One step of Caffe's recurrent layers, in layers that every runtime has. Each takes flat rows and
the layer's weights, and returns its result and its next states."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from caffepg.backend.builder import Builder


def lstm(net: Builder, x: str, states: Sequence[str], blobs: Sequence[np.ndarray]) -> list[str]:
    (h, c), (of_x, bias, of_h) = states, blobs
    gates = net.layer("Eltwise", net.dense(x, of_x, bias), net.dense(h, of_h))
    *sigmoids, candidate = net.slices(gates, [len(bias) // 4] * 4, axis=1)
    taken, kept, shown = (net.layer("Sigmoid", gate) for gate in sigmoids)

    def product(one: str, other: str) -> str:
        return net.layer("Eltwise", one, other, eltwise_param={"operation": "PROD"})

    c = net.layer("Eltwise", product(kept, c), product(taken, net.layer("TanH", candidate)))
    h = product(shown, net.layer("TanH", c))
    return [h, h, c]


def rnn(net: Builder, x: str, states: Sequence[str], blobs: Sequence[np.ndarray]) -> list[str]:
    (h,), (of_x, bias, of_h, of_result, result_bias) = states, blobs
    h = net.layer("TanH", net.layer("Eltwise", net.dense(x, of_x, bias), net.dense(h, of_h)))
    return [net.layer("TanH", net.dense(h, of_result, result_bias)), h]
