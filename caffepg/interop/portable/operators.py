"""Converts a net from the canonical form of layers.py to ONNX operators, for any batch size."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from caffepg.backend.params import Params, of_layer
from caffepg.backend.prototxt.builder import Builder
from caffepg.errors import CaffePGError

STOP = "StopGradient"  # This operator is not ONNX's. Only the PyTorch and JAX copies use it.
_PLAIN = {"TanH": "Tanh", "Sigmoid": "Sigmoid", "AbsVal": "Abs", "BNLL": "Softplus", "Log": "Log"}
_SAME_AS = {"Deconvolution": "Convolution", "Bias": "Scale"}


class Node(NamedTuple):
    kind: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class Program(NamedTuple):
    """A net as a list of operators in the order in which they run."""

    nodes: list[Node]
    constants: dict[str, np.ndarray]
    outputs: dict[str, str]  # for each requested blob, the node that computes it


class UnsupportedLayer(CaffePGError):
    """A layer cannot be converted. The message names the layer; the caller adds the consequence."""


def convert(net: Builder, shapes: dict[str, list[int]], outputs: Sequence[str]) -> Program:
    """Return the program that computes the blobs `outputs`. `shapes` has each blob's shape."""
    converter = _Converter(net.params, shapes)
    for layer in net.graph.layers:
        if layer.type != "Input":
            converter.add(layer, net.where(layer.name))
    made_by = {name: converter.latest[name] for name in outputs}
    return Program(converter.nodes, converter.constants, made_by)


def _pair(param: Any, name: str) -> np.ndarray:
    return np.array([getattr(param, f"{name}_{axis}") for axis in "hw"])


