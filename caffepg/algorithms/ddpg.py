"""Deep deterministic policy gradient (Lillicrap et al., 2016).

The actor plays a = tanh(μ(s)). The losses are

    critic:  (Q(s, a) − y)²,  y = r + γ (1 − terminated) Q̄(s′, a′)
    actor:   −Q(s, tanh(μ(s)))

where Q̄ is the target critic, and a′ is the target actor's action.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import caffepg
from caffepg import Schedule


class DDPG(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.ContinuousControlSettings):
        n_critics: int = 1
        learning_rate: Schedule | None = 1e-3
        net: str | None = "td3"
        action_noise: str | None = "normal"

    settings: Settings
    outputs = ("mean",)

    def begin(self, agent: caffepg.Agent) -> None:
        self.replay = agent.replay_buffer(self.settings.buffer_size, renormalize=True)
        self.critic = agent.critic(self.settings.n_critics)
        self.target_critic, self.target_actor = self.critic.copy(), agent.policy.params()
        self.n_updates = 0

    def update(self, agent: caffepg.Agent) -> dict[str, float]:
        s, before = self.settings, agent.steps
        noise: dict[str, Any] = {"action_noise": s.action_noise, "noise_std": s.noise_std}
        epsilon = float(before < s.learning_starts and s.explores_at_first())  # random actions
        self.replay.add(agent.collect(s.steps_per_rollout(), epsilon=epsilon, **noise))
        metrics = {}
        for _ in range(s.count_gradient_steps(before, agent.steps)):
            self.n_updates += 1
            metrics = {**self.gradient_step(agent), "train/n_updates": self.n_updates}
        return metrics

    @caffepg.jit
    def gradient_step(self, agent: caffepg.Agent) -> dict[str, float]:
        s = self.settings
        drawn = self.replay.sample(s.batch_size, n_steps=s.n_steps)
        samples, rewards, terminated, next_samples = drawn
        inputs, rows = samples.inputs, len(samples)

        # The critic.
        next_actions = np.tanh(agent.forward(next_samples, under=self.target_actor)["mean"])
        next_q = self.target_critic.forward({**next_samples.inputs, "action": next_actions})["q"]
        targets = rewards + ~terminated * drawn.discounts * next_q.min(axis=1)
        q = self.critic.forward({**inputs, "action": samples.action_inputs})["q"]
        errors = q - targets[:, None]
        self.critic.backward({"q": errors * (2 / rows)})
        self.critic.step()

        # The actor follows the gradient of the first Q.
        (batch,) = agent.batches(samples)
        actions = np.tanh(batch.outputs["mean"])
        q = self.critic.forward({**inputs, "action": actions}, gradients_for=["action"])["q"]
        is_first = np.tile(np.arange(s.n_critics) == 0, (rows, 1))
        dq_da = self.critic.backward({"q": is_first}, inputs=["action"], params=False)["action"]
        # ∂a/∂μ is 1 − a². Unlike `critic.backward`, `batch.backward` divides by the rows.
        batch.backward(grads=agent.restrained(batch, {"mean": (actions * actions - 1) * dq_da}))
        agent.step()

        self.target_critic.polyak_update(self.critic, s.tau)
        agent.polyak_update(self.target_actor, s.tau)
        return {
            "train/actor_loss": -q[:, 0].sum().item() / rows,
            "train/critic_loss": (errors * errors).sum().item() / rows,
        }

    def state(self) -> tuple[Any, ...]:
        return self.replay, self.critic, self.target_critic, self.target_actor, self.n_updates

    def restore(self, state: tuple[Any, ...]) -> None:
        self.replay, self.critic, self.target_critic, self.target_actor, self.n_updates = state
