"""Trains GRPO on a choice whose better action has the longer episodes, with each remedy.

python -m benchmarks.studies.length_bias
"""

from __future__ import annotations

import itertools
import tempfile
from typing import Any

import gymnasium as gym
import numpy as np

import caffepg
from benchmarks import report


class Gamble(gym.Env):
    """The first action picks either a sure 0.4 at once or an even chance of 1 after 30 steps."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: int) -> Any:
        if not self._steps:
            wins = action == 1 and self.np_random.random() < 0.5
            self._length, self._prize = (30, 1.0) if wins else (1, 0.4 * (action == 0))
        self._steps += 1
        is_over = self._steps == self._length
        return np.ones(1, np.float32), self._prize * is_over, is_over, False, {}


def chance_of_the_better_action(seed: int, **options: Any) -> float:
    def env() -> gym.Env:
        return gym.wrappers.TimeLimit(Gamble(), 31)

    with tempfile.TemporaryDirectory() as out:
        run = caffepg.train("grpo", env, steps=60_000, seed=seed, out=out, **options)
    return float(run.policy.probs([0])[1])


def remedies() -> None:
    rows = []
    for average, baseline in itertools.product(
        ("steps", "episodes"), ("normalized", "leave_one_out")
    ):
        found = [
            chance_of_the_better_action(x, average=average, baseline=baseline) for x in range(5)
        ]
        rows.append([f"`{average}`", f"`{baseline}`", " / ".join(f"{x:.2f}" for x in found)])
    report.table("length bias", ["`average`", "`baseline`", "chance, by seed"], rows)


if __name__ == "__main__":
    report.run_parts(__doc__, [remedies])
