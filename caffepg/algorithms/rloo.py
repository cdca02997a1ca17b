"""REINFORCE leave-one-out (Kool et al., 2019).

A group is several slots whose episodes start from the same seed. The sample weights of an episode
are its return minus the mean return of the rest of its group, so no critic is needed.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

import caffepg
from caffepg import Schedule, estimators

BASELINES = {
    "leave_one_out": estimators.leave_one_out,
    "mean": estimators.group_centred,
    "normalized": estimators.group_normalized,
}


class RLOO(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.GroupSettings):
        learning_rate: Schedule | None = 3e-3
        update: str = "accumulate"

    settings: Settings
    outputs = ("policy",)

    def update(self, agent: caffepg.Agent) -> None:
        s = self.settings

        # Collect.
        rollout = agent.collect()
        episodes, ent_coef = len(rollout.starts), agent.scheduled(s.ent_coef)

        # Advantages. Each step gets the advantage of its episode.
        def advantages_for(rewards: np.ndarray) -> np.ndarray:
            to_go = estimators.reward_to_go(rewards, gamma=s.gamma, ended=rollout.ended)
            returns = to_go[rollout.starts].reshape(-1, s.group_size)
            return np.repeat(BASELINES[s.baseline](returns).ravel(), rollout.lengths)

        # With part_rewards, each part of the action has a column of its own.
        rewards = rollout.rewards if rollout.part_rewards is None else rollout.part_rewards
        advantages = np.apply_along_axis(advantages_for, 0, rewards)

        for batch in agent.batches(rollout):
            # Sample weights.
            weights = advantages[batch.rows]
            if s.normalize_advantage:
                weights = np.apply_along_axis(agent.standardized, 0, weights)

            # Step. Dividing by the row count, which depends on the actions, would add a bias.
            batch.backward(weights, ent_coef=ent_coef, divisor=episodes)
            agent.step()
