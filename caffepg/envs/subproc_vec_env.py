"""Steps envs in worker processes, with several envs in each worker.

Gymnasium's AsyncVectorEnv runs one env in each process, and cannot step some envs without the
others. Collecting whole episodes and resuming exactly both need that, so each worker holds a
SerialVecEnv.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import pickle
import random
import traceback
from multiprocessing.connection import Connection, wait
from typing import Any, Callable, Mapping, Sequence

import cloudpickle
import gymnasium as gym
import numpy as np

from caffepg.envs import children
from caffepg.envs.vec_env import Result, SerialVecEnv, Start, unless_empty
from caffepg.errors import CaffePGError, log

_SECONDS_WHEN_BUSY = 2  # A worker that has not answered may be stuck in its env.


class SubprocVecEnv:
    """A VecEnv in which slot i is env i // workers of worker i % workers."""

    independent = seeds_each = True

    def __init__(
        self, make: Callable[[], gym.Env], needs: children.Needs, size: int, workers: int
    ) -> None:
        if multiprocessing.current_process().daemon:
            raise CaffePGError(
                "a daemon process, as in a multiprocessing.Pool, cannot have env workers. Use "
                "workers=0, or a concurrent.futures.ProcessPoolExecutor"
            )
        workers = min(workers, size)
        self.size = size
        self._workers: list[children.Child] = []
        self._awaited: set[int] = set()  # These workers owe a reply.
        self._is_mid_message = False  # An interrupt at such a time leaves half a message in a pipe.
        try:
            for worker in range(workers):
                count, is_quiet = len(range(worker, size, workers)), log.disabled or worker > 0
                work = functools.partial(_serve, make, count, _seed_for(worker), is_quiet)
                self._workers.append(children.Child(work, needs))
                self._awaited.add(worker)
            self.observation_space, self.action_space, self.time_limit = self._replies()[0]
        except BaseException:
            self.close()
            raise

    def start(self, seeds: Sequence[int]) -> Start:
        return self.restart(range(self.size), seeds)

    def restart(self, slots: Sequence[int], seeds: Sequence[int | None]) -> Start:
        replies = self._request("restart", self._split(slots, seeds))
        obs, masks = (self._column(slots, replies, column) for column in (0, 1))
        return obs, unless_empty(masks)

    def step(self, slots: Sequence[int], actions: Sequence[Any]) -> Result:
        replies = self._request("step", self._split(slots, actions))
        obs, rewards, masks = (self._column(slots, replies, column) for column in (0, 1, 3))
        ended = [
            (slot * len(self._workers) + worker, terminated)
            for worker, (_, _, own, _) in replies.items()
            for slot, terminated in own.items()
        ]
        return obs, rewards, dict(sorted(ended)), unless_empty(masks)

    def infos(self, slots: Sequence[int], keys: Sequence[str]) -> Sequence[dict[str, Any]]:
        arguments = {worker: (own, keys) for worker, (own, _) in self._split(slots, slots).items()}
        return self._in_order(slots, self._request("infos", arguments))

    def has_attr(self, name: str) -> bool:
        arguments = dict.fromkeys(range(len(self._workers)), (name,))
        return all(self._request("has_attr", arguments).values())

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        slots: Sequence[int] | None = None,
    ) -> list[Any]:
        slots = range(self.size) if slots is None else slots
        parts = self._split(slots, slots).items()
        arguments = {worker: (name, args, kwargs, own) for worker, (own, _) in parts}
        return self._in_order(slots, self._request("call", arguments, cloudpickle.dumps))

    def set_attr(self, name: str, values: Mapping[int, Any]) -> None:
        parts = self._split(list(values), list(values.values())).items()
        arguments = {worker: (name, dict(zip(*part))) for worker, part in parts}
        self._request("set_attr", arguments, cloudpickle.dumps)

    def _split(self, slots: Sequence[int], values: Sequence[Any]) -> dict[int, Any]:
        """Return, by worker, that worker's own indices for its slots and those slots' values."""
        parts: dict[int, Any] = {}
        for slot, value in zip(slots, values):
            indices, own_values = parts.setdefault(slot % len(self._workers), ([], []))
            indices.append(slot // len(self._workers))
            own_values.append(value)
        return parts

    def _in_order(self, slots: Sequence[int], by_worker: Mapping[int, Any]) -> list[Any]:
        """Undo `_split`. A worker may have None in place of its values."""
        values = {worker: iter(own or ()) for worker, own in by_worker.items()}
        return [next(values[slot % len(self._workers)], None) for slot in slots]

    def _column(self, slots: Sequence[int], replies: dict[int, Any], column: int) -> list[Any]:
        return self._in_order(slots, {worker: reply[column] for worker, reply in replies.items()})

    def _request(
        self, method: str, arguments: Mapping[int, Sequence[Any]], dumps: Any = pickle.dumps
    ) -> dict[int, Any]:
        """Call a SerialVecEnv method in each worker in `arguments`, and return the replies."""
        if self._is_mid_message:
            raise CaffePGError(
                "an interrupt has cut off a message to the env workers; make a new agent, or "
                "resume the run"
            )
        while self._awaited:  # An interrupt or an error has left these replies unread.
            with contextlib.suppress(CaffePGError):
                self._replies()
        try:
            messages = {worker: dumps((method, *own)) for worker, own in arguments.items()}
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise CaffePGError(f"an argument cannot be sent to the env workers: {error}") from None
        self._is_mid_message = True
        for worker, message in messages.items():
            with contextlib.suppress(OSError):  # `_replies` reports a dead worker.
                self._workers[worker].pipe.send_bytes(message)
            self._awaited.add(worker)
        self._is_mid_message = False
        return self._replies()

    def _replies(self) -> dict[int, Any]:
        """Return the awaited replies by worker, and raise if a worker has failed or died."""
        replies = {}
        while self._awaited:
            pipes = {self._workers[worker].pipe: worker for worker in self._awaited}
            ready: Any = wait(list(pipes), timeout=1)
            # A dead worker's pipe stays open if a process that its env started lives on.
            for pipe in ready or [
                p for p in pipes if not self._workers[pipes[p]].process.is_alive()
            ]:
                worker, message, self._is_mid_message = pipes[pipe], None, True
                with contextlib.suppress(EOFError, OSError):
                    message = pipe.recv_bytes() if ready else None
                self._awaited.remove(worker)
                self._is_mid_message = False
                if message is None:
                    cause = self._workers[worker].cause_of_death()
                    raise CaffePGError(f"env worker {worker} died ({cause})")
                failure, replies[worker] = pickle.loads(message)
                if failure:
                    raise CaffePGError(failure)
        return replies

    def close(self) -> None:
        children.close(
            self._workers, _SECONDS_WHEN_BUSY if self._awaited else children.SECONDS_TO_CLOSE
        )


def _seed_for(worker: int) -> int:
    """Derive a seed for a worker's global generators from np.random, without advancing it."""
    _, key, position, *_ = np.random.get_state()
    return int(np.random.SeedSequence([worker, int(position), *key]).generate_state(1)[0])


def _serve(
    make: Callable[[], gym.Env], size: int, seed: int, is_quiet: bool, pipe: Connection
) -> None:
    """Run a worker: make `size` envs, and answer calls on `pipe` until the parent closes it.

    Each reply is a pair of an error message or None, and a result.
    """
    np.random.seed(seed)  # Otherwise all workers would draw the same numbers.
    random.seed(seed)
    log.disabled = is_quiet  # The other workers would repeat the first worker's warnings.
    vec_env: Any = None

    def reply(compute: Callable[[], Any]) -> None:
        try:
            message = pickle.dumps((None, compute()))
        except Exception as error:
            trace = f"an env worker failed:\n{traceback.format_exc().rstrip()}"
            message = pickle.dumps((str(error) if isinstance(error, CaffePGError) else trace, None))
        pipe.send_bytes(message)

    def set_up() -> tuple[Any, ...]:
        nonlocal vec_env
        vec_env = stack.enter_context(contextlib.closing(SerialVecEnv.of(make, size)))
        return vec_env.observation_space, vec_env.action_space, vec_env.time_limit

    def answer(message: bytes) -> Any:
        method, *arguments = pickle.loads(message)
        return getattr(vec_env, method)(*arguments)

    with contextlib.ExitStack() as stack, contextlib.suppress(EOFError, OSError):
        reply(set_up)
        while vec_env:
            reply(functools.partial(answer, pipe.recv_bytes()))
