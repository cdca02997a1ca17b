"""Caffe's solver, with the update apart from the passes: the driver runs any number of forward and
backward passes in the training net, and `step` then applies what they have added up."""

from __future__ import annotations

import copy
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from caffepg import files
from caffepg.backend import probe
from caffepg.backend.binding import SolverHandle
from caffepg.backend.net import Net
from caffepg.backend.prototxt import heads, solver_spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import as_file, caffe, proto
from caffepg.backend.sandbox import isolated
from caffepg.backend.tuned import native, rewriting
from caffepg.errors import log


class Solver:
    """`net` is the training net. `params` and `gradients` are flat views of its learnable blobs."""

    def __init__(self, param: Any, graph: Graph, owner: Net, fast: bool) -> None:
        self.param = param
        tuned_type = native.tuned_solver(param.type) if fast else None
        if tuned_type:
            running = rewriting.tuned(graph)
            probe.shapes(graph, running)
            self._handle = _solver_on(running, param, tuned_type)
            self._update = native.newest_updater()
            self.net = Net(graph, self._handle.net, owner)
        else:
            self.net = Net.load(graph, fast, owner)
            carrier, inputs = _carrier(owner.graph, self.net)
            running = rewriting.tuned(carrier) if fast else carrier
            probe.shapes(carrier, running)
            self._handle = _solver_on(running, param, param.type)
            self._update = self._update_through_carrier
            self._carrier = Net(carrier, self._handle.net, owner)
            self._handover = [
                (self.net.blobs[name].diff.reshape(-1), self._carrier.inputs[given])
                for name, given in inputs.items()
            ]
        blobs = self.net.learnable().values()
        self.params = [blob.data.reshape(-1) for blob in blobs]
        self.gradients = [blob.diff.reshape(-1) for blob in blobs]
        self._last_step = param.max_iter if param.lr_policy == "poly" else float("inf")
        self.steps, self._warned = 0, False

    def rate(self, factor: float) -> float:
        """The learning rate of the latest step."""
        return factor * solver_spec.rate(self.param, max(self.steps - 1, 0))

    def step(self, factor: float) -> None:
        """Clip the gradients, apply them at `factor` times the learning rate, and clear them."""
        if self.steps < self._last_step:
            self._update(factor)
        else:  # Caffe's rate would turn negative or NaN
            if not self._warned:
                log.warning("the solver's poly schedule is past max_iter, so learning stops")
            self._warned = True
            self.clear_gradients()
        self.steps += 1

    def clear_gradients(self) -> None:
        self.net.handle.clear_param_diffs()

    def _update_through_carrier(self, factor: float) -> None:
        for gradient, carrier_input in self._handover:
            carrier_input[0] = gradient
        self._handle.step()
        if factor != 1:  # a stock solver has no setter for its rate, so the excess is taken back
            for name, blob in self._carrier.learnable().items():
                self.net.params[name] += np.float32(1 - factor) * blob.diff  # holds the update
        self.clear_gradients()

    def state(self) -> bytes:
        """The history and the iteration, as a .solverstate."""

        def snapshot(_: object) -> None:  # in a child, because a failed write aborts
            os.chdir(folder)
            self._handle.snapshot()

        with files.writing(Path("a temporary folder")), tempfile.TemporaryDirectory() as folder:
            isolated(snapshot, f"cannot write the solver's state to {folder}")
            data = next(Path(folder).glob("*.solverstate")).read_bytes()
        return data

    def restore(self, data: bytes, origin: str) -> None:
        def load(_: object = None) -> None:
            state = proto().SolverState.FromString(data)
            state.ClearField("learned_net")  # a path, which would tie the run to one place
            with as_file(state.SerializeToString()) as path:
                self._handle.restore(path)

        def load_and_step(_: object) -> None:
            load()
            self._handle.step()

        isolated(load_and_step, origin)
        load()
        self.steps = self._handle.iteration


def _solver_on(graph: Graph, param: Any, kind: str) -> SolverHandle:
    running = copy.deepcopy(param)
    running.type, running.snapshot_prefix = kind, "solver"
    with as_file(graph.text()) as net_path:  # Caffe upgrades a file, and not a net given inline
        running.net = net_path
        with as_file(text_format.MessageToString(running)) as path:
            return caffe().solver(path)


def _carrier(trunk: Graph, net: Net) -> tuple[Graph, dict[str, str]]:
    """A stock solver's step clears the gradients and runs its own net, and its update alone is
    protected. So its net is this one: `trunk` at a batch of 1, and for each learnable blob θ the
    loss θ · g, whose gradient is the input g. Also returns the name of each blob's input."""
    graph = trunk.bind(1)
    inputs: dict[str, str] = {}
    layers = {layer.name: layer for layer in graph.layers}
    for name, blob in net.learnable().items():
        layer_name, _, index = name.rpartition(".")
        layer = layers[layer_name]
        if layer.type == "BatchNorm":  # Caffe never learns its blobs
            continue
        while len(layer.param) <= int(index):
            layer.param.add()
        shared = layer.param[int(index)]
        shared.name = shared.name or f"{heads.SCOPE}{name}"
        inputs[name] = heads.hand_over(graph, str(len(inputs)), shared.name, blob.data.size)
    return graph, inputs
