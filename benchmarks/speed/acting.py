"""Measures what acting adds to the env's own time."""

from __future__ import annotations

import timeit
from statistics import median
from typing import Any, Callable

import gymnasium as gym
import numpy as np

import caffepg
from benchmarks import report
from benchmarks.speed.tasks import PENDULUM
from caffepg.interop.compare.peer_options import unscaled

_STEPS = 4000
_TURNS = 15


def _env_steps() -> Callable[[], None]:
    env = gym.make(PENDULUM, disable_env_checker=True)
    env.reset(seed=0)
    action = np.zeros(1, np.float32)

    def play() -> None:
        for _ in range(_STEPS):
            if env.step(action)[3]:
                env.reset()

    return play


def _into_replay(options: dict[str, Any]) -> Callable[[], Any]:
    agent = caffepg.Agent(
        PENDULUM, outputs=["policy"], n_envs=1, net="sac", net_arch=[64, 64], squash=True, **options
    )
    replay = agent.replay_buffer(100_000)
    return lambda: [replay.add(agent.collect(1)) for _ in range(_STEPS)]


def _rollout(options: dict[str, Any]) -> Callable[[], Any]:
    agent = caffepg.Agent(PENDULUM, n_envs=4, **options)
    return lambda: agent.collect(_STEPS // 4)


def _microseconds(play: Callable[[], Any]) -> float:
    return 1e6 * timeit.timeit(play, number=1) / _STEPS


def acting() -> None:
    alone = _env_steps()
    cases = {"`replay.add(agent.collect(1))`": _into_replay, "a rollout of 4 envs": _rollout}
    rows = []
    for name, make in cases.items():
        row = [name]
        for play in (make(unscaled({})), make({})):
            play()
            added = [_microseconds(play) - _microseconds(alone) for _ in range(_TURNS)]
            row.append(f"{median(added):.1f}")
        rows.append(row)
    rows.append(["the env itself", *[f"{median(_microseconds(alone) for _ in range(5)):.1f}"] * 2])
    report.store("speed", "acting", rows)
    report.table("acting", ["µs for each env step", "without scaling", "with scaling"], rows)


if __name__ == "__main__":
    report.run_parts(__doc__, [acting])
