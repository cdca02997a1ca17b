"""Edits a shipped net: it replaces the hidden layers, and puts CNNs in front of images.

The hidden layers follow the options `net_arch` and `activation`, the LSTMs follow
`lstm_hidden_size` and `n_lstm_layers`, and the layers in front of them follow
`features_extractor`.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from caffepg.backend.prototxt import spec
from caffepg.backend.prototxt.graph import Graph, new_layer
from caffepg.config.settings import ACTIVATIONS, AgentSettings
from caffepg.errors import CaffePGError, log
from caffepg.nn.outputs import CRITICS, known_blobs
from caffepg.spaces.images import image_shape, is_byte_image, is_image
from caffepg.spaces.structure import children, leaves

_AFTER_CNN = ("lstm", "sac", "td3")  # For an image, a CNN's trunk goes in front of these nets.
CNNS = ("nature_cnn", "small_cnn")
_NATURE_FROM = 36  # The Nature DQN's kernels need at least this height and width.
_FEATURES_OF_KEY = 256  # Stable-Baselines3's CombinedExtractor makes this many of each image.


def is_asked_for(settings: AgentSettings) -> bool:
    """Return whether the settings ask for other hidden layers than a net's file has."""
    return settings.net_arch is not None or settings.activation is not None


def reshaped(source: Graph, settings: AgentSettings) -> Graph:
    """Return a copy in which each trunk has the widths and the activation of `settings`.

    A trunk is the chain of InnerProducts and activations that leads to the outputs' own layers.
    """
    source = source.copy()
    readers: dict[str, list[Any]] = {}  # the outputs' layers, by the trunk's last blob
    for layer in source.layers:
        if layer.type == "InnerProduct" and layer.top[0] in known_blobs():
            readers.setdefault(layer.bottom[0], []).append(layer)

    replacements: dict[str, list[Any]] = {}  # by the name of an old layer
    for last, outputs in readers.items():
        old = _trunk(source, last)
        widths = _widths(old, {layer.top[0] for layer in outputs}, settings)
        new = _layers(old, widths, settings.activation or old[-1].type.lower())
        replacements.update({layer.name: [] for layer in old})
        replacements[old[0].name] = new
        for layer in outputs:
            layer.bottom[0] = new[-1].top[0] if new else old[0].bottom[0]

    graph = source.emptied()
    for layer in source.layers:
        for kept in replacements.get(layer.name, [layer]):
            graph.add(kept, source.places[layer.name])
    return graph


def _trunk(graph: Graph, blob: str) -> list[Any]:
    """Return the chain of InnerProducts and activations that ends in `blob`."""
    layers: list[Any] = []
    for layer in reversed(graph.layers):
        if blob in layer.top:
            if layer.type not in ("InnerProduct", "TanH", "ReLU"):
                break
            layers.insert(0, layer)
            blob = layer.bottom[0]
    return layers


def _widths(old: list[Any], outputs: set[str], settings: AgentSettings) -> list[int]:
    """Return the widths for the trunk that replaces `old`, and that leads to `outputs`."""
    arch = settings.net_arch
    if arch is None:
        return [x.inner_product_param.num_output for x in old if x.type == "InnerProduct"]
    if not isinstance(arch, dict):
        return arch
    if outputs & set(CRITICS) and outputs - set(CRITICS) and arch["pi"] != arch["vf"]:
        raise CaffePGError(f"the net {settings.net} has one trunk, so net_arch takes one list")
    return arch["vf" if outputs <= set(CRITICS) else "pi"]


def _layers(old: list[Any], widths: list[int], activation: str) -> list[Any]:
    """Return the layers of a new trunk. Their names and fillers follow the trunk `old`."""
    layers, blob, prefix = [], old[0].bottom[0], old[0].name.rpartition("fc")[0]
    kind = ACTIVATIONS[activation]
    for number, width in enumerate(widths, 1):
        product = copy.deepcopy(old[0])
        product.name = product.top[0] = f"{prefix}fc{number}"
        product.bottom[0], product.inner_product_param.num_output = blob, width
        name = f"{prefix}{activation}{number}"
        blob = product.name if kind.in_place else name
        nonlinearity = new_layer(kind.layer_type, product.top, [blob], name=name, **kind.settings)
        layers += [product, nonlinearity]
    return layers


def sizes_lstms(settings: AgentSettings) -> bool:
    """Return whether the settings ask for other LSTMs than the shipped net has."""
    return settings.lstm_hidden_size is not None or settings.n_lstm_layers is not None


def with_lstms(source: Graph, settings: AgentSettings) -> Graph:
    """Return a copy in which each LSTM is a stack with the size and the depth of `settings`.

    The top of a stack keeps the old layer's name, and the layers below it are numbered from 1.
    """
    graph = source.emptied()
    for layer in source.copy().layers:
        place = source.places[layer.name]
        if layer.type == "LSTM":
            param = layer.recurrent_param
            param.num_output = settings.lstm_hidden_size or param.num_output
            param.weight_filler.max = param.num_output**-0.5  # PyTorch's LSTM has this range.
            param.weight_filler.min = -param.weight_filler.max
            for number in range(1, settings.n_lstm_layers or 1):
                below = copy.deepcopy(layer)
                below.name = below.top[0] = layer.bottom[0] = f"{layer.name}{number}"
                graph.add(below, place)
        graph.add(layer, place)
    return graph


