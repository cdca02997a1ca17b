"""Turns a net into a function of its parameters that an autodiff framework can run.

layers.py may transpose, repeat or pad a layer's parameters. To find where each value has gone, the
net is converted twice: once with every value replaced by its serial number, and once with zeros.
Where the constants of the two programs differ, the number tells which value belongs there.
"""

from __future__ import annotations

import abc
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from caffepg.backend import probe
from caffepg.backend.params import Params
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.errors import CaffePGError
from caffepg.interop.portable import layers, operators, trunk
from caffepg.interop.portable.framework import Framework
from caffepg.spaces.structure import entries, leaf_values, leaves


class ParamUse(NamedTuple):
    """Describes a constant of the program that is made of the values of one parameter."""

    param: str
    shape: tuple[int, ...]
    indices: np.ndarray | None  # into the flat parameter, or -1 for a zero; None keeps the order


class Portable(abc.ABC):
    """A net as ONNX operators, with its parameters as arguments.

    Attributes:
        first_names: For each parameter, the name of the first parameter that shares its values.
        frozen: The first names of the parameters that do not learn.
    """

    def __init__(self, graph: Graph, params: Params) -> None:
        self.first_names, self.frozen = shared_and_frozen(graph, params)
        names = list(dict.fromkeys(self.first_names.values()))
        sizes = [params[name].size for name in names]
        offsets = dict(zip(names, np.cumsum([1, *sizes])))
        numbered = {}
        for name, array in params.items():
            positions = np.arange(array.size, dtype=float).reshape(array.shape)
            numbered[name] = offsets[self.first_names[name]] + positions
        zeros = {name: 0 * array for name, array in numbered.items()}
        self._program, self._shapes = self._converted(zeros)
        self.constants: dict[str, np.ndarray] = {}  # the float constants that are not parameters
        self._uses: dict[str, ParamUse] = {}
        for name, array in self._converted(numbered)[0].constants.items():
            if not np.array_equal(array, self._program.constants[name]):
                param = names[np.searchsorted(list(offsets.values()), array.max(), "right") - 1]
                indices = np.maximum(array.ravel() - offsets[param], -1).astype(np.int64)
                is_plain = np.array_equal(indices, np.arange(params[param].size))
                self._uses[name] = ParamUse(param, array.shape, None if is_plain else indices)
            elif array.dtype.kind == "f":
                self.constants[name] = array.astype(np.float32)

    @abc.abstractmethod
    def _build(self, params: Params) -> tuple[Builder, dict[str, str]]:
        """Return the net in canonical layers with a batch of 1, and the blob of each output."""

    @abc.abstractmethod
    def run(self, *arguments: Any, **named: Any) -> dict[str, Any]:
        """Return the net's outputs, given a framework, its arrays and the net's inputs.

        The arrays are the parameters and `constants`.
        """

    def _converted(self, params: Params) -> tuple[operators.Program, dict[str, tuple[int, ...]]]:
        """Return the program that computes the outputs, and the shape of one row of each input."""
        try:
            net, blobs = self._build(params)
            program = operators.convert(net, probe.shapes(net.graph).blobs, list(blobs.values()))
        except operators.UnsupportedLayer as error:
            cause = f"{error} has no counterpart in PyTorch or JAX"
            raise operators.UnsupportedLayer(cause) from None
        named = {name: program.outputs[blob] for name, blob in blobs.items()}
        shapes = {name: shape[1:] for name, shape in net.graph.inputs.items()}
        return program._replace(outputs=named), shapes

    def _outputs(
        self, framework: Framework, arrays: Mapping[str, Any], values: dict[str, Any]
    ) -> dict[str, Any]:
        """Run the program. `values` has its inputs, and gets all that it computes."""
        for name, constant in self._program.constants.items():
            if name in self._uses:
                values[name] = self._arranged(framework, arrays, self._uses[name])
            else:
                values[name] = arrays[name] if name in self.constants else constant.tolist()
        for kind, inputs, output, attributes in self._program.nodes:
            if all(name in values for name in inputs):  # Without an action, some nodes cannot run.
                operator = getattr(framework, kind.lower())
                values[output] = operator(*map(values.get, inputs), **attributes)
        outputs = self._program.outputs
        return {name: values[node] for name, node in outputs.items() if node in values}

    def _arranged(self, framework: Framework, arrays: Mapping[str, Any], use: ParamUse) -> Any:
        """Return a parameter's values in the order and the shape that the program needs."""
        param = arrays[use.param]
        if use.indices is not None:
            param = param.reshape(-1)[use.indices] * framework.floats(use.indices >= 0)
        return param.reshape(use.shape)


