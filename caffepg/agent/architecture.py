"""The options net_arch and activation: other hidden layers in a shipped net."""

from __future__ import annotations

import copy
from typing import Any

from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import proto
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError
from caffepg.outputs.base import BLOBS

_LAYERS: dict[str, dict[str, Any]] = {
    "tanh": {"type": "TanH"},
    "relu": {"type": "ReLU"},
    "leaky_relu": {"type": "ReLU", "relu_param": {"negative_slope": 0.01}},
    "elu": {"type": "ELU"},
    "prelu": {"type": "PReLU", "prelu_param": {"channel_shared": True}},
    "sigmoid": {"type": "Sigmoid"},
    "softplus": {"type": "BNLL"},
}
_IN_PLACE = ("tanh", "relu", "sigmoid")  # whose backward pass needs only their result
_OF_CRITIC = {"value", "q"}


def is_asked_for(settings: AgentSettings) -> bool:
    return settings.net_arch is not None or settings.activation is not None


def reshaped(source: Graph, settings: AgentSettings) -> Graph:
    """With new layers in place of each trunk: the InnerProducts and activations that lead to the
    outputs' own layers."""
    source = source.copy()
    readers: dict[str, list[Any]] = {}  # the outputs' layers, by the trunk's last blob
    for layer in source.layers:
        if layer.type == "InnerProduct" and layer.top[0] in BLOBS:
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
    layers: list[Any] = []
    for layer in reversed(graph.layers):
        if blob in layer.top:
            if layer.type not in ("InnerProduct", "TanH", "ReLU"):
                break
            layers.insert(0, layer)
            blob = layer.bottom[0]
    return layers


def _widths(old: list[Any], outputs: set[str], settings: AgentSettings) -> list[int]:
    arch = settings.net_arch
    if arch is None:
        return [x.inner_product_param.num_output for x in old if x.type == "InnerProduct"]
    if not isinstance(arch, dict):
        return arch
    if outputs & _OF_CRITIC and outputs - _OF_CRITIC and arch["pi"] != arch["vf"]:
        raise CaffePGError(f"the net {settings.net} has one trunk, so net_arch takes one list")
    return arch["vf" if outputs <= _OF_CRITIC else "pi"]


def _layers(old: list[Any], widths: list[int], activation: str) -> list[Any]:
    layers, blob, prefix = [], old[0].bottom[0], old[0].name.rpartition("fc")[0]
    for number, width in enumerate(widths, 1):
        product = copy.deepcopy(old[0])
        product.name = product.top[0] = f"{prefix}fc{number}"
        product.bottom[0], product.inner_product_param.num_output = blob, width
        name = f"{prefix}{activation}{number}"
        blob = product.name if activation in _IN_PLACE else name
        wiring = {"name": name, "bottom": [product.name], "top": [blob]}
        layers += [product, proto().LayerParameter(**wiring, **_LAYERS[activation])]
    return layers
