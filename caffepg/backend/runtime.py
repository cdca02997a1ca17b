"""Chooses the binding to Caffe, and hands files and Python modules to Caffe."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator

from caffepg import files, process, trust
from caffepg.backend import blas
from caffepg.backend.binding import Binding, libcaffe, pycaffe
from caffepg.backend.install import cache


@functools.lru_cache(maxsize=None)
def caffe() -> Binding:
    """Return pycaffe if it can be imported, and otherwise the C interface."""
    with process.global_lock():  # lru_cache alone would let two threads load Caffe at once.
        return _loaded()


@functools.lru_cache(maxsize=None)
def _loaded() -> Binding:
    blas.check_room_to_load()
    binding: Binding = _pycaffe() or libcaffe.Libcaffe(cache.fetched())
    blas.reserve_buffers(binding.libcaffe())
    return binding


def _pycaffe() -> pycaffe.Pycaffe | None:
    os.environ.setdefault("GLOG_minloglevel", "2")  # This silences Caffe, if set before it loads.
    # Without this, the OpenCV that Caffe links lets OpenMP start fewer threads than are asked for,
    # in the whole process. On a busy machine PyTorch's convolutions then hang, or give wrong
    # gradients.
    os.environ.setdefault("OPENCV_FOR_OPENMP_DYNAMIC_DISABLE", "1")
    return pycaffe.imported()


def proto() -> Any:
    """Return the module with Caffe's protobuf messages."""
    return caffe().proto


def description() -> str:
    """Describe the binding that `caffe` would return and its build, without fetching anything."""
    found = _pycaffe()
    if found:
        return f"pycaffe, on {found.build()}"
    place = f"in {cache.prefix()}" if cache.is_fetched() else "which its first use fetches"
    return f"the C interface, on {cache.pins()[0].replace('=', '-')}, {place}"


@contextlib.contextmanager
def as_file(data: str | bytes) -> Iterator[str]:
    """Yield the path of a temporary file with `data`. pycaffe reads only files, by `str` paths."""
    with files.writing(Path(tempfile.tempdir or "a temporary file")):
        file = tempfile.NamedTemporaryFile(prefix="caffepg-")  # noqa: SIM115
        file.write(data.encode() if isinstance(data, str) else data)
        file.flush()
    with file:
        yield file.name


def find_modules_in(folder: Path) -> None:
    """Let Caffe import Python layers from `folder`, after every other place, if that is safe."""
    with process.global_lock():
        if str(folder) not in sys.path and trust.allows_imports_from(folder):
            sys.path.append(str(folder))
        importlib.invalidate_caches()
