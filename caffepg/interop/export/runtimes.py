"""Runs a deploy net in Caffe, OpenCV and onnxruntime, and finds the layer at which they differ."""

from __future__ import annotations

import abc
import contextlib
import copy
import importlib
import math
import signal
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from caffepg import limits
from caffepg.backend import probe
from caffepg.backend.net import Net
from caffepg.backend.params import load_caffemodel, to_caffemodel
from caffepg.backend.prototxt import spec
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.sandbox import Mark, isolated
from caffepg.errors import CaffePGError
from caffepg.interop.export.deploy import outputs_of, to_onnx
from caffepg.interop.export.verify import TestCases
from caffepg.interop.portable.trunk import ACTION, STATE_OUT
from caffepg.spaces.observations import Inputs, count_rows

Runner = Callable[[Inputs], np.ndarray]  # maps a batch of raw inputs to the outputs, side by side
_BATCH = 3  # the size of the one test batch that has several rows
_LAYER_TOLERANCE = 2e-5  # relative to a blob's largest value


def load_in_caffe(text: bytes, caffemodel: bytes) -> Net:
    """Load the contents of the two exported files into a net of stock layers."""
    graph = spec.parse_net(text.decode(), "deploy.prototxt")
    net = Net.load(graph, fast=False)
    load_caffemodel(graph, net.params, caffemodel, "deploy.caffemodel")
    return net


class Runtime(abc.ABC):
    """A runtime other than Caffe, which may not be installed."""

    name: str
    module_name: str

    def __init__(self) -> None:
        self.missing: str | None = None  # why the runtime cannot be used
        try:
            self.module: Any = importlib.import_module(self.module_name)
        except Exception as error:  # A broken installation can raise other errors than ImportError.
            self.missing = f"cannot import {self.module_name} ({error})"

    @contextlib.contextmanager
    def ready_to_fork(self) -> Iterator[None]:
        """Make it safe, within the context, to use the runtime in a forked child."""
        yield

    @abc.abstractmethod
    def load(self, net: Builder, shapes: dict[str, list[int]]) -> Runner:
        """Load a net into the runtime, and return a function that runs the net."""


class OpenCV(Runtime):
    name, module_name = "OpenCV", "cv2"

    def __init__(self) -> None:
        super().__init__()
        if not self.missing and not hasattr(getattr(self.module, "dnn", None), "readNetFromCaffe"):
            version = getattr(self.module, "__version__", "as installed")
            self.missing = f"OpenCV {version} has no Caffe importer, which OpenCV 4 has"

    @contextlib.contextmanager
    def ready_to_fork(self) -> Iterator[None]:
        """Use one thread. A child would wait for OpenCV's threads, which a fork does not copy."""
        threads = self.module.getNumThreads()
        self.module.setNumThreads(1)
        try:
            yield
        finally:
            self.module.setNumThreads(threads)

    def load(self, net: Builder, shapes: dict[str, list[int]]) -> Runner:
        cv2, graph = self.module, net.graph
        contents = (graph.text().encode(), to_caffemodel(graph, net.params))
        loaded = cv2.dnn.readNetFromCaffe(*(np.frombuffer(data, np.uint8) for data in contents))

        def run(inputs: Inputs) -> np.ndarray:
            for name in graph.inputs:
                array = inputs[name]
                if hasattr(cv2, "Mat"):  # OpenCV would read the last of three axes as colours.
                    array = cv2.Mat(array, wrap_channels=False)
                loaded.setInput(array, name)
            return _side_by_side(loaded.forward(outputs_of(graph)), inputs)

        return run


class OnnxRuntime(Runtime):
    name = module_name = "onnxruntime"

    def load(self, net: Builder, shapes: dict[str, list[int]]) -> Runner:
        options = self.module.SessionOptions()
        options.intra_op_num_threads = 1
        model = to_onnx(net, shapes, metadata={})
        session = self.module.InferenceSession(model, options, providers=["CPUExecutionProvider"])

        def run(inputs: Inputs) -> np.ndarray:
            given = {name: inputs[name] for name in net.graph.inputs}
            return _side_by_side(session.run(outputs_of(net.graph), given), inputs)

        return run


def _side_by_side(outputs: Sequence[np.ndarray], inputs: Inputs) -> np.ndarray:
    if len(outputs) == 1:  # A single output may have any shape.
        return outputs[0]
    return np.hstack([output.reshape(count_rows(inputs), -1) for output in outputs])


