"""Caffe's solver, with its update separated from its forward and backward passes.

The caller runs any number of passes in the training net, and `step` applies their sum.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from caffepg.backend import probe
from caffepg.backend.net import Net
from caffepg.backend.prototxt import heads, solver_spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import as_file, caffe, proto
from caffepg.backend.tuned import native, rewriting
from caffepg.errors import CaffePGError, log


class Solver:
    """A solver with the SolverParameter `param`, for the parameters that `owner` holds.

    Attributes:
        net: The training net, which is built from `graph`.
        gradients: A flat view of the gradient of each of its parameters.
    """

    def __init__(self, param: Any, graph: Graph, owner: Net, fast: bool) -> None:
        self.param = param
        tuned_type = native.tuned_solver(param.type) if fast else None
        if tuned_type:
            self.net = self._load(graph, owner, tuned_type, fast)
            self._update = native.newest_updater()
        else:
            self.net = Net.load(graph, fast, owner)
            update_graph, inputs = _update_graph(owner.graph, self.net)
            update_net = self._load(update_graph, owner, param.type, fast)
            self._update, self._updates = self._stock_update, update_net.learnable()
            self._gradient_inputs = [
                (self.net.blobs[name].diff.reshape(-1), update_net.inputs[given])
                for name, given in inputs.items()
            ]
        self.gradients = [blob.diff.reshape(-1) for blob in self.net.learnable().values()]
        self.clear_gradients = self.net.handle.clear_param_diffs
        self._last_step = param.max_iter if param.lr_policy == "poly" else float("inf")
        self.steps, self._warned = 0, False

    def _load(self, graph: Graph, owner: Net, kind: str, fast: bool) -> Net:
        """Build Caffe's solver of the type `kind` on `graph`, and return the solver's own net."""
        running, param = rewriting.tuned(graph) if fast else graph, copy.deepcopy(self.param)
        probe.check(graph, running)
        param.type, param.snapshot_prefix = kind, "solver"
        # Caffe upgrades a net that it reads from a file, but not a net that is given inline.
        with as_file(running.text()) as param.net, as_file(solver_spec.text(param)) as path:
            self._handle = caffe().solver(path)
        return Net(graph, running, self._handle.net, owner)

    def rate(self) -> float:
        """Return the learning rate that the solver's lr_policy gave the latest step."""
        return solver_spec.rate(self.param, max(self.steps - 1, 0))

    def step(self, factor: float) -> None:
        """Clip the gradients, apply them at `factor` times the learning rate, and clear them."""
        if self.steps < self._last_step:
            self._update(factor)
        else:  # Caffe's rate would turn negative or NaN.
            if not self._warned:
                log.warning("the solver's poly schedule is past max_iter, so learning stops")
            self._warned = True
            self.clear_gradients()
        self.steps += 1

    def _stock_update(self, factor: float) -> None:
        for gradient, net_input in self._gradient_inputs:
            net_input[0] = gradient
        self._handle.step()
        # A stock solver's rate cannot be set, so the excess is taken back. The step has left its
        # update in each diff.
        for name, blob in self._updates.items() if factor != 1 else ():
            self.net.params[name] += np.float32(1 - factor) * blob.diff
        self.clear_gradients()

    def state(self) -> bytes:
        """Return the history and the iteration as the contents of a .solverstate file."""
        return self._handle.state()

    def restore(self, data: bytes, origin: str) -> None:
        """Take back what `state` returned. `origin` names the data in an error."""
        try:
            state = proto().SolverState.FromString(data)
        except DecodeError:
            raise CaffePGError(f"{origin}: the solver's state is damaged") from None
        own = proto().SolverState.FromString(self.state())
        if _layout(state) != _layout(own) or min(state.iter, state.current_step) < 0:
            raise CaffePGError(f"{origin}: the solver's state is not that of this net and solver")
        state.ClearField("learned_net")  # This path would tie the run to one folder.
        with as_file(state.SerializeToString()) as path:
            self._handle.restore(path)
        self.steps = self._handle.iteration


def _layout(state: Any) -> list[tuple[Any, ...]]:
    """Return the fields and the sizes of each blob of a SolverState. Caffe aborts on others."""
    return [
        (blob.shape, len(blob.data), [field.name for field, _ in blob.ListFields()])
        for blob in state.history
    ]


def _update_graph(trunk: Graph, net: Net) -> tuple[Graph, dict[str, str]]:
    """Return the net for a stock solver, and the name of the input for each parameter's gradient.

    A stock solver's step always clears the gradients and runs the solver's own net. So that net is
    `trunk` with the loss θ · g for each parameter θ, whose gradient is the input g.
    """
    graph = trunk.copy()
    inputs: dict[str, str] = {}
    layers = {layer.name: layer for layer in graph.layers}
    for name, blob in net.learnable().items():
        layer_name, _, index = name.rpartition(".")
        layer = layers[layer_name]
        if layer.type == "BatchNorm":  # Its blobs are statistics, which this net must not move.
            layer.batch_norm_param.use_global_stats = True
            continue
        while len(layer.param) <= int(index):
            layer.param.add()
        shared, number = layer.param[int(index)], str(len(inputs))
        shared.name = shared.name or f"{heads.SCOPE}{name}"
        inputs[name] = f"{heads.SCOPE}gradient{number}"
        graph.add_input(inputs[name], (1, blob.data.size))
        head = heads.attach(graph, "solver_gradient", number, gradient=inputs[name])
        head["loss"].param[0].name = shared.name
    return graph, inputs
