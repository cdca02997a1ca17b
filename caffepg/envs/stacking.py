"""Runs that from_sb3 has made name the wrapper of this module, so both keep their names."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np


class JoinedFrames(gym.wrappers.TransformObservation):
    """The latest frames joined along one of their own axes, the oldest first and zeros before an
    episode's start, as Stable-Baselines3's VecFrameStack has them."""

    def __init__(self, env: gym.Env, stack_size: int, axis: int) -> None:
        stacked: Any = gym.wrappers.FrameStackObservation(env, stack_size, padding_type="zero")
        space = stacked.observation_space
        low, high = (np.concatenate(bound, axis) for bound in (space.low, space.high))
        joined = gym.spaces.Box(low, high, dtype=low.dtype)
        super().__init__(stacked, lambda frames: np.concatenate(frames, axis), joined)
