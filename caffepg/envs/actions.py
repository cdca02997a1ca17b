"""From the policy's raw samples, one row for each slot, to what `env.step` takes."""

from __future__ import annotations

import math
from typing import Any, Sequence, Union

import numpy as np
from gymnasium import spaces

from caffepg import limits
from caffepg.envs.spaces import choices
from caffepg.errors import CaffePGError


class Choices:
    """Discrete, MultiDiscrete or MultiBinary. A raw sample is one index for each entry."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.sizes, self.starts = choices(space)
        self.width = int(self.sizes.sum())  # logits, and entries in a mask
        self.offsets = self.sizes.cumsum() - self.sizes
        self._plain = isinstance(space, spaces.Discrete) and space.start == 0
        limits.check(f"the action space {space}", self.width, limits.DIMENSION, "choices")

    def decode(self, raw: np.ndarray) -> np.ndarray:
        return (raw + self.starts).reshape(len(raw), *self.space.shape).astype(self.space.dtype)

    def commands(self, raw: np.ndarray) -> Sequence[Any]:
        """Like `decode`, but with Discrete actions as ints, which envs check faster."""
        if self._plain:
            return raw.ravel().tolist()
        return list(self.decode(raw)) if self.space.shape else self.decode(raw).tolist()

    def features(self, raw: np.ndarray) -> np.ndarray:
        """The action as a critic's input."""
        one_hot = np.zeros((len(raw), self.width), np.float32)
        np.put_along_axis(one_hot, raw + self.offsets, 1, axis=1)
        return one_hot

    def legal(self, masks: Sequence[Any]) -> np.ndarray:
        """(rows, width) booleans. None allows everything; a tuple has a mask for each entry."""
        legal = np.ones((len(masks), self.width), bool)
        for row, mask in zip(legal, masks):
            if mask is not None:
                try:
                    nested = isinstance(mask, (tuple, list)) and np.ndim(mask[0]) > 0
                    flat = np.asarray(np.concatenate(mask, None) if nested else mask, float).ravel()
                except (ValueError, TypeError, IndexError):
                    flat = np.zeros(0)
                if len(flat) != self.width or not ((flat == 0) | (flat == 1)).all():
                    raise CaffePGError(
                        f"an action mask for {self.space} needs {self.width} values, each 0 or 1, "
                        f"and this one is {str(mask)[:80]}"
                    )
                row[:] = flat
        return legal

    def stuck(self, legal: np.ndarray) -> np.ndarray:
        """The rows in which some entry has no legal choice."""
        return np.flatnonzero(~np.logical_or.reduceat(legal, self.offsets, axis=1).all(axis=1))


class Continuous:
    """A Box. A raw sample is unbounded, and is clipped or squashed on its way to the env."""

    def __init__(self, space: Any, squash: bool) -> None:
        self.space, self.squash, self.width = space, squash, math.prod(space.shape)
        self.low, self.high = space.low.ravel(), space.high.ravel()
        if squash and not space.is_bounded():
            raise CaffePGError(f"squash needs finite bounds, and the action space is {space}")

    def decode(self, raw: np.ndarray) -> np.ndarray:
        if self.squash:
            raw = self.low + (np.tanh(raw) + 1) * (self.high / 2 - self.low / 2)
        bounded = np.minimum(np.maximum(raw, self.low), self.high)
        return bounded.reshape(len(raw), *self.space.shape).astype(self.space.dtype, copy=False)

    def commands(self, raw: np.ndarray) -> Sequence[Any]:
        return list(self.decode(raw))

    def features(self, raw: np.ndarray) -> np.ndarray:
        return np.tanh(raw) if self.squash else raw.clip(self.low, self.high)

    def legal(self, masks: Sequence[Any]) -> np.ndarray:
        raise CaffePGError(f"an action mask needs discrete actions, and these are {self.space}")

    def stuck(self, legal: np.ndarray) -> np.ndarray:
        return np.zeros(0, int)


Actions = Union[Choices, Continuous]


def for_space(space: Any, squash: bool = False) -> Actions:
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        return Choices(space)
    if isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind == "f":
        return Continuous(space, squash)
    raise CaffePGError(
        f"the action space {space} is not supported; use a Discrete, MultiDiscrete or "
        "MultiBinary, or a Box of floats"
    )
