"""Gives an env's own vector form the time limit that `gymnasium.make` would give the single env.

`gymnasium.make_vec` only hands `max_episode_steps` to the vector form, which may ignore it.
"""

from __future__ import annotations

from typing import Any, Mapping

import gymnasium as gym
import numpy as np

from caffepg.errors import CaffePGError

NO_LIMIT = 2**31 - 1
_NAME = "max_episode_steps"


def make_native(env_id: str, size: int, kwargs: Mapping[str, Any]) -> gym.vector.VectorEnv:
    """Make the vector form of an env. As for `gymnasium.make`, the limit -1 stands for none."""
    arguments = dict(kwargs)
    limit = arguments.pop(_NAME, None)
    if limit is not None:
        arguments[_NAME] = NO_LIMIT if limit == -1 else limit
    return gym.make_vec(env_id, size, "vector_entry_point", **arguments)


def stated_by(env: Any) -> int | None:
    """Return the time limit in the spec of a vector form, or None if that has none."""
    spec = env.unwrapped.spec
    limit = getattr(spec, "kwargs", {}).get(_NAME, getattr(spec, _NAME, None))
    return limit if limit and 0 < limit < NO_LIMIT else None


class Guard:
    """Refuses a vector form whose episodes go on past `limit`."""

    def __init__(self, limit: int, size: int) -> None:
        self._limit, self._began = limit, np.zeros(size, int)
        self._clock = self._due = 0  # No episode can be too long before the clock is past `_due`.

    def restart(self) -> None:
        self._began[:] = self._clock

    def count_step(self, ended: list[int]) -> None:
        self._clock += 1
        if self._clock > self._due:
            self._due = int(self._began.min()) + self._limit + 1  # One step may be a reset.
            if self._clock > self._due:
                raise CaffePGError(
                    f"the env's vector form ignores max_episode_steps, which is {self._limit:,}; "
                    "train without native_vector"
                )
        if ended:
            self._began[ended] = self._clock
