"""Rewards from `info`, for single parts of a Dict or Tuple action."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError, unknown


class PartRewards:
    def __init__(self, settings: AgentSettings, parts: Sequence[str]) -> None:
        if not parts:
            raise CaffePGError("part_rewards needs a Dict or Tuple action")
        for part in settings.part_rewards:
            if part not in parts:
                raise CaffePGError(f"part_rewards: {unknown('part', part, parts)}")
        if settings.normalize_reward:
            raise CaffePGError("normalize_reward knows one reward, so part_rewards cannot have it")
        self.keys = list(settings.part_rewards.values())
        self._columns = [parts.index(part) for part in settings.part_rewards]
        self._settings, self._count = settings, len(parts)

    def table(self, rewards: np.ndarray, own: np.ndarray) -> np.ndarray:
        """(rows, parts): `rewards`, but for the parts whose `own` are given, (rows, keys). Those
        are clipped and scaled as the others have been."""
        limit = self._settings.clip_reward or np.inf
        table = np.repeat(rewards[:, None], self._count, axis=1)
        table[:, self._columns] = own.clip(-limit, limit) * self._settings.reward_scale
        return table
