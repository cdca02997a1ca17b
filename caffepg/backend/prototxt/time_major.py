"""Rewrites a user's net with Caffe's LSTM or RNN so that each row is one step.

Those layers take T × N × D, which is T steps of N streams. Every other part of caffepg has the
batch on the first axis. So each T × N × ... blob becomes rows × 1 × ..., on which layers with
`axis: 2` still compute the same values. Each recurrent layer is left with one bottom and one top,
and recurrent.py connects the rest.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

from caffepg.backend.prototxt.graph import Graph, new_layer, rename_in
from caffepg.backend.prototxt.recurrent import STATES
from caffepg.errors import CaffePGError

_SOURCES = ("Input", "DummyData")


def as_rows(whole: Graph, outputs: Sequence[str]) -> Graph:
    """Return the rewritten net, or `whole` itself if no output depends on a recurrent layer."""
    needed = whole.pruned(outputs)
    names = [layer.name for layer in needed.layers if layer.type in STATES]
    if not names:
        return whole
    graph, sizes, makers = whole.copy(), set(), set()
    for layer in graph.layers:
        if layer.name in names:
            _check_wiring(layer, needed)
            cont_makers = _time_axis_makers(graph, layer, layer.bottom[1])
            sizes |= {tuple(_dims(maker)[:2]) for maker in cont_makers if len(_dims(maker)) > 1}
            makers |= {maker.name for maker in _time_axis_makers(graph, layer, layer.bottom[0])}
            del layer.bottom[1:], layer.top[1:], layer.propagate_down[1:]

    result = graph.emptied()
    for index, layer in enumerate(graph.layers):
        dims = _dims(layer)
        has_sizes = tuple(dims[:2]) in sizes and (layer.type != "Reshape" or len(dims) > 2)
        is_time_major = layer.name in makers or has_sizes
        if is_time_major and layer.type == "Reshape":
            dims[:2] = [0, 1]
        elif is_time_major and layer.type == "DummyData":
            dims[:2] = [math.prod(dims[:2]), 1]
        elif is_time_major and dims:
            dims[:2] = [math.prod(dims[:2])]
        result.add(layer, graph.places[layer.name])
        if is_time_major and layer.type == "Input":
            _add_stream_axis(result, layer, graph.layers[index + 1 :])
    # Remove the layers that made `cont` and the first state, or a notice would call them unused.
    replaced = needed.places.keys() - result.pruned(outputs).places.keys()
    for layer in [layer for layer in result.layers if layer.name in replaced]:
        result.net.layer.remove(layer)
    return result


def _check_wiring(layer: Any, needed: Graph) -> None:
    """Refuse a recurrent layer whose bottoms or tops caffepg cannot supply or train through."""
    where = needed.where(layer.name)
    exposed = len(STATES[layer.type]) * layer.recurrent_param.expose_hidden
    if len(layer.bottom) == 3 + exposed:
        raise CaffePGError(
            f"{where}: its static input would have to last through several episodes. Join that "
            "blob to its first bottom with a Concat layer"
        )
    if len(layer.bottom) != 2 + exposed or len(layer.top) != 1 + exposed:
        raise CaffePGError(
            f"{where}: as in Caffe, it needs {2 + exposed} bottoms (the steps, `cont`, and any "
            f"exposed state) and {1 + exposed} top(s)"
        )
    for first_state in layer.bottom[2:]:
        if needed.producer(first_state).type not in _SOURCES:
            cause = "caffepg gives it its state, which is zero at an episode's start"
            raise CaffePGError(f"{where}: {cause}, so {first_state!r} must be an input")
    readers = [other for other in needed.layers if set(other.bottom) & set(layer.top[1:])]
    if readers:
        cause = "Caffe passes no gradient through its last state"
        raise CaffePGError(f"{where}: {cause}, so {readers[0].name!r} must read its first top")


def _dims(layer: Any) -> Any:
    """Return the shape that a layer spells out for its top. Editing the list edits the layer."""
    if layer.type == "Input":
        return layer.input_param.shape[0].dim
    if layer.type == "DummyData" and layer.dummy_data_param.shape:
        return layer.dummy_data_param.shape[0].dim
    if layer.type == "Reshape" and layer.reshape_param.axis == 0:
        return layer.reshape_param.shape.dim
    return []


def _time_axis_makers(graph: Graph, reader: Any, blob: str) -> list[Any]:
    """Return the nearest layers before `reader` that give `blob` its first two axes."""
    wanted, makers = {blob}, []
    earlier = graph.layers[: [layer.name for layer in graph.layers].index(reader.name)]
    for layer in reversed(earlier):
        if wanted.intersection(layer.top):
            wanted.difference_update(layer.top)
            dims = _dims(layer)
            if layer.type in _SOURCES or (len(dims) > 1 and dims[0]):
                makers.append(layer)
            else:
                wanted.update(layer.bottom)
    return makers


def _add_stream_axis(graph: Graph, source: Any, later: Sequence[Any]) -> None:
    """Append a Reshape from rows to rows × 1 for the input `source`, and make `later` read it.

    The new name includes the first reader's, so that it cannot clash with a critic's net.
    """
    raw = source.top[0]
    reader = next((layer.name for layer in later if raw in layer.bottom), None)
    if reader:
        result = f"{reader}/{raw}/steps"
        rename_in(later, {raw: result})
        settings = {"axis": 1, "num_axes": 0, "shape": {"dim": [1]}}
        layer = new_layer("Reshape", [raw], [result], reshape_param=settings)
        graph.add(layer, graph.places[source.name])