class PortableNetwork(Portable):
    """The net of a `Network`. `shapes` has the shape of one row of each output."""

    def __init__(self, graph: Graph, params: Params, shapes: Mapping[str, Sequence[int]]) -> None:
        self._graph = graph.bind(1)
        self._output_shapes = shapes
        super().__init__(graph, params)

    def _build(self, params: Params) -> tuple[Builder, dict[str, str]]:
        net = Builder(self._graph.net.name)
        for name, shape in self._graph.inputs.items():
            net.graph.add_input(name, shape)
        blobs = {name: name for name in self._graph.inputs}
        layers.append_canonical(net, self._graph, params, blobs, keep_stops=True)
        return net, {name: net.reshape(blobs[name], (-1,)) for name in self._output_shapes}

    def run(self, framework: Framework, arrays: Mapping[str, Any], inputs: Any) -> dict[str, Any]:
        values = {}
        for name, shape in self._shapes.items():
            if name not in inputs:
                raise CaffePGError(
                    f"the input {name!r} is missing; the net takes {[*self._shapes]}"
                )
            values[name] = framework.floats(inputs[name])
            if tuple(values[name].shape[1:]) != shape:
                found = tuple(values[name].shape)
                raise CaffePGError(f"the input {name!r} has shape {found}, not rows of {shape}")
        outputs = self._outputs(framework, arrays, values)
        return {name: x.reshape(-1, *self._output_shapes[name]) for name, x in outputs.items()}


class PortablePolicy(Portable):
    """A model's net, which takes raw observations."""

    def __init__(self, model: trunk.Source, outputs: Sequence[str]) -> None:
        self._model = model
        self._observations = model.observations
        self._names = outputs
        super().__init__(model.graph, model.params)
        del self._model  # A copy must not keep Caffe's net alive.

    def _build(self, params: Params) -> tuple[Builder, dict[str, str]]:
        net, blobs = trunk.build(self._model, self._names, params, keep_stops=True)
        if trunk.STATE_OUT in net.graph.blobs:
            blobs["state"] = trunk.STATE_OUT
        return net, blobs

    def run(
        self,
        framework: Framework,
        arrays: Mapping[str, Any],
        obs: Any,
        state: Any = None,
        action: Any = None,
    ) -> dict[str, Any]:
        values, is_single = self._inputs(framework, obs, state, action)
        outputs = self._outputs(framework, arrays, values)
        return {name: rows[0] if is_single else rows for name, rows in outputs.items()}

    def _inputs(
        self, framework: Framework, obs: Any, state: Any, action: Any
    ) -> tuple[dict[str, Any], bool]:
        """Return the program's inputs, and whether `obs` is one observation and not a batch."""
        inputs, ranks = {}, set()
        for key, name in trunk.input_names(self._observations).items():
            if name in self._shapes:
                space = self._observations.spaces[key]
                values = leaf_values(space, obs[key] if self._observations.per_key else obs)
                arrays = list(zip(leaves(space), map(framework.floats, values)))
                ranks |= {array.ndim > len(leaf.shape) for leaf, array in arrays}
                flat = framework.concat(*(_as_rows(*pair) for pair in arrays), axis=1)
                inputs[name] = flat.reshape(-1, *self._shapes[name])
        rows = len(next(iter(inputs.values())))
        if trunk.STATE_IN in self._shapes:
            shape = (rows, *self._shapes[trunk.STATE_IN])
            state = np.zeros(shape) if state is None else state
            inputs[trunk.STATE_IN] = framework.floats(state).reshape(shape)
        if action is not None and trunk.ACTION in self._shapes:
            inputs[trunk.ACTION] = framework.floats(action).reshape(rows, -1)
        return inputs, ranks == {False}


def shared_and_frozen(graph: Graph, params: Params) -> tuple[dict[str, str], set[str]]:
    """Return the `first_names` and the `frozen` names that `Portable` describes."""
    by_name = {layer.name: layer for layer in graph.layers}
    by_shared_name: dict[str, str] = {}
    first_names, frozen = {}, set()
    for name in params:
        layer_name, _, index = name.rpartition(".")
        layer = by_name[layer_name]
        spec = layer.param[int(index)] if int(index) < len(layer.param) else None
        first = by_shared_name.setdefault(spec.name, name) if spec and spec.name else name
        first_names[name] = first
        if layer.type == "BatchNorm" or (spec and not spec.lr_mult):
            frozen.add(first)
    return first_names, frozen


def _as_rows(space: Any, array: Any) -> Any:
    """Return one value of `space`, or a batch of values, as flat rows."""
    shape, wanted = ([n for n in sizes if n != 1] for sizes in (array.shape, space.shape))
    if wanted not in (shape, shape[1:]):
        raise CaffePGError(f"an observation of the shape {tuple(array.shape)} does not fit {space}")
    return array.reshape(-1, entries(space))
