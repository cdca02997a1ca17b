"""A policy's layers, behind layers that do to raw observations what the driver does in numpy."""

from __future__ import annotations

import math
from typing import Any, Protocol, Sequence

import numpy as np
from gymnasium import spaces

from caffepg.backend.params import Params
from caffepg.backend.prototxt import recurrent
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.envs.normalizers import ObservationNormalizer
from caffepg.errors import CaffePGError
from caffepg.interop.portable import layers
from caffepg.interop.portable.operators import UnsupportedLayer
from caffepg.spaces.observations import Observations, is_numeric
from caffepg.spaces.structure import choices, entries, leaves

STATE_IN, STATE_OUT = "state_in", "state_out"


class Source(Protocol):
    """A model."""

    graph: Graph
    params: Params
    observations: Observations
    normalizer: ObservationNormalizer | None


def raw_shape(space: Any) -> tuple[int, ...]:
    """One row of an input: a Box as it is, and anything else as its values side by side."""
    return space.shape if isinstance(space, spaces.Box) and space.shape else (entries(space),)


def states_for(model: Source, outputs: Sequence[str]) -> dict[str, str]:
    """Those of `recurrent.states` that `outputs` depend on."""
    return recurrent.states(model.graph.pruned(outputs))


def build(
    model: Source, outputs: Sequence[str], params: Params, with_stops: bool = False
) -> tuple[Builder, dict[str, str]]:
    """A net with a batch of 1, and its name for each of `outputs`, made flat. A recurrent one has
    STATE_IN and STATE_OUT. `with_stops` keeps each `propagate_down: false`."""
    net, states = Builder(model.graph.net.name), states_for(model, outputs)
    trunk = model.graph.pruned([*outputs, *states.values()]).bind(1)
    observations = model.observations
    names = [name for name in observations.shapes if name in trunk.inputs]
    for layer in trunk.layers:
        if layer.type == "Python":
            raise UnsupportedLayer(f"{trunk.where(layer.name)}: a Python layer")
    if states and {STATE_IN, STATE_OUT} & set(names):
        raise CaffePGError(f"an export needs the names {STATE_IN} and {STATE_OUT} for its state")

    for name in names:
        net.graph.add_input(name, (1, *raw_shape(observations.spaces[name])))
    others = [name for name in trunk.inputs if name not in names and name not in states]
    for name in others:  # a critic's action
        net.graph.add_input(name, trunk.inputs[name])
    blobs = dict(zip(others, others))
    if states:
        widths = [trunk.inputs[name][1] for name in states]
        net.graph.add_input(STATE_IN, (1, sum(widths)))
        blobs.update(zip(states, net.slices(STATE_IN, widths, 1)))
    blobs.update({name: _prepared(net, observations, model.normalizer, name) for name in names})

    layers.adopt(net, trunk, params, blobs, with_stops)
    if states:
        net.reshape(net.joined([blobs[name] for name in states.values()], 1), (-1,))
        net.name_last(STATE_OUT)
    return net, {name: net.reshape(blobs[name], (-1,)) for name in outputs}


def _prepared(
    net: Builder, observations: Observations, normalizer: ObservationNormalizer | None, name: str
) -> str:
    """From a raw input to what the trained net saw."""
    space, shape = observations.spaces[name], observations.shapes[name]
    blob, now = name, raw_shape(space)
    if name in observations.transposed:  # stock Caffe has no transpose
        frames, pixels, channels = math.prod(now[:-3]), now[-3] * now[-2], now[-1]
        planes = net.slices(net.reshape(blob, (frames, pixels, channels)), [1] * channels, 3)
        blob = net.joined([net.reshape(plane, (frames, 1, pixels)) for plane in planes], 2)
        now = (frames, channels, pixels)
    elif name in observations.indices:
        starts = observations.indices[name].starts
        if starts.any():
            blob, now = net.affine(net.reshape(blob, (-1,)), 1, -starts), starts.shape
    elif not all(map(is_numeric, leaves(space))):
        blob, now = _one_hot(net, blob, space), (math.prod(shape),)
    if normalizer and name in normalizer.affine:
        (mean, scale), flat = normalizer.affine[name], (math.prod(shape),)
        blob, now = blob if now == flat else net.reshape(blob, flat), flat
        limit = np.full(flat, normalizer.clip)
        blob = net.clip(net.affine(net.affine(blob, 1, -mean), scale, 0), -limit, limit)
    return blob if now == shape else net.reshape(blob, shape)


def _one_hot(net: Builder, blob: str, space: Any) -> str:
    parts = net.slices(blob, [math.prod(leaf.shape) for leaf in leaves(space)], 1)
    for index, leaf in enumerate(leaves(space)):
        if not is_numeric(leaf):
            parts[index] = net.one_hot(parts[index], *choices(leaf))
    return net.joined(parts, 1)
