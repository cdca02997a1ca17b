"""Sets the thread count of Caffe's and numpy's BLAS libraries, which the whole process shares."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Iterator

from threadpoolctl import LibController, ThreadpoolController

from caffepg import process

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


def _apply() -> None:
    counts = list(_wanted.values())
    for library, original in list(_originals.values()):
        library.set_num_threads(counts[-1] if counts else original)
    if not counts:
        _originals.clear()
