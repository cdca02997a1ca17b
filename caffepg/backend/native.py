"""The tuned path: compiling tuned/ once, and swapping its layers into a graph in memory."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Callable

from caffepg.backend import heads
from caffepg.backend.graph import Graph
from caffepg.backend.runtime import caffe
from caffepg.backend.sandbox import isolated
from caffepg.errors import CaffePGError, log

_SOURCE = Path(__file__).with_name("tuned") / "library.cpp"
_FLAGS = ["-std=c++17", "-O3", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
_FLAGS += ["-shared", "-fPIC", "-pthread", "-DCPU_ONLY", "-DNDEBUG", "-w"]
_LAYERS = {name: f"Tuned{name}" for name in ("TanH", "ReLU", "InnerProduct", "Convolution")}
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
    caffe()
    try:
        path = _compiled()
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
    if "TunedTanH" not in caffe().layer_type_list():
        raise CaffePGError("this Caffe does not share its layer registry with other libraries")
    return library


def _compiled() -> Path:
    loaded = re.search(r" (/.*/libcaffe\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.M)
    if not loaded:
        raise CaffePGError("this pycaffe has no libcaffe.so to link against")
    libcaffe = Path(loaded[1])
    sources = [path.read_bytes() for path in sorted(_SOURCE.parent.glob("*.?pp"))]
    key = repr((sources, _FLAGS, libcaffe, libcaffe.stat().st_size))
    name = f"native-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    home_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    # Beside the environment's other files if it can be written to, so that it goes with them.
    paths = [Path(sys.prefix, "var", "caffepg", name), home_cache / "caffepg" / name]
    for path in paths:
        if path.is_file():
            return path
    path = paths[0] if os.access(sys.prefix, os.W_OK) else paths[1]
    _compile(libcaffe, path)
    return path


def _compile(libcaffe: Path, target: Path) -> None:
    prefix = libcaffe.parent.parent
    names = [*map(str, prefix.glob("bin/*-linux-gnu-g++")), os.environ.get("CXX", "g++")]
    compiler = next(filter(shutil.which, names), None)
    if compiler is None:
        raise CaffePGError("found no C++ compiler")
    log.info("compiling the tuned layers (once)")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        # The second folder is where a build from source keeps its headers.
        includes = [f"-I{prefix / 'include'}", f"-I{prefix.parent / 'include'}"]
        command = [compiler, *_FLAGS, *includes, str(_SOURCE), str(libcaffe), "-o", str(draft)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise CaffePGError(f"{compiler} failed: {(errors or [result.stderr])[0][:300]}")
        draft.replace(target)
