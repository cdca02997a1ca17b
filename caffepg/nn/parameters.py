"""One set of parameters, which Caffe nets of several batch sizes share."""

from __future__ import annotations

import operator
import threading
from typing import Any, Callable, Mapping

import numpy as np

from caffepg import kernels
from caffepg.backend.net import Net
from caffepg.backend.params import Params
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import caffe
from caffepg.errors import CaffePGError, unknown
from caffepg.estimators.checks import floats, fraction

DIVERGED = (
    "an update made the {} NaN or infinite. Lower learning_rate, or set max_grad_norm. Switch on "
    "normalize_obs and normalize_reward if they are off. A run's last checkpoint is intact"
)


def polyak_update(target: Params, source: Params, tau: Any) -> None:
    """Set each array of `target` to (1 − tau) times itself plus tau times that of `source`."""
    kernels.interpolate(target, source, fraction("tau", tau))


class Parameters:
    """The parameters of `graph`, which start as its fillers draw them from `seed`.

    Attributes:
        owner: The net whose blobs hold the values. Every other net shares those blobs.
        arrays: A view of each blob, named LAYER.INDEX.
        unique: The same views, but a blob that layers share has only its first name.
        version: The number of times that the values have changed.
        deferred: A forward pass that has been put off, and has to come before any change.
        lock: Is held while the values change, and while any net computes with them.
    """

    def __init__(self, graph: Graph, fast: bool, seed: int = 0) -> None:
        self.fast, self.owner = fast, Net.load(graph, fast, seed=seed)
        self.arrays = self.owner.params
        self.unique = {name: self.arrays[name] for name in self.owner.learnable()}
        self.version = self._finite_version = 0
        self.deferred: Callable[[], Any] | None = None
        self.lock = threading.RLock()
        self.shapes = {name: array.shape for name, array in self.arrays.items()}
        self._borrowed: Params = {}
        self._reads_in_place = False

    def copies(self) -> Params:
        return {name: array.copy() for name, array in self.arrays.items()}

    def assign(self, params: Mapping[str, Any]) -> None:
        """Replace the parameters that `params` names: all of them, or after an error none."""
        arrays = self.checked(params)
        if self.deferred:
            self.deferred()
        for name, array in arrays.items():
            self.arrays[name][...] = array
        self.version += 1

    def borrow(self, params: Mapping[str, Any]) -> None:
        """Make the nets compute with all of `params`, and read them in place if the binding can.

        Caffe then frees its own copy of the values, so `arrays` is empty from here on.
        """
        held = self._borrowed
        may_be_held = self._reads_in_place and isinstance(params, dict) and len(params) == len(held)
        if may_be_held and all(map(operator.is_, map(params.get, held), held.values())):
            return
        arrays = self.checked(params, complete=True)
        self.arrays.clear()
        self.unique.clear()
        self._borrowed = {
            name: np.require(x, requirements=["C", "A"]) for name, x in arrays.items()
        }
        for name, array in self._borrowed.items():
            self._reads_in_place = caffe().set_data(self.owner.blobs[name], array)

    def checked(self, params: Mapping[str, Any], complete: bool = False) -> Params:
        """Return `params` as finite float32 arrays of these parameters' names and shapes."""
        if not isinstance(params, Mapping):
            raise CaffePGError(f"params must be a dict like policy.params(), not {params!r:.80}")
        arrays = {}
        for name, values in params.items():
            if name not in self.shapes:
                raise CaffePGError(unknown("param", name, self.shapes))
            is_tensor = hasattr(values, "detach")  # PyTorch's tensors have this method.
            values = values.detach().cpu() if is_tensor else values
            arrays[name] = floats(f"the param {name}", values, self.shapes[name], np.float32)
        if complete and len(arrays) < len(self.shapes):
            raise CaffePGError(f"the params lack {', '.join(self.shapes.keys() - arrays.keys())}")
        return arrays

    def check_finite(self) -> None:
        if self._finite_version != self.version:
            if not all(map(kernels.all_finite, self.unique.values())):
                raise CaffePGError(DIVERGED.format("weights"))
            self._finite_version = self.version
