"""Stacks frames as Stable-Baselines3 does.

Runs that `from_sb3` has made refer to this module and its wrapper by name, so neither can move.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np


class JoinedFrames(gym.wrappers.TransformObservation):
    """Concatenates the latest frames along one of their own axes, as VecFrameStack does.

    The oldest frame comes first.

    Args:
        env: An env whose observation is a Box, or a Dict of Boxes.
        stack_size: The number of frames.
        axis: The axis to concatenate along. For a Dict, it maps each key to an axis.
        exact_zeros: Whether the frames from before an episode's start are zeros, even if the Box
            excludes zero. Otherwise they are Gymnasium's "zero" padding, which stays within the
            Box.
    """

    def __init__(
        self, env: gym.Env, stack_size: int, axis: int | dict[str, int], exact_zeros: bool = False
    ) -> None:
        def each(function: Any, value: Any) -> Any:
            if isinstance(axis, dict):
                return {key: function(part, axis[key]) for key, part in value.items()}
            return function(value, axis)

        def joined_box(box: Any, along: int) -> gym.spaces.Box:
            low, high = np.concatenate(box.low, along), np.concatenate(box.high, along)
            if exact_zeros:
                low, high = np.minimum(low, 0), np.maximum(high, 0)
            return gym.spaces.Box(low, high, dtype=box.dtype)

        stacked: Any = gym.wrappers.FrameStackObservation(env, stack_size, padding_type="zero")
        if exact_zeros:
            stacked.padding_value = each(lambda x, _: np.zeros_like(x), stacked.padding_value)
        space = each(joined_box, stacked.observation_space)
        space = gym.spaces.Dict(list(space.items())) if isinstance(axis, dict) else space
        super().__init__(stacked, lambda frames: each(np.concatenate, frames), space)
