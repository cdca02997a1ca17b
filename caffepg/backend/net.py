"""A Caffe net of one fixed batch size, seen through numpy views."""

from __future__ import annotations

import functools
from typing import Callable, Mapping

import numpy as np

from caffepg.backend import probe
from caffepg.backend.binding import Blob, NetHandle
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import caffe
from caffepg.backend.tuned import rewriting


class Net:
    """`params` and `inputs` are views into Caffe's memory, and so is what `view` returns."""

    def __init__(self, graph: Graph, handle: NetHandle, owner: Net | None = None) -> None:
        self.graph, self.batch, self.handle = graph, graph.batch, handle
        self._last = len(handle.layer_names) - 1
        self.forward = functools.partial(handle.forward, 0, self._last)
        # share_with and the first forward pass both move blobs, so no view is taken before them.
        if owner:
            handle.share_with(owner.handle)
        self.forward()
        self.inputs = {name: handle.blob(name).data for name in graph.inputs}
        self.blobs = {
            f"{name}.{index}": blob
            for layer, name in enumerate(handle.layer_names)
            for index, blob in enumerate(handle.params(layer))
        }
        self.params = {name: blob.data for name, blob in self.blobs.items()}
        self.backward = self._backward_from(self._last)

    @classmethod
    def load(cls, graph: Graph, fast: bool, owner: Net | None = None, seed: int = 0) -> Net:
        """A net on `owner`'s weights, or on its own, which its fillers draw from `seed`."""
        running = rewriting.tuned(graph) if fast else graph
        probe.shapes(graph, running)
        if owner is None:
            caffe().set_random_seed(seed)
        return cls(graph, probe.build(running), owner)

    def view(self, blob: str) -> np.ndarray:
        """A blob as (batch, values). Each forward pass overwrites it."""
        return self.handle.blob(blob).data.reshape(self.batch, -1)

    def forward_until(self, layer: str) -> Callable[[], None]:
        """The forward pass, up to just before `layer`."""
        return functools.partial(self.handle.forward, 0, self._index(layer) - 1)

    def finish_and_return(self, first: str, until: str | None = None) -> Callable[[], None]:
        """The forward pass from `first` to the end, or to just before `until`, and the backward
        pass from there."""
        start, end = self._index(first), self._index(until) - 1 if until else self._last
        forward, backward = self.handle.forward, self._backward_from(end)

        def run() -> None:
            forward(start, end)
            backward()

        return run

    def _backward_from(self, last: int) -> Callable[[], None]:
        """A pass that adds to every parameter's gradient. At a batch of 1 Scale overwrites its own,
        and so may a Python layer at any, so what was there is put aside while they run."""
        kinds = ("Python", "Scale") if self.batch == 1 else ("Python",)
        indices = [self._index(layer.name) for layer in self.graph.layers if layer.type in kinds]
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

    def _index(self, layer: str) -> int:
        return self.handle.layer_names.index(layer)

    def learnable(self) -> dict[str, Blob]:
        """The blobs, without the second name of one that layers share."""
        by_address: dict[int, str] = {}
        for name, blob in self.blobs.items():
            by_address.setdefault(blob.diff.ctypes.data, name)
        return {name: self.blobs[name] for name in by_address.values()}

    def feed(self, inputs: Mapping[str, np.ndarray], rows: np.ndarray | slice) -> None:
        """Put these rows into the first slots. Copies of the first one pad the rest, since zeros
        could make a user's layer give NaN, and no weight of zero cancels NaN."""
        for name, source in inputs.items():
            target = self.inputs.get(name)
            if target is not None:
                part = source[rows] if isinstance(rows, slice) else source.take(rows, 0)
                if len(part) == len(target):
                    target[:] = part
                else:
                    target[: len(part)] = part
                    target[len(part) :] = source[0]
