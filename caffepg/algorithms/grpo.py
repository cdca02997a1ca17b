"""Group relative policy optimisation (Shao et al., 2024).

GRPO uses PPO's clipped sample weights. Its advantages come from a group of episodes instead of a
critic, and it penalises the KL divergence from a frozen reference policy.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import caffepg
from caffepg import Schedule, estimators, option

BASELINES = {
    "leave_one_out": estimators.leave_one_out,
    "mean": estimators.group_centred,
    "normalized": estimators.group_normalized,
}


class GRPO(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.GroupSettings):
        n_epochs: int = option(4, "The number of passes over each rollout.", at_least=1)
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
        kl_coef: float = option(0.01, "The coefficient of the KL penalty.", at_least=0)
        reference: Path | None = option(
            None,
            "A run whose policy is the reference of the KL penalty. The default is the initial "
            "policy.",
        )
        average: str = option(
            "steps",
            "`steps` averages the loss over all steps. `episodes` sums it within each episode, "
            "`within_episodes` averages it there, and both then average over the episodes.",
            choices=("steps", "episodes", "within_episodes"),
        )
        baseline: str = "normalized"
        reward_scale: float = option(
            1.0, only_if=("baseline is not normalized", lambda s: s.baseline != "normalized")
        )

    settings: Settings
    outputs = ("policy",)

    def begin(self, agent: caffepg.Agent) -> None:
        self.reference: Any = agent.policy.params()
        if self.settings.reference:
            self.reference = caffepg.load(self.settings.reference)
            agent.check_fits(self.reference)

    def update(self, agent: caffepg.Agent) -> dict[str, float]:
        s = self.settings

        # Collect.
        rollout = agent.collect()
        clip_range, ent_coef = agent.scheduled(s.clip_range), agent.scheduled(s.ent_coef)
        old_log_probs = agent.log_probs(rollout)
        reference_log_probs = agent.log_probs(rollout, under=self.reference)

        # Advantages. Each step gets the advantage of its episode.
        to_go = estimators.reward_to_go(rollout.rewards, gamma=s.gamma, ended=rollout.ended)
        returns = to_go[rollout.starts].reshape(-1, s.group_size)
        advantages = np.repeat(BASELINES[s.baseline](returns).ravel(), rollout.lengths)

        # The option `average` decides how much each step counts in the loss.
        divisor = None if s.average == "steps" else len(rollout.starts)
        step_scales = np.ones(len(rollout))
        if s.average == "within_episodes":
            step_scales /= np.repeat(rollout.lengths, rollout.lengths)

        too_far = False
        for _ in range(s.n_epochs):
            this_epoch = []
            for batch in agent.batches(rollout):
                advantage = advantages[batch.rows]
                if s.normalize_advantage:
                    advantage = agent.standardized(advantage)
                ratio = np.exp(batch.log_probs - old_log_probs[batch.rows])
                this_epoch.append((batch.log_probs, ratio, advantage))
                if s.target_kl and agent.mean(estimators.kl_terms(ratio)) > 1.5 * s.target_kl:
                    too_far = True
                    break

                # Sample weights.
                clipped = estimators.ppo_weights(ratio, advantage, clip_range=clip_range)
                penalty = estimators.kl_weights(batch.log_probs, reference_log_probs[batch.rows])
                weights, scale = clipped + s.kl_coef * penalty, step_scales[batch.rows]

                # Step.
                batch.backward(scale * weights, ent_coef=scale * ent_coef, divisor=divisor)
                agent.step()
            if too_far:
                break

        log_probs, ratio, advantage = np.hstack(this_epoch)  # The metrics are of the last epoch.
        drift = estimators.kl_terms(np.exp(reference_log_probs - old_log_probs))
        return {
            "train/policy_loss": -agent.mean(advantage * log_probs),
            **estimators.ppo_diagnostics(ratio, advantage, clip_range=clip_range),
            "train/reference_kl": agent.mean(drift),
        }

    def state(self) -> dict[str, Any]:
        return {"reference": self.reference}

    def restore(self, state: dict[str, Any]) -> None:
        self.reference = state["reference"]
