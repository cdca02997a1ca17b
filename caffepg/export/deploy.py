"""The deploy net: the policy's layers, between layers that do what the driver did in numpy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from caffepg.agent.model import Model
from caffepg.backend import recurrent
from caffepg.backend.builder import Builder
from caffepg.backend.graph import Graph
from caffepg.envs import normalizers
from caffepg.envs.observations import is_numeric
from caffepg.envs.spaces import choices, entries, leaves
from caffepg.errors import CaffePGError
from caffepg.export import portable

ACTION, STATE_IN, STATE_OUT = "action", "state_in", "state_out"


def raw_shape(space: Any) -> tuple[int, ...]:
    """One row of an input: a Box as it is, and anything else as its values side by side."""
    return space.shape if isinstance(space, spaces.Box) and space.shape else (entries(space),)


def outputs_of(deployed: Graph) -> list[str]:
    return [ACTION, STATE_OUT] if STATE_OUT in deployed.blobs else [ACTION]


def states_of(model: Model) -> dict[str, str]:
    """`recurrent.states`, less those of a critic."""
    return recurrent.states(model.graph.pruned(model.outputs.policy.deployed_blobs))


def build(model: Model) -> Builder:
    """A net with a batch of 1, which a caller may reshape, and its weights."""
    net, output, states = Builder(model.graph.net.name), model.outputs.policy, states_of(model)
    trunk = model.graph.pruned([*output.deployed_blobs, *states.values()]).bind(1)
    names = [name for name in model.observations.shapes if name in trunk.inputs]
    widths = [trunk.inputs[name][1] for name in states]
    if states and {STATE_IN, STATE_OUT} & set(names):
        raise CaffePGError(f"an export needs the names {STATE_IN} and {STATE_OUT} for its state")
    for name in names:
        net.graph.add_input(name, (1, *raw_shape(model.observations.spaces[name])))
    if states:
        net.graph.add_input(STATE_IN, (1, sum(widths)))
    blobs = {name: _prepared(net, model, name) for name in names}
    if states:
        blobs.update(zip(states, net.slices(STATE_IN, widths, 1)))
    for layer in trunk.layers:
        if layer.type == "Python":
            cause = "a Python layer cannot be exported, since a deployed net has stock layers only"
            raise CaffePGError(f"{trunk.where(layer.name)}: {cause}")
    portable.adopt(net, trunk, model.params, blobs)

    if states:
        net.reshape(net.joined([blobs[name] for name in states.values()], 1), (-1,))
        _name_last(net, STATE_OUT)
    output.deploy(net, {name: net.reshape(blobs[name], (-1,)) for name in output.deployed_blobs})
    _name_last(net, ACTION)
    net.graph.check_wiring()
    return net


def _name_last(net: Builder, name: str) -> None:
    last = net.graph.layers[-1]
    last.name = last.top[0] = name  # OpenCV finds an output by its layer's name
    net.graph.places[name] = net.graph.origin


def _prepared(net: Builder, model: Model, name: str) -> str:
    """From a raw input to what the trained net saw."""
    space, shape = model.observations.spaces[name], model.observations.shapes[name]
    blob, now = name, raw_shape(space)
    if name in model.observations.transposed:  # stock Caffe has no transpose
        frames, pixels, channels = math.prod(now[:-3]), now[-3] * now[-2], now[-1]
        planes = net.slices(net.reshape(blob, (frames, pixels, channels)), [1] * channels, 3)
        blob = net.joined([net.reshape(plane, (frames, 1, pixels)) for plane in planes], 2)
        now = (frames, channels, pixels)
    elif name in model.observations.indices:
        starts = model.observations.indices[name].starts
        if starts.any():
            blob, now = net.affine(net.reshape(blob, (-1,)), 1, -starts), starts.shape
    elif not all(map(is_numeric, leaves(space))):
        blob, now = _one_hot(net, blob, space), (math.prod(shape),)
    if model.normalizer and name in model.normalizer.affine:
        (mean, scale), flat = model.normalizer.affine[name], (math.prod(shape),)
        blob, now = blob if now == flat else net.reshape(blob, flat), flat
        limit = np.full(flat, normalizers.CLIP)
        blob = net.clip(net.affine(net.affine(blob, 1, -mean), scale, 0), -limit, limit)
    return blob if now == shape else net.reshape(blob, shape)


def _one_hot(net: Builder, blob: str, space: Any) -> str:
    parts = net.slices(blob, [math.prod(leaf.shape) for leaf in leaves(space)], 1)
    for index, leaf in enumerate(leaves(space)):
        if not is_numeric(leaf):
            parts[index] = net.one_hot(parts[index], *choices(leaf))
    return net.joined(parts, 1)
