"""Run the learning benchmark, which trains with the presets and scores each final policy.

    benchmarks/peers/run python -m benchmarks.learning [ALGO/ENV ...] [--jobs N]

Scores go to docs/results/data/learning.json, and their table into the docs.
"""

from __future__ import annotations

import multiprocessing
import statistics
import tempfile
from typing import Any, Callable, NamedTuple

import caffepg
from benchmarks import report
from benchmarks.learning import baselines
from caffepg.config import config_file
from caffepg.interop.compare.formatting import rounded


class Task(NamedTuple):
    target: float
    published: str = ""
    seeds: int = 5
    config: str | None = None  # in examples/, in place of a preset
    baseline: Callable[[], tuple[str, float]] | None = None  # which takes the target's place


TASKS = {
    "ppo/CartPole-v1": Task(495, "Zoo 500 (100k), CleanRL 490 (500k)"),
    "ppo/Acrobot-v1": Task(-85, "Zoo -73.5 (1M), CleanRL -86.4 (500k)"),
    "ppo/LunarLander-v3": Task(240, "Zoo 242.1 (v2, 1M)"),
    "ppo/Pendulum-v1": Task(-175, "Zoo -172.2 (100k)"),
    "ppo/MountainCar-v0": Task(-115, "Zoo -110.4 (1M), CleanRL -200 (500k)"),
    "ppo/Hopper-v5": Task(2400, "Zoo 2,410 (v3, 1M), CleanRL 2,383 (v4, 1M)", seeds=3),
    "ppo/HalfCheetah-v5": Task(4000, "Zoo 5,819 (v3, 1M), CleanRL 1,443 (v4, 1M)", seeds=3),
    "ppo/MountainCarContinuous-v0": Task(88, "Zoo 88.3 (20k)"),
    "ppo/CartPoleNoVel-v1": Task(495, "Zoo 500 (100k)", config="cartpole_no_velocity"),
    "ppo/PendulumNoVel-v1": Task(-218, "Zoo -217.9 (100k)", config="pendulum_no_velocity"),
    "ppo/popgym-RepeatFirstEasy-v0": Task(0.9, config="repeat_first"),
    "a2c/CartPole-v1": Task(495, "Zoo 500 (500k)"),
    "a2c/Acrobot-v1": Task(-90, "Zoo -83.4 (500k)"),
    "a2c/Pendulum-v1": Task(-200, "Zoo -163.0 (1M)"),
    "reinforce/CartPole-v1": Task(475),
    "qac/CartPole-v1": Task(475),
    "rloo/CartPole-v1": Task(475),
    "grpo/CartPole-v1": Task(475),
    "c51/CartPole-v1": Task(480, "CleanRL 481 (500k)"),
    "c51/Acrobot-v1": Task(-88, "CleanRL -87.7 (500k)"),
    "sac/Pendulum-v1": Task(-175, "Zoo -157 (20k)"),
    "sac/LunarLanderContinuous-v3": Task(200, "Zoo 260 (v2, 500k)"),
    "tqc/Pendulum-v1": Task(-175, "Zoo -151 (20k)"),
    "td3/Pendulum-v1": Task(-175, "Zoo -152 (20k)"),
    "td3/LunarLanderContinuous-v3": Task(200, "Zoo 207 (v2, 300k)"),
    "ddpg/Pendulum-v1": Task(-175, "Zoo -152 (20k)"),
    "dqn/CartPole-v1": Task(475, "Zoo 500 (50k)"),
    "dqn/Acrobot-v1": Task(-90, "Zoo -76.6 (100k)"),
    "trpo/Pendulum-v1": Task(-175, "Zoo -175 (100k)"),
    "reinforce/Sphere-v0": Task(0, config="sphere", baseline=baselines.sphere),
    "rloo/Sort-v0": Task(0, config="sort", baseline=baselines.sort),
    "grpo/Sort-v0": Task(0, config="sort", baseline=baselines.sort),
}


def score(job: tuple[str, int]) -> dict[str, Any]:
    (algorithm, env), seed = job[0].split("/"), job[1]
    task = TASKS[job[0]]
    config = task.config and report.ROOT / "examples" / f"{task.config}.yaml"
    env = (config and config_file.read(config).env) or env
    with tempfile.TemporaryDirectory() as folder:
        run = caffepg.train(algorithm, env, seed=seed, out=folder, config=config)
    episodes = baselines.EPISODES if task.baseline else 20
    mean = float(caffepg.evaluate(run.policy, env, episodes, seed=0).mean())
    print(f"{job[0]} seed {seed}: {mean:.2f}", flush=True)
    return {"seed": seed, "score": mean, "steps": run.metrics[-1]["time/total_timesteps"]}


def row(name: str, runs: list[dict[str, Any]]) -> list[str]:
    task, scores = TASKS[name], [run["score"] for run in runs]
    target = f"{task.target:,}"
    if task.baseline:
        what, least = task.baseline()
        target = f"{least:.2f}, {what}"
    taken = statistics.median(run["steps"] for run in runs)
    steps = f"{round(taken, -5 if taken > 95_000 else -4) // 1000:,.0f}k"
    figures = [f"**{rounded(statistics.median(scores))}**", report.each_of(scores)]
    return [*name.split("/"), steps, *figures, target, task.published]


def publish(results: dict[str, Any]) -> None:
    header = ["algorithm", "env", "steps", "median", "each seed", "target", "published"]
    report.table("learning", header, [row(x, results[x]) for x in TASKS if x in results])


def main() -> None:
    names, n_jobs = report.chosen_tasks(__doc__, TASKS, "ALGO/ENV")
    jobs = [(name, seed) for name in names for seed in range(TASKS[name].seeds)]
    with multiprocessing.Pool(n_jobs, maxtasksperchild=1) as pool:
        scores = pool.imap(score, jobs)
        for name in names:
            runs = [next(scores) for _ in range(TASKS[name].seeds)]
            publish(report.store("learning", name, runs))


if __name__ == "__main__":
    main()
