"""A camera moves on a sphere to find its subject's front, and decides when it has seen enough.

caffepg train --config examples/sphere.yaml
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOVES, COST = 8, 0.05  # the most moves in an episode, and the price of each


class Sphere(gym.Env):
    """Stopping earns the view's quality, from 0 to 1. info["gain"] is what a move added to it."""

    observation_space = spaces.Dict(
        {
            "view": spaces.Box(-np.inf, np.inf, (3,)),  # a noisy guess at where the front is
            "aux": spaces.Box(0, 1, (2,)),  # the quality, and the share of the moves made
        }
    )
    action_space = spaces.Dict(
        {
            "aim": spaces.Box(-np.pi, np.pi, (2,)),  # a turn in azimuth and in elevation
            "stop": spaces.MultiBinary(1),
        }
    )

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.camera, self.front = self.np_random.uniform([-np.pi, -1], [np.pi, 1], (2, 2))
        self.moves = 0
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        before = self.quality()
        if action["stop"][0] or self.moves == MOVES:
            return self.observe(), before, True, False, {"gain": 0.0}
        azimuth, elevation = self.camera + action["aim"]
        self.camera = np.array([azimuth, np.clip(elevation, -np.pi / 2, np.pi / 2)])
        self.moves += 1
        return self.observe(), -COST, False, False, {"gain": self.quality() - before}

    def quality(self) -> float:
        (azimuth, ours), (front, theirs) = self.camera, self.front
        level = np.cos(ours) * np.cos(theirs) * np.cos(azimuth - front)
        cosine = level + np.sin(ours) * np.sin(theirs)  # of the angle between the two
        return float(np.exp(3 * (cosine - 1)))

    def observe(self) -> dict[str, np.ndarray]:
        """The worse the view, the worse the guess."""
        quality = self.quality()
        turn, rise = self.front - self.camera + self.np_random.normal(0, 0.5 - 0.45 * quality, 2)
        view, aux = [np.cos(turn), np.sin(turn), rise], [quality, self.moves / MOVES]
        return {"view": np.array(view, np.float32), "aux": np.array(aux, np.float32)}


gym.register("Sphere-v0", Sphere)
