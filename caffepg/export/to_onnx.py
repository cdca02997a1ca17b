"""The deploy net as an ONNX graph with a free batch size. One method converts each layer type."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from caffepg.backend import probe
from caffepg.backend.graph import Graph
from caffepg.backend.params import Params
from caffepg.errors import CaffePGError, optional_import

_OPSET = 13
_PLAIN = {"TanH": "Tanh", "Sigmoid": "Sigmoid", "AbsVal": "Abs", "BNLL": "Softplus"}
_SAME_AS = {"Flatten": "Reshape", "Deconvolution": "Convolution", "Bias": "Scale"}


def convert(graph: Graph, params: Params) -> bytes:
    onnx = optional_import("onnx", "onnx")
    optional_import("onnx.numpy_helper", "onnx")
    converter = _Converter(onnx, params, probe.shapes(graph).blobs)
    for layer in graph.layers:
        if layer.type != "Input":
            converter.add(layer, graph.where(layer.name))

    def declared(name: str) -> Any:
        shape = ["batch", *converter.shapes[name][1:]]
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    nodes = [
        *converter.nodes,
        onnx.helper.make_node("Identity", [converter.now["action"]], ["action"]),
    ]
    inputs, outputs = [declared(name) for name in graph.inputs], [declared("action")]
    body = onnx.helper.make_graph(nodes, "policy", inputs, outputs, converter.constants)
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    model = onnx.helper.make_model(body, producer_name="caffepg", opset_imports=opsets)
    model.ir_version = 7  # the one that goes with this opset
    return model.SerializeToString()


def _pair(param: Any, name: str, default: int) -> list[int]:
    """Caffe writes a 2-D size as `pad`, as `pad` twice, or as `pad_h` and `pad_w`."""
    stem = name.replace("_size", "")
    if hasattr(param, f"{stem}_h") and any(param.HasField(f"{stem}_{axis}") for axis in "hw"):
        return [getattr(param, f"{stem}_{axis}") for axis in "hw"]
    value = getattr(param, name)
    values = [value] if isinstance(value, int) else list(value) or [default]
    return values * 2 if len(values) == 1 else values


class _Converter:
    def __init__(self, onnx: Any, params: Params, shapes: dict[str, list[int]]) -> None:
        self.onnx, self.params, self.shapes = onnx, params, shapes
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.now: dict[str, str] = {}  # each blob's latest value; ONNX has no in-place layers

    def add(self, layer: Any, where: str) -> None:
        method = getattr(self, f"_{_SAME_AS.get(layer.type, layer.type).lower()}", None)
        if method is None and layer.type not in _PLAIN:
            raise CaffePGError(f"{where}: a {layer.type} layer cannot be written as ONNX")
        self.layer, self.shape = layer, self.shapes[(layer.bottom or layer.top)[0]]
        bottoms = [self.now.get(name, name) for name in layer.bottom]
        if layer.type in ("Convolution", "Deconvolution", "Pooling") and len(self.shape) != 4:
            raise CaffePGError(f"{where}: only its 2-D form can be written as ONNX")
        tops = method(*bottoms) if method else self.op(_PLAIN[layer.type], *bottoms)
        self.now.update(zip(layer.top, [tops] if isinstance(tops, str) else tops))

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a name becomes a constant."""
        names = [name if isinstance(name, str) else self.constant(name) for name in inputs]
        output = f"pg/node{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(kind, names, [output], **attributes))
        return output

    def constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"pg/constant{len(self.constants)}"
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    @property
    def blobs(self) -> list[np.ndarray]:
        names = [f"{self.layer.name}.{index}" for index in range(3)]
        return [self.params[name] for name in names if name in self.params]

    def along(self, array: np.ndarray, axis: int) -> np.ndarray:
        """Caffe broadcasts from `axis` on, and ONNX from the last axis back."""
        trailing = len(self.shape) - axis % len(self.shape) - array.ndim
        return array.reshape(array.shape + (1,) * trailing)

    def scaled(self, x: str, param: Any) -> str:
        return self.op("Add", self.op("Mul", x, float(param.scale)), float(param.shift))

    def _reshape(self, x: str) -> str:
        return self.op("Reshape", x, [-1, *self.shapes[self.layer.top[0]][1:]])

    def _split(self, x: str) -> list[str]:
        return [x] * len(self.layer.top)

    def _innerproduct(self, x: str) -> str:
        matrix, *bias = self.blobs
        matrix = matrix if self.layer.inner_product_param.transpose else matrix.T
        return self._reshape(
            self.op("Gemm", self.op("Reshape", x, [-1, len(matrix)]), matrix, *bias)
        )

    def _convolution(self, x: str) -> str:
        param = self.layer.convolution_param
        kind = "Conv" if self.layer.type == "Convolution" else "ConvTranspose"
        steps = {"strides": _pair(param, "stride", 1), "dilations": _pair(param, "dilation", 1)}
        return self.op(
            kind, x, *self.blobs, group=param.group, pads=_pair(param, "pad", 0) * 2, **steps
        )

    def _pooling(self, x: str) -> str:
        param = self.layer.pooling_param
        kind = "MaxPool" if param.pool == param.MAX else "AveragePool"
        if param.global_pooling:
            return self.op(f"Global{kind}", x)
        kernel, stride, pad = (
            np.array(_pair(param, n, 0)) for n in ("kernel_size", "stride", "pad")
        )
        # Caffe rounds the output's size up, so its last window may reach past the padding.
        reach = (np.array(self.shapes[self.layer.top[0]][2:]) - 1) * stride + kernel
        overhang = np.maximum(reach - self.shape[2:] - 2 * pad, 0)
        filler = 0.0 if kind == "AveragePool" else -math.inf  # the mean counts the padding
        padded = self.op("Pad", x, [0, 0, *pad, 0, 0, *pad], filler)
        window = {"kernel_shape": kernel.tolist(), "strides": stride.tolist()}
        return self.op(kind, padded, pads=[0, 0, *overhang.tolist()], **window)

    def _lrn(self, x: str) -> str:
        p = self.layer.lrn_param
        return self.op("LRN", x, size=p.local_size, alpha=p.alpha, beta=p.beta, bias=float(p.k))

    def _relu(self, x: str) -> str:
        slope = self.layer.relu_param.negative_slope
        return self.op("LeakyRelu", x, alpha=slope) if slope else self.op("Relu", x)

    def _prelu(self, x: str) -> str:
        return self.op("PRelu", x, self.along(self.blobs[0], 1))

    def _elu(self, x: str) -> str:
        return self.op("Elu", x, alpha=float(self.layer.elu_param.alpha))

    def _softmax(self, x: str) -> str:
        return self.op("Softmax", x, axis=self.layer.softmax_param.axis)

    def _power(self, x: str) -> str:
        param = self.layer.power_param
        base = self.scaled(x, param)
        return base if param.power == 1 else self.op("Pow", base, float(param.power))

    def _exp(self, x: str) -> str:
        param = self.layer.exp_param
        power = self.scaled(x, param)
        return (
            self.op("Exp", power) if param.base == -1 else self.op("Pow", float(param.base), power)
        )

    def _log(self, x: str) -> str:
        param = self.layer.log_param
        value = self.op("Log", self.scaled(x, param))
        return value if param.base == -1 else self.op("Div", value, math.log(param.base))

    def _scale(self, x: str, other: str | None = None) -> str:
        """Bias too. The first operand may be a second bottom in place of a blob."""
        scales = self.layer.type == "Scale"
        axis = (self.layer.scale_param if scales else self.layer.bias_param).axis
        operands: list[Any] = [self.along(blob, axis) for blob in self.blobs]
        if other:
            like = self.along(np.empty(self.shapes[self.layer.bottom[1]]), axis)
            operands.insert(0, self.op("Reshape", other, [-1, *like.shape[1:]]))
        for kind, operand in zip(["Mul", "Add"] if scales else ["Add"], operands):
            x = self.op(kind, x, operand)
        return x

    def _batchnorm(self, x: str) -> str:
        mean, variance, count = self.blobs
        deviation = np.sqrt(variance / count + self.layer.batch_norm_param.eps)
        return self.op(
            "Div", self.op("Sub", x, self.along(mean / count, 1)), self.along(deviation, 1)
        )

    def _eltwise(self, *terms: str) -> str:
        param = self.layer.eltwise_param
        scaled = [self.op("Mul", x, float(c)) for x, c in zip(terms, param.coeff)] or list(terms)
        kind = {param.SUM: "Add", param.PROD: "Mul", param.MAX: "Max"}[param.operation]
        for term in scaled[1:]:
            scaled[0] = self.op(kind, scaled[0], term)
        return scaled[0]

    def _concat(self, *parts: str) -> str:
        param = self.layer.concat_param
        return self.op(
            "Concat", *parts, axis=param.concat_dim if param.HasField("concat_dim") else param.axis
        )

    def _slice(self, x: str) -> list[str]:
        param = self.layer.slice_param
        axis = param.slice_dim if param.HasField("slice_dim") else param.axis
        edges = np.cumsum([0] + [self.shapes[top][axis] for top in self.layer.top])
        return [self.op("Slice", x, [a], [b], [axis]) for a, b in zip(edges, edges[1:])]
