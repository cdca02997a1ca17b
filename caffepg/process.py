"""Taking turns at what all threads share, and Python does not guard: the warning filters, the
import caches, `__main__` and the BLAS's thread count."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
import time
from typing import Any, ContextManager, Iterator, NoReturn

_lock = threading.RLock()


def global_lock() -> ContextManager[Any]:
    return _lock


def _free_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_free_in_child)


# SIGINT and SIGTERM wait for the end of an update, where a run can be saved.

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 2  # launchers often pass one signal on twice
_PR_SET_PDEATHSIG = 1


def exit_for_signal(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def follow_parent(parent: int, number: int) -> None:
    """Have the kernel send this process a signal when its parent dies, however that happens."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:  # it already has
        os.kill(os.getpid(), number)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """A list that the first signal is put in. A later one leaves at once."""
    received: list[int] = []
    first_at = 0.0

    def note(number: int, _: object) -> None:
        nonlocal first_at
        if not received:
            received.append(number)
            first_at = time.monotonic()
        elif time.monotonic() > first_at + _ECHO_SECONDS:
            exit_for_signal(number)

    ours = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in ours}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
