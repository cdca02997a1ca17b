"""Rewrites a recurrent net so that each row is one step, and its state is an input and output.

The caller carries the state from one pass to the next. Only the training net is `unrolled`, so that
gradients flow through time.
"""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

from caffepg.backend.prototxt.graph import Graph, new_layer, rename_in
from caffepg.backend.runtime import proto
from caffepg.errors import CaffePGError

_SOURCES = ("Input", "DummyData")
STATES = {"LSTM": ("h", "c"), "RNN": ("h",)}
CONT = "pg/cont"  # A row's 0 drops the state that the previous step left, and a 1 keeps it.
_STATE, _NEXT, _STEPS = "pg/state/", "pg/next_state/", "pg/steps/"
CONT_STEPS = f"{_STEPS}cont"  # This is CONT with the shape steps × sequences.


def as_rows(whole: Graph, outputs: Sequence[str]) -> Graph:
    """Return a user's net with one step in each row, or `whole` if no output needs a recurrence.

    Caffe's LSTM and RNN take T × N × D, which is T steps of N streams. Every other part of caffepg
    has the batch on the first axis. So each T × N × ... blob becomes rows × 1 × ..., on which
    layers with `axis: 2` still compute the same values. Each recurrent layer is left with one
    bottom and one top, and `with_state` connects the rest.
    """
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


def with_state(source: Graph) -> Graph:
    """Return a copy in which each recurrent layer has `cont` and its state connected.

    In `source` each recurrent layer has one bottom and one top, as `as_rows` leaves it.
    """
    graph = source.emptied()
    for layer in source.copy().layers:
        if layer.type in STATES:
            _add_wired(graph, layer, source.places[layer.name])
        else:
            graph.add(layer, source.places[layer.name])
    return graph


def _add_wired(graph: Graph, layer: Any, place: str) -> None:
    """Append a recurrent layer, with the layers that reshape its bottoms and tops from rows."""

    def reshaped(bottom: str, top: str, axes: int, dims: list[int]) -> str:
        """Append a Reshape that puts `dims` in place of the first `axes` axes."""
        settings = {"num_axes": axes, "shape": {"dim": dims}}
        graph.append("Reshape", [bottom], [top], reshape_param=settings)
        return top

    if CONT not in graph.blobs:
        ones = {"shape": [{"dim": [graph.batch]}], "data_filler": [{"value": 1}]}
        graph.append("DummyData", [], [CONT], dummy_data_param=ones)
        reshaped(CONT, CONT_STEPS, 1, [1, -1])
    (steps,), (result,), own = layer.bottom, layer.top, f"pg/{layer.name}/"
    states = [f"{layer.name}/{kind}" for kind in STATES[layer.type]]

    layer.bottom[:] = [reshaped(steps, f"{_STEPS}{layer.name}/x", 1, [1, -1]), CONT_STEPS]
    for state in states:
        graph.add_input(_STATE + state, (graph.batch, layer.recurrent_param.num_output))
        layer.bottom.append(reshaped(_STATE + state, f"pg/first/{state}", 1, [1, -1]))
    layer.top[:] = [f"{own}steps", *(f"pg/last/{state}" for state in states)]
    layer.recurrent_param.expose_hidden = True
    layer.ClearField("propagate_down")  # adapt.py has put a stop in front of the layer.
    graph.add(layer, place)

    for state in states:
        reshaped(f"pg/last/{state}", _NEXT + state, 2, [-1])
    # The result is a copy, since a later layer that works in place would overwrite the state too.
    rows = reshaped(f"{own}steps", f"{own}rows", 2, [-1, 1])
    graph.append("Power", [rows], [result], name=f"{own}copy")


def has_recurrence(graph: Graph) -> bool:
    return any(layer.type in STATES for layer in graph.layers)


def states(graph: Graph) -> dict[str, str]:
    """Return the name of each state input, with the blob that holds that state one step later."""
    inputs = [name for name in graph.inputs if name.startswith(_STATE)]
    return {name: _NEXT + name[len(_STATE) :] for name in inputs}


def unrolled(source: Graph, steps: int, sequences: int) -> Graph:
    """Return a net whose row t · sequences + n is step t of sequence n.

    CONT becomes an input, and the state inputs take the state at the start of each sequence.
    """
    graph, source = source.emptied(), source.bind(steps * sequences)
    for layer in source.layers:
        top = layer.top[0]
        if top == CONT:
            graph.add_input(CONT, (steps * sequences,))
            continue
        if top.startswith(_STATE):
            layer.input_param.shape[0].dim[0] = sequences
        elif top.startswith(_STEPS):
            layer.reshape_param.shape.dim[0] = steps
        elif layer.type in STATES:
            # Caffe makes an inner layer for each step. Only in the TEST phase does it point them
            # all at the parameters again, after the parameters have been shared with another net.
            layer.phase = proto().TEST
        if not top.startswith(_NEXT):
            graph.add(layer, source.places[layer.name])
    return graph


def with_zero_state(source: Graph, shapes: Mapping[str, Sequence[int]]) -> Graph:
    """Return a copy in which each recurrent layer starts every pass from a known state.

    Without `expose_hidden`, Caffe starts a pass from the state that the pass before has left, so a
    pass could not be repeated. Such a layer gets zeros as its first state.
    `shapes` has the shape of each blob.
    """
    graph = source.emptied()
    for layer in source.copy().layers:
        if layer.type in STATES:
            layer.phase = proto().TEST  # `unrolled` says why.
        if layer.type in STATES and not layer.recurrent_param.expose_hidden:
            layer.recurrent_param.expose_hidden = True
            shape = {"shape": [{"dim": [1, *shapes[layer.top[0]][1:]]}]}
            for kind in STATES[layer.type]:
                layer.bottom.append(f"pg/first/{layer.name}/{kind}")
                layer.top.append(f"pg/last/{layer.name}/{kind}")
                graph.append("DummyData", [], layer.bottom[-1:], dummy_data_param=shape)
            layer.ClearField("propagate_down")  # adapt.py has put a stop in front of the layer.
        graph.add(layer, source.places[layer.name])
    return graph
