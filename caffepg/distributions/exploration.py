"""Exploration on top of a policy whose actions are squashed into a Box."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from caffepg import tracing
from caffepg.spaces.actions import NEARLY_ONE

# These constants of the Ornstein-Uhlenbeck process are Stable-Baselines3's defaults.
_THETA, _DT = 0.15, 0.01


class Exploration(NamedTuple):
    """The arguments of `Agent.collect` that say how it explores."""

    epsilon: float | None = None  # None stands for 0, so that a recording can tell.
    action_noise: str | None = None
    noise_std: float = 0.0


class ActionNoise:
    """Changes the actions of some slots, while those are scaled to [-1, 1].

    Attributes:
        state: The Ornstein-Uhlenbeck noise of each slot, which is zero when an episode starts.
    """

    def __init__(self, rng: np.random.Generator, slots: int, width: int) -> None:
        self._rng, self.state = rng, np.zeros((slots, width))

    def applied(self, raw_actions: np.ndarray, exploration: Exploration) -> np.ndarray:
        """Replace the share ε of the actions by uniform ones, add the noise, and clip the sums."""
        epsilon, kind, std = exploration
        rng = tracing.traced(self._rng)
        shape = raw_actions.shape
        scaled = np.tanh(raw_actions.astype(float))
        if epsilon is not None:
            is_random = rng.random((len(scaled), 1)) < epsilon
            scaled = np.where(is_random, rng.uniform(-1, 1, shape), scaled)
        if kind == "normal":
            scaled += rng.normal(0, std, shape)
        elif kind:
            state = tracing.live(self.state)
            state += rng.normal(0, std * math.sqrt(_DT), shape) - _THETA * _DT * state
            scaled += state
        bounded = np.minimum(np.maximum(scaled, -NEARLY_ONE), NEARLY_ONE)
        return np.arctanh(bounded).astype(np.float32)

    def reset(self, slots: Any) -> None:
        self.state[slots] = 0
