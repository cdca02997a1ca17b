"""Hindsight replay (Andrychowicz et al., 2017), which replaces goals by ones that were achieved."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from caffepg.data.rollout import Rollout
from caffepg.data.storage import Storage
from caffepg.envs.goal_functions import GoalFunctions
from caffepg.errors import CaffePGError
from caffepg.spaces.observations import Inputs, Observations, width
from caffepg.spaces.structure import NESTED, children, same_layout

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Episodes:
    """Finds the other steps of a transition's episode, once that episode has ended.

    The envs' transitions lie interleaved in the storage. So the rows of each episode that ends are
    appended to one list, in order. That list is a ring of twice the storage's size, which outlasts
    the rows. All of this follows from the storage's column `following`, so no checkpoint has it.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._rows = np.zeros(2 * storage.size, np.intp)
        self._count = 0  # of all that `_rows` has been given
        self._places = np.zeros(storage.size, np.intp)  # Each row has its place in that list.
        self._stops = np.zeros(storage.size, np.intp)  # Its episode stops there, or goes on if 0.
        self._firsts = np.zeros(2 * storage.size, np.intp)  # by an episode's stop
        self._running: dict[int, list[int]] = {}  # the numbers of each episode, by its latest one

    def make_room(self, count: int) -> None:
        """Forget the rows that the next `count` transitions will replace."""
        storage = self.storage
        if storage.added + count > storage.size:
            rows = np.arange(storage.added, storage.added + min(count, storage.size)) % storage.size
            rows = rows[self._stops[rows] > 0]
            self._firsts[self._stops[rows] % len(self._firsts)] = self._places[rows] + 1
            self._stops[rows] = 0

    def add(self, rollout: Rollout) -> None:
        """Take note of the rollout that the storage has just been given."""
        storage = self.storage
        first = storage.added - len(rollout)
        following = storage.columns["following"]
        oldest = storage.added - storage.size
        by_next = {
            int(following[latest % storage.size]): self._running.pop(latest)
            for latest in list(self._running)
            if latest >= oldest and following[latest % storage.size] >= 0
        }
        for _, start, length, _ in rollout.pieces:
            numbers = by_next.get(first + start, [])
            numbers += range(first + start, first + start + length)
            self._running[numbers[-1]] = numbers
        self._end_episodes()

    def rebuild(self) -> None:
        """Find the episodes in a storage that has been filled from a checkpoint."""
        storage = self.storage
        by_next: dict[int, list[int]] = {}
        for number in range(storage.added - len(storage), storage.added):
            numbers = by_next.pop(number, [])
            numbers.append(number)
            following = int(storage.columns["following"][number % storage.size])
            if following >= 0:
                by_next[following] = numbers
            elif number in storage.unfinished.values() and not self._has_terminated(number):
                self._running[number] = numbers
            else:
                self._append(numbers)

    def _has_terminated(self, number: int) -> bool:
        return bool(self.storage.columns["terminated"][number % self.storage.size])

    def _end_episodes(self) -> None:
        for latest in self._running.keys() - self.storage.unfinished.values():
            self._append(self._running.pop(latest))

    def _append(self, numbers: list[int]) -> None:
        storage = self.storage
        kept = np.array(numbers)
        rows = kept[kept >= storage.added - storage.size] % storage.size
        places = np.arange(self._count, self._count + len(rows))
        if len(rows):
            self._count += len(rows)
            self._rows[places % len(self._rows)] = rows
            self._places[rows] = places
            self._stops[rows] = self._count
            self._firsts[self._count % len(self._firsts)] = places[0]

    def has_ended(self, rows: np.ndarray) -> np.ndarray:
        return self._stops[rows] > 0

    def others(self, rows: np.ndarray, strategy: str, rng: np.random.Generator) -> np.ndarray:
        """Draw a row of the same episode for each row whose episode has ended."""
        stops = self._stops[rows]
        if strategy == "final":
            return self._rows[(stops - 1) % len(self._rows)]
        is_future = strategy == "future"
        firsts = self._places[rows] if is_future else self._firsts[stops % len(self._firsts)]
        return self._rows[(firsts + rng.integers(stops - firsts)) % len(self._rows)]


