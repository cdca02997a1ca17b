"""Taking turns at what all threads share, and Python does not guard: the warning filters, the
import caches, `__main__` and the BLAS's thread count."""

from __future__ import annotations

import os
import threading
from typing import Any, ContextManager

_lock = threading.RLock()


def turn() -> ContextManager[Any]:
    return _lock


def _free_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_free_in_child)
