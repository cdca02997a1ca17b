"""Turns the arguments of `Network` into a checked description of its net and its solver."""

from __future__ import annotations

import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from caffepg import limits
from caffepg.backend import probe, runtime
from caffepg.backend.prototxt import adapt, embeddings, python_layers, solver_spec, validate
from caffepg.backend.prototxt import spec as prototxt
from caffepg.backend.prototxt.graph import Graph, rename_in
from caffepg.backend.prototxt.recurrent import has_recurrence
from caffepg.config.options import whole_number
from caffepg.errors import CaffePGError, unknown
from caffepg.nn import net_file
from caffepg.nn.outputs import ACTION
from caffepg.spaces.observations import Observations, Shape, width
from caffepg.spaces.structure import children, entries


@dataclasses.dataclass
class NetworkSpec:
    """All of a `Network` but its parameters and the state of its solver."""

    graph: Graph
    solver: Any  # a SolverParameter
    outputs: list[str]
    unused_inputs: list[str]  # `forward` accepts these names, although no output needs them.
    fixed_size: str | None  # why only a full batch works, if that is so
    is_random: bool
    is_scheduled: bool
    fast: bool
    seed: int

    def state(self) -> dict[str, Any]:
        """Return the fields as plain data."""
        text, folder = python_layers.as_written(self.graph).text(), Path(self.graph.origin).parent
        has_modules = any(layer.type == "Python" for layer in self.graph.layers)
        files = {"graph": text, "solver": solver_spec.text(self.solver)}
        return {**vars(self), **files, "modules": str(folder.resolve()) if has_modules else None}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> NetworkSpec:
        fields = {field.name: state[field.name] for field in dataclasses.fields(cls)}
        origin = str(Path(state["modules"] or "", "a saved network"))
        graph = prototxt.parse_net(state["graph"], origin)
        if state["modules"]:
            runtime.find_modules_in(Path(state["modules"]))
            python_layers.take_modules_from(Path(state["modules"]), graph)
        solver = runtime.proto().SolverParameter()
        prototxt.parse(state["solver"], origin, solver)
        return cls(**{**fields, "graph": graph, "solver": solver})


def fit_graph(
    whole: Graph,
    shapes: Any,
    outputs: Any,
    batch_size: int | None,
    observations: Observations | None,
) -> tuple[Graph, list[str], list[str]]:
    """Return the layers of `whole` that the outputs need, the outputs, and the unused inputs.

    The layers have their final shapes. `forward` accepts the unused inputs and ignores them. With
    `observations`, the net takes its observations in the form that an agent's samples have.
    """
    outputs = _unread_tops(whole) if outputs is None else names_in("output", outputs, whole.blobs)
    if not outputs:
        raise CaffePGError(f"{whole.origin}: a network needs at least one output")
    for layer in whole.pruned(outputs).layers:
        if layer.type.endswith("Loss") or layer.type == "Accuracy":
            raise CaffePGError(
                f"{whole.where(layer.name)}: a network gets the gradient of its loss from "
                f"`backward`. Name the blobs before this layer, as in outputs={layer.bottom[:1]}"
            )
    graph = adapt.needed_part(whole, outputs)
    net_file.refuse(validate.problems(graph, is_policy=False))
    if not isinstance(shapes, (Mapping, type(None))):
        raise CaffePGError(f"shapes must be a dict from blobs to shapes, not {shapes!r:.80}")
    shapes = {name: _row_shape(name, shape) for name, shape in (shapes or {}).items()}
    names_in("blob", list(shapes), whole.blobs)

    if has_recurrence(graph):
        if batch_size not in (None, graph.batch):
            raise CaffePGError(f"{graph.origin} is recurrent, so its file decides the batch size")
        for layer in graph.layers:
            if layer.type == "Input" and layer.top[0] in shapes:
                layer.input_param.shape[0].dim[1:] = shapes[layer.top[0]]
    else:
        if observations:
            graph = _with_observations(graph, observations, shapes).pruned(outputs)
        for name, declared in graph.inputs.items():
            if not (declared or name in shapes):
                raise CaffePGError(f"{graph.origin} has no shape for {name!r}; give it in `shapes`")
        graph = graph.bind(batch_size or graph.batch, shapes)
    if not graph.inputs:
        raise CaffePGError(f"{graph.origin}: the outputs {outputs} depend on no input")
    adapt.check_channels(graph)
    graph = _with_output_shapes(graph, shapes)
    known = [*whole.inputs, *(observations.shapes if observations else ())]
    return graph, outputs, [name for name in known if name not in graph.blobs]


