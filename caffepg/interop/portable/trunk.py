"""Builds a net that takes raw observations: preprocessing layers, and then the policy's layers.

The preprocessing layers do what training does in numpy. They move an image's channels, encode
discrete values and normalise.
"""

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

ACTION, STATE_IN, STATE_OUT = "action", "state_in", "state_out"
_COARSEST_STEP = 0.1  # between neighbouring float32 inputs, in standard deviations


class Source(Protocol):
    """A net that reads an env's observations, such as an agent's model or its critic."""

    graph: Graph
    params: Params
    observations: Observations
    normalizer: ObservationNormalizer | None


def raw_shape(space: Any) -> tuple[int, ...]:
    """Return the shape of one row of a raw input. A Box keeps its shape; other spaces are flat."""
    return space.shape if isinstance(space, spaces.Box) and space.shape else (entries(space),)


def input_names(observations: Observations) -> dict[str, str]:
    """Map each input of the trained net to its name in the net that `build` returns.

    The name is the same, unless it is a key of the observation that is also one of our own names.
    """
    names = {}
    for key in observations.shapes:
        name = key
        if key in (ACTION, STATE_IN, STATE_OUT):
            while name in observations.shapes:
                name = f"obs_{name}"
        names[key] = name
    return names


def states_for(model: Source, outputs: Sequence[str]) -> dict[str, str]:
    """Return the entries of `recurrent.states` that `outputs` depend on."""
    return recurrent.states(model.graph.pruned(outputs))


def build(
    model: Source, outputs: Sequence[str], params: Params, keep_stops: bool = False
) -> tuple[Builder, dict[str, str]]:
    """Return a net with a batch size of 1, and the name of its flat blob for each of `outputs`.

    A recurrent net gets the input STATE_IN and the output STATE_OUT. With `keep_stops`, the net
    keeps each `propagate_down: false`.
    """
    net, states = Builder(model.graph.net.name), states_for(model, outputs)
    trunk = model.graph.pruned([*outputs, *states.values()]).bind(1)
    observations = model.observations
    names = {key: name for key, name in input_names(observations).items() if key in trunk.inputs}
    for layer in trunk.layers:
        if layer.type == "Python":
            raise UnsupportedLayer(f"{trunk.where(layer.name)}: a Python layer")

    for key, name in names.items():
        net.graph.add_input(name, (1, *raw_shape(observations.spaces[key])))
    others = [name for name in trunk.inputs if name not in names and name not in states]
    for name in others:  # such as the action that a critic takes
        net.graph.add_input(name, trunk.inputs[name])
    blobs = dict(zip(others, others))
    if states:
        widths = [trunk.inputs[name][1] for name in states]
        net.graph.add_input(STATE_IN, (1, sum(widths)))
        blobs.update(zip(states, net.slices(STATE_IN, widths, 1)))
    blobs.update({key: _preprocessed(net, model, key) for key in names})

    layers.append_canonical(net, trunk, params, blobs, keep_stops)
    if states:
        net.reshape(net.joined([blobs[name] for name in states.values()], 1), (-1,))
        net.name_last(STATE_OUT)
    return net, {name: net.reshape(blobs[name], (-1,)) for name in outputs}


def _preprocessed(net: Builder, model: Source, name: str) -> str:
    """Append the layers that turn a raw input into the trained net's, and return their top."""
    observations, normalizer = model.observations, model.normalizer
    space, shape = observations.spaces[name], observations.shapes[name]
    blob, blob_shape = input_names(observations)[name], raw_shape(space)
    if name in observations.transposed:  # Stock Caffe has no layer that transposes.
        *stack, height, width, channels = blob_shape
        frames, pixels = math.prod(stack), height * width
        planes = net.slices(net.reshape(blob, (frames, pixels, channels)), [1] * channels, 3)
        blob = net.joined([net.reshape(plane, (frames, 1, pixels)) for plane in planes], 2)
        blob_shape = (frames, channels, pixels)
    elif name in observations.indices:
        starts = observations.indices[name].starts
        if starts.any():
            blob, blob_shape = net.affine(net.reshape(blob, (-1,)), 1, -starts), starts.shape
    elif not all(map(is_numeric, leaves(space))):
        blob, blob_shape = _one_hot(net, blob, space), (math.prod(shape),)
    if normalizer and name in normalizer.affine:
        (mean, scale), flat = normalizer.affine[name], (math.prod(shape),)
        blob, blob_shape = blob if blob_shape == flat else net.reshape(blob, flat), flat
        limit = np.full(flat, normalizer.clip)
        rounded = _in_float32(mean, scale)
        centred = net.affine(blob, 1, -rounded)
        blob = net.clip(net.affine(centred, scale, (rounded - mean) * scale), -limit, limit)
    return blob if blob_shape == shape else net.reshape(blob, shape)


def _in_float32(mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Round a normaliser's mean, and refuse observations that float32 cannot tell apart."""
    rounded = mean.astype(np.float32)
    error = np.spacing(np.abs(rounded)) * scale
    if mean.dtype == np.float64 and error.max() > _COARSEST_STEP:
        entry = error.argmax()
        raise CaffePGError(
            f"entry {entry} of the observation is {mean.flat[entry]:.10g} ± "
            f"{1 / scale.flat[entry]:.3g}, and this copy of the policy takes float32, which cannot "
            "tell such values apart. Have the env subtract a constant from that entry"
        )
    return rounded


def _one_hot(net: Builder, blob: str, space: Any) -> str:
    """Append the layers that encode the discrete leaves of `space`, and return their top."""
    parts = net.slices(blob, [math.prod(leaf.shape) for leaf in leaves(space)], 1)
    for index, leaf in enumerate(leaves(space)):
        if not is_numeric(leaf):
            parts[index] = net.one_hot(parts[index], *choices(leaf))
    return net.joined(parts, 1)
