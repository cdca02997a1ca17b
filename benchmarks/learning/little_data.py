"""Measures hindsight replay, demonstrations, fine-tuning a clone, DroQ and TQC, with five seeds.

benchmarks/peers/run python -m benchmarks.learning.little_data [PART ...]
"""

from __future__ import annotations

import functools
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, Callable, NamedTuple

import gymnasium as gym
import numpy as np
import yaml

import caffepg
from benchmarks import report
from benchmarks.learning.goal_envs import fetch_reach
from benchmarks.peers import libraries
from benchmarks.speed.tasks import CORE, PENDULUM, TURNS
from caffepg.data.logs import NAMES
from examples.reach import controller

SEEDS = range(5)
BITS = "benchmarks.learning.goal_envs:Bits-v0"
CAR = "MountainCarContinuous-v0"
SMALL: dict[str, Any] = {"net_arch": [64, 64], "batch_size": 128, "learning_rate": 1e-3}
_OF_BITS = {**SMALL, "learning_starts": 500, "gamma": 0.95, "target_update_interval": 500}
_OF_BITS.update(exploration_initial_eps=0.5, exploration_final_eps=0.5, train_freq=2)
_OF_FETCH = {**SMALL, "learning_starts": 500, "gamma": 0.95}
_EPISODES = 50
Task = Callable[[int], Any]


def _in_parallel(cases: dict[str, Task]) -> dict[str, list[Any]]:
    with ProcessPoolExecutor(2) as pool:
        futures = {name: [pool.submit(task, x) for x in SEEDS] for name, task in cases.items()}
        return {name: [future.result() for future in own] for name, own in futures.items()}


def _curve(algorithm: str, env: Any, seed: int, checks: int, **options: Any) -> list[list[float]]:
    """Train, and return the steps, the mean return and the share of successes of each check."""
    every = options["steps"] // checks
    with tempfile.TemporaryDirectory() as out:
        options = {"n_eval_episodes": _EPISODES, "eval_freq": every, **options}
        run = caffepg.train(algorithm, env, out=out, seed=seed, preset=False, threads=1, **options)
        rows = [row for row in run.metrics if "eval/mean_reward" in row]
    names = ("time/total_timesteps", "eval/mean_reward", "eval/success_rate")
    return [[row.get(name, 0) for name in names] for row in rows]


def _steps_to(curves: list[Any], column: int, goal: float) -> str:
    firsts = [next((row[0] for row in own if row[column] >= goal), None) for own in curves]
    return " / ".join("never" if steps is None else f"{steps:,.0f}" for steps in firsts)


def hindsight() -> None:
    cases: dict[str, Task] = {}
    for name, algorithm, env, options in (
        ("15 bits, DQN", "dqn", BITS, {**_OF_BITS, "steps": 40_000}),
        ("FetchReach, SAC", "sac", fetch_reach, {**_OF_FETCH, "steps": 6_000}),
    ):
        for her in (True, False):
            task = functools.partial(_curve, algorithm, env, checks=4, her=her, **options)
            cases[f"{name}, {'with' if her else 'without'} `her`"] = task
    results = _in_parallel(cases)
    report.store("little_data", "hindsight", results)
    rows = [
        [name, report.each_of([own[-1][2] for own in curves]), _steps_to(curves, 2, 0.9)]
        for name, curves in results.items()
    ]
    report.table("hindsight", ["task", "share of successes at the end", "steps to 90%"], rows)


def race() -> None:
    goal = {"score": 0.9, "every": 2000, "episodes": _EPISODES}
    results: dict[str, list[Any]] = {"caffepg": [], "sb3": []}
    for seed in SEEDS:
        for library, runs in results.items():
            options = {**_OF_BITS, "her": True, "steps": 60_000, "seed": seed}
            found = libraries.run(library, "dqn", BITS, options, cores=CORE, goal=goal)
            runs.append([round(found["seconds"][-1], 2), found["steps"][-1], found["is_solved"]])
    report.store("little_data", "race", results)
    rows = [
        [
            libraries.LIBRARIES[library].title,
            " / ".join(
                f"{seconds:.1f}" if is_solved else "never" for seconds, _, is_solved in runs
            ),
            f"{median(seconds for seconds, *_ in runs):.1f}",
            f"{median(steps for _, steps, _ in runs):,}",
        ]
        for library, runs in results.items()
    ]
    report.table("hindsight race", ["library", "seconds, by seed", "median", "median steps"], rows)


def _pushing(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Push the car, with some noise, the way that it rolls."""
    return 0.7 * np.sign(obs[1:]) + rng.normal(0, 0.1, 1)


class Controlled(NamedTuple):
    controller: Callable[[Any, np.random.Generator], np.ndarray]
    failure: float  # An episode has succeeded if its return is higher.
    episodes: int  # in each check
    gamma: float


CONTROLLED = {
    CAR: Controlled(_pushing, failure=0, episodes=10, gamma=0.99),
    "Reach-v0": Controlled(lambda obs, _: controller(obs), failure=-40, episodes=50, gamma=0.95),
}


def _logs(name: str) -> dict[str, Any]:
    """Return 25 episodes of an env's controller."""
    env = gym.make(name)
    rng = np.random.default_rng(0)
    rows = []
    for episode in range(25):
        obs = env.reset(seed=episode)[0]
        terminated = truncated = False
        while not (terminated or truncated):
            action = CONTROLLED[name].controller(obs, rng).clip(-0.99, 0.99)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, terminated, truncated))
            obs = next_obs
    return dict(zip(NAMES, map(list, zip(*rows))))


