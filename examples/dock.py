"""A user's own env: bring a cart to rest at the dock. Its sensors give millimetres."""

from typing import Any

import gymnasium as gym
import numpy as np

DOCK = 5000.0


class Dock(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))  # position and speed
    action_space = gym.spaces.Discrete(3)  # push left, coast, push right

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.position, self.speed = DOCK + self.np_random.uniform(-1000, 1000), 0.0
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        self.speed = 0.9 * self.speed + 15 * (action - 1)
        self.position += self.speed
        return self.observe(), -abs(self.position - DOCK) / 1000, False, False, {}

    def observe(self) -> np.ndarray:
        return np.array([self.position, self.speed], np.float32)


gym.register("Dock-v0", Dock, max_episode_steps=50)
