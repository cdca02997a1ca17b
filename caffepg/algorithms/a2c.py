"""Advantage actor-critic (Mnih et al., 2016): w = advantage, and one update for each rollout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import caffepg
from caffepg import estimators, option

LAMBDAS = {"td": 0.0, "n_step": 1.0, "monte_carlo": 1.0}  # each is a special case of GAE(λ)


class A2C(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.PolicyGradientSettings):
        n_steps: int = option(
            5,
            "The number of steps that each env takes in a rollout.",
            at_least=1,
            only_if=("advantage is not monte_carlo", lambda s: s.advantage != "monte_carlo"),
        )
        advantage: str = option(
            "gae",
            "How advantages are estimated: by GAE(λ), by TD(0), by the n-step return, or from "
            "whole episodes.",
            choices=("gae", *LAMBDAS),
        )
        gae_lambda: float = option(
            1.0,
            "The λ of `advantage=gae`.",
            at_least=0,
            at_most=1,
            only_if=("advantage is gae", lambda s: s.advantage == "gae"),
        )
        return_steps: int | None = option(
            None,
            "The n of `advantage=n_step`. By default, a return reaches to the rollout's end.",
            at_least=1,
        )
        vf_coef: float = option(0.5, "The coefficient of the critic's loss.", at_least=0)
        solver: str = "rmsprop"
        batch_size: int | None = None
        update: str = "accumulate"

        def steps_per_rollout(self) -> int | None:
            return None if self.advantage == "monte_carlo" else self.n_steps

        def suited_reward_normalization(self) -> str:
            return "balanced_rms"

        def check(self) -> None:
            if self.return_steps and self.advantage != "n_step":
                raise caffepg.CaffePGError("return_steps needs advantage=n_step")
            if self.return_steps and self.return_steps > self.n_steps:
                raise caffepg.CaffePGError(
                    f"return_steps ({self.return_steps}) is above n_steps ({self.n_steps})"
                )

    settings: Settings

    def update(self, agent: caffepg.Agent) -> dict[str, float]:
        s = self.settings

        # Collect.
        rollout = agent.collect(s.steps_per_rollout())
        ent_coef = agent.scheduled(s.ent_coef) or 0  # A recording skips a bonus of the integer 0.

        # Advantages.
        if s.return_steps:
            values, next_values = agent.values(rollout)
            ends = (rollout.terminated, rollout.truncated)
            targets = estimators.n_step_returns(
                rollout.rewards, next_values, *ends, gamma=s.gamma, n=s.return_steps
            )
            advantages = targets - values
        else:
            lam = LAMBDAS.get(s.advantage, s.gae_lambda)
            advantages, targets = agent.advantages(rollout, gamma=s.gamma, lam=lam)

        for batch in agent.batches(rollout):
            rows = batch.rows
            self.gradient_step(agent, batch, advantages[rows], targets[rows], ent_coef)
        fit = estimators.explained_variance(targets - advantages, targets)
        return {"train/explained_variance": fit}

    @caffepg.jit
    def gradient_step(
        self, agent: caffepg.Agent, batch: Any, weights: Any, targets: np.ndarray, ent_coef: float
    ) -> None:
        if self.settings.normalize_advantage:
            weights = agent.standardized(weights)
        batch.backward(weights, targets, self.settings.vf_coef, ent_coef)
        agent.step()
