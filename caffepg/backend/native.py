"""The tuned path: loading tuned/, and swapping its layers into a graph in memory."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Callable

from caffepg.backend import heads
from caffepg.backend.graph import Graph
from caffepg.backend.install import compiler
from caffepg.backend.runtime import caffe
from caffepg.backend.sandbox import isolated
from caffepg.errors import CaffePGError, log

_SOURCE = Path(__file__).with_name("tuned") / "library.cpp"
_LAYERS = {name: f"Tuned{name}" for name in ("TanH", "ReLU", "InnerProduct", "Convolution", "LSTM")}
_SOLVERS = {"Adam": "TunedAdam", "RMSProp": "TunedRMSProp"}


def available() -> bool:
    return _library() is not None


def tuned(graph: Graph) -> Graph:
    """`graph` with the tuned layers. It has the same inputs, outputs and parameters."""
    if not available():
        return graph
    result = Graph(type(graph.net)(name=graph.net.name), graph.origin)
    for source in graph.layers:
        in_softmax = source.name.startswith(f"{heads.SCOPE}log_softmax")
        if in_softmax and not source.name.endswith("/rows"):
            result.layers[-1].top[:] = source.top  # the head's first layer stands for all of it
        else:
            layer = result.add(source)
            layer.type = "TunedLogSoftmax" if in_softmax else _LAYERS.get(layer.type, layer.type)
    return result


def tuned_solver(kind: str) -> str | None:
    """The solver type that takes the place of this one, if there is one."""
    return _SOLVERS.get(kind) if available() else None


def newest_updater() -> Callable[[float], None]:
    """For the tuned solver that this thread made last: a function that applies the gradients in
    its net, at a factor of its learning rate, and clears them."""
    library = _library()
    assert library is not None
    return functools.partial(library.apply_update, library.newest_solver())


@functools.lru_cache(maxsize=None)
def _library() -> ctypes.PyDLL | None:
    binding = caffe()
    try:
        path = compiler.compiled(_SOURCE, "the tuned layers", binding.libcaffe(), binding.home)
        isolated(lambda _: bool(_registered(path)), str(path))
        return _registered(path)
    except (OSError, CaffePGError) as error:
        log.warning("using stock layers, which are slower (fast=False hides this): %s", error)
        return None


def _registered(path: Path) -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(path))
    library.newest_solver.restype = ctypes.c_void_p
    library.apply_update.argtypes = [ctypes.c_void_p, ctypes.c_float]
    library.register_with_caffe()
    if "TunedTanH" not in caffe().layer_types():
        raise CaffePGError("this Caffe does not share its layer registry with other libraries")
    return library
