"""Runs one job of `race.run` in Rejax, which compiles PPO or SAC and a gymnax env with JAX.

Rejax always clips the value loss, and it clips each entry of a gradient instead of the norm.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import gymnasium as gym
import jax
import numpy as np
import rejax

from benchmarks.peers import jax_compilation
from caffepg.interop.compare.recorder import Recorder, mean_return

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


def make_sac(job: dict[str, Any]) -> Any:
    options = job["options"]
    return rejax.SAC.create(
        env=job["env"],
        hidden_layer_sizes=options["net_arch"] or (256, 256),
        learning_rate=options["learning_rate"],
        fill_buffer=options["learning_starts"],
        polyak=1 - options["tau"],
        **{name: options[name] for name in ("batch_size", "buffer_size", "gamma")},
    )


def main() -> None:
    job = json.loads(sys.argv[1])
    options = job["options"]
    recorder = Recorder(job)
    jax_compilation.watch(recorder)
    is_ppo = job["algorithm"] == "ppo"
    algorithm = make_ppo(job) if is_ppo else make_sac(job)

    def updated(state: Any, count: int) -> Any:
        """Run `count` iterations of the loop in Rejax's `train`, without the evaluations."""
        return jax.lax.fori_loop(0, count, lambda _, now: algorithm.train_iteration(now), state)

    @jax.jit
    def likeliest_action(params: Any, obs: Any) -> Any:
        mode = algorithm.actor.apply(params, obs[None], method="_action_dist").mode()[0]
        if is_ppo:
            return mode
        low, high = algorithm.actor.action_range
        return low + (jax.numpy.tanh(mode) + 1) * (high - low) / 2

    def act(obs: np.ndarray) -> Any:
        return np.asarray(likeliest_action(state.actor_ts.params, obs))[()]

    recorder.evaluate = lambda episodes: mean_return(gym.make(job["env"]), act, episodes)
    # With AVX-512, this is a little faster than XLA's default of 256.
    update = jax.jit(updated, compiler_options={"xla_cpu_prefer_vector_width": 512})
    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(options["seed"] or 0))
    in_an_iteration = algorithm.iteration_size if is_ppo else 1
    while not recorder.is_over():
        steps = min(STEPS_IN_A_CALL, options["steps"] - recorder.latest_steps())
        if job["goal"]:
            steps = job["goal"]["every"]
        elif len(recorder.steps) < 2:
            steps = 0
        state = jax.block_until_ready(update(state, max(1, steps // in_an_iteration)))
        recorder.add_update(int(state.global_step))
    recorder.print_result()


if __name__ == "__main__":
    main()
