"""Manages process-wide state: locks, SIGINT and SIGTERM."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import threading
import time
from typing import Any, Callable, ContextManager, Iterator, NoReturn, TypeVar, cast

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 2  # Launchers often pass the same signal on twice.
_PR_SET_PDEATHSIG = 1
_lock = threading.RLock()
Method = TypeVar("Method", bound=Callable[..., Any])


def global_lock() -> ContextManager[Any]:
    """Return the lock for process-wide state that Python does not guard.

    That state is the warning filters, the import caches, `__main__` and the BLAS thread count.
    """
    return _lock


def takes_turns(method: Method) -> Method:
    """Make a method hold its object's `_lock`, so that calls from several threads take turns."""

    @functools.wraps(method)
    def locked(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return cast(Method, locked)


def _free_in_child() -> None:
    """Replace the lock after a fork, because the thread that held it may not exist in the child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_free_in_child)


def exit_for_signal(number: int) -> NoReturn:
    """Raise the exception that ends the process with the usual status for this signal."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def follow_parent(parent: int, number: int) -> None:
    """Ask the kernel to send this process the signal `number` when the parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:  # The parent has already died.
        os.kill(os.getpid(), number)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Defer SIGINT and SIGTERM, so that a run can finish its update and save a checkpoint.

    The first signal is appended to the list that this yields. A second signal ends the process at
    once, unless it follows within `_ECHO_SECONDS`. Only the main thread can defer signals.
    """
    received: list[int] = []
    first_at = 0.0

    def note(number: int, _: object) -> None:
        nonlocal first_at
        if not received:
            received.append(number)
            first_at = time.monotonic()
        elif time.monotonic() > first_at + _ECHO_SECONDS:
            exit_for_signal(number)

    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
