"""Truncated quantile critics (Kuznetsov et al., 2020): SAC with distributional critics.

Each of N critics estimates M quantiles z of the return. All N M target quantiles z′ at (s′, a′) are
pooled and sorted, and the highest few are dropped, which curbs overestimation. The losses are

    critic:       the quantile Huber loss of each z towards each of the remaining
                  y = r + γ (1 − terminated) (z′ − α log π(a′|s′))
    actor:        α log π(a|s) − the mean of all z at (s, a)
    temperature:  −log α (log π(a|s) + target_entropy)
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import caffepg
from caffepg import estimators, option

ZERO = np.zeros((1, 1), np.float32)  # This is the input of the net that holds log α.


class TQC(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.MaxEntropySettings):
        n_quantiles: int = option(
            25, "The number of quantiles that each critic estimates.", at_least=1, at_most=1024
        )
        top_quantiles_to_drop_per_net: int = option(
            2, "The number of the highest target quantiles to drop, for each critic.", at_least=0
        )

        def check(self) -> None:
            super().check()
            if self.top_quantiles_to_drop_per_net >= self.n_quantiles:
                cause = f"must be below n_quantiles, which is {self.n_quantiles}"
                raise caffepg.CaffePGError(f"top_quantiles_to_drop_per_net {cause}")

    settings: Settings
    outputs = ("policy",)

    def begin(self, agent: caffepg.Agent) -> None:
        s = self.settings
        self.replay = agent.replay_buffer(s.buffer_size, renormalize=True)
        self.critic = agent.critic(s.n_critics, s.n_quantiles)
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
        next_z = self.target_critic.forward({**next_samples.inputs, "action": after.actions})["q"]
        kept = s.n_critics * (s.n_quantiles - s.top_quantiles_to_drop_per_net)
        next_values = np.sort(next_z)[:, :kept] - alpha * after.log_probs[:, None]
        targets = rewards[:, None] + (~terminated * drawn.discounts)[:, None] * next_values
        z = self.critic.forward({**inputs, "action": samples.action_inputs})["q"]
        loss, gradient = estimators.quantile_huber(z.reshape(rows, s.n_critics, -1), targets)
        self.critic.backward({"q": gradient.reshape(z.shape)})
        self.critic.step()
        if updates_target:
            self.target_critic.polyak_update(self.critic, s.tau)
        metrics = {"train/critic_loss": loss}
        if not updates_actor:
            return metrics

        # The actor follows the mean of all quantiles, of which none is dropped.
        z = self.critic.forward({**inputs, "action": sample.actions}, gradients_for=["action"])["q"]
        shares = np.full(z.shape, 1 / z.shape[1], np.float32)
        dq_da = self.critic.backward({"q": shares}, inputs=["action"], params=False)["action"]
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
            "train/actor_loss": -(alpha * entropy + z.mean()).item(),
            "train/ent_coef": alpha,
            "train/entropy": entropy.item(),
        }

    def state(self) -> tuple[Any, ...]:
        return self.replay, self.critic, self.target_critic, self.temperature, self.n_updates

    def restore(self, state: tuple[Any, ...]) -> None:
        self.replay, self.critic, self.target_critic, self.temperature, self.n_updates = state
