"""Soft actor-critic (Haarnoja et al., 2018), with a learned temperature α.

The actor samples u = μ + σ ε and plays a = tanh(u). The losses are

    critic:       ½ Σₖ (Qₖ(s, a) − y)²,  y = r + γ (1 − terminated) (min Q̄(s′, a′) − α log π(a′|s′))
    actor:        α log π(a|s) − min Q(s, a)
    temperature:  −log α (log π(a|s) + target_entropy)

where Q̄ is the target critic. Numpy differentiates each loss at the outputs of its net.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import caffepg
from caffepg import Schedule, option

LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0
ZERO = np.zeros((1, 1), np.float32)  # This is the input of the net that holds log α.


class SAC(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.ContinuousControlSettings):
        ent_coef: float | str = option(
            "auto",
            "The temperature α. `auto` learns it starting from 1, and `auto_0.1` starting from "
            "0.1.",
        )
        target_entropy: float | str = option(
            "auto",
            "The entropy towards which a learned α steers the policy. `auto` is minus the number "
            "of values in an action.",
            only_if=("ent_coef is learnt", lambda s: isinstance(s.ent_coef, str)),
        )
        target_update_interval: int = option(
            1, "The number of gradient steps between updates of the target critic.", at_least=1
        )
        learning_rate: Schedule | None = 3e-4
        net: str | None = "sac"

        def initial_alpha(self) -> float:
            if not isinstance(self.ent_coef, str):
                return self.ent_coef
            word, _, number = self.ent_coef.partition("_")
            try:
                return float(number or 1) if word == "auto" else math.nan
            except ValueError:
                return math.nan

        def suited_reward_normalization(self) -> bool | str:
            is_in_envs_units = not isinstance(self.ent_coef, str) and self.ent_coef > 0
            return False if is_in_envs_units else "reward_rms"

        def check(self) -> None:
            if not (0 < self.initial_alpha() < math.inf or self.ent_coef == 0):
                raise caffepg.CaffePGError(
                    "ent_coef must be a number from 0 up, auto, or auto_ and a first value above 0 "
                    f"such as auto_0.1, not {self.ent_coef!r}"
                )
            if isinstance(self.target_entropy, str) and self.target_entropy != "auto":
                cause = f"must be a number or auto, not {self.target_entropy!r}"
                raise caffepg.CaffePGError(f"target_entropy {cause}")

    settings: Settings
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
        epsilon = 1.0 if before < s.learning_starts else 0.0  # the share of random actions
        self.replay.add(agent.collect(s.steps_per_rollout(), epsilon=epsilon, **noise))
        metrics = {}
        for _ in range(s.count_gradient_steps(before, agent.steps)):
            metrics = self.gradient_step(agent, self.n_updates % s.target_update_interval == 0)
            self.n_updates += 1
            metrics["train/n_updates"] = self.n_updates
        return metrics

    @caffepg.jit
    def gradient_step(self, agent: caffepg.Agent, updates_target: bool) -> dict[str, float]:
        s = self.settings
        drawn = self.replay.sample(s.batch_size, n_steps=s.n_steps)
        samples, rewards, terminated, next_samples = drawn
        inputs, rows = samples.inputs, len(samples)
        (batch,) = agent.batches(samples)
        actor = batch.outputs
        actions, log_probs, offsets = sample(actor, agent.rng)
        entropy = -log_probs.sum(keepdims=True).astype(float) / rows

        # The temperature. Its net learns log α.
        alpha: Any = s.ent_coef
        if isinstance(alpha, str):
            log_alpha = self.temperature.forward({"zero": ZERO})["scalar"]
            alpha = np.exp(log_alpha.astype(float)).item()
            target = -actions.shape[1] if isinstance(s.target_entropy, str) else s.target_entropy
            self.temperature.backward({"scalar": entropy[:, None] - target})
            self.temperature.step()

        # The critic. Termination removes the entropy term too.
        next_actions, next_log_probs, _ = sample(agent.forward(next_samples), agent.rng)
        next_q = self.target_critic.forward({**next_samples.inputs, "action": next_actions})["q"]
        next_values = next_q.min(axis=1) - alpha * next_log_probs
        targets = rewards + ~terminated * drawn.discounts * next_values
        q = self.critic.forward({**inputs, "action": samples.action_inputs})["q"]
        errors = q - targets[:, None]
        self.critic.backward({"q": errors / rows})
        self.critic.step()

        # The actor. Each row follows the gradient of its lowest Q.
        q = self.critic.forward({**inputs, "action": actions}, gradients_for=["action"])["q"]
        is_lowest = q.argmin(axis=1)[:, None] == np.arange(s.n_critics)
        dq_da = self.critic.backward({"q": is_lowest}, inputs=["action"], params=False)["action"]
        # With ε fixed, ∂log π/∂u = 2a and ∂a/∂u = 1 − a². For log σ, ∂u/∂log σ = σ ε, and the term
        # −log σ in log π adds −α. Unlike `critic.backward`, `batch.backward` divides by the rows.
        d_mean = 2 * alpha * actions - (1 - actions * actions) * dq_da
        is_unclipped = (actor["log_std"] >= LOG_STD_MIN) & (actor["log_std"] <= LOG_STD_MAX)
        batch.backward(grads={"mean": d_mean, "log_std": (d_mean * offsets - alpha) * is_unclipped})
        agent.step()

        if updates_target:
            self.target_critic.polyak_update(self.critic, s.tau)
        return {
            "train/actor_loss": -(alpha * entropy + q.min(axis=1).mean()).item(),
            "train/critic_loss": (errors * errors).sum().item() / (2 * rows),
            "train/ent_coef": alpha,
            "train/entropy": entropy.item(),
        }

    def state(self) -> tuple[Any, ...]:
        return self.replay, self.critic, self.target_critic, self.temperature, self.n_updates

    def restore(self, state: tuple[Any, ...]) -> None:
        self.replay, self.critic, self.target_critic, self.temperature, self.n_updates = state


def sample(
    actor: dict[str, np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a = tanh(μ + σ ε), log π(a|s) and σ ε for each row of the actor's outputs."""
    log_std = np.minimum(np.maximum(actor["log_std"], LOG_STD_MIN), LOG_STD_MAX)
    noise = rng.standard_normal(log_std.shape, np.float32)
    offsets = np.exp(log_std) * noise
    u = actor["mean"] + offsets
    # log(1 − tanh² u) = log 4 − 2 log(eᵘ + e⁻ᵘ), which stays finite where tanh rounds to 1.
    terms = 2 * np.logaddexp(u, -u) - 0.5 * noise * noise - log_std
    constant = u.shape[1] * (math.log(4) + 0.5 * math.log(2 * math.pi))
    return np.tanh(u), terms.sum(axis=1) - constant, offsets
