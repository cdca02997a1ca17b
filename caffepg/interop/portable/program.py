"""A net as a function that an autodiff framework can run, with the net's own weights.

layers.py may transpose, repeat or pad a layer's weights. To find out where each one has gone, the
net is converted with every weight replaced by its own number, and again with zeros: where the two
programs' constants differ, the difference says which weight stands there.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
from gymnasium import spaces

from caffepg.backend import probe
from caffepg.backend.params import Params
from caffepg.errors import CaffePGError
from caffepg.interop.portable import operators, trunk
from caffepg.interop.portable.framework import Framework
from caffepg.spaces.structure import children, entries

_ACTION = "action"


class ParamUse(NamedTuple):
    """A constant that is made of a param."""

    param: str
    shape: tuple[int, ...]
    indices: np.ndarray | None  # in the flat param, or -1 for a zero; None if it has them in order


class PortablePolicy:
    def __init__(self, model: trunk.Source, outputs: Sequence[str]) -> None:
        self._observations = model.observations
        self.owners, self.frozen = sharing(model)
        names = list(dict.fromkeys(self.owners.values()))
        sizes = [model.params[name].size for name in names]
        firsts = dict(zip(names, np.cumsum([1, *sizes])))
        numbered = {
            name: firsts[self.owners[name]]
            + np.arange(array.size, dtype=float).reshape(array.shape)
            for name, array in model.params.items()
        }
        zeros = {name: 0 * array for name, array in numbered.items()}
        self._program, self._shapes = _converted(model, outputs, zeros)
        self.constants: dict[str, np.ndarray] = {}  # those of floats that are no weights
        self._placed: dict[str, ParamUse] = {}
        for name, array in _converted(model, outputs, numbered)[0].constants.items():
            if not np.array_equal(array, self._program.constants[name]):
                param = names[np.searchsorted([firsts[n] for n in names], array.max(), "right") - 1]
                indices = np.maximum(array.ravel() - firsts[param], -1).astype(np.int64)
                is_plain = np.array_equal(indices, np.arange(model.params[param].size))
                self._placed[name] = ParamUse(param, array.shape, None if is_plain else indices)
            elif array.dtype.kind == "f":
                self.constants[name] = array.astype(np.float32)

    def run(
        self, framework: Framework, arrays: Mapping[str, Any], obs: Any, state: Any, action: Any
    ) -> dict[str, Any]:
        """`arrays` has the weights and `constants`, in the framework's form."""
        values, is_single = self._inputs(framework, obs, state, action)
        for name, constant in self._program.constants.items():
            if name in self._placed:
                values[name] = self._weights(framework, arrays, self._placed[name])
            else:
                values[name] = arrays[name] if name in self.constants else constant.tolist()
        for kind, inputs, output, attributes in self._program.nodes:
            if all(name in values for name in inputs):  # or it waits for an action
                operator = getattr(framework, kind.lower())
                values[output] = operator(*map(values.get, inputs), **attributes)
        found = {
            name: values[node] for name, node in self._program.outputs.items() if node in values
        }
        return {name: rows[0] if is_single else rows for name, rows in found.items()}

    def _weights(self, framework: Framework, arrays: Mapping[str, Any], placed: ParamUse) -> Any:
        param = arrays[placed.param]
        if placed.indices is not None:
            param = param.reshape(-1)[placed.indices] * framework.floats(placed.indices >= 0)
        return param.reshape(placed.shape)

    def _inputs(
        self, framework: Framework, obs: Any, state: Any, action: Any
    ) -> tuple[dict[str, Any], bool]:
        """Also returns whether `obs` is one observation, and not a batch."""
        inputs, ranks = {}, set()
        for name, space in self._observations.spaces.items():
            if name in self._shapes:
                leaves = _leaves(space, obs[name] if self._observations.per_key else obs)
                arrays = [(leaf, framework.floats(value)) for leaf, value in leaves]
                ranks |= {array.ndim > len(leaf.shape) for leaf, array in arrays}
                flat = framework.concat(*(_as_rows(*pair) for pair in arrays), axis=1)
                inputs[name] = flat.reshape(-1, *self._shapes[name])
        rows = len(next(iter(inputs.values())))
        if trunk.STATE_IN in self._shapes:
            shape = (rows, *self._shapes[trunk.STATE_IN])
            state = np.zeros(shape) if state is None else state
            inputs[trunk.STATE_IN] = framework.floats(state).reshape(shape)
        if action is not None and _ACTION in self._shapes and _ACTION not in inputs:
            inputs[_ACTION] = framework.floats(action).reshape(rows, -1)
        return inputs, ranks == {False}


def _converted(
    model: trunk.Source, outputs: Sequence[str], params: Params
) -> tuple[operators.Program, dict[str, tuple[int, ...]]]:
    """Also returns the shape of a row of each input."""
    try:
        net, blobs = trunk.build(model, outputs, params, with_stops=True)
        if trunk.STATE_OUT in net.graph.blobs:
            blobs["state"] = trunk.STATE_OUT
        shapes, wanted = probe.shapes(net.graph).blobs, list(blobs.values())
        program = operators.convert(net.graph, net.params, shapes, wanted, net.sources)
    except operators.UnsupportedLayer as error:
        raise operators.UnsupportedLayer(f"{error} has no twin in PyTorch or JAX") from None
    named = {name: program.outputs[blob] for name, blob in blobs.items()}
    return program._replace(outputs=named), {n: shape[1:] for n, shape in net.graph.inputs.items()}


def sharing(model: trunk.Source) -> tuple[dict[str, str], set[str]]:
    """For each param, the first one that it shares its values with; and those that do not learn."""
    layers = {layer.name: layer for layer in model.graph.layers}
    by_shared_name: dict[str, str] = {}
    owners, frozen = {}, set()
    for name in model.params:
        layer_name, _, index = name.rpartition(".")
        layer = layers[layer_name]
        spec = layer.param[int(index)] if int(index) < len(layer.param) else None
        owners[name] = by_shared_name.setdefault(spec.name, name) if spec and spec.name else name
        if layer.type == "BatchNorm" or (spec and not spec.lr_mult):
            frozen.add(owners[name])
    return owners, frozen


def _leaves(space: Any, value: Any) -> list[tuple[Any, Any]]:
    if not isinstance(space, (spaces.Dict, spaces.Tuple)):
        return [(space, value)]
    return [pair for key, part in children(space) for pair in _leaves(part, value[key])]


def _as_rows(space: Any, array: Any) -> Any:
    shape, wanted = ([n for n in sizes if n != 1] for sizes in (array.shape, space.shape))
    if wanted not in (shape, shape[1:]):
        raise CaffePGError(f"an observation of the shape {tuple(array.shape)} does not fit {space}")
    return array.reshape(-1, entries(space))
