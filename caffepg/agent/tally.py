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
        self._recent: collections.deque[Episode] = collections.deque(maxlen=_RECENT)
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
            self._recent.clear()
        if self._counts_games:
            episodes = games
        if episodes:
            self.episodes += len(episodes)
            self._recent.extend(episodes)
            totals, lengths = zip(*self._recent)
            self._of_episodes = {
                "rollout/ep_rew_mean": sum(totals) / len(totals),
                "rollout/ep_len_mean": sum(lengths) / len(lengths),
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
        recent = {"recent_episodes": list(self._recent), "recent_figures": figures}
        counts = {"steps": self.steps, "episodes": self.episodes}
        return {**counts, **recent, "counts_games": self._counts_games}

    def restore(self, state: Mapping[str, Any]) -> None:
        episodes = [Episode(*pair) for pair in state["recent_episodes"]]
        self.add(state["steps"], episodes, figures=list(map(dict, state.get("recent_figures", ()))))
        self.episodes, self._counts_games = state["episodes"], state.get("counts_games", False)
