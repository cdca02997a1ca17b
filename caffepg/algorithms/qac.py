"""Q actor-critic, whose sample weights are Q(s, a).

The critic learns by SARSA, with the target r + γ Q(s′, a′). The actor learns only from how Q
differs between actions. A critic that lags gets those differences wrong, and an actor that follows
them stops trying the other actions. So the critic takes steps of its own before each joint one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import caffepg
from caffepg import Schedule, estimators, option


class QAC(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.PolicyGradientSettings):
        n_steps: int = option(
            8, "The number of steps that each env takes in a rollout.", at_least=1
        )
        vf_coef: float = option(0.5, "The coefficient of the critic's loss.", at_least=0)
        n_critic_updates: int = option(
            4, "The number of steps that the critic takes alone on each rollout.", at_least=0
        )
        baseline: str = option(
            "value",
            "`value` subtracts the policy's expected Q in each state from the sample weights.",
            choices=("none", "value"),
        )
        batch_size: int | None = None
        learning_rate: Schedule | None = 1e-3
        update: str = "accumulate"

        def steps_per_rollout(self) -> int:
            return self.n_steps

        def suited_reward_normalization(self) -> str:
            return "return_rms"

    settings: Settings
    outputs = ("policy", "q")

    def update(self, agent: caffepg.Agent) -> dict[str, float]:
        s = self.settings

        # Collect.
        rollout = agent.collect(s.n_steps)
        ent_coef = agent.scheduled(s.ent_coef) or 0  # A recording skips a bonus of the integer 0.

        # The critic's own steps, each with new targets.
        for _ in range(s.n_critic_updates):
            _, targets = agent.advantages(rollout, gamma=s.gamma, lam=0)
            for batch in agent.batches(rollout):
                self.gradient_step(agent, batch, None, targets[batch.rows], 0)

        # Q takes the place of an advantage.
        q, next_q = agent.values(rollout)
        targets = rollout.rewards + s.gamma * ~rollout.terminated * next_q
        baseline = agent.state_values(rollout) if s.baseline == "value" else 0
        weights = q - baseline

        for batch in agent.batches(rollout):
            rows = batch.rows
            self.gradient_step(agent, batch, weights[rows], targets[rows], ent_coef)
        return {"train/explained_variance": estimators.explained_variance(q, targets)}

    @caffepg.jit
    def gradient_step(
        self, agent: caffepg.Agent, batch: Any, weights: Any, targets: np.ndarray, ent_coef: float
    ) -> None:
        if self.settings.normalize_advantage and weights is not None:
            weights = agent.standardized(weights)
        batch.backward(weights, targets, self.settings.vf_coef, ent_coef)
        agent.step()
