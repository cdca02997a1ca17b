"""A goal task with a sparse reward: each step costs 1 until a puck comes close to a point."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_KEYS = ("observation", "achieved_goal", "desired_goal")


class Reach(gym.Env):
    observation_space = spaces.Dict({key: spaces.Box(-1, 1, (3,)) for key in _KEYS})
    action_space = spaces.Box(-1, 1, (3,))

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved, desired, info) - 1.0

    def compute_terminated(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return np.linalg.norm(achieved - desired, axis=-1) < 0.1

    def _obs(self) -> dict[str, np.ndarray]:
        return dict(zip(_KEYS, np.array([self.speed, self.place, self.goal], np.float32)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-0.8, 0.8, (2, 3))
        self.speed = np.zeros(3)
        return self._obs(), {}

    def step(self, action: np.ndarray) -> Any:
        self.speed = 0.5 * self.speed + 0.05 * action
        self.place = np.clip(self.place + self.speed, -1, 1)
        obs = self._obs()
        reward = float(self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {}))
        return obs, reward, reward == 0, False, {"is_success": reward == 0}


def controller(obs: dict[str, np.ndarray]) -> np.ndarray:
    """Stands for the controller that a machine has had so far."""
    return np.clip(3 * (obs["desired_goal"] - obs["achieved_goal"]), -1, 1)


gym.register("Reach-v0", f"{__name__}:Reach", max_episode_steps=40)
