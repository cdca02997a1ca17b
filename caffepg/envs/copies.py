"""Copies what is given to an env and what is kept of it, since an env may reuse any object."""

from __future__ import annotations

import collections
from typing import Any

import gymnasium as gym
import numpy as np

_QUEUES = ("obs_queue", "observation_queue")  # of FrameStackObservation and DelayObservation


def copied(value: Any) -> Any:
    """Return a copy of arrays, and of the containers around them. Other objects stay the same."""
    kind = type(value)
    if isinstance(value, np.ndarray) or kind in (set, bytearray):
        return value.copy()
    if kind in (dict, collections.OrderedDict):
        return kind((key, copied(item)) for key, item in value.items())
    return kind(map(copied, value)) if kind in (list, tuple) else value


def have_shared_parts(one: Any, other: Any) -> bool:
    """Return whether changing one of two observations in place could change the other."""
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return bool(np.may_share_memory(one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one is other or any(have_shared_parts(one[x], other.get(x)) for x in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return one is other or any(map(have_shared_parts, one, other))
    return False


class _QueueOfCopies(collections.deque):
    def append(self, item: Any) -> None:
        super().append(copied(item))


def keep_copies_of_frames(env: Any) -> None:
    """Make those of Gymnasium's wrappers around `env` that keep observations keep copies."""
    while isinstance(env, gym.Wrapper):
        for name in _QUEUES:
            queue = vars(env).get(name)
            if type(queue) is collections.deque:
                setattr(env, name, _QueueOfCopies(queue, queue.maxlen))
        env = env.env
