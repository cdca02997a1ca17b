"""Turns the state of recurrent layers into inputs and outputs of the net.

Each row of such a net is one step, as in any other net, and the caller carries the state from one
pass to the next. Only the training net is `unrolled`, so that gradients flow through time.
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import proto

STATES = {"LSTM": ("h", "c"), "RNN": ("h",)}
CONT = "pg/cont"  # A row's 0 drops the state that the previous step left, and a 1 keeps it.
_STATE, _NEXT, _STEPS = "pg/state/", "pg/next_state/", "pg/steps/"
CONT_STEPS = f"{_STEPS}cont"  # This is CONT with the shape steps × sequences.


def with_state(source: Graph) -> Graph:
    """Return a copy in which each recurrent layer has `cont` and its state connected.

    In `source` each recurrent layer has one bottom and one top, as `time_major.as_rows` leaves it.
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


def is_cont(layer: Any) -> bool:
    return layer.top[0] in (CONT, CONT_STEPS)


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
