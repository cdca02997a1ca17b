"""One Caffe net of a fixed batch size. Every forward and backward pass goes through this class."""

from __future__ import annotations

import functools
import math
from typing import Callable, Mapping, Sequence

import numpy as np

from caffepg import kernels, machine, tracing
from caffepg.backend import probe
from caffepg.backend.binding import Blob, NetHandle
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.graph import Graph, uses_batch_statistics
from caffepg.backend.runtime import caffe
from caffepg.backend.tuned import rewriting
from caffepg.kernels import Rows

ALL_ROWS = slice(None)
_FEW_VALUES = 2**20
_COPIES_OF_BLOBS = 3  # A training net has the data, the gradients, and those of Caffe's Splits.
_COPIES_OF_WEIGHTS = 6  # It has the gradients and the solver's history, and a checkpoint copies it.


class Net:
    """A Caffe net whose blobs are seen through numpy views.

    The graph may end in loss heads. `forward` stops in front of them, so that the caller can read
    the outputs first and then give `backward` the heads' inputs. Nothing here checks its arguments.

    Attributes:
        inputs: A view of each input that `forward` fills.
        loss_inputs: A (batch, values) view of each input that `backward` fills.
        blobs: Each parameter blob, named LAYER.INDEX.
        params: A view of the data of each parameter blob.
        holds: The forward pass whose values are in the blobs, for the caller to keep track of.
        statistics: The views in `params` that a forward pass changes, which are BatchNorm's.
    """

    def __init__(self, graph: Graph, running: Graph, handle: NetHandle, owner: Net | None) -> None:
        """`running` is the form of `graph` that Caffe has built as `handle`."""
        self.graph, self.batch, self.handle = graph, graph.batch, handle
        self._index, last = handle.layer_names.index, len(handle.layer_names) - 1
        is_large = _check_memory(running, handle)
        # The first forward pass and share_with both move blobs, so views are taken after them.
        handle.forward(0, last)
        if owner:
            handle.share_with(owner.handle)
        self.blobs = {
            f"{name}.{index}": blob
            for layer, name in enumerate(handle.layer_names)
            for index, blob in enumerate(handle.params(layer))
        }
        self.params = {name: blob.data for name, blob in self.blobs.items()}
        batch_norms = filter(uses_batch_statistics, graph.layers)
        self.statistics = [self.params[f"{x.name}.{i}"] for x in batch_norms for i in range(3)]
        for array in () if owner else self.statistics:
            array.fill(0)  # The first pass above must not count.

        self.loss_inputs = {x: self.view(x) for x in graph.inputs if x.startswith(heads.MASK)}
        self.inputs = {x: handle.blob(x).data for x in graph.inputs if x not in self.loss_inputs}
        ends = [*(self._index(name) - 1 for name in self.loss_inputs), last]
        for name in running.blobs if is_large and self.loss_inputs else ():
            _ = handle.blob(name).diff  # Caffe would allocate it later, when there may be no room.
        self._forward = functools.partial(handle.forward, 0, ends[0])
        self._head_ends = dict(zip(self.loss_inputs, ends[1:]))
        # A head that has never had an input holds no gradient, so the backward pass skips it.
        self._used_inputs: dict[str, np.ndarray] = {}
        self.holds: object = None
        self._diffs: dict[str, np.ndarray] = {}
        self._backward = self._backward_from(ends[0])

    @classmethod
    def load(cls, graph: Graph, fast: bool, owner: Net | None = None, seed: int = 0) -> Net:
        """Build a net that shares the parameters of `owner`, or else draws its own from `seed`."""
        running = _running(graph, fast)
        probe.check(graph, running)
        if owner is None:
            caffe().set_random_seed(seed)
        return cls(graph, running, probe.build(running), owner)

    @classmethod
    def load_part(
        cls, whole: Graph, outputs: Sequence[str], batch_size: int, fast: bool, owner: Net
    ) -> Net:
        """Build the layers of `whole` that `outputs` need. One trial serves all such parts."""
        graph = whole.pruned(outputs).bind(batch_size)
        running = _running(graph, fast)
        if not probe.covers(whole, _running(whole, fast), batch_size):
            probe.check(graph, running)
        return cls(graph, running, probe.build(running), owner)

    def shape(self, blob: str) -> tuple[int, ...]:
        return tuple(self.handle.blob(blob).shape)

    def diff(self, blob: str) -> np.ndarray:
        """Return a view of a blob's gradient. Ask for it only after a backward pass."""
        if blob not in self._diffs:
            self._diffs[blob] = self.handle.blob(blob).diff
        return self._diffs[blob]

    def view(self, blob: str) -> np.ndarray:
        """Return a (batch, values) view of a blob. A blob without a batch axis is one row."""
        data = self.handle.blob(blob).data
        return data.reshape(self.batch if data.shape[:1] == (self.batch,) else 1, -1)

    def forward(self, inputs: Mapping[str, np.ndarray], rows: Rows = ALL_ROWS) -> None:
        """Copy `rows` of each input into the net, and run the layers in front of the loss heads.

        Copies of the first row pad a short batch.
        """
        tracing.call(kernels.feed, self.inputs, inputs, rows)
        tracing.call(self._forward)

    def backward(self, loss_inputs: Mapping[str, np.ndarray], places: Rows = ALL_ROWS) -> None:
        """Write `loss_inputs` to the rows `places`, and add the gradient to the parameters' diffs.

        All other rows and loss inputs are zero. The heads' backward passes read only their inputs,
        so their forward passes are never run.
        """
        used = self._used_inputs
        if not loss_inputs.keys() <= used.keys():
            used.update({name: self.loss_inputs[name] for name in loss_inputs})
            self._backward = self._backward_from(max(map(self._head_ends.__getitem__, used)))
        tracing.call(kernels.write, used, loss_inputs, places)
        tracing.call(tracing.watch(self, "_backward"))

    def _backward_from(self, last: int) -> Callable[[], None]:
        """Return a function that runs the backward pass from the layer `last` down.

        Scale overwrites its parameter's gradient if the parameter covers the whole batch, and a
        Python layer may do so at any size. The earlier gradient is added back after those layers.
        """
        indices = [
            self._index(layer.name)
            for layer in self.graph.layers
            if layer.type == "Python"
            or (layer.type == "Scale" and (self.batch == 1 or layer.scale_param.axis == 0))
        ]
        diffs = {i: [blob.diff for blob in self.handle.params(i)] for i in indices if i <= last}
        stops = [(index, diffs[index]) for index in reversed(diffs) if diffs[index]]
        backward = self.handle.backward
        if not stops:
            return functools.partial(backward, last, 0)

        def run() -> None:
            start = last
            for index, gradients in stops:
                backward(start, index + 1)
                before = [gradient.copy() for gradient in gradients]
                for gradient in gradients:
                    gradient.fill(0)
                backward(index, index)
                for gradient, earlier in zip(gradients, before):
                    gradient += earlier
                start = index - 1
            backward(start, 0)

        return run

    def learnable(self) -> dict[str, Blob]:
        """Return the parameter blobs. A blob that layers share has only its first name."""
        by_address: dict[int, str] = {}
        for name, blob in self.blobs.items():
            by_address.setdefault(blob.diff.ctypes.data, name)
        return {name: self.blobs[name] for name in by_address.values()}


def _check_memory(graph: Graph, handle: NetHandle) -> bool:
    """Refuse a net that would abort for lack of memory, and return whether it is large."""
    values = sum(math.prod(handle.blob(name).shape) for name in graph.blobs)
    if any(name.startswith(heads.MASK) for name in graph.inputs):
        layers = range(len(handle.layer_names))
        weights = sum(math.prod(blob.shape) for i in layers for blob in handle.params(i))
        values = _COPIES_OF_BLOBS * values + _COPIES_OF_WEIGHTS * weights
    if values > _FEW_VALUES:
        what = f"{graph.origin}, with {graph.batch:,} rows,"
        machine.require_memory(4 * values, what, "use a smaller batch_size, n_envs or net")
    return values > _FEW_VALUES


def _running(graph: Graph, fast: bool) -> Graph:
    return rewriting.tuned(graph) if fast else graph
