"""Runs one job of ../benchmarks/race.py in RLtools, whose PPO in C++ steps a Gymnasium env.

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
from recorder import Recorder

CACHE = Path(sys.prefix, "var")


def make_env(name: str, seed: int) -> gym.Env:
    """Return the env with action bounds of ±1, which RLtools requires.

    RLtools neither clips nor scales actions. So an env that clips its own actions only has to
    declare these bounds, which saves the time of a wrapper that rescales.
    """
    env = gym.make(name, disable_env_checker=True)
    env.action_space = gym.spaces.Box(-1, 1, env.action_space.shape)
    env.reset(seed=seed)
    return env


def offer_openblas() -> None:
    """Make RLtools' `-lblas` link scipy-openblas32, whose function names have a prefix."""
    spec = importlib.util.find_spec("scipy_openblas32")
    assert spec and spec.origin, "scripts/peers/run has scipy-openblas32"
    folder, link = Path(spec.origin).with_name("lib"), CACHE / "libblas.so"
    if not link.is_symlink():
        link.symlink_to(folder / "libscipy_openblas.so")
    renames = [f"-D{name}=scipy_{name}" for name in ("cblas_sgemm", "cblas_dgemm")]
    command = [os.environ.get("CXX", "g++"), *renames, f"-L{CACHE}", f"-Wl,-rpath,{folder}"]
    os.environ.update(RL_TOOLS_COMPILER=shlex.join(command), RL_TOOLS_DISABLE_MKL="1")
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # These would force an older kernel.
        os.environ.pop(name, None)


def compiled(job: dict[str, Any]) -> Any:
    """Return RLtools' PPO module, which it compiles for each set of options and keeps in CACHE."""
    CACHE.mkdir(exist_ok=True)
    tempfile.tempdir = str(CACHE)
    offer_openblas()
    import rltools

    options = job["options"]
    sizes = [options[name] for name in ("n_envs", "n_steps", "batch_size", "n_epochs")]
    seeds = itertools.count(1000 * (options["seed"] or 0))
    return rltools.PPO(
        lambda: make_env(job["env"], next(seeds)),
        interface_name="_".join(map(str, sizes)),
        force_blas=True,
        enable_evaluation=False,
        STEP_LIMIT=10**9,
        N_ENVIRONMENTS=options["n_envs"],
        ON_POLICY_RUNNER_STEPS_PER_ENV=options["n_steps"],
        BATCH_SIZE=options["batch_size"],
        N_EPOCHS=options["n_epochs"],
        ACTOR_ACTIVATION_FUNCTION="FAST_TANH",
        CRITIC_ACTIVATION_FUNCTION="FAST_TANH",
        INITIAL_ACTION_STD=1.0,
        GAMMA=options["gamma"],
        LAMBDA=options["gae_lambda"],
        EPSILON_CLIP=options["clip_range"],
        ACTION_ENTROPY_COEFFICIENT=options["ent_coef"],
        OPTIMIZER_ALPHA=options["learning_rate"] or 3e-4,
    )


def score(state: Any, job: dict[str, Any]) -> float:
    """Return the mean return on the episodes that `caffepg.evaluate` plays."""
    env, total = make_env(job["env"], 0), 0.0
    for seed in range(job["episodes"]):
        obs, over = env.reset(seed=seed)[0], False
        while not over:
            obs, reward, *flags, _ = env.step(state.action(obs.astype(np.float32)))
            total, over = total + float(reward), any(flags)
    return total / job["episodes"]


def main() -> None:
    job = json.loads(sys.argv[1])
    options, recorder, began = job["options"], Recorder(job), time.time()
    module = compiled(job)
    recorder.add_compilation(began, time.time())
    state = module.State(options["seed"] or 0)
    while not recorder.is_over():
        state.step()
        recorder.add_update(recorder.latest_steps() + options["n_envs"] * options["n_steps"])
    recorder.print_result(score(state, job) if job["episodes"] else None)


if __name__ == "__main__":
    main()
