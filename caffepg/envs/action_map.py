"""Finds what the wrappers RescaleAction and ClipAction do to an action, so that an export can."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import gymnasium as gym
import numpy as np

ATTRIBUTE = "caffepg_action_map"  # An env that has such wrappers from the option has its map here.
NAMES = ("RescaleAction", "ClipAction")


class ActionMap(NamedTuple):
    """The env itself gets clip(scale × action + shift, low, high). Each field has every entry."""

    scale: Sequence[float]
    shift: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]

    def applied(self, actions: np.ndarray) -> np.ndarray:
        return np.clip(actions * np.array(self.scale) + self.shift, self.low, self.high)


def between(outer: Any, inner: gym.Env) -> ActionMap | None:
    """Return the map of the wrappers around `inner`, unless it has others that change actions."""
    wrappers = []
    while outer is not inner and isinstance(outer, gym.Wrapper):
        if isinstance(outer, gym.ActionWrapper):
            wrappers.append(outer)
        outer = outer.env
    known = (gym.wrappers.RescaleAction, gym.wrappers.ClipAction)
    if not wrappers or any(type(wrapper) not in known for wrapper in wrappers):
        return None

    low, high = _bounds(inner)
    scale, shift = np.ones_like(low), np.zeros_like(low)
    for wrapper in wrappers:
        if isinstance(wrapper, gym.wrappers.RescaleAction):
            ours, theirs = _bounds(wrapper), _bounds(wrapper.env)
            is_bounded = np.isfinite(ours).all(axis=0)
            ours, theirs = (np.where(is_bounded, x, [[0], [1]]) for x in (ours, theirs))
            factor = (theirs[1] - theirs[0]) / (ours[1] - ours[0])
            scale, shift = scale * factor, (shift - ours[0]) * factor + theirs[0]
    return ActionMap(scale.tolist(), shift.tolist(), low.tolist(), high.tolist())


def _bounds(env: Any) -> np.ndarray:
    return np.array([env.action_space.low.ravel(), env.action_space.high.ravel()], float)
