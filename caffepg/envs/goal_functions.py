"""Calls the functions of Gymnasium's goal interface, `compute_reward` and `compute_terminated`."""

from __future__ import annotations

from typing import Any

import numpy as np

from caffepg.envs.vec_env import EachRow, VecEnv
from caffepg.errors import CaffePGError, log

_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_CHECKED_STEPS = 200


class GoalFunctions:
    """The first env's functions. Each gets a whole batch, if that gives what single rows give.

    Args:
        vec_env: The envs.
        achieved: Some achieved goals, with which the functions are tried.
        desired: As many desired goals.
    """

    def __init__(self, vec_env: VecEnv, achieved: Any, desired: Any) -> None:
        if not vec_env.has_attr(_REWARD):
            raise CaffePGError(
                f"her needs an env with {_REWARD}(achieved_goal, desired_goal, info)"
            )
        self._vec_env = vec_env
        self._unchecked_steps = _CHECKED_STEPS
        self._takes_batches: dict[str, bool] = {}
        for name in filter(vec_env.has_attr, (_REWARD, _TERMINATED)):
            try:
                expected = self._by_rows(name, achieved, desired)
            except Exception as error:  # A user's function can raise anything.
                raise CaffePGError(
                    f"her calls the env's {name} with two goals and an empty info, and it raised "
                    f"{error!r:.200}"
                ) from error
            try:
                found = self._at_once(name, achieved, desired)
                self._takes_batches[name] = found.shape == expected.shape and np.allclose(
                    found, expected
                )
            except Exception:
                self._takes_batches[name] = False

    def rewards(self, achieved: Any, desired: Any) -> np.ndarray:
        rewards = self._computed(_REWARD, achieved, desired)
        if not np.isfinite(rewards).all():
            raise CaffePGError(f"the env's {_REWARD} gave NaN or infinity")
        return rewards

    @property
    def can_terminate(self) -> bool:
        return _TERMINATED in self._takes_batches

    def terminated(self, achieved: Any, old: Any, new: Any, stored: np.ndarray) -> np.ndarray:
        """Return whether steps terminate with the goals `new`, given that they did with `old`."""
        has_other_cause = stored.copy()
        if stored.any():
            has_other_cause[stored] = (
                self._computed(_TERMINATED, achieved[stored], old[stored]) == 0
            )
        return has_other_cause | (self._computed(_TERMINATED, achieved, new) != 0)

    @property
    def is_checking(self) -> bool:
        return self._unchecked_steps > 0

    def check_rewards(self, achieved: Any, desired: Any, rewards: np.ndarray) -> None:
        """Warn if the env's steps give other rewards than its function does."""
        self._unchecked_steps -= len(rewards)
        computed = self.rewards(achieved, desired)
        differs = ~np.isclose(computed, rewards, rtol=1e-3, atol=1e-5)
        if differs.any():
            self._unchecked_steps = 0
            log.warning(
                "a step gave the reward %g where %s gives %g, so transitions with new goals are "
                "rewarded differently from real ones. Does a wrapper change the rewards?",
                *(rewards[differs][0], _REWARD, computed[differs][0]),
            )

    def _computed(self, name: str, achieved: Any, desired: Any) -> np.ndarray:
        compute = self._at_once if self._takes_batches[name] else self._by_rows
        return compute(name, achieved, desired)

    def _at_once(self, name: str, achieved: Any, desired: Any) -> np.ndarray:
        infos = np.full(len(achieved), {}, object)
        return np.ravel(np.asarray(self._call(name, achieved, desired, infos), float))

    def _by_rows(self, name: str, achieved: Any, desired: Any) -> np.ndarray:
        rows: list[Any] = [(one, other, {}) for one, other in zip(achieved, desired)]
        if self._vec_env.independent:
            results = self._call(name, EachRow(rows))
        else:
            results = [self._call(name, *row) for row in rows]
        return np.asarray(results, float).reshape(len(rows))

    def _call(self, name: str, *arguments: Any) -> Any:
        return self._vec_env.call(
            name, arguments, slots=[0] if self._vec_env.independent else None
        )[0]
