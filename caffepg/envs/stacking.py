"""Stacks frames as Stable-Baselines3 does.

Runs that `from_sb3` has made refer to this module and its wrapper by name, so neither can move.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np


class JoinedFrames(gym.wrappers.TransformObservation):
    """Concatenates the latest frames along one of their own axes, as VecFrameStack does.

    The oldest frame comes first, and frames from before the episode's start are zeros.
    """

    def __init__(self, env: gym.Env, stack_size: int, axis: int) -> None:
        stacked: Any = gym.wrappers.FrameStackObservation(env, stack_size, padding_type="zero")
        space = stacked.observation_space
        low, high = (np.concatenate(bound, axis) for bound in (space.low, space.high))
        joined = gym.spaces.Box(low, high, dtype=low.dtype)
        super().__init__(stacked, lambda frames: np.concatenate(frames, axis), joined)
