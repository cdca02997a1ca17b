"""How far training has come, over all ranks."""

from __future__ import annotations

import collections
from typing import Any, Mapping, Sequence

from caffepg.data.episodes import Episode
from caffepg.envs import infos

_RECENT = 100  # episodes


class Tally:
    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.steps = self.episodes = 0
        self.remaining = 1.0  # the part of the run that was to come when the schedules were read
        self._of_episodes: dict[str, float] = {}
        self._of_infos: dict[str, float] = {}
        self._counts_games = False
        self._returns: collections.deque[float] = collections.deque(maxlen=_RECENT)
        self._lengths: collections.deque[int] = collections.deque(maxlen=_RECENT)
        self._recent_figures: collections.deque[infos.Figures] = collections.deque(maxlen=_RECENT)

    def read_schedules(self) -> None:
        self.remaining = max(1 - self.steps / self.total_steps, 0.0)

    def add(
        self,
        steps: int,
        episodes: Sequence[Episode],
        games: Sequence[Episode] = (),
        figures: Sequence[infos.Figures] = (),
    ) -> None:
        """Once the env has recorded a game of its own, its games count in place of the episodes."""
        self.steps += steps
        if games and not self._counts_games:
            self._counts_games = True
            self._returns.clear()
            self._lengths.clear()
        if self._counts_games:
            episodes = games
        if episodes:
            self.episodes += len(episodes)
            for total, length in episodes[-_RECENT:]:
                self._returns.append(total)
                self._lengths.append(length)
            self._of_episodes = {
                "rollout/ep_rew_mean": sum(self._returns) / len(self._returns),
                "rollout/ep_len_mean": sum(self._lengths) / len(self._lengths),
            }
        if figures:
            self._recent_figures.extend(figures)
            means = infos.means(self._recent_figures)
            self._of_infos = {f"rollout/{name}": mean for name, mean in means.items()}

    @property
    def recent_means(self) -> dict[str, float]:
        """As metrics."""
        return {**self._of_episodes, **self._of_infos}

    def state(self) -> dict[str, Any]:
        # The figures are pairs, since a checkpoint gives some keys a meaning of their own.
        figures = [list(episode.items()) for episode in self._recent_figures]
        episodes = list(map(Episode, self._returns, self._lengths))
        recent = {"recent_episodes": episodes, "recent_figures": figures}
        counts = {"steps": self.steps, "episodes": self.episodes}
        return {**counts, **recent, "counts_games": self._counts_games}

    def restore(self, state: Mapping[str, Any]) -> None:
        episodes = [Episode(*pair) for pair in state["recent_episodes"]]
        self.add(state["steps"], episodes, figures=list(map(dict, state.get("recent_figures", ()))))
        self.episodes, self._counts_games = state["episodes"], state.get("counts_games", False)
