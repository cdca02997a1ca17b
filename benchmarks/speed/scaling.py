"""Time workers, MPI and pixels. This needs an idle machine with at least two cores.

benchmarks/peers/run python -m benchmarks.speed.scaling [ranks] [workers] [pixels]
"""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks import report
from benchmarks.peers import libraries
from caffepg import algorithms
from caffepg.interop.compare import formatting

TURNS = 9


class Slow(gym.Wrapper):
    """Computes for a millisecond in each step."""

    def step(self, action: Any) -> Any:
        until = time.thread_time() + 1e-3
        while time.thread_time() < until:
            pass
        return self.env.step(action)


def _speed(env: str, options: dict[str, Any], **how: Any) -> int:
    return round(libraries.run("caffepg", "ppo", env, options, **how)["steady"])


def _turns(
    name: str, env: str, options: dict[str, Any], second: dict[str, Any], **how: Any
) -> None:
    """Take turns at one process, the `second` way, and two lone processes at once, which show what
    the machine's second core is worth."""
    speeds = []
    for _ in range(TURNS):
        one, two = _speed(env, options), _speed(env, {**options, **second}, **how)
        with ThreadPoolExecutor(2) as pool:
            speeds.append([one, two, sum(pool.map(_speed, [env] * 2, [options] * 2))])
    rows = []
    for key, turns in report.store("scaling", f"{name} {env}", speeds).items():
        if key.startswith(f"{name} "):
            ones, twos, lone = np.transpose(turns)
            medians = (formatting.rounded(median(x)) for x in (ones, twos))
            ratios = (f"**{report.times(twos / ones, 2)}**", report.times(lone / ones, 2))
            rows.append([key.split()[1], *medians, *ratios])
    header = ["env", "one process, steps/s", f"two {name}, steps/s", "ratio", "two lone runs"]
    report.table(name, header, rows)


def ranks() -> None:
    for env in ("Hopper-v5", "HalfCheetah-v5"):
        options = {**algorithms.preset("ppo", env), "steps": 14_336}
        _turns("ranks", env, options, {}, launcher=["mpiexec", "-n", "2"])


def workers() -> None:
    wrappers = ["benchmarks.speed.scaling:Slow"]
    options = {"wrappers": wrappers, "n_envs": 16, "n_steps": 64, "steps": 5120}
    _turns("workers", "CartPole-v1", {**options, "batch_size": 256, "n_epochs": 4}, {"workers": 2})


def pixels() -> None:
    env, core = "ALE/Pong-v5", [max(os.sched_getaffinity(0))]
    options = {**algorithms.preset("ppo", env), "steps": 2048}
    runs: dict[str, list[Any]] = {"caffepg": [], "sb3": []}
    for _ in range(5):
        for library, found in runs.items():
            result = libraries.run(library, "ppo", env, options, cores=core)
            found.append([round(result["steady"], 1), round(result["peak_mb"])])
    report.store("scaling", "pixels", runs)
    rows = [
        [libraries.LIBRARIES[n].title, *(f"{median(x):,.0f}" for x in zip(*found)), ""]
        for n, found in runs.items()
    ]
    ratios = [ours[0] / theirs[0] for ours, theirs in zip(*runs.values())]
    rows[0][-1] = f"**{report.times(ratios, 2)}**"
    report.table("pixels", ["library", "steps/s", "peak MB", "speed ratio"], rows)


if __name__ == "__main__":
    report.run_parts(__doc__, [ranks, workers, pixels])
