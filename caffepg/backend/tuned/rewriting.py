"""A graph with the tuned layers in place of stock ones. It exists in memory only."""

from __future__ import annotations

import itertools
from typing import Any

from caffepg.backend.prototxt import heads, spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.tuned import native

_LAYERS = ("TanH", "ReLU", "Bias", "InnerProduct", "Convolution", "LSTM")
# The heads that one layer stands for, with its type and its tops.
_HEADS = {
    "log_softmax": ("TunedLogSoftmax", ["log_probs"]),
    "entropy": ("TunedEntropy", ["entropy"]),
    "gaussian": ("TunedGaussian", ["log_probs", "entropy"]),
    "mask": ("TunedMask", ["loss"]),
}


def tuned(graph: Graph) -> Graph:
    """It has the same inputs, outputs and parameters."""
    if not native.available():
        return graph
    result = graph.emptied()
    for (head, scope), layers in itertools.groupby(graph.layers, _head_and_scope):
        if head:
            _add_as_one(result, head, scope, list(layers))
            continue
        for layer in map(result.add, layers):
            # The tuned LSTM has no static input.
            if layer.type in _LAYERS and (layer.type != "LSTM" or len(layer.bottom) == 4):
                layer.type = f"Tuned{layer.type}"
    return result


def _head_and_scope(layer: Any) -> tuple[str, str]:
    """Those that `heads.attach` has named a layer after, if its head is one of _HEADS."""
    scope, _, name = layer.name.rpartition("/")
    for head in _HEADS:
        is_in_head = scope.startswith(heads.SCOPE + head) and name in _layers_of(head)
        if is_in_head and layer.type != "Input":
            return head, f"{scope}/"
    return "", ""


def _layers_of(head: str) -> dict[str, Any]:
    return {layer.name: layer for layer in spec.head(head).layer if layer.type != "Input"}


def _add_as_one(graph: Graph, head: str, scope: str, layers: list[Any]) -> None:
    """The head's first layer becomes all of it, and keeps its name and its settings."""
    in_file = _layers_of(head)
    blobs: dict[str, str] = {}  # the graph's name for each of the file's
    for layer in layers:
        source = in_file[layer.name[len(scope) :]]
        blobs.update(zip([*source.bottom, *source.top], [*layer.bottom, *layer.top]))
    whole = graph.add(layers[0])
    whole.type, tops = _HEADS[head]
    whole.bottom[:] = [blobs[x.name] for x in spec.head(head).layer if x.type == "Input"]
    whole.top[:] = [blobs.get(name, scope + name) for name in tops]  # pruning may have dropped one
    whole.loss_weight[:] = layers[-1].loss_weight
