"""The episode that each slot is in: its seed, and what it has done and earned so far."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import numpy as np

from caffepg import limits
from caffepg.data.rollout import Rollout


class Episode(NamedTuple):
    total: float  # the env's own return
    length: int


class EpisodeTracker:
    """A seed and the actions since are enough to put a deterministic env back where it was."""

    def __init__(self, seed: int, slots: range, group_size: int) -> None:
        """`slots` are numbered over all processes. Each `group_size` of them share their seeds."""
        groups = [np.random.SeedSequence([seed, slot // group_size]) for slot in slots]
        self._first_seeds = [int(group.generate_state(1)[0]) for group in groups]
        self._started = [0] * len(slots)
        self.returns = np.zeros(len(slots))
        self.discounted = np.zeros(len(slots))  # the reward normaliser's running return
        self.lengths = np.zeros(len(slots), int)
        self._actions: list[list[np.ndarray]] = [[] for _ in slots]

    def next_seed(self, slot: int) -> int:
        self._started[slot] += 1
        return self.seed(slot)

    def seed(self, slot: int) -> int:
        # An odd stride, so that a slot's seeds do not repeat. Some envs take no more than 31 bits.
        return (self._first_seeds[slot] + 0x9E3779B1 * self._started[slot]) % 2**31

    def from_start(self, rollout: Rollout) -> np.ndarray:
        """Before `record`: whether each piece has its episode's first step."""
        return ~rollout.first_of_slot | (self.lengths[rollout.slots] == 0)

    def record(self, rollout: Rollout) -> list[Episode]:
        """Returns the episodes that ended."""
        ended, returns, lengths = [], self.returns.tolist(), self.lengths.tolist()
        columns = (rollout.slots, rollout.starts, rollout.lengths, rollout.finished)
        sums = np.add.reduceat(rollout.rewards, rollout.starts).tolist()
        for slot, start, length, finished, reward in zip(*[c.tolist() for c in columns], sums):
            returns[slot] += reward
            lengths[slot] += length
            if finished:
                ended.append(Episode(returns[slot], lengths[slot]))
                returns[slot], lengths[slot], self._actions[slot] = 0.0, 0, []
            elif lengths[slot] <= limits.REPLAYED_STEPS:
                self._actions[slot].append(rollout.raw_actions[start : start + length].copy())
        self.returns[:], self.lengths[:] = returns, lengths
        return ended

    def abandon(self, started: int = 0) -> None:
        """Forget the unfinished episodes, and skip the seeds of the first `started`."""
        self.returns[:] = self.discounted[:] = self.lengths[:] = 0
        self._actions = [[] for _ in self._actions]
        self._started = [max(count, started) for count in self._started]

    def actions(self, slot: int) -> np.ndarray:
        """All of the episode's actions, unless it has grown past the limit."""
        return np.concatenate(self._actions[slot] or [np.zeros((0, 0))])

    def state(self) -> dict[str, Any]:
        return {
            "started": self._started,
            "returns": self.returns,
            "discounted": self.discounted,
            "lengths": self.lengths,
            "actions": [self.actions(slot) for slot in range(len(self._started))],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._started = list(state["started"])
        self.returns, self.discounted = state["returns"].copy(), state["discounted"].copy()
        self.lengths = state["lengths"].copy()
        self._actions = [[actions] if len(actions) else [] for actions in state["actions"]]
