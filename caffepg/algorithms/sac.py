"""Soft actor-critic (Haarnoja et al., 2018), with a learned temperature α.

The actor samples u = μ + σ ε and plays a = tanh(u). The losses are

    critic:       ½ Σₖ (Qₖ(s, a) − y)²,  y = r + γ (1 − terminated) (min Q̄(s′, a′) − α log π(a′|s′))
    actor:        α log π(a|s) − min Q(s, a)
    temperature:  −log α (log π(a|s) + target_entropy)

where Q̄ is the target critic. Numpy differentiates each loss at the outputs of its net.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import caffepg
from caffepg import estimators

ZERO = np.zeros((1, 1), np.float32)  # This is the input of the net that holds log α.


class SAC(caffepg.Algorithm):
    Settings = caffepg.MaxEntropySettings
    settings: caffepg.MaxEntropySettings
    outputs = ("policy",)

    def begin(self, agent: caffepg.Agent) -> None:
        s = self.settings
        self.replay = agent.replay_buffer(s.buffer_size, renormalize=True)
        self.critic = agent.critic(s.n_critics)
        self.target_critic = self.critic.copy()

        # Caffe's optimisers update only nets, so log α is the one parameter of a tiny net.
        solver = {"solver": s.solver, "learning_rate": s.learning_rate}
        self.temperature = agent.network("scalar", shapes={"zero": 1}, **solver)
        is_learnt = self.temperature.params()["scalar.0"].any()  # A fine-tune has loaded a value.
        restarts = s.ent_coef != "auto" and agent.sets_anew("ent_coef")
        if isinstance(s.ent_coef, str) and (restarts or not is_learnt):
            self.temperature.set_params({"scalar.0": [math.log(s.initial_alpha())]})
        self.n_updates = 0

    def update(self, agent: caffepg.Agent) -> dict[str, float]:
        s, before = self.settings, agent.steps
        noise: dict[str, Any] = {"action_noise": s.action_noise, "noise_std": s.noise_std}
        epsilon = float(before < s.learning_starts and s.explores_at_first())  # random actions
        self.replay.add(agent.collect(s.steps_per_rollout(), epsilon=epsilon, **noise))
        metrics = {}
        for _ in range(s.count_gradient_steps(before, agent.steps)):
            updates_target = self.n_updates % s.target_update_interval == 0
            self.n_updates += 1
            updates_actor = self.n_updates % s.policy_delay == 0
            metrics.update(self.gradient_step(agent, updates_actor, updates_target))
            metrics["train/n_updates"] = self.n_updates
        return metrics

    @caffepg.jit
    def gradient_step(
        self, agent: caffepg.Agent, updates_actor: bool, updates_target: bool
    ) -> dict[str, float]:
        s = self.settings
        drawn = self.replay.sample(s.batch_size, n_steps=s.n_steps)
        samples, rewards, terminated, next_samples = drawn
        inputs = samples.inputs
        rows = len(samples)
        alpha: Any = s.ent_coef
        if isinstance(s.ent_coef, str):
            log_alpha = self.temperature.forward({"zero": ZERO})["scalar"]
            alpha = np.exp(log_alpha.astype(float)).item()
        if updates_actor:
            (batch,) = agent.batches(samples)
            sample = estimators.squashed_sample(batch.outputs, agent.rng)

        # The critic. Termination removes the entropy term too.
        after = estimators.squashed_sample(agent.forward(next_samples), agent.rng)
        next_q = self.target_critic.forward({**next_samples.inputs, "action": after.actions})["q"]
        next_values = next_q.min(axis=1) - alpha * after.log_probs
        targets = rewards + ~terminated * drawn.discounts * next_values
        q = self.critic.forward({**inputs, "action": samples.action_inputs})["q"]
        errors = q - targets[:, None]
        self.critic.backward({"q": errors / rows})
        self.critic.step()
        if updates_target:
            self.target_critic.polyak_update(self.critic, s.tau)
        metrics = {"train/critic_loss": (errors * errors).sum().item() / (2 * rows)}
        if not updates_actor:
            return metrics

        # The actor. Each row follows the gradient of its lowest Q.
        q = self.critic.forward({**inputs, "action": sample.actions}, gradients_for=["action"])["q"]
        is_lowest = q.argmin(axis=1)[:, None] == np.arange(s.n_critics)
        dq_da = self.critic.backward({"q": is_lowest}, inputs=["action"], params=False)["action"]
        grads = estimators.squashed_gradients(sample, dq_da, alpha=alpha)
        batch.backward(grads=agent.restrained(batch, grads))  # It divides by the rows.
        agent.step()

        # The temperature. Its net learns log α.
        entropy = -sample.log_probs.sum(keepdims=True).astype(float) / rows
        if isinstance(s.ent_coef, str):
            target = -dq_da.shape[1] if isinstance(s.target_entropy, str) else s.target_entropy
            self.temperature.backward({"scalar": entropy[:, None] - target})
            self.temperature.step()
        return {
            **metrics,
            "train/actor_loss": -(alpha * entropy + q.min(axis=1).mean()).item(),
            "train/ent_coef": alpha,
            "train/entropy": entropy.item(),
        }

    def state(self) -> tuple[Any, ...]:
        return self.replay, self.critic, self.target_critic, self.temperature, self.n_updates

    def restore(self, state: tuple[Any, ...]) -> None:
        self.replay, self.critic, self.target_critic, self.temperature, self.n_updates = state
