"""PPO with a curriculum: the pole gets shorter, and so quicker, each time the policy masters it.

    python examples/curriculum.py [STEPS]

An interrupted run resumes exactly with `caffepg.resume(path, callback=ShorterPole())`.
"""

from __future__ import annotations

import sys

import caffepg

HALF_LENGTHS = [0.5, 0.35, 0.25, 0.15]  # CartPole calls half of its pole's length `length`.
MASTERED = 60  # The next level starts at this mean return, times the number of the level.


class ShorterPole(caffepg.Callback):
    level = 0

    def on_update(self, agent: caffepg.Agent, metrics: dict[str, float]) -> None:
        is_mastered = metrics.get("rollout/ep_rew_mean", 0) >= MASTERED * (self.level + 1)
        if is_mastered and self.level + 1 < len(HALF_LENGTHS):
            self.level += 1
            agent.envs.set_attr("length", HALF_LENGTHS[self.level])
        metrics["curriculum/level"] = self.level  # This becomes a column of metrics.csv.

    def state(self) -> int:
        return self.level

    def restore(self, state: int) -> None:
        self.level = state


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 50_000
    run = caffepg.train("ppo", "CartPole-v1", steps, callback=ShorterPole())
    print(f"reached level {run.metrics[-1]['curriculum/level']:.0f}; the run is in {run.path}")
