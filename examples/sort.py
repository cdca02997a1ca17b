"""A policy reads some digits and writes as many, and a verifier scores how well it sorted them.

caffepg train rloo --config examples/sort.yaml
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

DIGITS, LENGTH = 10, 4


def verify(prompt: list[int], response: list[int]) -> float:
    """The share of places that hold the right digit."""
    return float(np.mean(np.equal(response, sorted(prompt))))


class Sort(gym.Env):
    """The observation is the latest token: the prompt's digits, and then the policy's own, which
    count from DIGITS. Until the prompt's last, one action is legal, so those have no gradient."""

    observation_space = gym.spaces.Discrete(2 * DIGITS)
    action_space = gym.spaces.Discrete(DIGITS)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.prompt = self.np_random.integers(DIGITS, size=LENGTH).tolist()
        self.response: list[int] = []
        self.read = 1
        return self.prompt[0], {}

    def step(self, action: Any) -> Any:
        if self.read < LENGTH:
            self.read += 1
            return self.prompt[self.read - 1], 0.0, False, False, {}
        self.response.append(action)
        is_done = len(self.response) == LENGTH
        score = verify(self.prompt, self.response) if is_done else 0.0
        return DIGITS + action, score, is_done, False, {}

    def action_masks(self) -> np.ndarray:
        return np.arange(DIGITS) < (1 if self.read < LENGTH else DIGITS)


gym.register("Sort-v0", Sort)
