"""Runs one job of `race.run` in RLtools, whose PPO or SAC steps a Gymnasium env.

RLtools has no gradient clipping. Its FAST_TANH is x (27 + x²) / (27 + 9 x²), which differs from
tanh by up to 0.024.
"""

from __future__ import annotations

import importlib.util
import itertools
import json
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from caffepg.interop.compare.recorder import Recorder, mean_return

CACHE = Path(sys.prefix, "var")


class Rescaled(gym.Wrapper):
    """Scales actions from ±1 to the env's bounds."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        low, high = env.action_space.low, env.action_space.high
        self._centre, self._radius = (high + low) / 2, (high - low) / 2

    def step(self, action: Any) -> Any:
        return self.env.step(self._centre + self._radius * action)


def make_env(job: dict[str, Any], seed: int) -> gym.Env:
    """Return the env with action bounds of ±1, which RLtools requires.

    RLtools' PPO neither clips nor scales actions. So an env that clips its own actions only has to
    declare these bounds, which saves the time of a wrapper. SAC's actions lie within ±1.
    """
    env = gym.make(job["env"], disable_env_checker=True)
    if job["algorithm"] == "sac":
        env = Rescaled(env)
    env.action_space = gym.spaces.Box(-1, 1, env.action_space.shape)
    env.reset(seed=seed)
    return env


def offer_openblas() -> None:
    """Make RLtools' `-lblas` link scipy-openblas32, whose function names have a prefix."""
    spec = importlib.util.find_spec("scipy_openblas32")
    assert spec and spec.origin, "benchmarks/peers/run has scipy-openblas32"
    folder, link = Path(spec.origin).with_name("lib"), CACHE / "libblas.so"
    if not link.is_symlink():
        link.symlink_to(folder / "libscipy_openblas.so")
    renames = [f"-D{name}=scipy_{name}" for name in ("cblas_sgemm", "cblas_dgemm")]
    command = [os.environ.get("CXX", "g++"), *renames, f"-L{CACHE}", f"-Wl,-rpath,{folder}"]
    os.environ.update(RL_TOOLS_COMPILER=shlex.join(command), RL_TOOLS_DISABLE_MKL="1")
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # These would force an older kernel.
        os.environ.pop(name, None)


def _ppo_arguments(options: dict[str, Any]) -> dict[str, Any]:
    sizes = [options[name] for name in ("n_envs", "n_steps", "batch_size", "n_epochs")]
    return {
        "interface_name": "_".join(map(str, sizes)),
        "N_ENVIRONMENTS": options["n_envs"],
        "ON_POLICY_RUNNER_STEPS_PER_ENV": options["n_steps"],
        "BATCH_SIZE": options["batch_size"],
        "N_EPOCHS": options["n_epochs"],
        "ACTOR_ACTIVATION_FUNCTION": "FAST_TANH",
        "CRITIC_ACTIVATION_FUNCTION": "FAST_TANH",
        "INITIAL_ACTION_STD": 1.0,
        "LAMBDA": options["gae_lambda"],
        "EPSILON_CLIP": options["clip_range"],
        "ACTION_ENTROPY_COEFFICIENT": options["ent_coef"],
    }


def _sac_arguments(options: dict[str, Any]) -> dict[str, Any]:
    widths, batch = options["net_arch"] or [256, 256], options["batch_size"]
    if isinstance(widths, dict) or len(set(widths)) > 1:
        raise SystemExit(f"all hidden layers of RLtools' SAC have one width, unlike {widths}")
    if options["learning_starts"] < batch:
        raise SystemExit("RLtools' SAC needs learning_starts to be at least batch_size")
    of_each = {"BATCH_SIZE": batch, "HIDDEN_DIM": widths[0], "NUM_LAYERS": len(widths) + 1}
    of_each["POLYAK"] = 1 - options["tau"]
    return {
        **{f"{net}_{name}": x for net in ("ACTOR", "CRITIC") for name, x in of_each.items()},
        "interface_name": "_".join(map(str, [*widths, batch])),
        "N_WARMUP_STEPS": options["learning_starts"],
        "REPLAY_BUFFER_CAP": options["buffer_size"],
        "ALPHA": 1.0,
    }


def compiled(job: dict[str, Any]) -> Any:
    """Return RLtools' module, which it compiles for each set of options and keeps in CACHE."""
    CACHE.mkdir(exist_ok=True)
    tempfile.tempdir = str(CACHE)
    offer_openblas()
    import rltools

    options = job["options"]
    seeds = itertools.count(1000 * (options["seed"] or 0))
    arguments = _sac_arguments if job["algorithm"] == "sac" else _ppo_arguments
    return getattr(rltools, job["algorithm"].upper())(
        lambda: make_env(job, next(seeds)),
        force_blas=True,
        enable_evaluation=False,
        STEP_LIMIT=10**9,
        GAMMA=options["gamma"],
        OPTIMIZER_ALPHA=options["learning_rate"] or 3e-4,
        **arguments(options),
    )


def main() -> None:
    job = json.loads(sys.argv[1])
    options, recorder, began = job["options"], Recorder(job), time.time()
    module = compiled(job)
    recorder.add_compilation(began, time.time())
    state = module.State(options["seed"] or 0)
    recorder.evaluate = lambda episodes: mean_return(
        make_env(job, 0), lambda obs: state.action(obs.astype(np.float32)), episodes
    )
    steps, steps_in_a_call = 0, options["n_envs"] * options.get("train_freq", options["n_steps"])
    while not recorder.is_over():
        while not recorder.is_due(steps):
            state.step()
            steps += steps_in_a_call
        recorder.add_update(steps)
    recorder.print_result()


if __name__ == "__main__":
    main()
