"""Envs in other processes, several to each.

Gymnasium's AsyncVectorEnv runs one env in each process, and cannot step some of them without the
others, which whole episodes and exact resume both need. So each worker holds a SerialPool.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import random
import signal
import time
import traceback
from multiprocessing.connection import Connection, wait
from typing import Any, Callable, Sequence

import gymnasium as gym
import numpy as np

from caffepg import process
from caffepg.envs import launch
from caffepg.envs.episode_scores import EpisodeScore
from caffepg.envs.vec_env import Result, SerialVecEnv, Start, unless_empty
from caffepg.errors import CaffePGError, log

_SECONDS_TO_CLOSE = 60  # an env may have a video to finish


class SubprocVecEnv:
    independent = seeds_each = True
    has_time_limit = False

    def __init__(self, maker: launch.EnvMaker, size: int, workers: int) -> None:
        if multiprocessing.current_process().daemon:
            raise CaffePGError(
                "a daemon process, as in a multiprocessing.Pool, cannot have env workers. Use "
                "workers=0, or a concurrent.futures.ProcessPoolExecutor"
            )
        workers = min(workers, size)
        self.size, self._all_idle = size, False  # one that is not idle may be stuck in its env
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        try:
            for worker in range(workers):
                ours, theirs = multiprocessing.Pipe()
                self._pipes.append(ours)
                count = len(range(worker, size, workers))  # slot i is worker i % workers's
                arguments = (theirs, self._pipes, count, os.getpid(), _seed_for(worker), worker)
                self._processes.append(launch.start(_serve, maker, *arguments))
                theirs.close()
            self.observation_space, self.action_space = self._receive(range(workers))[0]
        except BaseException:
            self.close()
            raise

    def start(self, seeds: Sequence[int]) -> Start:
        return self.restart(range(self.size), seeds)

    def restart(self, slots: Sequence[int], seeds: Sequence[int]) -> Start:
        replies = self._call("restart", slots, seeds)
        obs, masks = (self._in_order(slots, replies, column) for column in (0, 1))
        return obs, unless_empty(masks)

    def step(self, slots: Sequence[int], actions: Sequence[Any]) -> Result:
        replies = self._call("step", slots, actions)
        obs, rewards, masks = (self._in_order(slots, replies, column) for column in (0, 1, 3))
        ended = [
            (slot * len(self._pipes) + worker, terminated)
            for worker, (_, _, own, _) in replies.items()
            for slot, terminated in own.items()
        ]
        return obs, rewards, dict(sorted(ended)), unless_empty(masks)

    def infos(self, slots: Sequence[int], keys: Sequence[str]) -> Sequence[dict[str, Any]]:
        found: dict[int, dict[str, Any]] = {}
        places = self._places(slots)
        for worker, own in places.items():
            self._send(worker, "infos", [slots[place] // len(self._pipes) for place in own], keys)
        for worker, infos in self._receive(list(places)).items():
            found.update(zip(places[worker], infos))
        return [found[place] for place in range(len(slots))]

    def take_episode_scores(self) -> list[EpisodeScore]:
        workers = range(len(self._pipes))
        for worker in workers:
            self._send(worker, "take_episode_scores")
        recorded_scores = [
            score._replace(slot=score.slot * len(workers) + worker)
            for worker, own in self._receive(workers).items()
            for score in own
        ]
        return sorted(recorded_scores, key=lambda score: score.slot)

    def _call(self, method: str, slots: Sequence[int], arguments: Sequence[Any]) -> dict[int, Any]:
        """Each worker's reply to its part of a SerialPool call."""
        places = self._places(slots)
        for worker, own in places.items():
            local = [slots[place] // len(self._pipes) for place in own]
            self._send(worker, method, local, [arguments[place] for place in own])
        return self._receive(list(places))

    def _in_order(self, slots: Sequence[int], replies: dict[int, Any], column: int) -> list[Any]:
        """One column of the replies, in the order of `slots`. A worker may have None for it."""
        values = {worker: iter(reply[column] or ()) for worker, reply in replies.items()}
        return [next(values[slot % len(self._pipes)], None) for slot in slots]

    def _places(self, slots: Sequence[int]) -> dict[int, list[int]]:
        """For each worker, where its own are among `slots`."""
        places: dict[int, list[int]] = {}
        for place, slot in enumerate(slots):
            places.setdefault(slot % len(self._pipes), []).append(place)
        return places

    def _send(self, worker: int, *message: Any) -> None:
        with contextlib.suppress(OSError):  # _receive reports a dead worker
            self._pipes[worker].send(message)

    def _receive(self, workers: Sequence[int]) -> dict[int, Any]:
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
    """For a worker's global generators. It follows from np.random's state, without moving that."""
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
    for end in parents:
        end.close()
    # A signal to the whole group is the parent's to handle, and the kernel ends us if it dies.
    # SIG_IGN would pass on to the programs that an env starts, and it could not end them.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    process.follow_parent(parent, signal.SIGKILL)
    np.random.seed(seed)  # or all workers would draw the same numbers
    random.seed(seed)
    log.disabled = worker > 0  # one says enough about the env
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
