"""Shipped nets for images: of bytes or of floats, alone or in a Dict."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from caffepg.backend.prototxt import spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import proto
from caffepg.errors import log
from caffepg.spaces.images import image_shape, is_image
from caffepg.spaces.structure import children, leaves

CNNS = ("nature_cnn", "small_cnn")
_NATURE_FROM = 36  # the height and width that the Nature DQN's kernels need


def cnn_for(space: Any) -> str:
    return "nature_cnn" if min(image_shape(space)[1:]) >= _NATURE_FROM else "small_cnn"


def scale_to_one(cnn: Graph, space: Any) -> None:
    """Make a shipped CNN's first layer take this space's range to 0 to 1, in place of bytes'."""
    if not isinstance(space, spaces.Box) or (space.dtype == np.uint8 and is_image(space)):
        return
    low, high = (float(space.low.min()), float(space.high.max())) if space.is_bounded() else (0, 1)
    power = next(layer for layer in cnn.layers if layer.name == "scaled").power_param
    power.scale, power.shift = 1 / (high - low or 1), -low / (high - low or 1)


def needs_trunks(space: Any, net: str | None) -> bool:
    """Whether a shipped net gets a CNN in front of it."""
    return _has_inner_image(space) or (net == "lstm" and is_image(space))


def _has_inner_image(space: Any) -> bool:
    return isinstance(space, (spaces.Dict, spaces.Tuple)) and any(map(is_image, leaves(space)))


def with_trunks(mlp: Graph, space: Any, cnn: str | None) -> Graph:
    """`mlp` behind an image, or an input for each key of a Dict. Each image goes through a CNN's
    trunk, and those features and the other keys, side by side, take the place of its `obs`."""
    parts = [("obs", space)] if is_image(space) else children(space)
    taken = {*mlp.blobs, "features", "action"} - {"obs"}
    keys_are_free = all(isinstance(key, str) and key not in taken for key, _ in parts)
    if not keys_are_free or any(_has_inner_image(part) for _, part in parts):
        log.warning(
            "an image in this observation reaches the net flat and unscaled. For a CNN it must be "
            "a key of the top Dict, whose keys are text and none of %s. Or set normalize_obs",
            sorted(taken),
        )
        return mlp

    graph, features = Graph(proto().NetParameter(name=mlp.net.name), mlp.origin), []
    for key, part in parts:
        graph.add_input(key, (mlp.batch, *(image_shape(part) if is_image(part) else [1])))
        if is_image(part):
            trunk = spec.read_net(spec.shipped("nets")[cnn or cnn_for(part)]).pruned(["fc"])
            scale_to_one(trunk, part)
            trunk.rename({**{blob: f"{key}/{blob}" for blob in trunk.blobs}, "obs": key})
            for layer in trunk.layers[1:]:
                layer.name = f"{key}/{layer.name}"
                graph.add(layer)
            features.append(f"{key}/fc")
        else:
            features.append(f"{key}/flat")
            graph.append("Flatten", [key], features[-1:])
    graph.append("Concat", features, ["features"])

    mlp = mlp.copy()
    mlp.rename({"obs": "features"})
    for layer in mlp.layers:
        if layer.top != ["features"]:
            graph.add(layer, mlp.places[layer.name])
    return graph
