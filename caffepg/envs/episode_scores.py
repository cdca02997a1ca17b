"""Whole games. A wrapper may end an episode at each lost life, around one that records the game
in `info["episode"]`, as RecordEpisodeStatistics and Stable-Baselines3's Monitor do."""

from __future__ import annotations

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np


class EpisodeScore(NamedTuple):
    slot: int
    total: float
    length: int


def recorded(slot: int, info: Any) -> EpisodeScore | None:
    """From the info of a step that ended an episode."""
    record = info.get("episode") if info else None
    if not (isinstance(record, dict) and {"r", "l"} <= record.keys()):
        return None
    return EpisodeScore(slot, float(np.sum(record["r"])), int(np.sum(record["l"])))


def with_recorded_episodes(env: gym.Env) -> gym.Env:
    return _RecordedEpisodes(env) if env.has_wrapper_attr("episode_returns") else env


class _RecordedEpisodes(gym.Wrapper):
    """For evaluation: an episode is one game, and its rewards add up to the recorded score."""

    def reset(self, **arguments: Any) -> Any:
        self._total = 0.0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        score = recorded(0, info) if terminated or truncated else None
        if score:
            reward = score.total - self._total
        elif terminated and not truncated:
            next_life = self.env.reset()
            if self._is_mid_episode():
                (obs, info), terminated = next_life, False
        self._total += float(np.asarray(reward).sum())
        return obs, reward, terminated, truncated, info

    def _is_mid_episode(self) -> bool:
        """A reset that reached the recorder has emptied its count, or Monitor's list."""
        if self.env.has_wrapper_attr("needs_reset"):
            return bool(self.env.get_wrapper_attr("rewards"))
        return bool(np.any(self.env.get_wrapper_attr("episode_lengths")))
