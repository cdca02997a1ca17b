"""REINFORCE leave-one-out (Kool et al., 2019): w = return − the mean of the rest of its group.

A group is several slots whose episodes start from one seed. It takes the place of a critic.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from caffepg.agent.learner import Weights
from caffepg.algorithms.base import Algorithm
from caffepg.data.rollout import Rollout
from caffepg.errors import CaffePGError
from caffepg.estimators import groups
from caffepg.options import Schedule, option
from caffepg.settings import PolicySettings

_BASELINES = {
    "leave_one_out": groups.leave_one_out,
    "mean": groups.group_centred,
    "normalized": groups.group_normalized,
}


@dataclass
class GroupSettings(PolicySettings):
    group_size: int = option(4, "episodes from each start state", at_least=2)
    baseline: str = option(
        "leave_one_out",
        "subtract the mean of the group's others, or of all, or also divide by their deviation",
        choices=tuple(_BASELINES),
    )
    n_envs: int = 16
    gamma: float = 1.0

    def slots_per_group(self) -> int:
        return self.group_size

    def check(self) -> None:
        if self.n_envs % self.group_size:
            raise CaffePGError(
                f"n_envs ({self.n_envs}) must be a multiple of group_size ({self.group_size})"
            )


@dataclass
class Settings(GroupSettings):
    learning_rate: Schedule | None = 3e-3


def group_advantages(rollout: Rollout, s: GroupSettings) -> np.ndarray:
    """Each step gets its episode's advantage. The rollout has one episode for each slot."""
    age = np.arange(len(rollout)) - rollout.per_row(rollout.starts)
    returns = rollout.per_piece(rollout.rewards * s.gamma**age)
    return rollout.per_row(_BASELINES[s.baseline](returns.reshape(-1, s.group_size)).ravel())


class RLOO(Algorithm[Settings]):
    settings_type = Settings

    def update(self, rollout: Rollout, remaining: float) -> dict[str, float]:
        advantages = group_advantages(rollout, self.settings)
        epoch = self.learner.epoch(rollout, advantages, lambda batch: Weights(batch.advantages))
        return epoch.metrics()
