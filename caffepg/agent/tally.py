"""How far training has come, over all ranks."""

from __future__ import annotations

import collections
from typing import Any, Mapping, Sequence

from caffepg.data.episodes import Episode
from caffepg.envs import infos

_RECENT = 100  # episodes


class EpisodeStats:
    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.steps = self.episodes = 0
        self.remaining = 1.0  # the part of the run that was to come when the schedules were read
        self._of_episodes: dict[str, float] = {}
        self._of_infos: dict[str, float] = {}
        self._counts_recorded = False
        self._returns: collections.deque[float] = collections.deque(maxlen=_RECENT)
        self._lengths: collections.deque[int] = collections.deque(maxlen=_RECENT)
        self._recent_infos: collections.deque[infos.InfoMetrics] = collections.deque(maxlen=_RECENT)

    def read_schedules(self) -> None:
        self.remaining = max(1 - self.steps / self.total_steps, 0.0)

    def add(
        self,
        steps: int,
        episodes: Sequence[Episode],
        recorded_scores: Sequence[Episode] = (),
        metrics: Sequence[infos.InfoMetrics] = (),
    ) -> None:
        """Once the env has recorded a game of its own, its games count in place of the episodes."""
        self.steps += steps
        if recorded_scores and not self._counts_recorded:
            self._counts_recorded = True
            self._returns.clear()
            self._lengths.clear()
        if self._counts_recorded:
            episodes = recorded_scores
        if episodes:
            self.episodes += len(episodes)
            for total, length in episodes[-_RECENT:]:
                self._returns.append(total)
                self._lengths.append(length)
            self._of_episodes = {
                "rollout/ep_rew_mean": sum(self._returns) / len(self._returns),
                "rollout/ep_len_mean": sum(self._lengths) / len(self._lengths),
            }
        if metrics:
            self._recent_infos.extend(metrics)
            means = infos.means(self._recent_infos)
            self._of_infos = {f"rollout/{name}": mean for name, mean in means.items()}

    @property
    def recent_means(self) -> dict[str, float]:
        """As metrics."""
        return {**self._of_episodes, **self._of_infos}

    def state(self) -> dict[str, Any]:
        # The figures are pairs, since a checkpoint gives some keys a meaning of their own.
        metrics = [list(episode.items()) for episode in self._recent_infos]
        episodes = list(map(Episode, self._returns, self._lengths))
        recent = {"recent_episodes": episodes, "recent_figures": metrics}
        counts = {"steps": self.steps, "episodes": self.episodes}
        return {**counts, **recent, "counts_games": self._counts_recorded}

    def restore(self, state: Mapping[str, Any]) -> None:
        episodes = [Episode(*pair) for pair in state["recent_episodes"]]
        self.add(state["steps"], episodes, metrics=list(map(dict, state.get("recent_figures", ()))))
        self.episodes, self._counts_recorded = state["episodes"], state.get("counts_games", False)
