"""Caffe's solver, with the three things that pycaffe lacks for policy gradients: weights set in
the middle of a forward pass, any number of batches for one update, and a learning rate to set."""

from __future__ import annotations

import copy
import os
import tempfile
from pathlib import Path
from typing import Any, Callable

import numpy as np
from google.protobuf import text_format

from caffepg import files
from caffepg.backend import native, probe, solver_spec
from caffepg.backend.graph import Graph
from caffepg.backend.net import Net
from caffepg.backend.runtime import as_file, caffe, proto
from caffepg.backend.sandbox import isolated
from caffepg.errors import log

Hook = Callable[[], Any]
_NOTHING: Hook = tuple  # does nothing, and quickly


class _Hooks:
    """What Caffe calls. It holds nothing between steps: a cycle through Caffe is never freed."""

    def __init__(self) -> None:
        self.start = self.loss = self.gradients = _NOTHING


class Solver:
    def __init__(self, param: Any, graph: Graph, first_loss: str, owner: Net, fast: bool) -> None:
        """`first_loss` is the first layer of `graph` that needs the weights."""
        probe.shapes(graph)
        self.param, self._hooks = param, _Hooks()
        running = copy.deepcopy(param)
        running.net_param.CopyFrom((native.tuned(graph) if fast else graph).net)
        running.snapshot_prefix = "solver"
        self._rate_factor = native.tune_solver(running) if fast else None
        with as_file(text_format.MessageToString(running)) as path:
            self._handle = caffe().get_solver(path)
        self.net = Net(graph, self._handle.net, owner)

        # Layers that share a named parameter share its memory, which must count once.
        blobs = {blob.diff.ctypes.data: blob for blob in self.net.blobs.values()}.values()
        self.weights = [blob.data.reshape(-1) for blob in blobs]
        self.gradients = [blob.diff.reshape(-1) for blob in blobs]

        hooks, pause = self._hooks, list(self.net.handle._layer_names).index(first_loss)
        self.net.handle.before_forward(lambda index: index == pause and hooks.loss())
        self._handle.add_callback(lambda: hooks.start(), lambda: hooks.gradients())
        self._last_step = param.max_iter if param.lr_policy == "poly" else float("inf")
        self._steps, self._warned = 0, False

    def rate(self, factor: float) -> float:
        """The learning rate of the latest step."""
        return factor * solver_spec.rate(self.param, max(self._steps - 1, 0))

    def accumulate(self) -> None:
        """Add the gradient of the batch that is in the net. For use inside `start`."""
        self.net.forward()
        self.net.backward()

    def step(self, start: Hook, loss: Hook, gradients: Hook | None, factor: float) -> None:
        """One update, at `factor` times the solver's learning rate.

        `start` runs once the gradients are cleared, and leaves the last batch in the net. `loss`
        runs in each forward pass, between the outputs and the loss. `gradients` runs before they
        are clipped. An exception from any of the three cancels the update.
        """
        hooks = self._hooks
        hooks.start, hooks.loss, hooks.gradients = start, loss, gradients or _NOTHING
        try:
            if self._steps < self._last_step:
                self._update(factor)
            else:  # Caffe's rate would turn negative or NaN
                if not self._warned:
                    log.warning("the solver's poly schedule is past max_iter, so learning stops")
                self._warned = True
                start()
                self.net.forward()
        finally:
            hooks.start = hooks.loss = hooks.gradients = _NOTHING
        self._steps += 1

    def _update(self, factor: float) -> None:
        if self._rate_factor is not None:
            self._rate_factor(factor)
        self._handle.step(1)
        if self._rate_factor is None and factor != 1:
            for weights, update in zip(self.weights, self.gradients):  # the step left it there
                weights += np.float32(1 - factor) * update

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
            self._handle.step(1)

        isolated(load_and_step, origin)
        load()
        self._steps = self._handle.iter
