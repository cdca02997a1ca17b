"""Train entries of RL Baselines3 Zoo's files with caffepg and with Stable-Baselines3.

scripts/peers/run python scripts/benchmarks/zoo.py ZOO/hyperparams [ALGO/ENV ...]
"""

from __future__ import annotations

import argparse
from pathlib import Path

import comparison
import report

SEEDS = 5
TASKS = [
    f"{a}/{env}" for a in ("ppo", "a2c") for env in ("Pendulum-v1", "MountainCarContinuous-v0")
]


def cell(scores: list[float]) -> str:
    return f"**{report.median_of(scores)}** ({report.each_of(scores)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with ppo.yml and a2c.yml")
    parser.add_argument("tasks", nargs="*", metavar="ALGO/ENV", help="default: all of them")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    args = parser.parse_args()
    for name in args.tasks or TASKS:
        algorithm, env = name.split("/")
        options = comparison.options_for(algorithm, env, {}, args.folder / f"{algorithm}.yml")
        results = comparison.compare(algorithm, env, options, SEEDS, args.jobs)
        scores = [[run["score"] for run in results[side]] for side in comparison.LIBRARIES]
        stored = report.store("zoo", name, scores)
        rows = [[*task.split("/"), *map(cell, stored[task])] for task in TASKS if task in stored]
        report.table("zoo", ["file", "entry", "caffepg", "Stable-Baselines3"], rows)


if __name__ == "__main__":
    main()
