"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018).

The actor plays a = tanh(μ(s)). The losses are

    critic:  Σₖ (Qₖ(s, a) − y)²,  y = r + γ (1 − terminated) min Q̄(s′, a′)
    actor:   −Q₁(s, tanh(μ(s)))

where Q̄ is the target critic, and a′ is the target actor's action with clipped noise. The actor and
both targets are updated only once in `policy_delay` steps.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import caffepg
from caffepg import Schedule, option


class TD3(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.ContinuousControlSettings):
        policy_delay: int = option(
            2, "The number of the critic's steps for each step of the actor.", at_least=1
        )
        target_policy_noise: float = option(
            0.2,
            "The standard deviation of the noise on the target actor's action.",
            at_least=0,
            only_if=(
                "target_noise_clip is above 0",
                lambda s: s.target_noise_clip or not s.target_policy_noise,
            ),
        )
        target_noise_clip: float = option(
            0.5,
            "The limit to which the noise on the target actor's action is clipped.",
            at_least=0,
            only_if=("target_policy_noise is above 0", lambda s: s.target_policy_noise),
        )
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
            metrics.update(self.gradient_step(agent, self.n_updates % s.policy_delay == 0))
            metrics["train/n_updates"] = self.n_updates
        return metrics

    @caffepg.jit
    def gradient_step(self, agent: caffepg.Agent, updates_actor: bool) -> dict[str, float]:
        s = self.settings
        drawn = self.replay.sample(s.batch_size, n_steps=s.n_steps)
        samples, rewards, terminated, next_samples = drawn
        inputs, rows = samples.inputs, len(samples)

        # The critic.
        next_actions = np.tanh(agent.forward(next_samples, under=self.target_actor)["mean"])
        noise = s.target_policy_noise * agent.rng.standard_normal(next_actions.shape, np.float32)
        next_actions += noise.clip(-s.target_noise_clip, s.target_noise_clip)
        next_inputs = {**next_samples.inputs, "action": next_actions.clip(-1, 1)}
        next_values = self.target_critic.forward(next_inputs)["q"].min(axis=1)
        targets = rewards + ~terminated * drawn.discounts * next_values
        q = self.critic.forward({**inputs, "action": samples.action_inputs})["q"]
        errors = q - targets[:, None]
        self.critic.backward({"q": errors * (2 / rows)})
        self.critic.step()
        metrics = {"train/critic_loss": (errors * errors).sum().item() / rows}
        if not updates_actor:
            return metrics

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
        return {**metrics, "train/actor_loss": -q[:, 0].sum().item() / rows}

    def state(self) -> tuple[Any, ...]:
        return self.replay, self.critic, self.target_critic, self.target_actor, self.n_updates

    def restore(self, state: tuple[Any, ...]) -> None:
        self.replay, self.critic, self.target_critic, self.target_actor, self.n_updates = state
