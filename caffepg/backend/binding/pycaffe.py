"""Calls Caffe through its own Python module, which is the only way to run Python layers."""

from __future__ import annotations

import importlib
import os
import re
import sys
import tempfile
import types
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from caffepg import files
from caffepg.backend.binding import Blob
from caffepg.backend.sandbox import isolated
from caffepg.errors import CaffePGError, log


def imported() -> Pycaffe | None:
    """Import pycaffe and return its binding, or None if there is no pycaffe that works."""
    stand_in = None
    if "caffe" not in sys.modules:
        stand_in = sys.modules["caffe.io"] = _deferred("caffe.io")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = importlib.import_module("caffe")
            importlib.import_module("caffe.proto.caffe_pb2")
        return Pycaffe(module)
    except Exception as error:  # A protobuf that is too new for pycaffe gives a TypeError.
        if stand_in:
            sys.modules.pop("caffe.io", None)
        if getattr(error, "name", None) not in ("caffe", "caffe.proto"):
            log.warning("pycaffe cannot be imported (%s), so the C interface is used", error)
        return None


def _deferred(name: str) -> types.ModuleType:
    """Return a module that is imported at its first use. caffe.io takes 0.6 s to import."""

    def attribute(key: str) -> Any:
        if key.startswith("__"):
            raise AttributeError(key)
        if sys.modules.get(name) is module:
            del sys.modules[name]
        return getattr(importlib.import_module(name), key)

    module = types.ModuleType(name)
    module.__dict__["__getattr__"] = attribute
    return module


class Pycaffe:
    def __init__(self, module: Any) -> None:
        module.set_mode_cpu()
        self.module, self.proto, self.home = module, module.proto.caffe_pb2, Path(sys.prefix)

    def build(self) -> str:
        """Return conda's name for this build of Caffe, or else its version and its folder."""
        place = Path(self.module.__file__).parent
        record = next(self.home.glob("conda-meta/caffe-[0-9]*.json"), None)
        if record and self.home in place.parents:
            return record.stem
        return f"Caffe {self.module.__version__} in {place}"

    def libcaffe(self) -> Path:
        loaded = re.search(r" (/.*/libcaffe\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.M)
        if not loaded:
            raise CaffePGError("this pycaffe has no libcaffe.so to link against")
        return Path(loaded[1])

    def layer_types(self) -> list[str]:
        return list(self.module.layer_type_list())

    def set_random_seed(self, seed: int) -> None:
        self.module.set_random_seed(seed)

    def set_data(self, blob: Any, array: np.ndarray) -> bool:
        blob.data[...] = array  # pycaffe cannot point a blob at other memory.
        return False

    def net(self, path: str) -> _Net:
        return _Net(self.module.Net(path, self.module.TRAIN))

    def solver(self, path: str) -> _Solver:
        return _Solver(self.module.get_solver(path))


class _Net:
    def __init__(self, net: Any) -> None:
        self.inner, self.layer_names = net, list(net._layer_names)
        self.forward, self.backward = net._forward, net._backward  # These build no dicts.
        self.clear_param_diffs = net.clear_param_diffs

    def blob(self, name: str) -> Blob:
        return self.inner.blobs[name]

    def params(self, layer: int) -> list[Blob]:
        return list(self.inner.layers[layer].blobs)

    def share_with(self, owner: _Net) -> None:
        self.inner.share_with(owner.inner)


class _Solver:
    def __init__(self, solver: Any) -> None:
        self._inner, self.net = solver, _Net(solver.net)
        self.snapshot, self.restore = solver.snapshot, solver.restore

    @property
    def iteration(self) -> int:
        return self._inner.iter

    def step(self) -> None:
        self._inner.step(1)

    def state(self) -> bytes:
        """pycaffe gives the history only as a file. A child writes it, since a failure aborts."""

        def snapshot(_: object) -> None:
            os.chdir(folder)
            self.snapshot()

        with files.writing(Path("a temporary folder")), tempfile.TemporaryDirectory() as folder:
            isolated(snapshot, f"cannot write the solver's state to {folder}")
            return next(Path(folder).glob("*.solverstate")).read_bytes()
