"""C51 (Bellemare et al., 2017), which learns the distribution of each action's return.

The loss is the cross-entropy −Σ m log p of the action taken, where m is the projected target
distribution. This loss has the form of a policy gradient's, with m as the sample weights of that
action's atoms.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import caffepg
from caffepg import Schedule, estimators, option

MAX_PROJECTED_ATOMS = 2**27  # The limit is for one update. Each atom needs about 64 bytes of RAM.


class C51(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.ReplaySettings):
        n_atoms: int = option(
            51, "The number of atoms in each distribution of returns.", at_least=2, at_most=2**16
        )
        v_min: float = option(-100.0, "The return that the lowest atom stands for.")
        v_max: float = option(100.0, "The return that the highest atom stands for.")
        buffer_size: int = option(
            50_000, "The number of transitions that the replay buffer holds.", at_least=1
        )
        learning_starts: int = option(
            1_000,
            "The number of env steps with random actions before learning starts.",
            at_least=0,
            only_if=("steps is at least as high", lambda s: s.learning_starts <= s.steps),
        )
        train_freq: int = option(
            8, "The number of steps that each env takes between updates.", at_least=1
        )
        gradient_steps: int = option(8, "The number of minibatches in each update.", at_least=1)
        target_update_interval: int = option(
            500, "The number of env steps between updates of the target net.", at_least=1
        )
        exploration_initial_eps: float = option(
            1.0, "The chance ε of a random action at the start.", at_least=0, at_most=1
        )
        exploration_final_eps: float = option(
            0.05, "The chance ε of a random action once it has fallen.", at_least=0, at_most=1
        )
        exploration_fraction: float = option(
            0.3, "The share of the run over which ε falls.", above=0
        )
        batch_size: int | None = 128
        learning_rate: Schedule | None = 1e-3
        max_grad_norm: float | None = 10.0

        def __post_init__(self) -> None:
            self.batch_size = self.batch_size or 128  # None would mean a whole rollout.
            self.support = np.linspace(self.v_min, self.v_max, self.n_atoms)
            self.rows_per_update = self.gradient_steps * self.batch_size

        def check(self) -> None:
            if self.v_min >= self.v_max:
                message = f"v_min ({self.v_min}) must be below v_max ({self.v_max})"
                raise caffepg.CaffePGError(message)
            if self.rows_per_update * self.n_atoms > MAX_PROJECTED_ATOMS:
                raise caffepg.CaffePGError(
                    f"gradient_steps × batch_size × n_atoms has the limit {MAX_PROJECTED_ATOMS:,}"
                )

    settings: Settings

    @property
    def outputs(self) -> tuple[caffepg.Atoms]:
        return (caffepg.Atoms(self.settings.support),)

    def begin(self, agent: caffepg.Agent) -> None:
        s = self.settings
        if not (s.explores_at_first() or agent.sets_anew("exploration_initial_eps")):
            s.exploration_initial_eps = s.exploration_final_eps  # The policy is already trained.
        self.replay = agent.replay_buffer(s.buffer_size)
        self.target = agent.policy.params()

    def update(self, agent: caffepg.Agent) -> dict[str, float]:
        s, steps_before = self.settings, agent.steps

        # Collect, ε-greedily.
        progress = min(steps_before / s.steps / s.exploration_fraction, 1)
        epsilon = (1 - progress) * s.exploration_initial_eps + progress * s.exploration_final_eps
        if steps_before < s.learning_starts and s.explores_at_first():
            epsilon = 1.0
        self.replay.add(agent.collect(s.train_freq, epsilon=epsilon))
        if agent.steps < s.learning_starts:
            return {"rollout/exploration_rate": epsilon}

        # Targets. The target net is fixed during an update, so all batches are drawn at once.
        samples, rewards, terminated, next_samples = self.replay.sample(s.rows_per_update)
        next_probs = agent.best_atoms(next_samples, under=self.target)
        targets = estimators.project_categorical(
            next_probs, rewards, terminated, support=s.support, gamma=s.gamma
        )

        for batch in agent.batches(samples):
            loss = self.gradient_step(agent, batch, targets[batch.rows])

        if steps_before // s.target_update_interval < agent.steps // s.target_update_interval:
            self.target = agent.policy.params()
        return {"rollout/exploration_rate": epsilon, "train/loss": loss}

    @caffepg.jit
    def gradient_step(self, agent: caffepg.Agent, batch: Any, weights: np.ndarray) -> float:
        """Learn from sample weights with the shape (rows, atoms), and return the loss."""
        batch.backward(weights)
        agent.step()
        return -(weights * batch.log_probs).sum(axis=1).mean().item()

    def state(self) -> dict[str, Any]:
        return {"replay": self.replay, "target": self.target}

    def restore(self, state: dict[str, Any]) -> None:
        self.replay, self.target = state["replay"], state["target"]
