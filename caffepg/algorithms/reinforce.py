"""REINFORCE (Williams, 1992), whose sample weights are the return minus a baseline.

Each update plays one whole episode in each slot.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import caffepg
from caffepg import Schedule, estimators, option


class REINFORCE(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.PolicyGradientSettings):
        returns: str = option(
            "reward_to_go",
            "`reward_to_go` weighs a step by the rewards from that step on, and `episode` by "
            "those of its whole episode.",
            choices=("reward_to_go", "episode"),
        )
        baseline: str = option(
            "mean",
            "What is subtracted from the returns: nothing, the running `mean` of earlier "
            "returns, or a learned `value`. `per_step` standardises the returns of each time "
            "step across the episodes.",
            choices=("none", "mean", "value", "per_step"),
        )
        baseline_decay: float = option(
            0.9,
            "The decay of the running mean of `baseline=mean`.",
            at_least=0,
            at_most=1,
            only_if=("baseline is mean", lambda s: s.baseline == "mean"),
        )
        vf_coef: float = option(
            0.5,
            "The coefficient of the critic's loss.",
            at_least=0,
            only_if=("baseline is value", lambda s: s.baseline == "value"),
        )
        learning_rate: Schedule | None = 3e-3
        update: str = "accumulate"

        def check(self) -> None:
            if self.part_rewards and self.baseline == "value":
                raise caffepg.CaffePGError(
                    "baseline=value has a critic for a single reward, so it cannot be used with "
                    "part_rewards"
                )

    settings: Settings
    running_mean: Any = None

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("policy", "value") if self.settings.baseline == "value" else ("policy",)

    def update(self, agent: caffepg.Agent) -> dict[str, float]:
        s, metrics = self.settings, {}

        # Collect.
        rollout = agent.collect()
        episodes, ent_coef = len(rollout.starts), agent.scheduled(s.ent_coef)

        # Advantages. A Monte Carlo return does not bootstrap, not even at a time limit.
        # With part_rewards, each part of the action has a column of its own from here on.
        rewards = rollout.rewards if rollout.part_rewards is None else rollout.part_rewards
        returns = to_go = np.apply_along_axis(
            estimators.reward_to_go, 0, rewards, gamma=s.gamma, ended=rollout.ended
        )
        if s.returns == "episode":
            returns = np.repeat(to_go[rollout.starts], rollout.lengths, axis=0)
        advantages = returns
        if s.baseline == "value":
            values, _ = agent.values(rollout)
            advantages = returns - values
            metrics["train/explained_variance"] = estimators.explained_variance(values, to_go)
        elif s.baseline == "mean":
            # Only earlier rollouts count, so that the baseline cannot bias the gradient.
            latest = np.apply_along_axis(agent.mean, 0, returns)
            before = latest
            if self.running_mean is not None:
                before, advantages = self.running_mean, returns - self.running_mean
            self.running_mean = latest + s.baseline_decay * (before - latest)
        elif s.baseline == "per_step":
            times = np.arange(len(rollout)) - np.repeat(rollout.starts, rollout.lengths)
            advantages = np.apply_along_axis(agent.standardized, 0, returns, within=times)

        for batch in agent.batches(rollout):
            # Sample weights.
            weights = advantages[batch.rows]
            if s.normalize_advantage:
                weights = np.apply_along_axis(agent.standardized, 0, weights)
            targets = to_go[batch.rows] if s.baseline == "value" else None

            # Step. Dividing by the row count, which depends on the actions, would add a bias.
            batch.backward(weights, targets, s.vf_coef, ent_coef, divisor=episodes)
            agent.step()
        return metrics

    def state(self) -> dict[str, Any]:
        return {"running_mean": self.running_mean}

    def restore(self, state: dict[str, Any]) -> None:
        self.running_mean = state["running_mean"]
