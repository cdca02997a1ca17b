"""Keeps an action mask in an env's observation from being lost in a wrapper that a run adds."""

from __future__ import annotations

from typing import Any, Callable

import gymnasium as gym

from caffepg.spaces import masks, structure
from caffepg.spaces.composite import parts_of


def wrapped(env: gym.Env, wrap: Callable[[gym.Env], gym.Env]) -> gym.Env:
    """Return `wrap(env)`. If that flattens or drops the mask, the mask is in `info` instead."""
    if not _observes_masks(env):
        return wrap(env)
    inner = _MaskInInfo(env)
    outer = wrap(inner)
    is_lost = not masks.has_key(outer.observation_space)
    inner.is_on = is_lost and structure.same_layout(outer.action_space, env.action_space)
    return outer


def _observes_masks(env: gym.Env) -> bool:
    """Return whether the observation's key for masks is nested, or has a value for each choice."""
    if not masks.has_key(env.observation_space):
        return False
    space = env.observation_space[masks.KEY]  # type: ignore[index]
    parts = [x for _, x in parts_of(env.action_space) if isinstance(x, structure.DISCRETE)]
    choices = sum(structure.choices(part)[0].sum() for part in parts)
    is_nested = all(isinstance(x, structure.NESTED) for x in (space, env.action_space))
    return choices > 0 and (is_nested or structure.entries(space) == choices)


class _MaskInInfo(gym.Wrapper):
    is_on = False

    def reset(self, **arguments: Any) -> Any:
        obs, info = self.env.reset(**arguments)
        return obs, self._with_mask(obs, info)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, self._with_mask(obs, info)

    def _with_mask(self, obs: Any, info: Any) -> Any:
        return {masks.KEY: obs[masks.KEY], **(info or {})} if self.is_on else info