class _Converter:
    """Converts one layer at a time, with a method `_<type>` for each layer type.

    Such a method takes the nodes of the layer's bottoms, and returns the node or nodes of its tops.
    """

    def __init__(self, params: Params, shapes: dict[str, list[int]]) -> None:
        self.params, self.shapes = params, shapes
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.latest: dict[str, str] = {}  # each blob's latest node, as ONNX has nothing in place

    def add(self, layer: Any, where: str) -> None:
        method = getattr(self, f"_{_SAME_AS.get(layer.type, layer.type).lower()}", None)
        if method is None and layer.type not in _PLAIN:
            raise UnsupportedLayer(f"{where}: a {layer.type} layer")
        self.layer, self.shape = layer, self.shapes[(layer.bottom or layer.top)[0]]
        bottoms = [self.latest.get(name, name) for name in layer.bottom]
        if layer.type in ("Convolution", "Deconvolution", "Pooling") and (
            len(self.shape) != 4 or len(layer.top) > 1 or layer.convolution_param.axis != 1
        ):
            raise UnsupportedLayer(f"{where}: a {layer.type} that is not 2-D with one top")
        if not all(layer.propagate_down):
            bottoms = [self.op(STOP, *bottoms)]
        tops = method(*bottoms) if method else self.op(_PLAIN[layer.type], *bottoms)
        self.latest.update(zip(layer.top, [tops] if isinstance(tops, str) else tops))

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node and return its output's name. Inputs other than names are constants."""
        names = [name if isinstance(name, str) else self.constant(name) for name in inputs]
        output = f"pg/node{len(self.nodes)}"
        self.nodes.append(Node(kind, names, output, attributes))
        return output

    def constant(self, value: Any) -> str:
        name = f"pg/constant{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name

    @property
    def blobs(self) -> list[np.ndarray]:
        return of_layer(self.params, self.layer.name)

    def aligned(self, array: np.ndarray, axis: int) -> np.ndarray:
        """Append axes to `array`. Caffe broadcasts from `axis` on, but ONNX from the last axis."""
        trailing = len(self.shape) - axis % len(self.shape) - array.ndim
        return array.reshape(array.shape + (1,) * trailing)

    def scaled(self, x: str, param: Any) -> str:
        x = x if param.scale == 1 else self.op("Mul", x, float(param.scale))
        return x if param.shift == 0 else self.op("Add", x, float(param.shift))

    def _reshape(self, x: str) -> str:
        return self.op("Reshape", x, [-1, *self.shapes[self.layer.top[0]][1:]])

    def _innerproduct(self, x: str) -> str:
        matrix, *bias = self.blobs
        rows = self.op("Reshape", x, [-1, matrix.shape[1]])
        return self._reshape(self.op("Gemm", rows, matrix, *bias, transB=1))

    def _convolution(self, x: str) -> str:
        param = self.layer.convolution_param
        kind = "Conv" if self.layer.type == "Convolution" else "ConvTranspose"
        steps = {"strides": _pair(param, "stride").tolist(), "dilations": list(param.dilation)}
        pads = _pair(param, "pad").tolist() * 2
        return self.op(kind, x, *self.blobs, group=param.group, pads=pads, **steps)

    def _pooling(self, x: str) -> str:
        param = self.layer.pooling_param
        kind = "MaxPool" if param.pool == param.MAX else "AveragePool"
        if param.global_pooling:
            return self.op(f"Global{kind}", x)
        kernel, stride, pad = (_pair(param, name) for name in ("kernel", "stride", "pad"))
        # Caffe rounds the output's size up, so its last window may reach past the padding.
        starts = [np.arange(n) * s for n, s in zip(self.shapes[self.layer.top[0]][2:], stride)]
        padded = self.shape[2:] + 2 * pad
        overhang = np.maximum([start[-1] for start in starts] + kernel - padded, 0)
        window = {"kernel_shape": kernel.tolist(), "strides": stride.tolist()}
        window["pads"] = [*pad.tolist(), *(pad + overhang).tolist()]
        if kind == "MaxPool":
            return self.op(kind, x, **window)
        # Caffe's mean counts the padding, but not the overhang beyond the padding.
        mean = self.op(kind, x, count_include_pad=1, **window)
        counts = np.outer(*(np.minimum(k, n - at) for k, n, at in zip(kernel, padded, starts)))
        return self.op("Div", mean, counts / kernel.prod()) if overhang.any() else mean

    def _lrn(self, x: str) -> str:
        p = self.layer.lrn_param
        return self.op("LRN", x, size=p.local_size, alpha=p.alpha, beta=p.beta, bias=float(p.k))

    def _relu(self, x: str) -> str:
        slope = self.layer.relu_param.negative_slope
        return self.op("LeakyRelu", x, alpha=slope) if slope else self.op("Relu", x)

    def _prelu(self, x: str) -> str:
        return self.op("PRelu", x, self.aligned(self.blobs[0], 1))

    def _elu(self, x: str) -> str:
        return self.op("Elu", x, alpha=float(self.layer.elu_param.alpha))

    def _softmax(self, x: str) -> str:
        return self.op("Softmax", x, axis=self.layer.softmax_param.axis)

    def _power(self, x: str) -> str:
        param = self.layer.power_param
        base = self.scaled(x, param)
        if param.power != 1 and not param.power * param.scale:  # Pow's slope could be NaN here.
            return self.op("Add", self.op("Mul", x, 0.0), np.power(param.shift, param.power))
        return base if param.power == 1 else self.op("Pow", base, float(param.power))

    def _exp(self, x: str) -> str:
        param = self.layer.exp_param
        x = self.scaled(x, param)
        return self.op("Exp", x) if param.base == -1 else self.op("Pow", float(param.base), x)

    def _scale(self, x: str, other: str | None = None) -> str:
        """Convert a Scale or a Bias. A second bottom may take the place of the first parameter."""
        scales = self.layer.type == "Scale"
        axis = (self.layer.scale_param if scales else self.layer.bias_param).axis
        operands: list[Any] = [self.aligned(blob, axis) for blob in self.blobs]
        if other:
            like = self.aligned(np.empty(self.shapes[self.layer.bottom[1]]), axis)
            operands.insert(0, self.op("Reshape", other, [-1, *like.shape[1:]]))
        for kind, operand in zip(["Mul", "Add"] if scales else ["Add"], operands):
            x = self.op(kind, x, operand)
        return x

    def _batchnorm(self, x: str) -> str:
        sums, count = self.blobs[:2], self.blobs[2]
        mean, variance = (self.op("Div", self.aligned(total, 1), count) for total in sums)
        deviation = self.op("Pow", self.op("Add", variance, self.layer.batch_norm_param.eps), 0.5)
        return self.op("Div", self.op("Sub", x, mean), deviation)

    def _eltwise(self, *terms: str) -> str:
        param = self.layer.eltwise_param
        scaled = [self.op("Mul", x, float(c)) for x, c in zip(terms, param.coeff)] or list(terms)
        kind = {param.SUM: "Add", param.PROD: "Mul", param.MAX: "Max"}[param.operation]
        result = self.op(kind, *scaled[:2])
        for term in scaled[2:]:  # This order breaks the ties of a maximum as Caffe does.
            result = self.op(kind, term, result)
        return result

    def _concat(self, *parts: str) -> str:
        return self.op("Concat", *parts, axis=self.layer.concat_param.axis)

    def _crop(self, x: str, _: str) -> str:
        param, shape = self.layer.crop_param, self.shapes[self.layer.top[0]]
        axes = np.arange(param.axis % len(shape), len(shape))
        starts = np.broadcast_to(list(param.offset) or [0], axes.shape)[axes > 0]
        axes = axes[axes > 0]  # The batch axis is never cropped.
        return self.op("Slice", x, starts, starts + np.array(shape)[axes], axes)

    def _slice(self, x: str) -> list[str]:
        axis = self.layer.slice_param.axis
        edges = np.cumsum([0] + [self.shapes[top][axis] for top in self.layer.top])
        return [self.op("Slice", x, [a], [b], [axis]) for a, b in zip(edges, edges[1:])]
