"""PPO with an adaptive KL penalty in place of the clip (Schulman et al., 2017, section 4).

    caffepg train examples.kl_ppo:KLPenaltyPPO CartPole-v1 --beta 3

The objective is ρ A − β (ρ − 1 − log ρ). Since ∇ρ = ρ ∇log π, its weights are ρ A − β (ρ − 1).
"""

from dataclasses import dataclass
from typing import Dict

import numpy as np

import caffepg


class KLPenaltyPPO(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.Settings):
        n_steps: int = 128
        n_epochs: int = 10
        beta: float = caffepg.option(1.0, "The penalty's first coefficient.", above=0)
        target_kl: float = caffepg.option(0.01, "The KL divergence that β aims for.", above=0)

    def begin(self, agent: caffepg.Agent) -> None:
        self.beta = self.settings.beta

    def update(self, agent: caffepg.Agent) -> Dict[str, float]:
        s = self.settings
        rollout = agent.collect(s.n_steps)
        advantages, targets = agent.advantages(rollout, gamma=s.gamma, lam=0.95)
        advantages = agent.standardized(advantages)
        old_log_probs = agent.log_probs(rollout)

        for _ in range(s.n_epochs):
            for batch in agent.batches(rollout):
                ratio = np.exp(batch.log_probs - old_log_probs[batch.rows])
                weights = ratio * advantages[batch.rows] - self.beta * (ratio - 1)
                batch.backward(weights, targets=targets[batch.rows], vf_coef=0.5)
                agent.step()

        ratio = np.exp(agent.log_probs(rollout) - old_log_probs)
        kl = agent.mean(caffepg.estimators.kl_terms(ratio))  # over all MPI ranks
        if kl > 1.5 * s.target_kl:
            self.beta *= 2
        elif kl < s.target_kl / 1.5:
            self.beta /= 2
        return {"train/approx_kl": kl, "train/beta": self.beta}

    def state(self) -> Dict[str, float]:
        return {"beta": self.beta}

    def restore(self, state: Dict[str, float]) -> None:
        self.beta = state["beta"]
