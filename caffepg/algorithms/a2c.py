"""Advantage actor-critic (Mnih et al., 2016): w = advantage, and one update for each rollout."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from caffepg.agent.learner import Batch, Weights
from caffepg.algorithms.base import Algorithm
from caffepg.data.rollout import Rollout
from caffepg.errors import CaffePGError
from caffepg.estimators import gae
from caffepg.estimators.diagnostics import explained_variance
from caffepg.options import File, option
from caffepg.settings import PolicySettings

_LAMBDAS = {"td": 0.0, "n_step": 1.0, "monte_carlo": 1.0}


@dataclass
class Settings(PolicySettings):
    n_steps: int = option(5, "steps of each slot in a rollout", at_least=1)
    advantage: str = option(
        "gae",
        "the estimate: GAE(λ), TD(0), to the rollout's end, or from whole episodes",
        choices=("gae", *_LAMBDAS),
    )
    gae_lambda: float = option(1.0, "λ, for advantage=gae", at_least=0, at_most=1)
    vf_coef: float = option(0.5, "the weight of the critic's loss", at_least=0)
    solver: File = "rmsprop"
    batch_size: int | None = None

    def critic(self) -> str | None:
        return "value"

    def horizon(self) -> int | None:
        return None if self.advantage == "monte_carlo" else self.n_steps


def advantages_and_values(
    rollout: Rollout, values: np.ndarray, gamma: float, lam: float
) -> tuple[np.ndarray, np.ndarray]:
    """`values` has one entry for each row of `rollout.obs`. Their sum is the critic's target."""
    if not np.isfinite(values).all():
        raise CaffePGError("the critic gives NaN or infinity; try normalize_obs")
    now, following = values[: len(rollout)], values[rollout.next_row]
    ends = (rollout.terminated, rollout.truncated)
    return gae(rollout.rewards, now, following, *ends, gamma=gamma, lam=lam), now


class A2C(Algorithm[Settings]):
    settings_type = Settings

    def update(self, rollout: Rollout, remaining: float) -> dict[str, float]:
        s = self.settings
        lam = _LAMBDAS.get(s.advantage, s.gae_lambda)
        estimates = self.model.values(rollout.obs)
        advantages, values = advantages_and_values(rollout, estimates, s.gamma, lam)
        targets = advantages + values

        def weigh(batch: Batch) -> Weights:
            return Weights(batch.advantages, targets[batch.rows], s.vf_coef)

        epoch = self.learner.epoch(rollout, advantages, weigh)
        fit = explained_variance(values, targets)
        return {**epoch.metrics(targets), "train/explained_variance": fit}
