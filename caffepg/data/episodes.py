"""The episode that each slot is in, and statistics of the episodes that have ended."""

from __future__ import annotations

import collections
import zlib
from typing import Any, Mapping

import numpy as np

from caffepg import limits
from caffepg.data.rollout import Rollout
from caffepg.envs.episode_scores import Episode
from caffepg.envs.infos import InfoMetrics, means
from caffepg.spaces.observations import Inputs

_RECENT = 100  # The statistics are means over this many episodes.
_TRACED_VALUES = 64


def trace_of(inputs: Inputs, start: int, stop: int) -> np.ndarray:
    """Return some rows of small float inputs as they are, and otherwise a checksum of each row."""
    first = next(iter(inputs.values()))
    if len(inputs) == 1 and first.itemsize > 1 and first.size <= _TRACED_VALUES * len(first):
        rows = first[start:stop].copy()
        return rows if rows.ndim == 2 else rows.reshape(stop - start, -1)
    checksums = np.zeros((stop - start, len(inputs)), np.int64)
    for column, array in enumerate(inputs.values()):
        checksums[:, column] = [zlib.crc32(row.tobytes()) for row in array[start:stop]]
    return checksums


class EpisodeTracker:
    """The seed, the actions and the return so far of each slot's episode.

    The seed and the actions are enough to put a deterministic env back where it was. The traces of
    the observations show at each step whether the env is following its earlier path.
    """

    def __init__(self, seed: int, slots: range, group_size: int) -> None:
        """`slots` are numbered over all ranks. Each `group_size` of them share their seeds."""
        groups = [np.random.SeedSequence([seed, slot // group_size]) for slot in slots]
        self._first_seeds = [int(group.generate_state(1)[0]) for group in groups]
        self._started = [0] * len(slots)
        self.returns = [0.0] * len(slots)
        self.discounted = np.zeros(len(slots))  # the reward normaliser's running return
        self.lengths = [0] * len(slots)
        self._actions: list[list[np.ndarray]] = [[] for _ in slots]
        self._traces: list[list[np.ndarray]] = [[] for _ in slots]

    def next_seed(self, slot: int) -> int:
        self._started[slot] += 1
        return self.seed(slot)

    def seed(self, slot: int) -> int:
        # The stride is odd, so a slot's seeds do not repeat. Some envs take no more than 31 bits.
        return (self._first_seeds[slot] + 0x9E3779B1 * self._started[slot]) % 2**31

    def record(self, rollout: Rollout, rewards: np.ndarray) -> list[Episode]:
        """Add a rollout's steps, set its `from_start`, and return the episodes that ended.

        `rewards` are the env's own.
        """
        ended = []
        from_start = []
        returns = self.returns
        lengths = self.lengths
        sums = np.add.reduceat(rewards, rollout.starts).tolist()
        for (slot, start, length, finished), reward in zip(rollout.pieces, sums):
            from_start.append(not lengths[slot])
            returns[slot] += reward
            lengths[slot] += length
            if finished:
                ended.append(Episode(returns[slot], lengths[slot]))
                self._forget(slot)
            elif lengths[slot] <= limits.REPLAYED_STEPS:
                self._actions[slot].append(rollout.raw_actions[start : start + length].copy())
                self._traces[slot].append(trace_of(rollout.raw_inputs, start, start + length))
        rollout.from_start = from_start
        return ended

    def _forget(self, slot: int) -> None:
        self.returns[slot] = 0.0
        self.lengths[slot] = 0
        self._actions[slot] = []
        self._traces[slot] = []

    def rewind(self) -> None:
        """Make each slot's next seed the one that it has had last."""
        self._started = [count - 1 for count in self._started]

    def abandon(self, started: int = 0) -> None:
        """Forget the unfinished episodes, and skip the first `started` seeds of each slot."""
        self.discounted[:] = 0
        for slot in range(len(self._started)):
            self._forget(slot)
        self._started = [max(count, started) for count in self._started]

    def actions(self, slot: int) -> np.ndarray:
        """Return all actions of a slot's episode, unless it has grown past the limit."""
        return np.concatenate(self._actions[slot] or [np.zeros((0, 0))])

    def traces(self, slot: int) -> np.ndarray | None:
        """Return what a slot saw before each action, or None if an earlier release played some."""
        parts = self._traces[slot]
        is_whole = parts and sum(map(len, parts)) == sum(map(len, self._actions[slot]))
        return np.concatenate(parts) if is_whole else None

    def state(self) -> dict[str, Any]:
        return {
            "traces": [self.traces(slot) for slot in range(len(self._started))],
            "started": self._started,
            "returns": np.array(self.returns),
            "discounted": self.discounted,
            "lengths": np.array(self.lengths),
            "actions": [self.actions(slot) for slot in range(len(self._started))],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._started = list(state["started"])
        self.returns = state["returns"].tolist()
        self.discounted = state["discounted"].copy()
        self.lengths = state["lengths"].tolist()
        self._actions = [[actions] if len(actions) else [] for actions in state["actions"]]
        self._traces = [[] if traces is None else [traces] for traces in state["traces"]]


class EpisodeStats:
    """How far training has come over all ranks, and how the latest episodes went.

    Attributes:
        remaining: The share of the run that was still to come when the schedules were last read.
        episode_means: The mean return and length of the latest episodes, as metrics.
        info_means: The means of the numbers in those episodes' last infos, as metrics.
    """

    def __init__(self, total_steps: int) -> None:
        self.total_steps, self.steps, self.episodes, self.remaining = total_steps, 0, 0, 1.0
        self.episode_means: dict[str, float] = {}
        self.info_means: dict[str, float] = {}
        self._uses_recorded = False
        self._recent: collections.deque[Episode] = collections.deque(maxlen=_RECENT)
        self._recent_infos: collections.deque[InfoMetrics] = collections.deque(maxlen=_RECENT)

    def read_schedules(self) -> None:
        self.remaining = max(1 - self.steps / self.total_steps, 0.0)

    def add(
        self,
        steps: int,
        episodes: list[Episode],
        recorded: list[Episode],
        finals: list[InfoMetrics],
    ) -> None:
        """Count a rollout's steps and episodes, and the metrics `finals` from their last infos.

        Once the env has `recorded` an episode itself, only recorded episodes count.
        """
        self.steps += steps
        if recorded and not self._uses_recorded:
            self._uses_recorded = True
            self._recent.clear()
        episodes = recorded if self._uses_recorded else episodes
        if episodes:
            self.episodes += len(episodes)
            self._recent.extend(episodes)
            for name, values in zip(("ep_rew_mean", "ep_len_mean"), zip(*self._recent)):
                self.episode_means[f"rollout/{name}"] = sum(values) / len(values)
        if finals:
            self._recent_infos.extend(finals)
            by_name = means(self._recent_infos)
            self.info_means = {f"rollout/{name}": mean for name, mean in by_name.items()}

    def state(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "recent_episodes": list(self._recent),
            # These are pairs, because a checkpoint gives some dict keys a meaning of their own.
            "recent_figures": [list(episode.items()) for episode in self._recent_infos],
            "counts_games": self._uses_recorded,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        episodes = [Episode(*pair) for pair in state["recent_episodes"]]
        self.add(state["steps"], episodes, [], [dict(pairs) for pairs in state["recent_figures"]])
        self.episodes = state["episodes"]
        self._uses_recorded = state["counts_games"]
