"""Runs one job of `race.run` in Rejax, which compiles PPO and a gymnax env with JAX.

Rejax always clips the value loss, and it clips each entry of a gradient instead of the norm.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import jax
import rejax
from rejax.evaluate import evaluate

from benchmarks.peers import jax_compilation
from caffepg.interop.compare.recorder import Recorder

STEPS_IN_A_CALL = 16_384  # With this many steps, the cost of returning to Python is negligible.
SAME_NAMES = ("gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm")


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
        **{name: options[name] for name in SAME_NAMES},
    )


def score(ppo: Any, state: Any, episodes: int) -> float:
    """Return the mean return with sampled actions, in gymnax's env."""
    act, limit = ppo.make_act(state), ppo.env_params.max_steps_in_episode
    _, returns = evaluate(act, jax.random.PRNGKey(0), ppo.env, ppo.env_params, episodes, limit)
    return float(returns.mean())


def main() -> None:
    job = json.loads(sys.argv[1])
    recorder = Recorder(job)
    jax_compilation.watch(recorder)
    ppo = make_ppo(job)

    def updated(state: Any, count: int) -> Any:
        """Run `count` iterations of the loop in Rejax's `train`, without the evaluations."""
        return jax.lax.fori_loop(0, count, lambda _, now: ppo.train_iteration(now), state)

    # With AVX-512, this is a little faster than XLA's default of 256.
    update = jax.jit(updated, compiler_options={"xla_cpu_prefer_vector_width": 512})
    state = jax.jit(ppo.init_state)(jax.random.PRNGKey(job["options"]["seed"] or 0))
    while not recorder.is_over():
        steps = min(STEPS_IN_A_CALL, job["options"]["steps"] - recorder.latest_steps())
        count = 1 if len(recorder.steps) < 2 else max(1, steps // ppo.iteration_size)
        state = jax.block_until_ready(update(state, count))
        recorder.add_update(int(state.global_step))
    recorder.print_result(score(ppo, state, job["episodes"]) if job["episodes"] else None)


if __name__ == "__main__":
    main()
