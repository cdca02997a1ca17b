"""Q actor-critic, whose sample weights are Q(s, a).

The critic learns by SARSA, with the target r + γ Q(s′, a′).
"""

from __future__ import annotations

from dataclasses import dataclass

import caffepg
from caffepg import Schedule, estimators, option


class QAC(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.PolicyGradientSettings):
        n_steps: int = option(
            8, "The number of steps that each env takes in a rollout.", at_least=1
        )
        vf_coef: float = option(0.5, "The coefficient of the critic's loss.", at_least=0)
        batch_size: int | None = None
        learning_rate: Schedule | None = 1e-3
        update: str = "accumulate"

        def steps_per_rollout(self) -> int:
            return self.n_steps

    settings: Settings
    outputs = ("policy", "q")

    def update(self, agent: caffepg.Agent) -> dict[str, float]:
        s = self.settings

        # Collect.
        rollout = agent.collect(s.n_steps)
        ent_coef = agent.scheduled(s.ent_coef)

        # Q takes the place of an advantage.
        q, next_q = agent.values(rollout)
        targets = rollout.rewards + s.gamma * ~rollout.terminated * next_q

        for batch in agent.batches(rollout):
            # Sample weights.
            weights = q[batch.rows]
            if s.normalize_advantage:
                weights = agent.standardized(weights)

            # Step.
            batch.backward(weights, targets[batch.rows], s.vf_coef, ent_coef)
            agent.step()
        return {"train/explained_variance": estimators.explained_variance(q, targets)}
