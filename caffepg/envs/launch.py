"""Starting a process that makes envs.

It is forked, so that an env function need not be picklable. But a forked child has none of its
parent's threads, and an env that computes with JAX would wait for them for ever. So once JAX is
imported, the child is a new interpreter, wherever cloudpickle can carry the env there.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import types
import warnings
from dataclasses import dataclass
from typing import Any, Callable, Iterator

import cloudpickle
import gymnasium as gym

from caffepg import process


@dataclass
class EnvMaker:
    """Makes one env, in this process or in another."""

    make: Callable[[], gym.Env]
    spec: Any  # of an env id, which this process may have registered
    from_main: dict[str, Any]  # the wrappers that are named __main__:NAME

    def __call__(self) -> gym.Env:
        return self.make()


@dataclass
class _Pickled:
    data: bytes

    def __call__(self) -> gym.Env:
        maker = cloudpickle.loads(self.data)
        if maker.spec:
            gym.registry.setdefault(maker.spec.id, maker.spec)
        vars(sys.modules["__main__"]).update(maker.from_main)
        return maker()


def start(serve: Callable[..., None], maker: EnvMaker, *arguments: Any) -> Any:
    """A process that runs `serve(make, *arguments)`."""
    pickled = _pickled(maker) if "jax" in sys.modules else None
    context: Any = multiprocessing.get_context("spawn" if pickled else "fork")
    child = context.Process(target=_run, args=(serve, pickled or maker, *arguments))
    with process.global_lock(), _main_hidden() if pickled else _without_warning_of_threads():
        child.start()
    return child


def _pickled(maker: EnvMaker) -> _Pickled | None:
    try:
        return _Pickled(cloudpickle.dumps(maker))
    except Exception:  # an object's own __reduce__ can raise anything
        return None


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """multiprocessing would run the user's script again in the new interpreter."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextlib.contextmanager
def _without_warning_of_threads() -> Iterator[None]:
    """Python warns of any other thread at a fork, even of the BLAS's, which are made for it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def _run(serve: Callable[..., None], *arguments: Any) -> None:
    if "torch" in sys.modules:  # its OpenMP threads are gone too, but it can do without them
        sys.modules["torch"].set_num_threads(1)
    serve(*arguments)
