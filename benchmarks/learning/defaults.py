"""Measure what the defaults learn, on users' own envs in several units and on Gymnasium's envs.

benchmarks/peers/run python -m benchmarks.learning.defaults [units] [sb3] [scaling]
"""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import os
import tempfile
from statistics import median
from typing import Any, Callable, Sequence

import numpy as np

import caffepg
from benchmarks import report
from benchmarks.learning import own_envs
from caffepg.config.options import switched_off
from caffepg.config.settings import AgentSettings
from caffepg.interop.compare.formatting import rounded

SEEDS = range(5)
EPISODES = 20
STEPS = {"ppo": 30_000, "a2c": 50_000, "dqn": 60_000, "sac": 5_000, "td3": 5_000}
SMALL_NET = [32, 32]  # This is for SAC and TD3, whose default nets would take ten times as long.
DISCRETE = ("dqn",)
# The steps of each algorithm on each env, without the env's preset.
GYMNASIUM = {
    "CartPole-v1": {"ppo": 100_000, "a2c": 100_000, "dqn": 100_000},
    "Acrobot-v1": {"ppo": 100_000, "a2c": 100_000, "dqn": 100_000},
    "Pendulum-v1": {"ppo": 200_000, "a2c": 200_000, "sac": 15_000, "td3": 15_000},
    "LunarLander-v3": {"ppo": 200_000, "a2c": 200_000, "dqn": 100_000},
    "Hopper-v5": {"ppo": 100_000, "a2c": 100_000, "sac": 30_000, "td3": 30_000},
}
PAIRS = [(env, algorithm) for env in GYMNASIUM for algorithm in GYMNASIUM[env]]
KINDS = ("default", "unscaled")


def _score(algorithm: str, env: Any, **options: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        policy = caffepg.train(algorithm, env, out=folder, preset=False, **options).policy
    return float(caffepg.evaluate(policy, env, EPISODES).mean())


def _in_units(task: str, algorithm: str, units: str, seed: int) -> float:
    """Return the score in the task's ordinary units."""
    env = functools.partial(own_envs.make, task, units, algorithm in DISCRETE)
    net = {"net_arch": SMALL_NET} if algorithm in ("sac", "td3") else {}
    score = _score(algorithm, env, steps=STEPS[algorithm], seed=seed, **net)
    return score / own_envs.UNITS[units].reward_factor


def _in_sb3(task: str, algorithm: str, units: str, seed: int) -> float:
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    env = own_envs.make(task, units, algorithm in DISCRETE)
    net = {"net_arch": SMALL_NET} if algorithm in ("sac", "td3") else {}
    kind = getattr(stable_baselines3, algorithm.upper())
    model = kind("MlpPolicy", env, seed=seed, policy_kwargs=net).learn(STEPS[algorithm])
    total = 0.0
    for episode in range(EPISODES):
        obs, _ = env.reset(seed=episode)
        is_over = False
        while not is_over:
            obs, reward, *ends, _ = env.step(model.predict(obs, deterministic=True)[0])
            total += float(reward)
            is_over = any(ends)
    return total / EPISODES


def _on_gymnasium(env: str, algorithm: str, defaults: str, seed: int) -> float:
    options = switched_off(AgentSettings) if defaults == "unscaled" else {}
    if algorithm in ("sac", "td3"):
        options["net_arch"] = [64, 64]
    if algorithm == "td3" and defaults == "unscaled":
        options["action_noise"] = None
    return _score(algorithm, env, steps=GYMNASIUM[env][algorithm], seed=seed, **options)


def _measure(part: str, score: Callable[..., float], cases: Sequence[tuple[str, ...]]) -> Any:
    """Store the score of each seed for each case, and return all stored results."""
    jobs = [(*case, seed) for case in cases for seed in SEEDS]
    with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
        scores = np.reshape(pool.starmap(score, jobs, chunksize=1), (len(cases), -1))
    by_case = {"/".join(case): own.round(3).tolist() for case, own in zip(cases, scores)}
    return report.store("defaults", part, by_case)


def _cell(scores: Sequence[float]) -> str:
    return "{} ({} to {})".format(*(rounded(pick(scores)) for pick in (median, min, max)))


def _publish_units(results: dict[str, Any]) -> None:
    rows = []
    for task, algorithm in itertools.product(own_envs.TASKS, STEPS):
        ours = [results["units"][f"{task}/{algorithm}/{units}"] for units in own_envs.UNITS]
        theirs = results["sb3"][f"{task}/{algorithm}/ordinary"]
        others = " / ".join(rounded(median(scores)) for scores in ours[1:])
        rows.append([task, algorithm.upper(), _cell(ours[0]), others, rounded(median(theirs))])
    ordinary, *scaled = own_envs.UNITS
    header = ["task", "algorithm", ordinary, " / ".join(scaled), "Stable-Baselines3"]
    report.table("defaults units", header, rows)


def units() -> None:
    cases = list(itertools.product(own_envs.TASKS, STEPS, own_envs.UNITS))
    if "sb3" in (results := _measure("units", _in_units, cases)):
        _publish_units(results)


def sb3() -> None:
    cases = list(itertools.product(own_envs.TASKS, STEPS, ["ordinary"]))
    if "units" in (results := _measure("sb3", _in_sb3, cases)):
        _publish_units(results)


def _publish_scaling(results: dict[str, Any]) -> None:
    rows = []
    for env, algorithm in PAIRS:
        cells = [_cell(results["scaling"][f"{env}/{algorithm}/{kind}"]) for kind in KINDS]
        rows.append([env, algorithm.upper(), f"{GYMNASIUM[env][algorithm] // 1000}k", *cells])
    report.table("defaults scaling", ["env", "algorithm", "steps", *KINDS], rows)


def scaling() -> None:
    cases = [(*pair, kind) for pair in PAIRS for kind in KINDS]
    _publish_scaling(_measure("scaling", _on_gymnasium, cases))


if __name__ == "__main__":
    report.run_parts(__doc__, [units, sb3, scaling])
