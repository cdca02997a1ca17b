"""Applies the gradients that backward passes have added up, on all MPI ranks alike."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from caffepg.backend.params import Params
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.solver import Solver
from caffepg.comm import Comm
from caffepg.errors import CaffePGError, log
from caffepg.nn.parameters import Parameters


class Optimizer:
    """Caffe's solver with a schedule and MPI. The solver owns the training net.

    Args:
        param: A checked SolverParameter.
        graph: The training net, which ends in loss heads.
        parameters: The parameters to update.
        comm: The ranks whose gradients are added up.
        schedule: Returns the factor that the solver's learning rate has now.
        average: Whether to divide the sum of the ranks' gradients by their number.
    """

    def __init__(
        self,
        param: Any,
        graph: Graph,
        parameters: Parameters,
        comm: Comm,
        schedule: Callable[[], float] | None,
        average: bool = False,
    ) -> None:
        self.solver = Solver(param, graph, parameters.owner, parameters.fast)
        self._parameters, self._comm, self._schedule = parameters, comm, schedule
        self._scale = 1 / comm.size if average else 1.0
        self._allreduce = comm.in_place_allreduce(self.solver.gradients, self._scale)
        self.has_gradients = self._warned = False
        specs = {f"{x.name}.{i}": spec for x in graph.layers for i, spec in enumerate(x.param)}
        self._frozen = {name for name, spec in specs.items() if not spec.lr_mult}

    def learning_rate(self) -> float:
        """Return the learning rate of the latest step."""
        return (self._schedule() if self._schedule else 1.0) * self.solver.rate()

    def step(self) -> None:
        if not self.has_gradients:
            raise CaffePGError("there is no gradient to step with; call backward first")
        factor = self._schedule() if self._schedule else 1.0
        if not (factor or self._warned):
            self._warned = True
            log.warning("the learning rate has fallen to 0; `steps` sets its schedule's length")
        if self._parameters.deferred:
            self._parameters.deferred()
        self._allreduce()
        self.solver.step(factor)
        self._parameters.version += 1
        self.has_gradients = False

    def gradients(self) -> Params:
        """Return the gradients. A frozen parameter gets zeros, even in a recurrent layer."""
        blobs = self.solver.net.blobs.items()
        diffs = {x: np.zeros_like(b.diff) if x in self._frozen else b.diff for x, b in blobs}
        return {x: np.array(self._comm.allreduce(diff) * self._scale) for x, diff in diffs.items()}

    def clear_gradients(self) -> None:
        self.solver.clear_gradients()
        self.has_gradients = False

    def unapplied(self) -> list[np.ndarray] | None:
        """Return this rank's gradients that wait for a step, for a checkpoint."""
        return self.solver.gradients if self.has_gradients else None

    def add_unapplied(self, gradients: list[np.ndarray] | None) -> None:
        for ours, saved in zip(self.solver.gradients, gradients or ()):
            ours += saved
        self.has_gradients |= gradients is not None