class Comparison:
    """Compares the deploy net in other runtimes with the policy's scores on the test cases."""

    def __init__(self, deployed: Builder, caffe: Net, cases: TestCases) -> None:
        self.deployed, self.caffe, self.cases = deployed, caffe, cases
        self.shapes = probe.shapes(deployed.graph).blobs

    def difference(self, runtime: Runtime) -> str | None:
        """Return where and how `runtime` fails to give the policy's scores, or None if it agrees.

        The runtime runs in child processes, because it can crash on a layer that it misreads.
        """
        origin = self.deployed.graph.origin
        with runtime.ready_to_fork():
            try:
                failure = isolated(lambda _: self._first_failure(runtime), "")
            except CaffePGError:
                failure = [0], "crashes or hangs on it"
            if failure is None:
                return None
            rows, cause = failure
            try:
                where = isolated(lambda mark: self._first_bad_layer(runtime, rows, mark), origin)
            except CaffePGError as error:  # The message starts with the place marked last.
                places = self.deployed.sources.values()
                where = next((place for place in places if f"{place}:" in str(error)), origin)
        return f"{where}: {runtime.name} {cause}"

    def _first_failure(self, runtime: Runtime) -> tuple[list[int], str] | None:
        """Return the first rows on which `runtime` fails and the cause, or None if it passes."""
        cases = self.cases
        rows, batch = [0], [index % len(cases) for index in range(_BATCH)]
        try:
            run = runtime.load(self.deployed, self.shapes)
            for rows in [*([index] for index in range(len(cases))), batch]:
                signal.alarm(limits.PROBE_SECONDS)  # Each forward pass gets the whole time limit.
                cause = cases.mismatch(rows, run(cases.batch(rows)))
                if cause:
                    break
        except Exception as error:
            reason = " ".join(str(getattr(error, "err", None) or error).replace("> ", " ").split())
            cause = f"cannot run it ({reason[:300]})"
        return (rows, cause + " in a batch of several rows" * (rows is batch)) if cause else None

    def _first_bad_layer(self, runtime: Runtime, rows: list[int], mark: Mark) -> str:
        """Return the place of the first layer that `runtime` does not compute as Caffe does."""
        graph = self.deployed.graph
        for count, layer in enumerate(graph.layers[:-1], 1):
            where = self.deployed.where(layer.name)
            mark(where)
            tops = layer.top if layer.type != "Input" and layer.name != STATE_OUT else ()
            if not all(self._agrees(runtime, rows, count, top) for top in tops):
                return where
        return graph.origin

    def _agrees(self, runtime: Runtime, rows: list[int], count: int, blob: str) -> bool:
        """Return whether `blob` is the same in `runtime` and in Caffe after `count` layers."""
        signal.alarm(limits.PROBE_SECONDS)
        graph, caffe, parts = self.deployed.graph, self.caffe, []
        for row in rows:
            for name, target in caffe.inputs.items():
                target[...] = self.cases.inputs[name][row]
            caffe.handle.forward(0, caffe.handle.layer_names.index(graph.layers[count].name) - 1)
            parts.append(caffe.view(blob).flatten())
        expected, shape = np.concatenate(parts), self.shapes[blob]
        shapes = {**self.shapes, ACTION: [*shape[:1], math.prod(shape[1:])]}
        try:
            run = runtime.load(_truncated(self.deployed, count, blob), shapes)
            run(self.cases.batch(rows[:1]))  # Some faults appear only when the batch size changes.
            found = run(self.cases.batch(rows)).reshape(expected.shape)
        except Exception:
            return False
        tolerance = _LAYER_TOLERANCE * np.abs(np.nan_to_num(expected)).max()
        return np.allclose(found, expected, 0, tolerance, equal_nan=True)


def _truncated(deployed: Builder, count: int, blob: str) -> Builder:
    """Return a net whose output is `blob`, flattened, as the first `count` layers compute it."""
    net, graph = copy.copy(deployed), deployed.graph.copy()
    del graph.net.layer[count:]
    net.graph = graph.pruned([blob])
    net.graph.append("Reshape", [blob], [ACTION], reshape_param={"shape": {"dim": [0, -1]}})
    return net
