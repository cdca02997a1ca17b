"""Q actor-critic: w = Q(s, a), with a critic that learns by SARSA, r + γ Q(s′, a′)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from caffepg.agent.learner import Batch, Weights
from caffepg.algorithms.base import Algorithm
from caffepg.data.rollout import Rollout
from caffepg.estimators.diagnostics import explained_variance
from caffepg.options import Schedule, option
from caffepg.settings import PolicySettings


@dataclass
class Settings(PolicySettings):
    n_steps: int = option(8, "steps of each slot in a rollout", at_least=1)
    vf_coef: float = option(0.5, "the weight of the critic's loss", at_least=0)
    batch_size: int | None = None
    learning_rate: Schedule | None = 1e-3

    def critic(self) -> str | None:
        return "q"

    def horizon(self) -> int | None:
        return self.n_steps


class QAC(Algorithm[Settings]):
    settings_type = Settings

    def update(self, rollout: Rollout, remaining: float) -> dict[str, float]:
        s, model, rows = self.settings, self.model, len(rollout)
        # a′ is the action that came next. Where the rollout has none, the policy draws one.
        last_obs = {name: array[rows:] for name, array in rollout.obs.items()}
        last_legal = None if rollout.legal is None else rollout.legal[rows:]
        noise = model.distribution.noise(self.rng, rollout.starts.shape, 0.0)
        actions = np.concatenate([rollout.actions, model.choose(last_obs, last_legal, noise)])

        q = model.action_values(rollout.obs, actions)
        targets = rollout.rewards + s.gamma * ~rollout.terminated * q[rollout.next_row]

        def weigh(batch: Batch) -> Weights:
            return Weights(batch.advantages, targets[batch.rows], s.vf_coef)

        epoch = self.learner.epoch(rollout, q[:rows], weigh)
        fit = explained_variance(q[:rows], targets)
        return {**epoch.metrics(targets), "train/explained_variance": fit}