def cnn_for(space: Any) -> str:
    """Return the name of the shipped CNN that suits the size of an image space."""
    return "nature_cnn" if min(image_shape(space)[1:]) >= _NATURE_FROM else "small_cnn"


def scale_to_one(cnn: Graph, space: Any) -> None:
    """Make a shipped CNN's first layer map the range of `space`, instead of 0 to 255, to 0 to 1."""
    if not isinstance(space, spaces.Box) or (space.dtype == np.uint8 and is_image(space)):
        return
    low, high = (float(space.low.min()), float(space.high.max())) if space.is_bounded() else (0, 1)
    power = next(layer for layer in cnn.layers if layer.name == "scaled").power_param
    power.scale, power.shift = 1 / (high - low or 1), -low / (high - low or 1)


def is_grid(space: Any) -> bool:
    """Return whether a space is a small array of bytes, which may hold codes and not pixels."""
    return is_byte_image(space) and max(image_shape(space)[1:]) < _NATURE_FROM


def as_extracted(space: Any, settings: AgentSettings) -> Any:
    """Return the observation space as the options `features_extractor` and `flatten_grids` read it.

    Bytes that are no image become wider integers, so that they are neither transposed nor scaled,
    and can be normalised. Stable-Baselines3's CnnPolicy takes nothing but an image, so the input of
    such a net is left as it is.
    """
    follows_sb3 = _has_only_byte_images(space, settings)

    def is_no_image(part: Any) -> bool:
        if settings.flatten_grids and is_grid(part):
            return True
        has_three_axes = len(part.shape) - (settings.frame_stack > 1) == 3
        has_full_range = not part.low.any() and (part.high == 255).all()
        return follows_sb3 and not (has_three_axes and has_full_range)

    def converted(part: Any) -> Any:
        if isinstance(part, spaces.Dict):
            return spaces.Dict([(key, converted(child)) for key, child in part.items()])
        if isinstance(part, spaces.Tuple):
            return spaces.Tuple(map(converted, part))
        if is_byte_image(part) and is_no_image(part):
            return spaces.Box(part.low.astype(np.int16), part.high.astype(np.int16), dtype=np.int16)
        return part

    return converted(space) if follows_sb3 or settings.flatten_grids else space


def _extractor(settings: AgentSettings) -> str | None:
    """Return the option `features_extractor`. A CNN as the net wins over "flatten"."""
    is_overruled = settings.features_extractor == "flatten" and settings.net in CNNS
    return None if is_overruled else settings.features_extractor


def _has_only_byte_images(space: Any, settings: AgentSettings) -> bool:
    kind = _extractor(settings)
    return kind == "flatten" or (kind is not None and isinstance(space, spaces.Dict))


def needs_trunks(space: Any, net: str | None, settings: AgentSettings) -> bool:
    """Return whether the shipped net called `net` needs layers in front of it for this space."""
    if _has_only_byte_images(space, settings):
        return any(map(is_byte_image, leaves(space)))
    is_after_cnn = net in _AFTER_CNN or bool(settings.features_extractor and net not in CNNS)
    return _has_inner_image(space) or (is_after_cnn and is_image(space))


def _has_inner_image(space: Any) -> bool:
    return isinstance(space, (spaces.Dict, spaces.Tuple)) and any(map(is_image, leaves(space)))


def _image_trunk(image: Any, cnn: str | None, settings: AgentSettings, is_key: bool) -> Graph:
    """Return the layers that make the features `fc` of an image. `is_key` if it is in a Dict."""
    kind, name = _extractor(settings), cnn or cnn_for(image)
    trunk = spec.read_net(spec.shipped("nets")[name]).pruned(["fc"])
    scale_to_one(trunk, image)
    if kind == "flatten":
        trunk = trunk.pruned(["scaled"])
        trunk.append("Flatten", ["scaled"], ["fc"])
    elif kind and name != kind:
        log.warning("an image of the shape %s gets %s in place of %s", image.shape, name, kind)
    elif kind and is_key:
        trunk.resize("fc", _FEATURES_OF_KEY)
    if kind and is_key and settings.normalize_obs:
        log.warning("normalize_obs leaves an image as it is, where VecNormalize would normalise it")
    return trunk


def with_trunks(mlp: Graph, space: Any, cnn: str | None, settings: AgentSettings) -> Graph:
    """Return `mlp` with an input for an image, or for each key of a Dict, in front of it.

    Each image goes through the trunk of a CNN, or is only scaled if `features_extractor` says so.
    The images' features and the other keys are concatenated, and take the place of the input `obs`
    of `mlp`.
    """
    has_trunk = is_byte_image if _has_only_byte_images(space, settings) else is_image
    parts = [("obs", space)] if is_image(space) else children(space)
    taken = {*mlp.blobs, "features", "action"} - {"obs"}
    keys_are_free = all(isinstance(key, str) and key not in taken for key, _ in parts)
    if not keys_are_free or any(_has_inner_image(part) for _, part in parts):
        log.warning(
            "an image in this observation reaches the net flat. For a CNN it must be a key of the "
            "top Dict, whose keys are text and none of %s",
            sorted(taken),
        )
        return mlp

    graph, features = mlp.emptied(), []
    for key, part in parts:
        graph.add_input(key, (mlp.batch, *(image_shape(part) if has_trunk(part) else [1])))
        if has_trunk(part):
            trunk = _image_trunk(part, cnn, settings, is_key=part is not space)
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
