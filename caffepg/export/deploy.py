"""The deploy net: the policy's layers, between layers that do what the driver did in numpy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from caffepg.agent.model import Model
from caffepg.backend.builder import Builder
from caffepg.envs import normalizers
from caffepg.envs.observations import is_numeric
from caffepg.envs.spaces import choices, leaves
from caffepg.errors import CaffePGError
from caffepg.export import portable


def raw_shape(space: Any) -> tuple[int, ...]:
    """One row of an input: a Box as it is, and anything else as its values side by side."""
    if isinstance(space, spaces.Box) and space.shape:
        return space.shape
    return (sum(math.prod(leaf.shape) for leaf in leaves(space)),)


def build(model: Model) -> Builder:
    """A net with a batch of 1, which a caller may reshape, and its weights."""
    net, output = Builder(model.graph.net.name), model.outputs.policy
    trunk = model.graph.pruned([output.deployed_blob]).bind(1)
    names = [name for name in model.observations.shapes if name in trunk.inputs]
    for name in names:
        net.graph.add_input(name, (1, *raw_shape(model.observations.spaces[name])))
    blobs = {name: _prepared(net, model, name) for name in names}
    for layer in trunk.layers:
        if layer.type == "Python":
            cause = "a Python layer cannot be exported, since a deployed net has stock layers only"
            raise CaffePGError(f"{trunk.where(layer.name)}: {cause}")
    portable.adopt(net, trunk, model.params, blobs)

    output.deploy(net, net.reshape(blobs[output.deployed_blob], (-1,)))
    last = net.graph.layers[-1]
    last.name = last.top[0] = "action"  # OpenCV finds an output by its layer's name
    net.graph.check_wiring()
    return net


def _prepared(net: Builder, model: Model, name: str) -> str:
    """From a raw input to what the trained net saw."""
    space, shape = model.observations.spaces[name], model.observations.shapes[name]
    blob, now = name, raw_shape(space)
    if name in model.observations.transposed:  # stock Caffe has no transpose
        frames, pixels, channels = math.prod(now[:-3]), now[-3] * now[-2], now[-1]
        planes = net.slices(net.reshape(blob, (frames, pixels, channels)), [1] * channels, 3)
        blob = net.joined([net.reshape(plane, (frames, 1, pixels)) for plane in planes], 2)
        now = (frames, channels, pixels)
    elif not all(map(is_numeric, leaves(space))):
        blob, now = _one_hot(net, blob, space), (math.prod(shape),)
    if model.normalizer and name in model.normalizer.affine:
        (mean, scale), flat = model.normalizer.affine[name], (math.prod(shape),)
        blob, now = blob if now == flat else net.reshape(blob, flat), flat
        limit = np.full(flat, normalizers.CLIP)
        blob = net.clip(net.affine(net.affine(blob, 1, -mean), scale, 0), -limit, limit)
    return blob if now == shape else net.reshape(blob, shape)


def _one_hot(net: Builder, blob: str, space: Any) -> str:
    """Entry k of a discrete value x is relu(1 − |x − k|)."""
    parts = net.slices(blob, [math.prod(leaf.shape) for leaf in leaves(space)], 1)
    for index, leaf in enumerate(leaves(space)):
        if not is_numeric(leaf):
            sizes, starts = choices(leaf)
            values = np.concatenate([start + np.arange(n) for n, start in zip(sizes, starts)])
            offsets = net.dense(parts[index], np.repeat(np.eye(len(sizes)), sizes, 0), -values)
            flipped = {"scale": -1, "shift": 1}
            closeness = net.layer("Power", net.layer("AbsVal", offsets), power_param=flipped)
            parts[index] = net.layer("ReLU", closeness)
    return net.joined(parts, 1)
