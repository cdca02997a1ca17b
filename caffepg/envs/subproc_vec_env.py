"""Steps envs in worker processes, with several envs in each worker.

Gymnasium's AsyncVectorEnv runs one env in each process, and cannot step some envs without the
others. Collecting whole episodes and resuming exactly both need that, so each worker holds a
SerialVecEnv.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import random
import signal
import sys
import time
import traceback
import types
import warnings
from multiprocessing.connection import Connection, wait
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import cloudpickle
import gymnasium as gym
import numpy as np

from caffepg import process
from caffepg.envs.episode_scores import EpisodeScore
from caffepg.envs.vec_env import Result, SerialVecEnv, Start, unless_empty
from caffepg.errors import CaffePGError, log

_SECONDS_TO_CLOSE = 60  # An env may have a video to finish.


class SubprocVecEnv:
    """A VecEnv in which slot i is env i // workers of worker i % workers."""

    independent = seeds_each = True
    has_time_limit = False

    def __init__(self, maker: EnvMaker, size: int, workers: int) -> None:
        if multiprocessing.current_process().daemon:
            raise CaffePGError(
                "a daemon process, as in a multiprocessing.Pool, cannot have env workers. Use "
                "workers=0, or a concurrent.futures.ProcessPoolExecutor"
            )
        workers = min(workers, size)
        self.size, self._all_idle = size, False  # A busy worker may be stuck in its env.
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        try:
            for worker in range(workers):
                ours, theirs = multiprocessing.Pipe()
                self._pipes.append(ours)
                count = len(range(worker, size, workers))
                arguments = (theirs, self._pipes, count, os.getpid(), _seed_for(worker), worker)
                self._processes.append(_launch(maker, *arguments))
                theirs.close()
            self.observation_space, self.action_space = self._receive(range(workers))[0]
        except BaseException:
            self.close()
            raise

    def start(self, seeds: Sequence[int]) -> Start:
        return self.restart(range(self.size), seeds)

    def restart(self, slots: Sequence[int], seeds: Sequence[int]) -> Start:
        replies = self._call("restart", self._split(slots, seeds))
        obs, masks = (self._in_order(slots, replies, column) for column in (0, 1))
        return obs, unless_empty(masks)

    def step(self, slots: Sequence[int], actions: Sequence[Any]) -> Result:
        replies = self._call("step", self._split(slots, actions))
        obs, rewards, masks = (self._in_order(slots, replies, column) for column in (0, 1, 3))
        ended = [
            (slot * len(self._pipes) + worker, terminated)
            for worker, (_, _, own, _) in replies.items()
            for slot, terminated in own.items()
        ]
        return obs, rewards, dict(sorted(ended)), unless_empty(masks)

    def infos(self, slots: Sequence[int], keys: Sequence[str]) -> Sequence[dict[str, Any]]:
        arguments = {worker: (own, keys) for worker, (own, _) in self._split(slots, slots).items()}
        infos = {worker: iter(reply) for worker, reply in self._call("infos", arguments).items()}
        return [next(infos[slot % len(self._pipes)]) for slot in slots]

    def take_episode_scores(self) -> list[EpisodeScore]:
        workers = len(self._pipes)
        replies = self._call("take_episode_scores", dict.fromkeys(range(workers), ()))
        scores = [
            score._replace(slot=score.slot * workers + worker)
            for worker, own in replies.items()
            for score in own
        ]
        return sorted(scores, key=lambda score: score.slot)

    def _split(self, slots: Sequence[int], values: Sequence[Any]) -> dict[int, Any]:
        """Return, by worker, that worker's own indices for its slots and those slots' values."""
        parts: dict[int, Any] = {}
        for slot, value in zip(slots, values):
            indices, own_values = parts.setdefault(slot % len(self._pipes), ([], []))
            indices.append(slot // len(self._pipes))
            own_values.append(value)
        return parts

    def _call(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> dict[int, Any]:
        """Call a SerialVecEnv method in each worker in `arguments`, and return the replies."""
        for worker, own in arguments.items():
            with contextlib.suppress(OSError):  # `_receive` reports a dead worker.
                self._pipes[worker].send((method, *own))
        return self._receive(list(arguments))

    def _in_order(self, slots: Sequence[int], replies: dict[int, Any], column: int) -> list[Any]:
        """Return one column of the replies in the order of `slots`. A column may be None."""
        values = {worker: iter(reply[column] or ()) for worker, reply in replies.items()}
        return [next(values[slot % len(self._pipes)], None) for slot in slots]

    def _receive(self, workers: Sequence[int]) -> dict[int, Any]:
        """Return the reply of each of `workers`, and raise if a worker has failed or died."""
        self._all_idle = False
        replies, waiting = {}, {self._pipes[worker]: worker for worker in workers}
        while waiting:
            ready: Any = wait(list(waiting), timeout=1)
            # A dead worker's pipe stays open if a process that its env started lives on.
            for pipe in ready or [p for p in waiting if not self._processes[waiting[p]].is_alive()]:
                worker = waiting.pop(pipe)
                try:
                    if not ready:
                        raise EOFError
                    failure, replies[worker] = pipe.recv()
                except (EOFError, OSError):
                    failure = self._death_message(worker)
                if failure:
                    raise CaffePGError(failure)
        self._all_idle = True
        return replies

    def _death_message(self, worker: int) -> str:
        self._processes[worker].join(1)
        code = self._processes[worker].exitcode
        cause = signal.Signals(-code).name if code and code < 0 else f"exit status {code}"
        return f"env worker {worker} died ({cause})"

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + (_SECONDS_TO_CLOSE if self._all_idle else 2)
        for child in self._processes:
            child.join(max(deadline - time.monotonic(), 0))
            child.kill()
            child.join()


def _seed_for(worker: int) -> int:
    """Derive a seed for a worker's global generators from np.random, without advancing it."""
    _, key, position, *_ = np.random.get_state()
    return int(np.random.SeedSequence([worker, int(position), *key]).generate_state(1)[0])


def _serve(
    make: Callable[[], gym.Env],
    pipe: Connection,
    parents: list[Connection],
    size: int,
    parent: int,
    seed: int,
    worker: int,
) -> None:
    """Run a worker: make `size` envs, and answer calls on `pipe` until the parent closes it.

    `parents` are the parent's ends of the pipes, which the worker has inherited. Each reply is a
    pair of an error message or None, and a result.
    """
    if "torch" in sys.modules:  # A fork loses PyTorch's threads too, but it can do without them.
        sys.modules["torch"].set_num_threads(1)
    for end in parents:
        end.close()
    # The parent handles a signal to the whole group, and the kernel kills the worker if the parent
    # dies. Programs that an env starts would inherit SIG_IGN, and the env could not end them.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    process.follow_parent(parent, signal.SIGKILL)
    np.random.seed(seed)  # Otherwise all workers would draw the same numbers.
    random.seed(seed)
    log.disabled = worker > 0  # The other workers would repeat the first worker's warnings.
    try:
        with contextlib.closing(SerialVecEnv.of(make, size)) as vec_env:
            pipe.send((None, (vec_env.observation_space, vec_env.action_space)))
            while True:
                try:
                    method, *arguments = pipe.recv()
                except (EOFError, OSError):
                    return
                pipe.send((None, getattr(vec_env, method)(*arguments)))
    except Exception as error:
        trace = f"an env worker failed:\n{traceback.format_exc().rstrip()}"
        with contextlib.suppress(OSError):
            pipe.send((str(error) if isinstance(error, CaffePGError) else trace, None))


class EnvMaker(NamedTuple):
    """A function that makes an env, with all that a new interpreter needs to call it."""

    make: Callable[[], gym.Env]
    spec: Any  # the EnvSpec of an env id, which only this process may have registered
    from_main: dict[str, Any]  # the wrappers that are named __main__:NAME


def _launch(maker: EnvMaker, *arguments: Any) -> Any:
    """Start a worker that runs `_serve(make, *arguments)`, and return its process.

    The worker is forked, so that an env function need not be picklable. But a forked child has none
    of its parent's threads, and an env that computes with JAX would wait for them for ever. So once
    JAX is imported, the worker is a new interpreter, provided that cloudpickle can pickle the env.
    """
    pickled = None
    if "jax" in sys.modules:
        with contextlib.suppress(Exception):  # An object's own __reduce__ can raise anything.
            pickled = cloudpickle.dumps(maker)
    make = functools.partial(_make_from_pickle, pickled) if pickled else maker.make
    context: Any = multiprocessing.get_context("spawn" if pickled else "fork")
    child = context.Process(target=_serve, args=(make, *arguments))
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
