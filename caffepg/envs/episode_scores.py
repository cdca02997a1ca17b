"""Reads the episode scores that an env records in `info["episode"]`.

Gymnasium's RecordEpisodeStatistics and Stable-Baselines3's Monitor write that record. An outer
wrapper may clip the rewards, or end an episode at each lost life as is usual for Atari. The record
still has the score of the whole episode, and that score is reported.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np


class EpisodeScore(NamedTuple):
    """The return and the length that the env in `slot` has recorded for an episode."""

    slot: int
    total: float
    length: int


def recorded(slot: int, info: Any) -> EpisodeScore | None:
    """Return the score in the info of a step that ended an episode, if the info has one."""
    record = info.get("episode") if info else None
    if not (isinstance(record, dict) and {"r", "l"} <= record.keys()):
        return None
    return EpisodeScore(slot, float(np.sum(record["r"])), int(np.sum(record["l"])))


def with_recorded_episodes(env: gym.Env) -> gym.Env:
    """Wrap an env for evaluation, if it has a wrapper that records its episodes."""
    return _RecordedEpisodes(env) if env.has_wrapper_attr("episode_returns") else env


class _RecordedEpisodes(gym.Wrapper):
    """Plays each recorded episode to its end, with rewards that add up to the recorded score."""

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
        """Return whether the recorded episode goes on after the latest reset.

        A reset that reaches the recorder empties its count of steps, or Monitor's list of rewards.
        """
        if self.env.has_wrapper_attr("needs_reset"):
            return bool(self.env.get_wrapper_attr("rewards"))
        return bool(np.any(self.env.get_wrapper_attr("episode_lengths")))
