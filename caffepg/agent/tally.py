"""How far training has come, over all ranks."""

from __future__ import annotations

import collections
from typing import Any, Mapping, Sequence

from caffepg.data.episodes import Episode


class Tally:
    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.steps = self.episodes = 0
        self.remaining = 1.0  # the part of the run that was to come when the schedules were read
        self.recent_means: dict[str, float] = {}  # as metrics
        self._counts_games = False
        self._recent: collections.deque[Episode] = collections.deque(maxlen=100)

    def read_schedules(self) -> None:
        self.remaining = max(1 - self.steps / self.total_steps, 0.0)

    def add(self, steps: int, episodes: Sequence[Episode], games: Sequence[Episode] = ()) -> None:
        """Once the env has recorded a game of its own, its games count in place of the episodes."""
        self.steps += steps
        if games and not self._counts_games:
            self._counts_games = True
            self._recent.clear()
        if self._counts_games:
            episodes = games
        if episodes:
            self.episodes += len(episodes)
            self._recent.extend(episodes)
            totals, lengths = zip(*self._recent)
            self.recent_means = {
                "rollout/ep_rew_mean": sum(totals) / len(totals),
                "rollout/ep_len_mean": sum(lengths) / len(lengths),
            }

    def state(self) -> dict[str, Any]:
        recent = list(self._recent)
        counts = {"steps": self.steps, "episodes": self.episodes}
        return {**counts, "recent_episodes": recent, "counts_games": self._counts_games}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.add(state["steps"], [Episode(*pair) for pair in state["recent_episodes"]])
        self.episodes, self._counts_games = state["episodes"], state.get("counts_games", False)
