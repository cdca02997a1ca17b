"""Rewrites a user's layers in a canonical form that Caffe, OpenCV and operators.py read alike.

OpenCV's importer skips the fields that it does not know, and it has defaults of its own. So the
canonical form spells out the defaults, counts axes from the front, and builds a rare kind of layer
from common layers.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, Sequence

import numpy as np

from caffepg.backend import probe
from caffepg.backend.params import Params, of_layer
from caffepg.backend.prototxt import recurrent
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph

_SAME_AS = {"Flatten": "Reshape", "Deconvolution": "Convolution", "Bias": "Scale", "RNN": "LSTM"}
_TINY = 1e-36  # This is added to a variance, because the slope of a square root is infinite at 0.


def append_canonical(
    net: Builder, trunk: Graph, params: Params, names: dict[str, str], keep_stops: bool
) -> None:
    """Append the layers of `trunk` to `net` in their canonical form.

    `names` maps each blob of `trunk` to the blob of `net` that holds its value, and is updated.
    With `keep_stops`, each `propagate_down: false` becomes a layer of its own.
    """
    rewriter = _Rewriter(net, probe.shapes(trunk).blobs, names, keep_stops)
    for layer in trunk.layers:
        if layer.type != "Input" and layer.top[0] not in (recurrent.CONT, recurrent.CONT_STEPS):
            first = len(net.graph.layers)
            rewriter.add(layer, of_layer(params, layer.name))
            for added in net.graph.layers[first:]:
                net.sources[added.name] = trunk.where(layer.name)


def _sizes(param: Any, name: str, default: int, axes: int = 2) -> list[int]:
    """Return a size for each axis. Caffe takes one `pad`, several, or `pad_h` and `pad_w`."""
    stem = name.replace("_size", "")
    if hasattr(param, f"{stem}_h") and any(param.HasField(f"{stem}_{axis}") for axis in "hw"):
        return [getattr(param, f"{stem}_{axis}") for axis in "hw"]
    value = getattr(param, name)
    values = [value] if isinstance(value, int) else list(value) or [default]
    return values * axes if len(values) == 1 else values


def _window(kernel: Any, stride: Any, pad: Any) -> dict[str, int]:
    sizes = {"kernel": kernel, "stride": stride, "pad": pad}
    return {f"{name}_{a}": int(n) for name, pair in sizes.items() for a, n in zip("hw", pair)}


class _Rewriter:
    """Rewrites one layer at a time, with a method `_<type>` for each type that needs rewriting.

    Such a method takes the names of the layer's bottoms, and returns the name or names of its tops.
    """

    def __init__(
        self, net: Builder, shapes: dict[str, list[int]], names: dict[str, str], keep_stops: bool
    ) -> None:
        self.net, self.shapes, self.names, self.keep_stops = net, shapes, names, keep_stops

    def add(self, layer: Any, blobs: list[np.ndarray]) -> None:
        self.layer, self.blobs = layer, blobs
        self.shape = self.shapes[(layer.bottom or layer.top)[0]]
        self.top_shape = self.shapes[layer.top[0]]
        method = getattr(self, f"_{_SAME_AS.get(layer.type, layer.type).lower()}", self.unchanged)
        bottoms = [self.names[name] for name in layer.bottom if name != recurrent.CONT_STEPS]
        for index, propagates in enumerate(layer.propagate_down if self.keep_stops else ()):
            if not propagates:
                bottoms[index] = self.net.layer("Power", bottoms[index], propagate_down=[False])
        tops = method(*bottoms)
        self.names.update(zip(layer.top, [tops] if isinstance(tops, str) else tops))

    def unchanged(self, *bottoms: str) -> list[str]:
        """Append the layer as it is, without the settings for training or for other layer types."""
        own = f"{self.layer.type.lower()}param"
        fields = {
            field.name: value
            for field, value in self.layer.ListFields()
            if field.name.replace("_", "") == own
        }
        return self.rewritten(self.layer.type, *bottoms, blobs=self.blobs, **fields)

    def rewritten(self, kind: str, *bottoms: str, blobs: Any = (), **fields: Any) -> list[str]:
        """Append a layer under the current layer's name, and its tops' names where free."""
        layer = type(self.layer)(name=self.layer.name, type=kind, bottom=bottoms, **fields)
        taken = {"action", "state_out", *self.net.graph.blobs}
        for top in self.layer.top:
            if top in self.layer.bottom and bottoms == (top,) and self._is_only_name(top):
                layer.top.append(top)  # The layer stays in place.
                continue
            while top in taken:
                top += "_"
            taken.add(top)
            layer.top.append(top)
        self.net.adopt(layer, blobs)
        return list(layer.top)

    def _is_only_name(self, blob: str) -> bool:
        """Return whether just one blob of the trunk refers to `blob`, which may then be changed."""
        return list(self.names.values()).count(blob) == 1

    def axis(self, axis: int) -> int:
        return axis + len(self.shape) if axis < 0 else axis

    def shaped(self, x: str, shape: list[int], wanted: list[int]) -> str:
        """Reshape `x` from `shape` to `wanted`, so that the batch size stays free."""
        if shape == wanted:
            return x
        return self.net.reshape(x, tuple(wanted[1:]), 0 if shape[0] == wanted[0] else -1)

    def power(self, x: str, power: float = 1, scale: float = 1, shift: float = 0) -> str:
        if (power, scale, shift) == (1, 1, 0):
            return x
        param = {"power": power, "scale": scale, "shift": shift}
        return self.net.layer("Power", x, power_param=param)

    def times(self, x: str, other: str) -> str:
        """Multiply `x` by `other`, which has the first axes of `x` and is broadcast to the rest."""
        return self.net.layer("Scale", x, other, scale_param={"axis": 0})

    def plus(self, x: str, other: str) -> str:
        """Add `other` to `x`, with the broadcasting of `times`."""
        return self.net.eltwise("SUM", x, self.times(self.power(x, scale=0, shift=1), other))

    def _reshape(self, x: str) -> Any:
        if not (self.shape and self.top_shape):
            return self.unchanged(x)
        dims = [0 if self.shape[0] == self.top_shape[0] else -1, *self.top_shape[1:]]
        return self.rewritten("Reshape", x, reshape_param={"shape": {"dim": dims}})

    def _split(self, x: str) -> list[str]:
        return [x] * len(self.layer.top)

    def _concat(self, *parts: str) -> Any:
        param = self.layer.concat_param
        axis = param.concat_dim if param.HasField("concat_dim") else self.axis(param.axis)
        return self.rewritten("Concat", *parts, concat_param={"axis": axis}) if parts[1:] else parts

    def _tile(self, x: str) -> str:
        param = self.layer.tile_param
        return self.net.joined([x] * param.tiles, self.axis(param.axis))

    def _slice(self, x: str) -> Any:
        param = self.layer.slice_param
        axis = param.slice_dim if param.HasField("slice_dim") else self.axis(param.axis)
        points = list(itertools.accumulate(self.shapes[top][axis] for top in self.layer.top))[:-1]
        if not axis:  # The slice points would depend on the batch size.
            return self.unchanged(x)
        settings = {"axis": axis, "slice_point": points}
        return self.rewritten("Slice", x, slice_param=settings) if points else x

    def _softmax(self, x: str) -> list[str]:
        axis = self.axis(self.layer.softmax_param.axis)
        return self.rewritten("Softmax", x, softmax_param={"axis": axis})

    def _prelu(self, x: str) -> list[str]:
        return self.rewritten("PReLU", x, blobs=[np.broadcast_to(self.blobs[0], self.shape[1:2])])

    def _eltwise(self, *terms: str) -> list[str]:
        param = self.layer.eltwise_param
        if param.operation == param.SUM or not param.coeff:
            return self.unchanged(*terms)
        # Caffe ignores the coefficients of a maximum.
        return self.rewritten("Eltwise", *terms, eltwise_param={"operation": param.operation})

    def _log(self, x: str) -> str:
        param = self.layer.log_param
        (x,) = self.rewritten("Log", self.power(x, 1, param.scale, param.shift))
        return x if param.base == -1 else self.power(x, scale=1 / math.log(param.base))

    def _innerproduct(self, x: str) -> list[str]:
        param, (matrix, *bias) = self.layer.inner_product_param, self.blobs
        settings = {"num_output": param.num_output, "bias_term": param.bias_term}
        settings["axis"] = self.axis(param.axis)
        blobs = [matrix.T if param.transpose else matrix, *bias]
        return self.rewritten("InnerProduct", x, blobs=blobs, inner_product_param=settings)

    def _lstm(self, *bottoms: str) -> list[str]:
        """Rewrite one step of an LSTM or an RNN. With one stream, the time axis is the batch."""
        x, *states = (self.net.reshape(blob, (-1,)) for blob in bottoms)
        cell = lstm if self.layer.type == "LSTM" else rnn
        return [self.net.reshape(top, (1, -1)) for top in cell(self.net, x, states, self.blobs)]

    def _embed(self, x: str) -> str:
        """Multiply one-hot rows by the table, so that no index can read outside the table."""
        table, *bias = self.blobs
        hot = self.net.one_hot(self.net.reshape(x, (1,), rows=-1), [len(table)], [0])
        rows = self.net.dense(hot, table.T, *bias)
        return self.net.reshape(rows, tuple(self.top_shape[1:]), rows=-1)

    def _dummydata(self) -> Any:
        """Make a constant the bias of a product with zeros, so that it follows the batch size."""
        fillers = self.layer.dummy_data_param.data_filler
        is_constant = all(filler.type == "constant" for filler in fillers)
        if self.layer.top[1:] or self.shape[:1] != [1] or not is_constant:
            return self.unchanged()
        sizes = {name: math.prod(shape) for name, shape in self.net.graph.inputs.items()}
        smallest = min(sizes, key=sizes.__getitem__)
        values = np.full(math.prod(self.shape), fillers[0].value if fillers else 0)
        x = self.net.dense(smallest, np.zeros((len(values), sizes[smallest])), values)
        return self.net.reshape(x, tuple(self.shape[1:]))

    def _reduction(self, x: str) -> Any:
        param = self.layer.reduction_param
        if not self.top_shape:
            return self.unchanged(x)
        if param.operation == param.ASUM:
            x = self.net.layer("AbsVal", x)
        elif param.operation == param.SUMSQ:
            x = self.power(x, 2)
        rows = math.prod(self.top_shape)
        size = math.prod(self.shape) // rows
        factor = param.coeff / (size if param.operation == param.MEAN else 1)
        x = self.shaped(x, self.shape, [rows, size])
        x = self.net.dense(x, np.full((1, size), factor))
        return self.shaped(x, [rows, 1], self.top_shape)

    def _convolution(self, *bottoms: str) -> Any:
        param, (kernel, *bias) = self.layer.convolution_param, self.blobs
        axis = self.axis(param.axis)
        axes = len(self.shape) - axis - 1
        if axes > 2 or not axis or bottoms[1:]:
            return self.unchanged(*bottoms)
        # Both shapes get four axes. A missing height or width becomes 1.
        source, target = (
            [math.prod(shape[:axis]), shape[axis], *[1, 1, *shape[axis + 1 :]][-2:]]
            for shape in (self.shape, self.top_shape)
        )
        stride, pad, dilation = (
            np.array([default, default, *_sizes(param, name, default, axes)][-2:])
            for name, default in (("stride", 1), ("pad", 0), ("dilation", 1))
        )
        kernel = kernel.reshape(*kernel.shape[:2], *[1, 1, *kernel.shape[2:]][-2:])
        if self.layer.type == "Deconvolution":  # OpenCV's Deconvolution has no dilation.
            reach = (np.array(kernel.shape[2:]) - 1) * dilation + 1
            spread = np.zeros((*kernel.shape[:2], *reach))
            spread[..., :: dilation[0], :: dilation[1]] = kernel
            kernel, dilation = spread, np.ones(2, int)
            if reach.max() == 1 and pad.any():  # OpenCV ignores the pad of a 1 × 1 kernel.
                kernel, pad = np.pad(kernel, [(0, 0), (0, 0), (1, 1), (1, 1)]), pad + 1
        else:  # Caffe lets a lone window reach past the padding, where it reads zeros.
            padded = source[2:] + 2 * pad
            fitting = (padded - 1) // dilation + 1
            stride = np.where(fitting < kernel.shape[2:], dilation, stride)
            kernel = kernel[..., : fitting[0], : fitting[1]]
        settings: dict[str, Any] = _window(kernel.shape[2:], stride, pad)
        settings.update(num_output=param.num_output, bias_term=param.bias_term, group=param.group)
        settings["dilation"] = dilation.tolist()
        x = self.shaped(bottoms[0], self.shape, source)
        (x,) = self.rewritten(self.layer.type, x, blobs=[kernel, *bias], convolution_param=settings)
        if self.layer.type == "Deconvolution":
            # Without a Reshape here, OpenCV would fold a following Scale or BatchNorm into the
            # kernel, and would do so again for each new batch size.
            x = self.net.reshape(x, tuple(target[1:]))
        return self.shaped(x, target, self.top_shape)

    def _pooling(self, x: str) -> list[str]:
        param = self.layer.pooling_param
        if param.global_pooling:  # OpenCV has no default for `pool`.
            whole = {"pool": param.pool, "global_pooling": True}
            return self.rewritten("Pooling", x, pooling_param=whole)
        if len(self.shape) != 4:
            return self.unchanged(x)
        kernel, stride, pad = (_sizes(param, name, 0) for name in ("kernel_size", "stride", "pad"))
        padded = np.add(self.shape[2:], np.multiply(2, pad))  # A lone window may be larger.
        window = _window(np.minimum(kernel, padded), stride, pad)
        return self.rewritten("Pooling", x, pooling_param={"pool": param.pool, **window})

    def _spp(self, x: str) -> str:
        param, size, levels = self.layer.spp_param, np.array(self.shape[2:]), []
        for bins in 2 ** np.arange(param.pyramid_height):
            kernel = -(-size // bins)
            window = _window(kernel, kernel, (kernel * bins - size + 1) // 2)
            level = self.net.layer("Pooling", x, pooling_param={"pool": param.pool, **window})
            levels.append(level if param.pyramid_height == 1 else self.net.reshape(level, (-1,)))
        return self.net.joined(levels, 1)

    def _mvn(self, x: str) -> str:
        param = self.layer.mvn_param
        groups = [self.shape[0], 1 if param.across_channels else math.prod(self.shape[1:2])]
        planes = [*groups, 1, math.prod(self.shape) // math.prod(groups)]

        def mean(blob: str) -> str:
            whole = {"pool": "AVE", "global_pooling": True}
            return self.net.reshape(self.net.layer("Pooling", blob, pooling_param=whole), (-1,))

        x = self.shaped(x, self.shape, planes)
        x = self.plus(x, self.power(mean(x), scale=-1))
        if param.normalize_variance:
            deviation = self.power(mean(self.power(x, 2)), 0.5, shift=_TINY)
            x = self.times(x, self.power(deviation, -1, shift=param.eps))
        return self.shaped(x, planes, self.top_shape)  # An MVN's top always has four axes.

    def _lrn(self, x: str) -> Any:
        """Compute x · (k + alpha · the local mean of x²) ^ −beta. Within a channel, k is 1."""
        param = self.layer.lrn_param
        size, within = param.local_size, param.norm_region == param.WITHIN_CHANNEL
        if not within and param.k == 1 and param.alpha > 0 and param.beta > 0:
            settings = {"local_size": size, "alpha": param.alpha, "beta": param.beta}
            return self.rewritten("LRN", x, lrn_param=settings)
        planes = self.shape if within else [self.shape[0], 1, self.shape[1], -1]
        kernel = np.array([size, size if within else 1])
        mean = {"pool": "AVE", **_window(kernel, (1, 1), kernel // 2)}
        squares = self.shaped(self.power(x, 2), self.shape, planes)
        nearby = self.net.layer("Pooling", squares, pooling_param=mean)
        nearby = self.shaped(nearby, planes, self.shape)
        factor = self.power(nearby, -param.beta, param.alpha, 1 if within else param.k)
        return self.net.eltwise("PROD", x, factor)

    def _scale(self, x: str, other: str | None = None) -> Any:
        """Rewrite a Scale or a Bias. A second bottom may take the place of the first parameter."""
        scales = self.layer.type == "Scale"
        axis = self.axis((self.layer.scale_param if scales else self.layer.bias_param).axis)
        operand = self.shapes[self.layer.bottom[1]] if other else list(self.blobs[0].shape)
        by_row = bool(operand) and not axis
        if len(self.shape) < 2 or by_row != bool(other) or (other and self.blobs):
            return self.unchanged(x, *[other] if other else [])
        if other and operand == self.shape:
            return self.net.eltwise("PROD" if scales else "SUM", x, other)
        if other:
            return self.times(x, other) if scales else self.plus(x, other)

        # The Scale gets a factor and a term for each channel or, if needed, for each value.
        last = axis + len(operand) if operand else 2
        flat = [self.shape[0], math.prod(self.shape[1:last]), *self.shape[last:]]
        factor, term, *_ = [*self.blobs, np.zeros(())] if scales else [np.ones(()), *self.blobs]
        blobs = [np.broadcast_to(part, self.shape[1:last]).ravel() for part in (factor, term)]
        x = self.shaped(x, self.shape, flat)
        (x,) = self.rewritten("Scale", x, blobs=blobs, scale_param={"bias_term": True})
        return self.shaped(x, flat, self.shape)


def lstm(net: Builder, x: str, states: Sequence[str], blobs: Sequence[np.ndarray]) -> list[str]:
    """Append one step of Caffe's LSTM on flat rows, and return the output and the next states."""
    (h, c), (w_x, bias, w_h) = states, blobs
    gates = net.layer("Eltwise", net.dense(x, w_x, bias), net.dense(h, w_h))
    *sigmoids, candidate = net.slices(gates, [len(bias) // 4] * 4, axis=1)
    input_gate, forget_gate, output_gate = (net.layer("Sigmoid", gate) for gate in sigmoids)

    remembered = net.eltwise("PROD", forget_gate, c)
    added = net.eltwise("PROD", input_gate, net.layer("TanH", candidate))
    c = net.layer("Eltwise", remembered, added)
    h = net.eltwise("PROD", output_gate, net.layer("TanH", c))
    return [h, h, c]


def rnn(net: Builder, x: str, states: Sequence[str], blobs: Sequence[np.ndarray]) -> list[str]:
    """Append one step of Caffe's RNN on flat rows, and return the output and the next state."""
    (h,), (w_x, bias, w_h, w_out, out_bias) = states, blobs
    h = net.layer("TanH", net.layer("Eltwise", net.dense(x, w_x, bias), net.dense(h, w_h)))
    return [net.layer("TanH", net.dense(h, w_out, out_bias)), h]