class _Successes(caffepg.Callback):
    """Notes the share of episodes that succeed, at the start and with each row of metrics."""

    def __init__(self, env: str) -> None:
        self.shares: list[float] = []
        self._env = env

    def on_start(self, agent: caffepg.Agent) -> None:
        self.on_update(agent, {})

    def on_update(self, agent: caffepg.Agent, metrics: dict[str, float]) -> None:
        task = CONTROLLED[self._env]
        returns = caffepg.evaluate(agent.policy, self._env, task.episodes)
        self.shares.append(float(np.mean(returns > task.failure)))


def _from_clone(env: str, seed: int, **options: Any) -> list[float]:
    logs = _logs(env)
    successes = _Successes(env)
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder, "clone")
        net: dict[str, Any] = {"net": "sac", "squash": True, "seed": seed, **SMALL}
        with caffepg.Agent(env, outputs=["policy"], **net) as agent:
            samples = agent.samples(logs["obs"], logs["actions"])
            for _ in range(200):
                for batch in agent.batches(samples):
                    batch.backward(np.ones(len(batch)))
                    agent.step()
            agent.save(clone)
        options.update(start_from=clone, batch_size=128, log_freq=1000, steps=25_000, seed=seed)
        options["gamma"] = CONTROLLED[env].gamma
        caffepg.train("sac", env, out=Path(folder, "run"), callback=successes, **options)
    return successes.shares


def logged() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "demos.npz")
        np.savez(path, **_logs(CAR))
        options = {**SMALL, "steps": 15_000, "checks": 1, "n_eval_episodes": 20}
        alone = functools.partial(_curve, "sac", CAR, **options)
        results = _in_parallel({"SAC": alone, "with `demos`": functools.partial(alone, demos=path)})
    report.store("little_data", "demos", results)
    rows = [[name, report.each_of([own[-1][1] for own in x])] for name, x in results.items()]
    report.table("demos", ["", "score, by seed"], rows)


def clone() -> None:
    cases: dict[str, Task] = {}
    for env in CONTROLLED:
        cases[env] = functools.partial(_from_clone, env)
        unprotected = functools.partial(_from_clone, env, critic_warmup=0, ent_coef="auto_1")
        cases[f"{env}, unprotected"] = unprotected
    results = _in_parallel(cases)
    report.store("little_data", "clone", results)
    rows = [
        [name, *(report.each_of([pick(own) for own in runs]) for pick in (_first, min, _last))]
        for name, runs in results.items()
    ]
    report.table("clone", ["share of successes", "the clone", "the lowest", "at the end"], rows)


def _first(values: list[float]) -> float:
    return values[0]


def _last(values: list[float]) -> float:
    return values[-1]


def critics() -> None:
    droq = yaml.safe_load((report.ROOT / "examples" / "droq.yaml").read_text())
    options = {**SMALL, "n_eval_episodes": 20}
    results = _in_parallel(
        {
            "SAC": functools.partial(_curve, "sac", PENDULUM, checks=16, steps=8000, **options),
            "TQC": functools.partial(_curve, "tqc", PENDULUM, checks=16, steps=8000, **options),
            "DroQ": functools.partial(
                _curve, "sac", PENDULUM, checks=6, steps=3000, **options, **droq
            ),
        }
    )
    report.store("little_data", "critics", results)
    rows = [[name, _steps_to(curves, 1, -200)] for name, curves in results.items()]
    report.table("critics", ["", "env steps to -200, by seed"], rows)


def costs() -> None:
    cases: dict[str, Any] = {
        "SAC": ("sac", {}),
        "SAC with `layer_norm` and `dropout_rate`": (
            "sac",
            {"layer_norm": True, "dropout_rate": 0.01},
        ),
        "TQC": ("tqc", {}),
    }
    speeds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(TURNS):
        for name, (algorithm, own) in cases.items():
            options = {**SMALL, **own, "steps": 10**9}
            found = libraries.run(
                "caffepg", algorithm, PENDULUM, options, cores=CORE, steady_seconds=1
            )
            speeds[name].append(round(found["steady"]))
    report.store("little_data", "costs", speeds)
    rows = [
        [name, report.times([plain / own for plain, own in zip(speeds["SAC"], found)], 2)]
        for name, found in list(speeds.items())[1:]
    ]
    report.table("critic costs", ["", "time of a step, over plain SAC's"], rows)


if __name__ == "__main__":
    report.run_parts(__doc__, [hindsight, race, logged, clone, critics, costs])
