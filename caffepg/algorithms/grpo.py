"""Group relative policy optimisation (Shao et al., 2024).

PPO's clipped weights, with advantages from a group in place of a critic, and a penalty on the KL
divergence from a frozen reference policy.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np

from caffepg.agent.learner import Batch, Weights
from caffepg.agent.model import Model
from caffepg.algorithms.base import Algorithm
from caffepg.algorithms.ppo import ClipSettings
from caffepg.algorithms.rloo import GroupSettings, group_advantages
from caffepg.data.rollout import Rollout, Samples
from caffepg.errors import CaffePGError
from caffepg.estimators import diagnostics
from caffepg.estimators.weights import clipped_weights, kl_weights
from caffepg.options import File, option, scheduled
from caffepg.runs.directory import load


@dataclass
class Settings(GroupSettings, ClipSettings):
    kl_coef: float = option(0.01, "the weight of the KL penalty", at_least=0)
    reference: File | None = option(
        None, "the run whose policy the penalty holds to; by default, the starting policy"
    )
    baseline: str = "normalized"
    update: str = "sequential"
    n_epochs: int = 4


class GRPO(Algorithm[Settings]):
    settings_type = Settings

    def update(self, rollout: Rollout, remaining: float) -> dict[str, float]:
        s = self.settings
        clip = scheduled(s.clip_range, remaining)
        advantages = group_advantages(rollout, s)
        old_log_probs = self.model.log_probs(rollout)
        # Another run's policy has a normaliser of its own.
        obs = self.reference.normalized(rollout.raw_obs) if s.reference else rollout.obs
        reference_log_probs = self.reference.log_probs(Samples(obs, rollout.legal, rollout.actions))

        def weigh(batch: Batch) -> Weights:
            log_ratio = batch.log_probs - old_log_probs[batch.rows]
            policy = clipped_weights(np.exp(log_ratio), batch.advantages, clip)
            policy += s.kl_coef * kl_weights(batch.log_probs, reference_log_probs[batch.rows])
            return Weights(policy, kl=diagnostics.kl_terms(log_ratio))

        for _ in range(s.n_epochs):
            epoch = self.learner.epoch(rollout, advantages, weigh, s.max_kl())
            if epoch.stopped:
                break

        last = epoch.seen
        drift = diagnostics.kl_terms(reference_log_probs - old_log_probs)
        return {
            **epoch.metrics(),
            **diagnostics.clipping(
                last.log_probs - old_log_probs[last.rows], last.advantages, clip
            ),
            "train/reference_kl": diagnostics.mean(drift),
        }

    def begin(self) -> None:
        ours, path = self.model, self.settings.reference
        self.reference = theirs = load(path)._model if path else ours.twin()
        theirs.check_fits(ours.observations.space, ours.actions.space, f"beside {path}, the env")
        if theirs.support or theirs.observations.shapes != ours.observations.shapes:
            raise CaffePGError(f"the reference {path} must be a policy with the net's inputs")

    def state(self) -> dict[str, Any]:
        return {"reference": self.reference.to_files()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.reference = Model.from_files(state["reference"], "the reference policy")
