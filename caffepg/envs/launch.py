"""Starts a worker process that makes envs.

The worker is forked, so that an env function need not be picklable. But a forked child has none of
its parent's threads, and an env that computes with JAX would wait for them for ever. So once JAX is
imported, the worker is a new interpreter instead, provided that cloudpickle can pickle the env.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import sys
import types
import warnings
from typing import Any, Callable, Iterator, NamedTuple

import cloudpickle
import gymnasium as gym

from caffepg import process


class EnvMaker(NamedTuple):
    """A function that makes an env, with all that a new interpreter needs to call it."""

    make: Callable[[], gym.Env]
    spec: Any  # the EnvSpec of an env id, which only this process may have registered
    from_main: dict[str, Any]  # the wrappers that are named __main__:NAME


def start(serve: Callable[..., None], maker: EnvMaker, *arguments: Any) -> Any:
    """Start a process that runs `serve(make, *arguments)`, and return the process."""
    pickled = None
    if "jax" in sys.modules:
        with contextlib.suppress(Exception):  # An object's own __reduce__ can raise anything.
            pickled = cloudpickle.dumps(maker)
    make = functools.partial(_make_from_pickle, pickled) if pickled else maker.make
    context: Any = multiprocessing.get_context("spawn" if pickled else "fork")
    child = context.Process(target=_run, args=(serve, make, *arguments))
    with process.global_lock(), _main_hidden() if pickled else _without_warning_of_threads():
        child.start()
    return child


def _make_from_pickle(pickled: bytes) -> gym.Env:
    maker = cloudpickle.loads(pickled)
    if maker.spec:
        gym.registry.setdefault(maker.spec.id, maker.spec)
    vars(sys.modules["__main__"]).update(maker.from_main)
    return maker.make()


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Hide `__main__`, or multiprocessing would run the user's script again in the worker."""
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


def _run(serve: Callable[..., None], *arguments: Any) -> None:
    if "torch" in sys.modules:  # A fork loses PyTorch's threads too, but it can do without them.
        sys.modules["torch"].set_num_threads(1)
    serve(*arguments)