class Goals:
    """Draws new goals, writes them into a net's inputs, and asks the env what they lead to."""

    def __init__(
        self,
        settings: Any,
        observations: Observations,
        env: GoalFunctions,
        rng: np.random.Generator,
    ) -> None:
        self._settings = settings
        self._observations = observations
        self._env = env
        self._rng = rng
        self._achieved, self._desired = goal_columns(observations)

    def drawn(self, episodes: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a goal for each row, and whether it is to replace the row's own."""
        per_real = self._settings.n_sampled_goal
        is_new = episodes.has_ended(rows)
        is_new[int((1 - 1 / (per_real + 1)) * len(rows)) :] = False
        others = rows.copy()
        strategy = self._settings.goal_selection_strategy
        others[is_new] = episodes.others(rows[is_new], strategy, self._rng)
        name, columns = self._achieved
        after = episodes.storage.observations("next_", others)[name]
        return after.reshape(len(rows), -1)[:, columns], is_new

    def put(self, inputs: Inputs, goals: np.ndarray, is_new: np.ndarray) -> None:
        name, columns = self._desired
        flat = inputs[name].reshape(len(goals), -1)
        flat[:, columns] = np.where(is_new[:, None], goals, flat[:, columns])

    def outcomes(
        self, after: Inputs, goals: np.ndarray, is_new: np.ndarray, terminated: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards for the new goals, and whether each step terminates with its goal."""
        rewards = np.zeros(len(goals))
        terminated = terminated.copy()
        if is_new.any():
            achieved = self._decoded(after, ACHIEVED, self._achieved, is_new)
            new = self._observations.decode_key(DESIRED, goals[is_new])
            rewards[is_new] = self._env.rewards(achieved, new)
            if self._env.can_terminate:
                old = self._decoded(after, DESIRED, self._desired, is_new)
                terminated[is_new] = self._env.terminated(achieved, old, new, terminated[is_new])
        return rewards, terminated

    def _decoded(self, inputs: Inputs, key: str, place: tuple[str, slice], rows: np.ndarray) -> Any:
        name, columns = place
        values = inputs[name].reshape(len(rows), -1)[rows, columns]
        return self._observations.decode_key(key, values)

    def check_rewards(self, rollout: Rollout, rewards: np.ndarray) -> None:
        """Let the env's functions compare themselves with the rewards that the env has given."""
        if self._env.is_checking:
            self._env.check_rewards(rollout.next_obs[ACHIEVED], rollout.obs[DESIRED], rewards)


def goal_columns(observations: Observations) -> tuple[tuple[str, slice], tuple[str, slice]]:
    """Return the input and the columns of its flat rows, for the achieved and the desired goal."""
    return _columns(observations, ACHIEVED), _columns(observations, DESIRED)


def _columns(observations: Observations, key: str) -> tuple[str, slice]:
    space = observations.space
    if not (isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.spaces.keys()):
        raise CaffePGError(
            f"her needs Dict observations with the keys {ACHIEVED} and {DESIRED}, not {space}"
        )
    if isinstance(space[ACHIEVED], NESTED):
        raise CaffePGError(f"her needs goals that are arrays or numbers, not {space[ACHIEVED]}")
    if not same_layout(space[ACHIEVED], space[DESIRED]):
        cause = f"{space[ACHIEVED]} and {space[DESIRED]}"
        raise CaffePGError(
            f"her needs one space for {ACHIEVED} and {DESIRED}, and they are {cause}"
        )
    if observations.per_key:
        if key not in observations.shapes:
            raise CaffePGError(f"with her, the net needs an input for the key {key}")
        return key, slice(None)
    if observations.indices:
        raise CaffePGError("with her, a net that takes indices needs an input for each key")
    keys = [name for name, _ in children(space)]
    start = sum(width(space[name]) for name in keys[: keys.index(key)])
    return "obs", slice(start, start + width(space[key]))
