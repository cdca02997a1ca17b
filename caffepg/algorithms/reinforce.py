"""REINFORCE (Williams, 1992): w = return − baseline, from one whole episode in each slot."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np

from caffepg.agent.learner import Batch, Weights
from caffepg.algorithms.base import Algorithm
from caffepg.data.rollout import Rollout
from caffepg.estimators.diagnostics import explained_variance
from caffepg.estimators.returns import discounted_sums
from caffepg.options import Schedule, option
from caffepg.settings import PolicySettings


@dataclass
class Settings(PolicySettings):
    returns: str = option(
        "reward_to_go",
        "weigh a step by the rewards from there on, or by its whole episode's",
        choices=("reward_to_go", "episode"),
    )
    baseline: str = option(
        "mean",
        "subtract nothing, a running mean of earlier returns, or a learned value",
        choices=("none", "mean", "value"),
    )
    baseline_decay: float = option(0.9, "the running mean's memory", at_least=0, at_most=1)
    vf_coef: float = option(0.5, "the weight of the learned baseline's loss", at_least=0)
    learning_rate: Schedule | None = 3e-3

    def critic(self) -> str | None:
        return "value" if self.baseline == "value" else None


class REINFORCE(Algorithm[Settings]):
    settings_type = Settings
    running_mean: float | None = None

    def update(self, rollout: Rollout, remaining: float) -> dict[str, float]:
        s = self.settings
        # A Monte Carlo return is what the episode earned. It stops at a time limit too.
        goes_on = ~(rollout.terminated | rollout.truncated)
        to_go = discounted_sums(rollout.rewards, s.gamma * goes_on)
        returns = to_go if s.returns == "reward_to_go" else rollout.per_row(to_go[rollout.starts])

        baseline = np.zeros(len(rollout))
        if s.baseline == "value":
            baseline += self.model.values(rollout.obs)[: len(rollout)]
        elif s.baseline == "mean":
            # Only earlier rollouts count, so that the baseline cannot bias the gradient.
            baseline += self.running_mean or 0.0
            latest = self.learner.mean(returns)
            before = latest if self.running_mean is None else self.running_mean
            self.running_mean = latest + s.baseline_decay * (before - latest)

        def weigh(batch: Batch) -> Weights:
            return Weights(batch.advantages, to_go[batch.rows], s.vf_coef)

        epoch = self.learner.epoch(rollout, returns - baseline, weigh)
        if s.baseline != "value":
            return epoch.metrics()
        fit = explained_variance(baseline, to_go)
        return {**epoch.metrics(to_go), "train/explained_variance": fit}

    def state(self) -> dict[str, Any]:
        return {"running_mean": self.running_mean}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.running_mean = state["running_mean"]
