"""Trust region policy optimisation (Schulman et al., 2015).

The policy takes one natural-gradient step for each rollout. Conjugate gradients solve F x = g,
where g is the gradient of the surrogate mean(ρ A) and F is the Fisher matrix. The step along x is
scaled to the KL limit, and is shortened until it improves the surrogate and keeps that limit. The
solver trains only the critic.

Caffe has no second derivatives. F v is Jᵀ M J v, where J is the Jacobian of the net's outputs and M
is the Hessian of the KL divergence with respect to them. Central differences of two forward passes
give M J v, and a backward pass multiplies that by Jᵀ.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

import caffepg
from caffepg import Schedule, estimators, option

PROBE = 3e-3  # The differences move the parameters this far. In float32, less would be noisy.


class TRPO(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.Settings):
        n_steps: int = option(
            2048, "The number of steps that each env takes in a rollout.", at_least=1
        )
        gae_lambda: float = option(
            0.95, "The λ of generalised advantage estimation.", at_least=0, at_most=1
        )
        target_kl: float = option(
            0.01, "The largest KL divergence that one step of the policy may have.", above=0
        )
        cg_max_steps: int = option(
            15, "The number of iterations of conjugate gradients.", at_least=1
        )
        cg_damping: float = option(
            0.1, "The value that is added to the diagonal of the Fisher matrix.", at_least=0
        )
        line_search_shrinking_factor: float = option(
            0.8,
            "The factor by which the line search shortens a step.",
            above=0,
            below=1,
            only_if=("line_search_max_iter is above 1", lambda s: s.line_search_max_iter > 1),
        )
        line_search_max_iter: int = option(
            10, "The number of step lengths that the line search tries.", at_least=1
        )
        n_critic_updates: int = option(
            10, "The number of the critic's passes over each rollout.", at_least=0
        )
        normalize_advantage: bool = option(True, "Standardise the advantages of each rollout.")
        sub_sampling_factor: int = option(
            1, "The policy learns only from every n-th step of a rollout.", at_least=1
        )
        n_envs: int = 1
        batch_size: int | None = 128
        learning_rate: Schedule | None = 1e-3
        max_grad_norm: float | None = None

        def steps_per_rollout(self) -> int:
            return self.n_steps

        def suited_reward_normalization(self) -> str:
            return "return_rms"

    settings: Settings

    def update(self, agent: caffepg.Agent) -> dict[str, float]:
        s = self.settings

        # Collect. `shares` makes a mean over all rows the mean over those that the policy uses.
        rollout = agent.collect(s.n_steps)
        old_log_probs, old_outputs = agent.log_probs(rollout), agent.forward(rollout)
        advantages, targets = agent.advantages(rollout, gamma=s.gamma, lam=s.gae_lambda)
        fit = estimators.explained_variance(targets - advantages, targets)
        is_used = np.arange(len(rollout)) % s.sub_sampling_factor == 0
        shares = is_used / agent.mean(is_used)
        if s.normalize_advantage:
            advantages[is_used] = agent.standardized(advantages[is_used])
        weights = shares * advantages

        def gradient(weights: Any = None, grads: Any = None) -> dict[str, np.ndarray]:
            """Return the gradient of a loss over the whole rollout, and leave none behind."""
            for batch in agent.batches(rollout):
                own_weights = None if weights is None else weights[batch.rows]
                own_grads = grads and {name: x[batch.rows] for name, x in grads.items()}
                batch.backward(own_weights, divisor=len(rollout), grads=own_grads)
            found = agent.gradients()
            agent.clear_gradients()
            return found

        # The policy's parameters are those with a gradient. A shared blob has several names.
        ascent, params = gradient(-weights), agent.policy.params()
        by_blob = {(x.tobytes(), params[name].tobytes()): name for name, x in ascent.items()}
        start = {name: params[name] for name in by_blob.values() if ascent[name].any()}
        ends = np.cumsum([array.size for array in start.values()])

        def flat(arrays: dict[str, np.ndarray]) -> np.ndarray:
            return np.concatenate([np.zeros(0), *(arrays[name].ravel() for name in start)])

        def outputs_after(step: np.ndarray) -> dict[str, np.ndarray]:
            parts = zip(start.items(), np.split(step, ends))
            agent.policy.set_params({name: x + part.reshape(x.shape) for (name, x), part in parts})
            return agent.forward(rollout)

        def fisher_times(vector: np.ndarray) -> np.ndarray:
            scale = PROBE / np.linalg.norm(vector)
            ahead, behind = (
                agent.kl_divergence(rollout, old_outputs, outputs_after(sign * scale * vector))[1]
                for sign in (1, -1)
            )
            agent.policy.set_params(start)
            factors = shares[:, None] / (2 * PROBE)
            grads = {name: factors * (behind[name] - ahead[name]) for name in ahead}
            return flat(gradient(grads=grads)) * (PROBE / scale) + s.cg_damping * vector

        # The natural gradient, and a backtracking line search along it.
        direction = conjugate_gradients(fisher_times, flat(ascent), s.cg_max_steps)
        curvature = direction @ fisher_times(direction) if direction.any() else 0
        objective, kl, is_found = agent.mean(weights), 0.0, False
        for attempt in range(s.line_search_max_iter if curvature > 0 else 0):
            length = np.sqrt(2 * s.target_kl / curvature) * s.line_search_shrinking_factor**attempt
            outputs = outputs_after(length * direction)
            new_kl = agent.mean(shares * agent.kl_divergence(rollout, outputs, old_outputs)[0])
            new_objective = agent.mean(weights * np.exp(agent.log_probs(rollout) - old_log_probs))
            if new_kl < s.target_kl and new_objective > objective:
                objective, kl, is_found = new_objective, new_kl, True
                break
        if not is_found:
            agent.policy.set_params(start)

        # The critic. Its steps must not move any parameter that it shares with the policy.
        stepped = {name: x for name, x in agent.policy.params().items() if name in start}
        for _ in range(s.n_critic_updates):
            for batch in agent.batches(rollout):
                self.critic_step(agent, batch, targets[batch.rows])
                agent.policy.set_params(stepped)
        return {
            "train/policy_objective": objective,
            "train/kl_divergence_loss": kl,
            "train/is_line_search_success": float(is_found),
            "train/explained_variance": fit,
        }

    @caffepg.jit
    def critic_step(self, agent: caffepg.Agent, batch: Any, targets: np.ndarray) -> None:
        batch.backward(targets=targets, vf_coef=1.0)
        agent.step()


def conjugate_gradients(
    times: Callable[[np.ndarray], np.ndarray], b: np.ndarray, iterations: int
) -> np.ndarray:
    """Approximate the x for which times(x) = b, where `times` is a positive definite matrix."""
    x, residual, direction = np.zeros_like(b), b, b
    for _ in range(iterations):
        square = residual @ residual
        if square < 1e-10:
            break
        product = times(direction)
        if direction @ product <= 0:  # Without damping, rounding can leave no curvature.
            break
        length = square / (direction @ product)
        x, residual = x + length * direction, residual - length * product
        direction = residual + (residual @ residual) / square * direction
    return x
