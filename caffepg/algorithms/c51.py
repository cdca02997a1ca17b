"""C51 (Bellemare et al., 2017): learn the distribution of each action's return.

The loss is the cross-entropy −Σ m log p at the action taken. That is the policy gradients' mask
again, with the projected target distribution m as the weights of that action's atoms.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np

from caffepg import limits, settings
from caffepg.agent.learner import Batch, Weights
from caffepg.algorithms.base import Algorithm
from caffepg.data.replay import Replay
from caffepg.data.rollout import Rollout, Samples
from caffepg.errors import CaffePGError
from caffepg.estimators import project_categorical
from caffepg.options import Schedule, option, passed_multiple


@dataclass
class Settings(settings.Settings):
    n_atoms: int = option(51, "atoms of each distribution", at_least=2, at_most=2**16)
    v_min: float = option(-100.0, "the lowest atom")
    v_max: float = option(100.0, "the highest atom")
    buffer_size: int = option(50_000, "transitions in the replay buffer", at_least=1)
    learning_starts: int = option(1_000, "steps of random actions before learning", at_least=0)
    train_freq: int = option(8, "steps of each slot between updates", at_least=1)
    gradient_steps: int = option(8, "batches in each update", at_least=1)
    target_update_interval: int = option(500, "steps between syncs of the target net", at_least=1)
    exploration_initial_eps: float = option(1.0, "ε at the start", at_least=0, at_most=1)
    exploration_final_eps: float = option(0.05, "ε at the end of its fall", at_least=0, at_most=1)
    exploration_fraction: float = option(0.3, "the part of the run that ε falls over", above=0)
    batch_size: int | None = 128
    learning_rate: Schedule | None = 1e-3
    max_grad_norm: float | None = 10.0
    update: str = "sequential"

    def critic(self) -> str | None:
        return "atom_logits"

    def horizon(self) -> int | None:
        return self.train_freq

    def rows_per_batch(self) -> int:
        return self.batch_size or 128

    def support(self) -> list[float]:
        return np.linspace(self.v_min, self.v_max, self.n_atoms).tolist()

    def check(self) -> None:
        if self.v_min >= self.v_max:
            raise CaffePGError(f"v_min ({self.v_min}) must be below v_max ({self.v_max})")


class C51(Algorithm[Settings]):
    settings_type = Settings
    on_policy = False
    steps: int
    support: np.ndarray

    def exploration(self, remaining: float) -> float:
        s = self.settings
        if self.steps < s.learning_starts:
            return 1.0
        fallen = min((1 - remaining) / s.exploration_fraction, 1)
        return (1 - fallen) * s.exploration_initial_eps + fallen * s.exploration_final_eps

    def update(self, rollout: Rollout, remaining: float) -> dict[str, float]:
        s, model = self.settings, self.model
        metrics = {"rollout/exploration_rate": self.exploration(remaining)}
        self.replay.add(rollout)
        before, self.steps = self.steps, self.steps + len(rollout)
        if self.steps < s.learning_starts:
            return metrics

        # The target net stands still within an update, so all of its batches are drawn at once.
        drawn = self.replay.sample(s.gradient_steps * s.rows_per_batch(), self.rng)
        next_probs = self.target.greedy_atoms(
            model.normalized(drawn["next_obs"]), drawn["next_legal"]
        )
        targets = project_categorical(
            next_probs, drawn["rewards"], drawn["terminated"], support=self.support, gamma=s.gamma
        )

        def weigh(batch: Batch) -> Weights:
            return Weights(targets[batch.rows])

        samples = Samples(model.normalized(drawn["obs"]), None, drawn["actions"])
        epoch = self.learner.epoch(samples, np.zeros(len(samples)), weigh)
        if passed_multiple(s.target_update_interval, before, self.steps):
            self.target.set_params(model.params)
        last = epoch.batches[-1]
        metrics["train/loss"] = -float((targets[last.rows] * last.log_probs).sum(axis=1).mean())
        return metrics

    def begin(self) -> None:
        s = self.settings
        row = 2 * self.model.observations.row_bytes + self.model.actions.width + 17
        advice = "lower buffer_size"
        limits.check("the replay buffer", s.buffer_size * row, limits.BUFFER_BYTES, "bytes", advice)
        drawn, advice = s.gradient_steps * s.rows_per_batch(), "lower gradient_steps"
        limits.check(
            "an update", drawn * (row + 64 * s.n_atoms), limits.BUFFER_BYTES, "bytes", advice
        )
        self.replay, self.target, self.steps = Replay(s.buffer_size), self.model.twin(), 0
        self.support = np.array(s.support())

    def state(self) -> dict[str, Any]:
        return {"steps": self.steps, "replay": self.replay.state(), "target": self.target.params}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.begin()
        self.steps = state["steps"]
        self.replay.restore(state["replay"])
        self.target.set_params(state["target"])
