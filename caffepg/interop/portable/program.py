"""Turns a net into a function of its parameters that an autodiff framework can run.

layers.py may transpose, repeat or pad a layer's parameters. To find where each value has gone, the
net is converted twice: once with every value replaced by its serial number, and once with zeros.
Where the constants of the two programs differ, the number tells which value belongs there.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from caffepg.backend import probe
from caffepg.backend.params import Params
from caffepg.errors import CaffePGError
from caffepg.interop.portable import operators, trunk
from caffepg.interop.portable.framework import Framework
from caffepg.spaces.structure import entries, leaf_values, leaves


class ParamUse(NamedTuple):
    """Describes a constant of the program that is made of the values of one parameter."""

    param: str
    shape: tuple[int, ...]
    indices: np.ndarray | None  # into the flat parameter, or -1 for a zero; None keeps the order


class PortablePolicy:
    """A model's net as ONNX operators, with its parameters as arguments.

    Attributes:
        first_names: For each parameter, the name of the first parameter that shares its values.
        frozen: The first names of the parameters that do not learn.
    """

    def __init__(self, model: trunk.Source, outputs: Sequence[str]) -> None:
        self._observations = model.observations
        self.first_names, self.frozen = shared_and_frozen(model)
        names = list(dict.fromkeys(self.first_names.values()))
        sizes = [model.params[name].size for name in names]
        offsets = dict(zip(names, np.cumsum([1, *sizes])))
        numbered = {}
        for name, array in model.params.items():
            positions = np.arange(array.size, dtype=float).reshape(array.shape)
            numbered[name] = offsets[self.first_names[name]] + positions
        zeros = {name: 0 * array for name, array in numbered.items()}
        self._program, self._shapes = _converted(model, outputs, zeros)
        self.constants: dict[str, np.ndarray] = {}  # the float constants that are not parameters
        self._uses: dict[str, ParamUse] = {}
        for name, array in _converted(model, outputs, numbered)[0].constants.items():
            if not np.array_equal(array, self._program.constants[name]):
                param = names[np.searchsorted(list(offsets.values()), array.max(), "right") - 1]
                indices = np.maximum(array.ravel() - offsets[param], -1).astype(np.int64)
                is_plain = np.array_equal(indices, np.arange(model.params[param].size))
                self._uses[name] = ParamUse(param, array.shape, None if is_plain else indices)
            elif array.dtype.kind == "f":
                self.constants[name] = array.astype(np.float32)

    def run(
        self, framework: Framework, arrays: Mapping[str, Any], obs: Any, state: Any, action: Any
    ) -> dict[str, Any]:
        """Return the net's outputs. `arrays` has the parameters and `constants` in `framework`."""
        values, is_single = self._inputs(framework, obs, state, action)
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
        found = {name: values[node] for name, node in outputs.items() if node in values}
        return {name: rows[0] if is_single else rows for name, rows in found.items()}

    def _arranged(self, framework: Framework, arrays: Mapping[str, Any], use: ParamUse) -> Any:
        """Return a parameter's values in the order and the shape that the program needs."""
        param = arrays[use.param]
        if use.indices is not None:
            param = param.reshape(-1)[use.indices] * framework.floats(use.indices >= 0)
        return param.reshape(use.shape)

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


def _converted(
    model: trunk.Source, outputs: Sequence[str], params: Params
) -> tuple[operators.Program, dict[str, tuple[int, ...]]]:
    """Return the program that computes `outputs`, and the shape of one row of each input."""
    try:
        net, blobs = trunk.build(model, outputs, params, keep_stops=True)
        if trunk.STATE_OUT in net.graph.blobs:
            blobs["state"] = trunk.STATE_OUT
        shapes, wanted = probe.shapes(net.graph).blobs, list(blobs.values())
        program = operators.convert(net, shapes, wanted)
    except operators.UnsupportedLayer as error:
        raise operators.UnsupportedLayer(f"{error} has no counterpart in PyTorch or JAX") from None
    named = {name: program.outputs[blob] for name, blob in blobs.items()}
    return program._replace(outputs=named), {n: shape[1:] for n, shape in net.graph.inputs.items()}


def shared_and_frozen(model: trunk.Source) -> tuple[dict[str, str], set[str]]:
    """Return the `first_names` and the `frozen` names that `PortablePolicy` describes."""
    layers = {layer.name: layer for layer in model.graph.layers}
    by_shared_name: dict[str, str] = {}
    first_names, frozen = {}, set()
    for name in model.params:
        layer_name, _, index = name.rpartition(".")
        layer = layers[layer_name]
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
