"""Reads the episode scores that an env records in `info["episode"]`.

Gymnasium's RecordEpisodeStatistics and Stable-Baselines3's Monitor write that record. An outer
wrapper may clip the rewards, or end an episode at each lost life as is usual for Atari. The record
still has the score of the whole episode, and that score is reported.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import numpy as np

from caffepg.envs.vec_env import VecEnv

KEY = "episode"


class Episode(NamedTuple):
    """The env's own return of an episode, and the episode's number of steps."""

    total: float
    length: int


def recorded(info: Mapping[str, Any], played: Episode) -> Episode | None:
    """Return the score in an episode's last info, if it has one. `played` is the caller's count.

    A record that is shorter than the episode has missed some steps, as Gymnasium 1.1's recorder for
    vector envs does in two of the autoreset modes. The caller's count then stands.
    """
    record = info.get(KEY)
    if not (isinstance(record, dict) and {"r", "l"} <= record.keys()):
        return None
    score = Episode(float(np.sum(record["r"])), int(np.sum(record["l"])))
    return score if score.length >= played.length else played


def has_recorder(vec_env: VecEnv) -> bool:
    """Return whether the envs have Gymnasium's recorder or Stable-Baselines3's Monitor."""
    return vec_env.has_attr("length_queue") or vec_env.has_attr("get_episode_lengths")


def goes_on(vec_env: VecEnv, slot: int, played: int) -> bool:
    """Return whether a slot's recorder still counts the `played` steps from before its reset."""
    name = "rewards" if vec_env.has_attr("get_episode_lengths") else "episode_lengths"
    if not vec_env.has_attr(name):
        return False
    count = vec_env.call(name)[slot]  # Monitor keeps a list of the episode's rewards.
    count = len(count) if name == "rewards" else count
    return np.ndim(count) == 0 and count >= played
