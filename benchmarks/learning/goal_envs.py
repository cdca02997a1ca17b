"""Two goal tasks: the 15 bits of Andrychowicz et al. (2017), and FetchReach."""

from __future__ import annotations

import types
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_BITS = 15


class Bits(gym.Env):
    """An action flips one bit. Reaching a random goal gives 1, so a score is a success rate."""

    observation_space = spaces.Dict(
        {key: spaces.MultiBinary(_BITS) for key in ("achieved_goal", "desired_goal")}
    )
    action_space = spaces.Discrete(_BITS)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return 1.0 * (achieved == desired).all(axis=-1)

    def _obs(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, _BITS), dtype=np.int8)
        return self._obs(), {}

    def step(self, action: int) -> Any:
        self._bits[action] ^= 1
        reward = float(self.compute_reward(self._bits, self._goal, {}))
        return self._obs(), reward, reward > 0, False, {"is_success": reward > 0}


def fetch_reach() -> gym.Env:
    """Make FetchReach-v4, which compares MuJoCo 4's joint types rightly only if they are ints."""
    import mujoco

    kinds = {x: int(getattr(mujoco.mjtJoint, x)) for x in dir(mujoco.mjtJoint) if x[:2] == "mj"}
    mujoco.mjtJoint = types.SimpleNamespace(**kinds)
    return gym.make("gymnasium_robotics:FetchReach-v4")


gym.register("Bits-v0", f"{__name__}:Bits", max_episode_steps=_BITS)
