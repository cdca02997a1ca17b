"""Deep Q-learning (Mnih et al., 2015), and Double DQN (van Hasselt et al., 2016).

The loss is the Huber loss of y − Q(s, a), where y = r + γ (1 − terminated) Q̄(s′, a′) and Q̄ is the
target net. Its gradient is that of −w Q(s, a) with w = clip(y − Q(s, a), −1, 1). So it is the
advantage mask again, with the clipped error as the sample weight.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import caffepg
from caffepg import Schedule, option


class DQN(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.OffPolicySettings):
        target_update_interval: int = option(
            10_000, "The number of env steps between updates of the target net.", at_least=1
        )
        exploration_initial_eps: float = option(
            1.0, "The chance ε of a random action at the start.", at_least=0, at_most=1
        )
        exploration_final_eps: float = option(
            0.05, "The chance ε of a random action once it has fallen.", at_least=0, at_most=1
        )
        exploration_fraction: float = option(
            0.1, "The share of the run over which ε falls.", above=0
        )
        double_q: bool = option(
            False, "Use Double DQN, in which the online net chooses the next action for the target."
        )
        learning_rate: Schedule | None = 1e-4
        batch_size: int | None = 32
        tau: float = 1.0
        train_freq: int = 4
        max_grad_norm: float | None = 10.0

    settings: Settings
    outputs = ("q",)

    def begin(self, agent: caffepg.Agent) -> None:
        s = self.settings
        if not (s.explores_at_first() or agent.sets_anew("exploration_initial_eps")):
            s.exploration_initial_eps = s.exploration_final_eps  # The policy is already trained.
        self.replay = agent.replay_buffer(s.buffer_size, renormalize=True)
        self.target, self.n_updates = agent.policy.params(), 0

    def update(self, agent: caffepg.Agent) -> dict[str, float]:
        s, before = self.settings, agent.steps

        # Collect, ε-greedily.
        progress = min(before / s.steps / s.exploration_fraction, 1)
        epsilon = (1 - progress) * s.exploration_initial_eps + progress * s.exploration_final_eps
        if before < s.learning_starts and s.explores_at_first():
            epsilon = 1.0
        self.replay.add(agent.collect(s.steps_per_rollout(), epsilon=epsilon))

        # The online net was constant during the rollout, so several target updates fold into one.
        every = max(s.target_update_interval // s.n_envs, 1) * s.n_envs
        if count := agent.steps // every - before // every:
            agent.polyak_update(self.target, 1 - (1 - s.tau) ** count)

        metrics = {}
        for _ in range(s.count_gradient_steps(before, agent.steps)):
            self.n_updates += 1
            metrics = {"train/loss": self.gradient_step(agent), "train/n_updates": self.n_updates}
        return {"rollout/exploration_rate": epsilon, **metrics}

    @caffepg.jit
    def gradient_step(self, agent: caffepg.Agent) -> float:
        """Learn from one batch, and return its Huber loss."""
        s = self.settings
        drawn = self.replay.sample(s.batch_size, n_steps=s.n_steps)
        samples, rewards, terminated, next_samples = drawn

        # Targets. a′ is the best of the actions that are allowed.
        next_q = scores = agent.forward(next_samples, under=self.target)["q"]
        if s.double_q:
            scores = agent.forward(next_samples)["q"]
        if next_samples.action_masks is not None:
            scores = np.where(next_samples.action_masks, scores, -np.inf)
        next_values = next_q[np.arange(len(next_q)), scores.argmax(axis=1)]
        targets = rewards + ~terminated * drawn.discounts * next_values

        # Step.
        (batch,) = agent.batches(samples)
        errors = targets - batch.values
        weights = np.minimum(np.maximum(errors, -1), 1)
        batch.backward(weights)
        agent.step()
        return (weights * (errors - weights / 2)).mean().item()

    def state(self) -> tuple[Any, ...]:
        return self.replay, self.target, self.n_updates

    def restore(self, state: tuple[Any, ...]) -> None:
        self.replay, self.target, self.n_updates = state
