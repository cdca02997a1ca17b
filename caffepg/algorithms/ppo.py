"""Proximal policy optimisation (Schulman et al., 2017).

The gradient of min(ρ A, clip(ρ) A), with ρ = π / π_old, is ρ A ∇log π where the clip is not
active, and zero where it is. So the clip needs no layer: it only decides the weights.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np

from caffepg.agent.learner import Batch, Weights
from caffepg.algorithms.a2c import advantages_and_values
from caffepg.algorithms.base import Algorithm
from caffepg.data.rollout import Rollout
from caffepg.estimators import diagnostics
from caffepg.estimators.weights import clipped_weights
from caffepg.options import Schedule, option, scheduled
from caffepg.settings import PolicySettings


@dataclass
class ClipSettings(PolicySettings):
    n_epochs: int = option(10, "passes over each rollout", at_least=1)
    clip_range: Schedule = option(0.2, "ε, how far the ratio may move from 1", above=0)
    target_kl: float | None = option(None, "end an update at 1.5 times this KL estimate", above=0)
    update: str = "sequential"

    def max_kl(self) -> float | None:
        return self.target_kl and 1.5 * self.target_kl


@dataclass
class Settings(ClipSettings):
    n_steps: int = option(256, "steps of each slot in a rollout", at_least=1)
    gae_lambda: float = option(0.95, "λ of the advantage estimate", at_least=0, at_most=1)
    vf_coef: float = option(0.5, "the weight of the critic's loss", at_least=0)
    clip_range_vf: Schedule | None = option(None, "how far a value may move", above=0)
    normalize_value_loss: bool = option(False, "divide the critic's loss by the returns' deviation")
    tau: float | None = option(
        None,
        "estimate advantages with a target critic that follows at this rate",
        above=0,
        at_most=1,
    )
    batch_size: int | None = 64
    normalize_advantage: bool = True

    def critic(self) -> str | None:
        return "value"

    def horizon(self) -> int | None:
        return self.n_steps


class PPO(Algorithm[Settings]):
    settings_type = Settings

    def update(self, rollout: Rollout, remaining: float) -> dict[str, float]:
        s, learner = self.settings, self.learner
        clip = scheduled(s.clip_range, remaining)
        value_clip = s.clip_range_vf and scheduled(s.clip_range_vf, remaining)

        old_log_probs = self.model.log_probs(rollout)
        estimates = self.critic.values(rollout.obs)
        advantages, values = advantages_and_values(rollout, estimates, s.gamma, s.gae_lambda)
        targets = advantages + values
        old_values = self.model.values(rollout.obs) if value_clip and s.tau else values
        vf_coef = s.vf_coef
        if s.normalize_value_loss:
            vf_coef /= np.sqrt(learner.mean((targets - learner.mean(targets)) ** 2)) + 1e-6

        def weigh(batch: Batch) -> Weights:
            log_ratio = batch.log_probs - old_log_probs[batch.rows]
            policy = clipped_weights(np.exp(log_ratio), batch.advantages, clip)
            critic: Any = vf_coef
            if value_clip:  # a value that has moved too far is held there, and gets no gradient
                critic = vf_coef * (np.abs(batch.values - old_values[batch.rows]) <= value_clip)
            kl = diagnostics.kl_terms(log_ratio) if s.target_kl else None
            return Weights(policy, targets[batch.rows], critic, kl)

        for _ in range(s.n_epochs):
            epoch = learner.epoch(rollout, advantages, weigh, s.max_kl())
            if epoch.stopped:
                break
        if s.tau:
            for name, target in self.critic.params.items():
                target += s.tau * (self.model.params[name] - target)

        last = epoch.seen
        return {
            **epoch.metrics(targets),
            **diagnostics.clipping(
                last.log_probs - old_log_probs[last.rows], last.advantages, clip
            ),
            "train/explained_variance": diagnostics.explained_variance(values, targets),
        }

    def begin(self) -> None:
        self.critic = self.model.twin() if self.settings.tau else self.model

    def state(self) -> dict[str, Any]:
        return {"target_critic": self.critic.params} if self.settings.tau else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.begin()
        if self.settings.tau:
            self.critic.set_params(state["target_critic"])
