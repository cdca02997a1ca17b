"""Rewrites a graph to use the tuned layers in place of stock ones. The result is never saved."""

from __future__ import annotations

import itertools
from typing import Any

from caffepg.backend.prototxt import heads, spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.tuned import native

_LAYERS: tuple[str, ...] = ("TanH", "ReLU", "Bias", "Concat", "InnerProduct", "Convolution", "LSTM")
_LAYERS += ("MVN", "Scale", "Dropout")
# One layer replaces each of these heads. The table has the type and the tops of that layer.
_HEADS = {
    "log_softmax": ("TunedLogSoftmax", ["log_probs"]),
    "entropy": ("TunedEntropy", ["entropy"]),
    "gaussian": ("TunedGaussian", ["log_probs", "entropy"]),
    "mask": ("TunedMask", ["loss"]),
}


def tuned(graph: Graph) -> Graph:
    """Return a graph with the same inputs, outputs and parameters that uses the tuned layers."""
    if not native.available():
        return graph
    result = graph.emptied()
    for (head, scope), layers in itertools.groupby(graph.layers, _head_and_scope):
        if head:
            _add_as_one(result, head, scope, list(layers))
            continue
        for layer in layers:
            if result.layers and _can_fuse(product := result.layers[-1], layer):
                product.type += layer.type
                product.relu_param.CopyFrom(layer.relu_param)
            elif _has_tuned_form(layer):
                result.add(layer).type = f"Tuned{layer.type}"
            else:
                result.add(layer)
    return result


def _has_tuned_form(layer: Any) -> bool:
    has_static_input = layer.type == "LSTM" and len(layer.bottom) != 4
    joins_nothing = layer.type == "Concat" and len(layer.bottom) == 1
    is_special = has_static_input or joins_nothing or layer.inner_product_param.transpose
    if layer.type == "MVN":
        param = layer.mvn_param
        return param.across_channels and param.normalize_variance and layer.top != layer.bottom
    if layer.type == "Dropout":  # The stock layer refuses a ratio that is out of range.
        return 0 <= layer.dropout_param.dropout_ratio < 1
    return layer.type in _LAYERS and not is_special


def _can_fuse(product: Any, activation: Any) -> bool:
    """Return whether a layer can also do the work of the activation that follows it."""
    is_pair = product.type == "TunedInnerProduct" and activation.type in ("TanH", "ReLU")
    is_special = product.loss_weight or activation.loss_weight or activation.propagate_down
    return is_pair and not is_special and product.top == activation.bottom == activation.top


def _head_and_scope(layer: Any) -> tuple[str, str]:
    """Return the head that a layer is part of and the prefix of its name, for one of _HEADS."""
    scope, _, name = layer.name.rpartition("/")
    for head in _HEADS:
        is_in_head = scope.startswith(heads.SCOPE + head) and name in _layers_of(head)
        if is_in_head and layer.type != "Input":
            return head, f"{scope}/"
    return "", ""


def _layers_of(head: str) -> dict[str, Any]:
    return {layer.name: layer for layer in spec.head(head).layer if layer.type != "Input"}


def _add_as_one(graph: Graph, head: str, scope: str, layers: list[Any]) -> None:
    """Add one layer for all of a head. It has the name and the settings of the head's first."""
    in_file = _layers_of(head)
    blobs: dict[str, str] = {}  # This maps the file's names of blobs to the graph's.
    for layer in layers:
        source = in_file[layer.name[len(scope) :]]
        blobs.update(zip([*source.bottom, *source.top], [*layer.bottom, *layer.top]))
    whole = graph.add(layers[0])
    whole.type, tops = _HEADS[head]
    whole.bottom[:] = [blobs[x.name] for x in spec.head(head).layer if x.type == "Input"]
    whole.top[:] = [blobs.get(name, scope + name) for name in tops]  # Pruning may have dropped one.
    whole.loss_weight[:] = layers[-1].loss_weight