def names_in(what: str, given: Any, choices: Sequence[str]) -> list[str]:
    """Return one name or several as a list, and refuse any that is not among `choices`."""
    names = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
    for name in names:
        if not isinstance(name, str) or name not in choices:
            raise CaffePGError(unknown(what, name, choices))
    return list(dict.fromkeys(names))


def _unread_tops(graph: Graph) -> list[str]:
    unread: dict[str, None] = {}
    for layer in graph.layers:
        for name in layer.bottom:
            unread.pop(name, None)
        unread.update(dict.fromkeys(layer.top if layer.type != "Input" else ()))
    return list(unread)


def _row_shape(name: str, shape: Any) -> Shape:
    sizes = shape if isinstance(shape, (tuple, list)) else [shape]
    row = tuple(whole_number(f"each size in shapes[{name!r}]", size, 1) for size in sizes)
    limits.check(f"shapes[{name!r}]", math.prod(row), limits.DIMENSION, "values")
    return row


def _with_output_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    wanted = {name: row for name, row in shapes.items() if name in graph.blobs}
    for name in wanted.keys() - graph.inputs.keys():
        graph.resize(name, math.prod(wanted[name]))
    found = probe.shapes(graph).blobs
    for name, row in wanted.items():
        if tuple(found[name][1:]) != row:
            raise CaffePGError(
                f"{graph.where(graph.producer(name).name)}: a row of {name!r} has the shape "
                f"{tuple(found[name][1:])}, and cannot be made {row}"
            )
    return graph


def _with_observations(source: Graph, observations: Observations, own: Mapping[str, Any]) -> Graph:
    """Give a net the observation inputs of an agent's net. The inputs in `own` stay as they are.

    If one of the two nets has an input for each key of a Dict and the other has only `obs`, layers
    that split or join the keys go in front. A flat observation is reshaped as the file declares it.
    """
    space, sizes = observations.space, {x: math.prod(s) for x, s in observations.shapes.items()}
    parts = dict(children(space)) if isinstance(space, spaces.Dict) else {}
    names = [name for name in source.inputs if name not in own and name != ACTION]
    if len(names) == 1 and not {"obs", *parts} & source.inputs.keys():
        source.rename({names[0]: "obs"})
    declared = {x: s[1:] for x, s in source.inputs.items() if x in ("obs", *parts) and x not in own}
    for name in embeddings.inputs(source) & declared.keys() - observations.indices.keys():
        raise CaffePGError(
            f"{source.origin} takes {name!r} as indices, and the agent's net does not"
        )

    graph, flat = source.emptied(), {name: f"pg/flat/{name}" for name in sizes}
    for name in [name for name in sizes if name not in own]:
        graph.add_input(name, (source.batch, *observations.shapes[name]))
        graph.append("Flatten", [name], [flat[name]])
    if observations.per_key and "obs" in declared.keys() - parts.keys():
        graph.append("Concat", list(flat.values()), ["pg/flat/obs"])
        flat["obs"], sizes["obs"] = "pg/flat/obs", sum(sizes.values())
    elif not observations.per_key and declared.keys() - {"obs"}:
        widths = {x: (entries if observations.indices else width)(p) for x, p in parts.items()}
        keys, points = {x: f"pg/key/{x}" for x in parts}, itertools.accumulate(widths.values())
        settings = {"slice_point": list(points)[:-1]}
        graph.append("Slice", [flat["obs"]], list(keys.values()), slice_param=settings)
        flat, sizes = {**keys, **flat}, {**widths, **sizes}

    for name, row in declared.items():
        if name not in flat:
            raise CaffePGError(
                f"{source.origin} has the input {name!r}, and the agent's net has not"
            )
        given = observations.shapes.get(name, (sizes[name],))
        row = row if row and len(given) == 1 and math.prod(row) == sizes[name] else given
        if row != observations.shapes.get(name):
            shape = {"shape": {"dim": [0, *row]}}
            graph.append("Reshape", [flat[name]], [f"pg/shaped/{name}"], reshape_param=shape)
            rename_in([x for x in source.layers if x.type != "Input"], {name: f"pg/shaped/{name}"})
    for layer in source.layers:
        if layer.type != "Input" or layer.top[0] not in declared:
            graph.add(layer, source.places[layer.name])
    return graph
