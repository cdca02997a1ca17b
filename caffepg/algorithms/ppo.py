"""Proximal policy optimisation (Schulman et al., 2017).

The gradient of min(ρ A, clip(ρ) A), with ρ = π / π_old, is ρ A ∇log π where the clip is not
active, and zero where it is. So the clip needs no layer: it only decides the weights.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import caffepg
from caffepg import Schedule, estimators, option


class PPO(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.PolicyGradientSettings):
        n_steps: int = option(
            256, "The number of steps that each env takes in a rollout.", at_least=1
        )
        n_epochs: int = option(10, "The number of passes over each rollout.", at_least=1)
        gae_lambda: float = option(
            0.95, "The λ of generalised advantage estimation.", at_least=0, at_most=1
        )
        clip_range: Schedule = option(
            0.2,
            "The ε of the clip, which limits how far the probability ratio moves from 1.",
            above=0,
        )
        target_kl: float | None = option(
            None,
            "End an update early once the estimated KL divergence exceeds 1.5 times this value.",
            above=0,
        )
        vf_coef: float = option(0.5, "The coefficient of the critic's loss.", at_least=0)
        clip_range_vf: Schedule | None = option(
            None,
            "How far a value estimate may move in one update before its gradient stops.",
            above=0,
        )
        normalize_value_loss: bool = option(
            False, "Divide the critic's loss by the standard deviation of its targets."
        )
        tau: float | None = option(
            None,
            "Estimate advantages with a target critic, which moves this share of the way to the "
            "learning critic after each update.",
            above=0,
            at_most=1,
        )
        batch_size: int | None = 64
        normalize_advantage: bool = True

        def steps_per_rollout(self) -> int:
            return self.n_steps

        def suited_reward_normalization(self) -> str:
            return "return_rms"

    settings: Settings

    def begin(self, agent: caffepg.Agent) -> None:
        self.target_critic: Any = agent.policy.params() if self.settings.tau else None

    def update(self, agent: caffepg.Agent) -> dict[str, float]:
        s = self.settings

        # Collect.
        rollout = agent.collect(s.n_steps)
        clip_range = agent.scheduled(s.clip_range)
        ent_coef = agent.scheduled(s.ent_coef) or 0  # A recording skips a bonus of the integer 0.
        old_log_probs = agent.log_probs(rollout)
        if s.clip_range_vf:
            clip_range_vf = agent.scheduled(s.clip_range_vf)
            old_values, _ = agent.values(rollout)

        # Advantages.
        advantages, targets = agent.advantages(
            rollout, gamma=s.gamma, lam=s.gae_lambda, under=self.target_critic
        )
        vf_coef = s.vf_coef
        if s.normalize_value_loss:
            vf_coef /= np.sqrt(agent.mean((targets - agent.mean(targets)) ** 2)) + 1e-6

        too_far = False
        for _ in range(s.n_epochs):
            this_epoch = []
            for batch in agent.batches(rollout):
                rows = batch.rows
                if s.target_kl:
                    kl = estimators.kl_terms(np.exp(batch.log_probs - old_log_probs[rows]))
                    too_far = agent.mean(kl) > 1.5 * s.target_kl

                # A value that has moved too far gets no gradient.
                value_weights = vf_coef
                if s.clip_range_vf:
                    moved = np.abs(batch.values - old_values[rows])
                    value_weights = vf_coef * (moved <= clip_range_vf)

                of_rows = (old_log_probs[rows], advantages[rows], targets[rows], value_weights)
                terms = self.gradient_step(agent, batch, *of_rows, clip_range, ent_coef, too_far)
                this_epoch.append(terms)
                if too_far:
                    break
            if too_far:
                break

        if s.tau:
            agent.polyak_update(self.target_critic, s.tau)

        log_probs, ratio, advantage = np.hstack(this_epoch)  # The metrics are of the last epoch.
        fit = estimators.explained_variance(targets - advantages, targets)
        return {
            "train/policy_loss": -agent.mean(advantage * log_probs),
            **estimators.ppo_diagnostics(ratio, advantage, clip_range=clip_range),
            "train/explained_variance": fit,
        }

    @caffepg.jit
    def gradient_step(
        self,
        agent: caffepg.Agent,
        batch: Any,
        old_log_probs: np.ndarray,
        advantages: np.ndarray,
        targets: np.ndarray,
        vf_coef: Any,
        clip_range: float,
        ent_coef: float,
        only_measures: bool,
    ) -> tuple[np.ndarray, ...]:
        """Learn from one batch, and return its log-probabilities, ratios and advantages."""
        if self.settings.normalize_advantage:
            advantages = agent.standardized(advantages)
        log_probs = batch.log_probs
        ratio = np.exp(log_probs - old_log_probs)
        if not only_measures:
            weights = estimators.ppo_weights(ratio, advantages, clip_range=clip_range)
            batch.backward(weights, targets, vf_coef, ent_coef)
            agent.step()
        return log_probs, ratio, advantages

    def state(self) -> dict[str, Any]:
        return {"target_critic": self.target_critic}

    def restore(self, state: dict[str, Any]) -> None:
        self.target_critic = state["target_critic"]
