"""Observations as the indices that an Embed layer takes."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from caffepg.envs.spaces import choices, leaves
from caffepg.errors import CaffePGError


class Indices:
    """A discrete value counts from its space's `start`, and one in a Box from 0."""

    def __init__(self, space: Any) -> None:
        starts, highest = [], []
        for leaf in leaves(space):
            if not isinstance(leaf, spaces.Box):
                sizes, own_starts = choices(leaf)
                starts.append(own_starts)
                highest.append(sizes - 1)
            elif (
                np.issubdtype(leaf.dtype, np.integer) and leaf.is_bounded() and leaf.low.min() >= 0
            ):
                starts.append(np.zeros(leaf.high.size))
                highest.append(leaf.high.ravel())
            else:
                raise CaffePGError(
                    f"Embed takes indices, and the observation is a {leaf}. It must be discrete, "
                    "or a Box of integers with bounds from 0 up"
                )
        self.starts, self.highest = np.concatenate(starts), np.concatenate(highest)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """From (rows, entries) values."""
        indices = values - self.starts
        wrong = ~((indices >= 0) & (indices <= self.highest) & (indices % 1 == 0))
        if wrong.any():
            raise ValueError(f"{values[wrong][0]:g} is not one of its values")
        return indices.astype(np.float32)
