"""Fitting a net's inputs to an env's observations."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from caffepg.backend.net import Net
from caffepg.backend.prototxt import embeddings
from caffepg.backend.prototxt.graph import Graph
from caffepg.errors import CaffePGError, log
from caffepg.outputs.base import ACTION
from caffepg.spaces.composite import Actions
from caffepg.spaces.images import channels_last, could_be_image, is_byte_image, is_image
from caffepg.spaces.observations import Observations, input_shape


def bind(
    graph: Graph, space: Any, actions: Actions, batch: int, has_cnn: bool = False
) -> tuple[Graph, Observations]:
    """Give the inputs the shapes of these spaces."""
    keys = list(space) if isinstance(space, spaces.Dict) else []
    names = [name for name in graph.inputs if name != ACTION or ACTION in keys]
    per_key = bool(names) and names != ["obs"] and set(names) <= set(keys)
    if not per_key:
        if len(names) != 1:
            raise CaffePGError(
                f"{graph.origin}: its outputs depend on the inputs {names}. They need one input"
                + (f", or inputs named after keys of the observation: {keys}" if keys else "")
            )
        graph.rename({names[0]: "obs"})
        names = ["obs"]
    elif len(names) < len(keys):
        log.info(
            "%s has no input for the keys %s", graph.origin, [k for k in keys if k not in names]
        )
    shapes, float_images, indexed = {}, [], embeddings.inputs(graph)
    for name in names:
        part, declared = space[name] if per_key else space, graph.inputs[name][1:]
        if name not in indexed and _takes_float_image(part, declared, has_cnn):
            float_images.append(name)
        shapes[name] = input_shape(part, declared, name in float_images, name in indexed)
    observations = Observations(space, shapes, per_key, float_images, indexed & set(names))
    return graph.bind(batch, {ACTION: (actions.width,), **shapes}), observations


def _takes_float_image(space: Any, declared: tuple[int, ...], has_cnn: bool) -> bool:
    """A shipped CNN takes any such Box as an image. A user's net gets one as it is, unless it has
    the channels last and the net has them first."""
    if len(declared) != 3 or not could_be_image(space) or is_byte_image(space):
        return False
    return has_cnn or (is_image(space) and channels_last(space) and declared[-1] != space.shape[-1])


def check_indices(graph: Graph, observations: Observations) -> None:
    """Each Embed layer must have a row for the highest index that can reach it."""
    for layer, path in embeddings.lookups(graph):
        where, rows = graph.where(layer.name), layer.embed_param.input_dim
        if not path.inputs.keys() <= observations.indices.keys():
            raise CaffePGError(f"{where}: its indices must come from an observation")
        net = Net.load(path.bind(1), fast=False)
        for name, array in net.inputs.items():
            array[0] = np.reshape(observations.indices[name].highest, array.shape[1:])
        net.forward()
        highest = int(net.handle.blob(layer.bottom[0]).data.max())
        if highest >= rows:
            raise CaffePGError(
                f"{where}: the observation's indices go up to {highest:,}, so its input_dim must "
                f"be at least {highest + 1:,}, and it is {rows:,}"
            )
