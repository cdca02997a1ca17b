"""The deploy net: the policy's layers, between layers that do what the driver did in numpy.

It keeps to layers that OpenCV's Caffe importer has too, which rules out Reduction and ArgMax.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from caffepg.agent.distributions import Atoms
from caffepg.agent.model import Model
from caffepg.backend import heads
from caffepg.backend.graph import Graph
from caffepg.backend.runtime import proto
from caffepg.backend.weights import Params
from caffepg.envs import normalizers
from caffepg.envs.actions import Continuous
from caffepg.envs.observations import channels_last, is_numeric
from caffepg.envs.spaces import choices, leaves
from caffepg.errors import CaffePGError

_LARGEST = float(np.finfo(np.float32).max)


def raw_shape(space: Any) -> tuple[int, ...]:
    """One row of an input: a Box as it is, and anything else as its values side by side."""
    if isinstance(space, spaces.Box) and space.shape:
        return space.shape
    return (sum(math.prod(leaf.shape) for leaf in leaves(space)),)


def build(model: Model) -> tuple[Graph, Params]:
    """A net with a batch of 1, which a caller may reshape, and its weights."""
    net, output = _Builder(model.graph.net.name), next(iter(model.distribution.outputs))
    trunk = model.graph.pruned([output]).bind(1)
    names = [name for name in model.observations.shapes if name in trunk.inputs]
    for name in names:
        net.graph.add_input(name, (1, *raw_shape(model.observations.spaces[name])))
    renames = {name: net.prepared(model, name) for name in names}
    trunk.rename({"action": "pg/hidden_action", **renames})
    for layer in trunk.layers:
        if layer.type == "Python":
            cause = "a Python layer cannot be exported, since a deployed net has stock layers only"
            raise CaffePGError(f"{trunk.where(layer.name)}: {cause}")
        if layer.type != "Input":
            net.adopt(layer, model.params)

    blob = net.reshape(output, (-1,))
    if isinstance(model.distribution, Atoms):
        blob = net.expected_returns(blob, model.actions.width, model.distribution.support)
    if isinstance(model.actions, Continuous):
        low, high = model.actions.low, model.actions.high
        if model.actions.squash:
            blob = net.affine(net.layer("TanH", blob), high / 2 - low / 2, high / 2 + low / 2)
        blob = net.clip(blob, low, high)
        if len(model.actions.space.shape) > 1:
            blob = net.reshape(blob, model.actions.space.shape)
    last = net.graph.layers[-1]
    last.name = last.top[0] = "action"  # OpenCV finds an output by its layer's name
    net.graph.check_wiring()
    return net.graph, net.params


class _Builder:
    """Each method appends layers, and returns the name of the blob that they make."""

    def __init__(self, name: str) -> None:
        self.graph = Graph(proto().NetParameter(name=name), "the deploy net")
        self.graph.places["action"] = ""  # keeps the name free
        self.params: Params = {}

    def adopt(self, layer: Any, params: Params) -> None:
        added = self.graph.add(layer)
        added.ClearField("propagate_down")
        if added.type == "LRN":  # OpenCV has other defaults than Caffe, so they are spelled out
            for field in ("local_size", "alpha", "beta", "k"):
                setattr(added.lrn_param, field, getattr(added.lrn_param, field))
        for index in itertools.takewhile(
            lambda i: f"{layer.name}.{i}" in params, itertools.count()
        ):
            self.params[f"{added.name}.{index}"] = params[f"{layer.name}.{index}"]

    def layer(self, kind: str, *bottoms: str, blobs: tuple[Any, ...] = (), **fields: Any) -> str:
        name = f"{heads.SCOPE}{kind.lower()}{len(self.graph.layers)}"
        self.graph.add(
            proto().LayerParameter(name=name, type=kind, bottom=bottoms, top=[name], **fields)
        )
        for index, blob in enumerate(blobs):
            self.params[f"{name}.{index}"] = np.asarray(blob, np.float32)
        return name

    def reshape(self, blob: str, row: tuple[int, ...], rows: int = 0) -> str:
        return self.layer("Reshape", blob, reshape_param={"shape": {"dim": [rows, *row]}})

    def slices(self, blob: str, widths: list[int], axis: int) -> list[str]:
        if len(widths) == 1:
            return [blob]
        points = list(itertools.accumulate(widths))[:-1]
        name = self.layer("Slice", blob, slice_param={"axis": axis, "slice_point": points})
        tops = self.graph.layers[-1].top
        tops[:] = [f"{name}/{index}" for index in range(len(widths))]
        return list(tops)

    def joined(self, blobs: list[str], axis: int) -> str:
        return self.layer("Concat", *blobs, concat_param={"axis": axis}) if blobs[1:] else blobs[0]

    def affine(self, blob: str, scale: Any, shift: Any) -> str:
        both = tuple(np.broadcast_arrays(np.ravel(scale), np.ravel(shift)))
        return self.layer("Scale", blob, blobs=both, scale_param={"bias_term": True})

    def dense(self, blob: str, matrix: np.ndarray, bias: np.ndarray) -> str:
        size = {"num_output": len(matrix)}
        return self.layer("InnerProduct", blob, blobs=(matrix, bias), inner_product_param=size)

    def clip(self, blob: str, low: np.ndarray, high: np.ndarray) -> str:
        """−max(−max(x, low), −high). Unlike a clip made of ReLUs, this does no rounding."""
        for bound in (low, -high):
            floor = self.affine(blob, 0, np.maximum(bound, -_LARGEST))
            blob = self.layer("Eltwise", blob, floor, eltwise_param={"operation": "MAX"})
            blob = self.layer("Power", blob, power_param={"scale": -1})
        return blob

    def prepared(self, model: Model, name: str) -> str:
        """From a raw input to what the trained net saw."""
        space, shape = model.observations.spaces[name], model.observations.shapes[name]
        blob, now = name, raw_shape(space)
        if channels_last(space):  # stock Caffe has no transpose
            frames, pixels, channels = math.prod(now[:-3]), now[-3] * now[-2], now[-1]
            planes = self.slices(self.reshape(blob, (frames, pixels, channels)), [1] * channels, 3)
            blob = self.joined([self.reshape(plane, (frames, 1, pixels)) for plane in planes], 2)
            now = (frames, channels, pixels)
        elif not all(map(is_numeric, leaves(space))):
            blob, now = self._one_hot(blob, space), (math.prod(shape),)
        if model.normalizer and name in model.normalizer.affine:
            (mean, scale), flat = model.normalizer.affine[name], (math.prod(shape),)
            blob, now = blob if now == flat else self.reshape(blob, flat), flat
            limit = np.full(flat, normalizers.CLIP)
            blob = self.clip(self.affine(self.affine(blob, 1, -mean), scale, 0), -limit, limit)
        return blob if now == shape else self.reshape(blob, shape)

    def _one_hot(self, blob: str, space: Any) -> str:
        """Entry k of a discrete value x is relu(1 − |x − k|)."""
        parts = self.slices(blob, [math.prod(leaf.shape) for leaf in leaves(space)], 1)
        for index, leaf in enumerate(leaves(space)):
            if not is_numeric(leaf):
                sizes, starts = choices(leaf)
                values = np.concatenate([start + np.arange(n) for n, start in zip(sizes, starts)])
                offsets = self.dense(parts[index], np.repeat(np.eye(len(sizes)), sizes, 0), -values)
                flipped = {"scale": -1, "shift": 1}
                closeness = self.layer("Power", self.layer("AbsVal", offsets), power_param=flipped)
                parts[index] = self.layer("ReLU", closeness)
        return self.joined(parts, 1)

    def expected_returns(self, logits: str, actions: int, support: np.ndarray) -> str:
        probs = self.layer("Softmax", self.reshape(logits, support.shape, rows=-1))
        return self.reshape(self.dense(probs, support[None], np.zeros(1)), (actions,), rows=-1)
