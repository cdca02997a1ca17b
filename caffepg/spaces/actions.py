"""Converts between the policy's raw actions, one row for each slot, and the env's actions.

A raw action has `entries` values. A net predicts `width` values for it, and an action mask has
`mask_width` values. Each class has these methods:

- `decode` returns the actions as a vector env takes them, and `commands` as a sequence with one
  action for each plain env.
- `unclipped` is like `decode` but loses no information, and `encode` is its inverse.
- `features` returns the actions as the input of a critic.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
from gymnasium import spaces

from caffepg import limits, tracing
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats
from caffepg.spaces.structure import choices

NEARLY_ONE = 1 - 1e-12  # The tanh of a finite number never reaches a bound.
NO_BOUND = 1e30  # Some envs write the largest float where they mean that there is no bound.
TURN = np.float32(2 * np.pi)
# This is just under 1 / TURN, so that rounding does not wrap an angle that ends at exactly ±π.
TURNS_PER_RADIAN = np.float32((1 - 1e-6) / (2 * np.pi))


class DiscreteActions:
    """Actions in a Discrete, MultiDiscrete or MultiBinary. A raw action has an index per entry."""

    squash = False

    def __init__(self, space: Any) -> None:
        self.space = space
        self.sizes, self.starts = choices(space)
        self.entries = len(self.sizes)
        self.width = self.mask_width = int(self.sizes.sum())
        self.offsets = self.sizes.cumsum() - self.sizes
        self._plain = isinstance(space, spaces.Discrete) and space.start == 0
        limits.check(f"the action space {space}", self.width, limits.DIMENSION, "choices")

    def decode(self, raw: np.ndarray) -> np.ndarray:
        if self._plain:
            return raw.ravel().astype(self.space.dtype)
        return (raw + self.starts).reshape(len(raw), *self.space.shape).astype(self.space.dtype)

    unclipped = decode

    def encode(self, actions: Any, rows: int) -> np.ndarray:
        raw = _as_rows(self.space, actions, rows) - self.starts
        wrong = (raw < 0) | (raw >= self.sizes) | (raw % 1 != 0)
        if wrong.any():
            raise CaffePGError(
                f"{(raw + self.starts)[wrong][0]:g} is not an action of {self.space}"
            )
        return raw.astype(np.intp)

    def check_allowed(self, raw: np.ndarray, action_mask: np.ndarray) -> None:
        allowed = np.take_along_axis(action_mask, raw + self.offsets, 1).all(axis=1)
        if not allowed.all():
            raise CaffePGError(f"action {allowed.argmin()} is one that its action mask forbids")

    def commands(self, raw: np.ndarray) -> Sequence[Any]:
        """Return the actions for plain envs. A Discrete action is a Python int."""
        if self._plain:
            return raw.ravel().tolist()
        return list(self.decode(raw)) if self.space.shape else self.decode(raw).tolist()

    @tracing.as_one_call
    def features(self, raw: np.ndarray) -> np.ndarray:
        one_hot = np.zeros((len(raw), self.width), np.float32)
        np.put_along_axis(one_hot, raw + self.offsets, 1, axis=1)
        return one_hot

    def encode_masks(self, masks: Sequence[Any]) -> np.ndarray:
        """Return (rows, width) booleans. None allows all, and a tuple has a mask per entry."""
        is_table = isinstance(masks, np.ndarray) and masks.shape[1:] == (self.width,)
        if is_table and _are_bits(masks):
            return np.array(masks, bool)
        action_mask = np.ones((len(masks), self.width), bool)
        for row, mask in zip(action_mask, masks):
            if mask is not None:
                try:
                    nested = isinstance(mask, (tuple, list)) and np.ndim(mask[0]) > 0
                    flat = np.asarray(np.concatenate(mask, None) if nested else mask, float).ravel()
                except (ValueError, TypeError, IndexError):
                    flat = np.zeros(0)
                if len(flat) != self.width or not _are_bits(flat):
                    raise CaffePGError(
                        f"an action mask for {self.space} needs {self.width} values, each 0 or 1, "
                        f"and this one is {str(mask)[:80]}"
                    )
                row[:] = flat
        return action_mask

    def rows_without_action(self, action_mask: np.ndarray) -> np.ndarray:
        """Return the rows in which the mask allows no choice for some entry."""
        has_choice = np.logical_or.reduceat(action_mask, self.offsets, axis=1)
        return np.flatnonzero(~has_choice.all(axis=1))


class BoxActions:
    """Actions in a Box. A raw action is unbounded, and the env gets it clipped or squashed."""

    mask_width = 0

    def __init__(self, space: Any, squash: bool) -> None:
        self.space, self.squash = space, squash
        self.width = self.entries = math.prod(space.shape)
        self.low, self.high = space.low.ravel(), space.high.ravel()
        self._is_plain = len(space.shape) == 1 and space.dtype == np.float32
        if squash and not space.is_bounded():
            raise CaffePGError(f"squash needs finite bounds, and the action space is {space}")
        if squash:
            self._radius = self.high.astype(float) / 2 - self.low.astype(float) / 2
            self._half_range = self.high / 2 - self.low / 2
            self._centre = self.low + self._radius

    def decode(self, raw: np.ndarray) -> np.ndarray:
        if self.squash:
            raw = self.low + (np.tanh(raw) + 1) * self._half_range
        bounded = np.minimum(np.maximum(raw, self.low), self.high)
        if self._is_plain and bounded.itemsize == 4:
            return bounded
        return bounded.reshape(len(raw), *self.space.shape).astype(self.space.dtype, copy=False)

    commands = decode

    def unclipped(self, raw: np.ndarray) -> np.ndarray:
        if self.squash:  # This is in float64, since float32 would round many actions onto a bound.
            raw = self._centre + np.tanh(raw, dtype=float) * self._radius
        return raw.reshape(len(raw), *self.space.shape)

    def encode(self, actions: Any, rows: int) -> np.ndarray:
        raw = _as_rows(self.space, actions, rows)
        if self.squash:
            squashed = (raw - self._centre) / np.maximum(self._radius, 1e-300)
            if (np.abs(squashed) > 1 + 1e-6).any():
                raise CaffePGError(f"with squash, every action must lie within {self.space}")
            raw = np.arctanh(squashed.clip(-NEARLY_ONE, NEARLY_ONE))
        return raw.astype(np.float32)

    def features(self, raw: np.ndarray) -> np.ndarray:
        return np.tanh(raw) if self.squash else raw.clip(self.low, self.high)

    def encode_masks(self, masks: Sequence[Any]) -> np.ndarray:
        raise CaffePGError(f"an action mask needs discrete actions, and these are {self.space}")

    def check_allowed(self, raw: np.ndarray, action_mask: np.ndarray) -> None:
        """Do nothing, because `encode_masks` refuses every mask."""

    def rows_without_action(self, action_mask: np.ndarray) -> np.ndarray:
        return np.zeros(0, int)


class RescaledActions(BoxActions):
    """Actions in a Box, of which the raw range from -1 to 1 is mapped linearly onto the bounds.

    An entry that lacks a bound is not scaled. It is only shifted, if 0 lies outside its range.
    """

    def __init__(self, space: Any) -> None:
        super().__init__(space, squash=False)
        low, high = self.low.astype(float), self.high.astype(float)
        has_range = (low > -NO_BOUND) & (low < high) & (high < NO_BOUND)
        ends = np.where(has_range, [low, high], [[-1], [1]])
        self.radius = (ends[1] - ends[0]) / 2
        self.centre = np.where(has_range, ends[0] + self.radius, np.clip(0.0, low, high))
        self.is_identity = not self.centre.any() and (self.radius == 1).all()
        self._raw_bounds = (np.array([low, high]) - self.centre) / self.radius

    def decode(self, raw: np.ndarray) -> np.ndarray:
        return super().decode(self.centre + raw * self.radius)

    commands = decode

    def unclipped(self, raw: np.ndarray) -> np.ndarray:
        return super().unclipped(self.centre + raw * self.radius).astype(self.space.dtype)

    def encode(self, actions: Any, rows: int) -> np.ndarray:
        raw = (_as_rows(self.space, actions, rows) - self.centre) / self.radius
        return raw.astype(np.float32)

    def features(self, raw: np.ndarray) -> np.ndarray:
        return raw.clip(*self._raw_bounds).astype(np.float32)


class AngleActions(BoxActions):
    """Actions in a Box of radians.

    A raw action is wrapped to within π of the Box's centre, and is then clipped if the Box covers
    less than a whole turn.
    """

    def __init__(self, space: Any) -> None:
        super().__init__(space, squash=False)
        is_bounded = np.isfinite(self.low) & np.isfinite(self.high)
        low, high = np.where(is_bounded, [self.low, self.high], 0).astype(float)
        if (high - low > 1.01 * TURN).any() or (np.isinf(self.low) != np.isinf(self.high)).any():
            raise CaffePGError(
                f"von_mises takes angles in radians, within one turn or without bounds, not {space}"
            )
        self.centre = np.float32(low / 2 + high / 2)

    def wrapped(self, raw: np.ndarray) -> np.ndarray:
        return raw - TURN * np.rint((raw - self.centre) * TURNS_PER_RADIAN)

    def decode(self, raw: np.ndarray) -> np.ndarray:
        return super().decode(self.wrapped(raw))

    commands = decode

    def unclipped(self, raw: np.ndarray) -> np.ndarray:
        return super().unclipped(self.wrapped(raw))

    def features(self, raw: np.ndarray) -> np.ndarray:
        return super().features(self.wrapped(raw))


def _are_bits(array: Any) -> bool:
    return array.dtype.kind in "biuf" and ((array == 0) | (array == 1)).all()


def _as_rows(space: Any, actions: Any, rows: int) -> np.ndarray:
    """Return the actions as a (rows, entries) array. Axes of length 1 are optional in `actions`."""
    array, wanted = floats("actions", actions), (rows, *space.shape)
    if [n for n in array.shape if n != 1] != [n for n in wanted if n != 1]:
        raise CaffePGError(
            f"actions has shape {array.shape}, and {rows} observations need {wanted}"
        )
    return array.reshape(rows, math.prod(space.shape))
