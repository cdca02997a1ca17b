"""Measure the peak memory and disk of a resume beside those of training.

python -m benchmarks.studies.resume_memory
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks import report

ENV = "benchmarks.studies.resume_memory:Wide-v0"
WIDTH = 6250  # A transition has two observations of this many floats, which is 50 kB.


class Wide(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (WIDTH,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.np_random.random(WIDTH, np.float32), {}

    def step(self, action: Any) -> Any:
        return self.np_random.random(WIDTH, np.float32), 1.0, False, False, {}


gym.register("Wide-v0", lambda **_: Wide(), max_episode_steps=50)


def _peaks(words: str, run: Path) -> list[int]:
    """Run a command, and return its peak resident memory and the peak size of `run`, in MB."""
    command = [sys.executable, "-m", "caffepg", *words.split()]
    child = subprocess.Popen(command, cwd=report.ROOT, stdout=subprocess.DEVNULL)
    disk = pid = 0
    while not pid:
        time.sleep(0.01)
        pid, status, usage = os.wait4(child.pid, os.WNOHANG)
        with contextlib.suppress(OSError):  # The run may delete a file meanwhile.
            disk = max(disk, sum(path.stat().st_size for path in run.rglob("*")))
    if status:
        raise SystemExit(f"caffepg {words} has failed")
    return [round(usage.ru_maxrss * 1024 / 1e6), round(disk / 1e6)]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for megabytes in (50, 500):
        size = megabytes * 20
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder, "run")
            train = (
                f"train dqn {ENV} --out {run} --steps {4 * size} "
                f"--buffer-size {size} --checkpoint-freq {size} --net-arch 4 --train-freq 100 "
                "--n-eval-episodes 0"
            )
            trained = _peaks(train, run)
            resumed = _peaks(f"resume {run} --steps {4 * size + 100}", run)
        rows.append([megabytes, trained[0], resumed[0], trained[1], resumed[1]])
    header = ["buffer", "memory, training", "memory, resume", "disk, training", "disk, resume"]
    report.table("resume memory", header, rows)


if __name__ == "__main__":
    main()
