"""The runtimes that an export is for. Each loads a model's files, and gives a function to run."""

from __future__ import annotations

import abc
import contextlib
import importlib
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from caffepg.backend.net import Net
from caffepg.backend.params import Params, load_caffemodel, to_caffemodel
from caffepg.backend.prototxt import spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.interop.export import to_onnx
from caffepg.interop.export.deploy import outputs_of
from caffepg.spaces.observations import Inputs, count_rows

Runner = Callable[[Inputs], np.ndarray]  # a batch of each raw input, to its outputs side by side


def in_caffe(text: bytes, caffemodel: bytes) -> Net:
    graph = spec.parse_net(text.decode(), "deploy.prototxt")
    net = Net.load(graph, fast=False)
    load_caffemodel(graph, net.params, caffemodel, "deploy.caffemodel")
    return net


class Runtime(abc.ABC):
    """One that is not Caffe, and that may not be installed."""

    name: str
    module_name: str

    def __init__(self) -> None:
        self.missing: str | None = None  # why it cannot be used
        try:
            self.module: Any = importlib.import_module(self.module_name)
        except Exception as error:  # a broken install raises more than ImportError
            self.missing = f"cannot import {self.module_name} ({error})"

    @contextlib.contextmanager
    def ready_to_fork(self) -> Iterator[None]:
        yield

    @abc.abstractmethod
    def load(self, graph: Graph, params: Params, shapes: dict[str, list[int]]) -> Runner: ...


class OpenCV(Runtime):
    name, module_name = "OpenCV", "cv2"

    def __init__(self) -> None:
        super().__init__()
        if not self.missing and not hasattr(getattr(self.module, "dnn", None), "readNetFromCaffe"):
            version = getattr(self.module, "__version__", "as installed")
            self.missing = f"OpenCV {version} has no Caffe importer, which OpenCV 4 has"

    @contextlib.contextmanager
    def ready_to_fork(self) -> Iterator[None]:
        """A child would wait for the threads of OpenCV's pool, which it does not have."""
        threads = self.module.getNumThreads()
        self.module.setNumThreads(1)
        try:
            yield
        finally:
            self.module.setNumThreads(threads)

    def load(self, graph: Graph, params: Params, shapes: dict[str, list[int]]) -> Runner:
        cv2, contents = self.module, (graph.text().encode(), to_caffemodel(graph, params))
        net = cv2.dnn.readNetFromCaffe(*(np.frombuffer(data, np.uint8) for data in contents))

        def run(inputs: Inputs) -> np.ndarray:
            for name in graph.inputs:
                array = inputs[name]
                if hasattr(cv2, "Mat"):  # or the last of three axes would be taken as colours
                    array = cv2.Mat(array, wrap_channels=False)
                net.setInput(array, name)
            return _side_by_side(net.forward(outputs_of(graph)), inputs)

        return run


class OnnxRuntime(Runtime):
    name = module_name = "onnxruntime"

    def load(self, graph: Graph, params: Params, shapes: dict[str, list[int]]) -> Runner:
        options = self.module.SessionOptions()
        options.intra_op_num_threads = 1
        model = to_onnx.convert(graph, params, shapes)
        session = self.module.InferenceSession(model, options, providers=["CPUExecutionProvider"])

        def run(inputs: Inputs) -> np.ndarray:
            given = {name: inputs[name] for name in graph.inputs}
            return _side_by_side(session.run(outputs_of(graph), given), inputs)

        return run


def _side_by_side(outputs: Sequence[np.ndarray], inputs: Inputs) -> np.ndarray:
    if len(outputs) == 1:  # which is compared whatever its shape
        return outputs[0]
    return np.hstack([output.reshape(count_rows(inputs), -1) for output in outputs])
