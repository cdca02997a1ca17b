"""Starts the child processes in which envs live: the env workers, and parallel runs."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import types
import warnings
from multiprocessing.connection import Connection, wait
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import cloudpickle
import gymnasium as gym

from caffepg import process

SECONDS_TO_CLOSE = 60  # An env may have a video to finish.
_parent_ends: set[Connection] = set()  # A forked child closes these, or no child would see an EOF.


class Needs(NamedTuple):
    """What a new interpreter lacks to make an env that this process can make."""

    specs: list[Any]  # the EnvSpecs of env ids, which only this process may have registered
    from_main: dict[str, Any]  # the wrappers and other classes that are named __main__:NAME


class Child:
    """A process that runs `work(pipe)`, which should return once the parent has closed its end.

    The child is forked, so that an env function need not be picklable. But a forked child has none
    of its parent's threads, and an env that computes with JAX would wait for them for ever. So once
    JAX is imported, the child is a new interpreter, provided that cloudpickle can pickle `work`.

    The parent decides what SIGINT and SIGTERM mean, and the child dies with its parent.
    """

    def __init__(self, work: Callable[[Connection], None], needs: Needs) -> None:
        pickled = None
        if "jax" in sys.modules:
            with contextlib.suppress(Exception):  # An object's own __reduce__ can raise anything.
                pickled = cloudpickle.dumps((work, needs))
        context: Any = multiprocessing.get_context("spawn" if pickled else "fork")
        with process.global_lock(), _main_hidden() if pickled else _without_warning_of_threads():
            self.pipe, theirs = multiprocessing.Pipe()
            _parent_ends.add(self.pipe)
            self.process = context.Process(target=_run, args=(pickled or work, theirs, os.getpid()))
            self.process.start()
            theirs.close()

    def exit_status(self) -> int:
        """Return the status of a child that has ended, which is 1 if a signal has killed it."""
        self.process.join()
        return 1 if self.process.exitcode < 0 else self.process.exitcode

    def cause_of_death(self) -> str:
        self.process.join(1)
        code = self.process.exitcode
        return signal.Signals(-code).name if code and code < 0 else f"exit status {code}"


def ended(children: Sequence[Child], seconds: float) -> list[Child]:
    """Wait at most `seconds` for a child to end, and return those that have ended."""
    sentinels = wait([child.process.sentinel for child in children], seconds)
    return [child for child in children if child.process.sentinel in sentinels]


def close(children: Iterable[Child], seconds: float) -> None:
    """Let children close their envs and end, and kill any that is left after `seconds`."""
    children, deadline = list(children), time.monotonic() + seconds
    for child in children:
        _parent_ends.discard(child.pipe)
        child.pipe.close()
    try:
        for child in children:
            child.process.join(max(deadline - time.monotonic(), 0))
    finally:
        for child in children:
            child.process.kill()
            child.process.join()


def _run(work: Any, pipe: Connection, parent: int) -> None:
    while _parent_ends:
        _parent_ends.pop().close()
    if "torch" in sys.modules:  # A fork loses PyTorch's threads too, but it can do without them.
        sys.modules["torch"].set_num_threads(1)
    # Programs that an env starts would inherit SIG_IGN, and the env could then not end them.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    process.follow_parent(parent, signal.SIGKILL)
    if isinstance(work, bytes):
        work, needs = cloudpickle.loads(work)
        for spec in needs.specs:
            gym.registry.setdefault(spec.id, spec)
        vars(sys.modules["__main__"]).update(needs.from_main)
    work(pipe)


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Hide `__main__`, or multiprocessing would run the user's script again in the child."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextlib.contextmanager
def _without_warning_of_threads() -> Iterator[None]:
    """Silence Python's warning about a fork with threads. The BLAS's threads are safe to fork."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        yield
