"""Manages the threads and buffers of Caffe's and numpy's BLAS, which the whole process shares."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from pathlib import Path
from typing import Iterator

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

from caffepg import machine, process

_BUFFER_BYTES = 140 * 2**20  # for each thread of Caffe's OpenBLAS, with that thread's stack
_NUMPY_BYTES = 48 * 2**20
_ROW_MAJOR, _NOT_TRANSPOSED = 101, 111  # These are CBLAS's constants.
_wanted: dict[object, int] = {}  # the count of each open `threads` context, the oldest first
_originals: dict[str, tuple[LibController, int]] = {}  # each library's own count, by its path


class _Controller(ThreadpoolController):
    def _load_libraries(self) -> None:
        """Find the loaded libraries in /proc, instead of asking the dynamic loader.

        threadpoolctl 3.5, the last version for Python 3.8, waits for the GIL while it holds the
        loader's lock. That deadlocks with a thread that imports a module, or that throws a C++
        exception as pycaffe does.
        """
        maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
        for path in dict.fromkeys(re.findall(r" (/.*\.so[.\d]*)$", maps, re.MULTILINE)):
            self._make_controller_from_path(path)


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """Set the thread count of the BLAS libraries that are loaded, while the context is open.

    If several contexts are open, the newest decides. They may be closed in any order.
    """
    libraries, key = _Controller().select(user_api="blas").lib_controllers, object()
    with process.global_lock():
        for library in libraries:
            _originals.setdefault(library.filepath, (library, library.get_num_threads()))
        _wanted[key] = count
        _apply()
    try:
        yield
    finally:
        with process.global_lock():
            del _wanted[key]
            _apply()


def check_room_to_load() -> None:
    """Under a memory cap, refuse to load a BLAS whose threads would wait for memory for ever."""
    if machine.has_memory_cap():
        asked = os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS") or ""
        cores = len(os.sched_getaffinity(0))
        count = min(int(asked), cores) if asked.isdigit() and int(asked) else cores
        advice = "raise its limit" + ", or set OMP_NUM_THREADS=1" * (count > 1)
        machine.require_memory(count * _BUFFER_BYTES, "loading Caffe", advice)


def reserve_buffers(libcaffe: Path) -> None:
    """Under a memory cap, have both libraries take their buffers while there is room for them.

    OpenBLAS allocates its buffer in the first large product, and tries for ever if that fails.
    """
    if machine.has_memory_cap():
        machine.require_memory(_BUFFER_BYTES + _NUMPY_BYTES, "the BLAS", "raise its limit")
        size = 256  # A smaller product may need no buffer.
        factor = np.ones((size, size), np.float32)
        product = factor @ factor
        given, result = (ctypes.c_void_p(array.ctypes.data) for array in (factor, product))
        one = ctypes.c_float(1)
        layout = (_ROW_MAJOR, _NOT_TRANSPOSED, _NOT_TRANSPOSED, size, size, size)
        sgemm = ctypes.PyDLL(str(libcaffe)).cblas_sgemm
        sgemm(*layout, one, given, size, given, size, one, result, size)


def _apply() -> None:
    counts = list(_wanted.values())
    for library, original in list(_originals.values()):
        library.set_num_threads(counts[-1] if counts else original)
    if not counts:
        _originals.clear()
