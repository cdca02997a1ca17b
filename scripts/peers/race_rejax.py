"""Rejax's side of ../benchmarks/race.py: its PPO and gymnax's env, compiled into one JAX program.

It always clips the value loss, and it clips each entry of a gradient in place of its norm.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import jax
import rejax
from laps import Laps
from rejax.evaluate import evaluate

STEPS_IN_A_CALL = 16_384  # so that going back to Python costs it nothing that counts


def make_ppo(job: dict[str, Any]) -> Any:
    options = job["options"]
    return rejax.PPO.create(
        env=job["env"],
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=options["n_envs"],
        num_steps=options["n_steps"],
        num_minibatches=options["n_envs"] * options["n_steps"] // options["batch_size"],
        num_epochs=options["n_epochs"],
        learning_rate=options["learning_rate"] or 3e-4,
        clip_eps=options["clip_range"],
        **{
            name: options[name]
            for name in ("gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm")
        },
    )


def score(ppo: Any, state: Any, episodes: int) -> float:
    """With sampled actions, in gymnax's env."""
    act, limit = ppo.make_act(state), ppo.env_params.max_steps_in_episode
    _, returns = evaluate(act, jax.random.PRNGKey(0), ppo.env, ppo.env_params, episodes, limit)
    return float(returns.mean())


def main() -> None:
    job = json.loads(sys.argv[1])
    laps = Laps(job)
    laps.watch_jax()
    ppo = make_ppo(job)

    def updated(state: Any, count: int) -> Any:
        """The loop of its `train`, without the evaluations."""
        return jax.lax.fori_loop(0, count, lambda _, now: ppo.train_iteration(now), state)

    # With AVX-512, this is a little faster than XLA's default of 256.
    update = jax.jit(updated, compiler_options={"xla_cpu_prefer_vector_width": 512})
    state = jax.jit(ppo.init_state)(jax.random.PRNGKey(job["options"]["seed"] or 0))
    while not laps.is_over():
        steps = min(STEPS_IN_A_CALL, job["options"]["steps"] - laps.latest_steps())
        count = 1 if len(laps.steps) < 2 else max(1, steps // ppo.iteration_size)
        state = jax.block_until_ready(update(state, count))
        laps.note(int(state.global_step))
    laps.hand_in(score(ppo, state, job["episodes"]) if job["episodes"] else None)


if __name__ == "__main__":
    main()
