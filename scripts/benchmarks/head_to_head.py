"""Run compare.py on the tasks of docs/comparison.md, and make one table and one figure.

scripts/peers/run python scripts/benchmarks/head_to_head.py [ALGO/ENV/STEPS ...] [--jobs N]
"""

from __future__ import annotations

import argparse

import comparison
import intervals
import report

from caffepg import algorithms
from caffepg.report import plots

SEEDS = 10
TASKS = (
    "ppo/CartPole-v1/100k",
    "ppo/CartPole-v1/50k",
    "a2c/CartPole-v1/100k",
    "ppo/Acrobot-v1/80k",
    "a2c/Acrobot-v1/80k",
    "ppo/Pendulum-v1/60k",
    "sac/HalfCheetah-v5/50k",
)
FEWER_SEEDS = {"sac/HalfCheetah-v5/50k": 3}


def publish(results: dict[str, comparison.Results]) -> None:
    rows = []
    for name, runs in results.items():
        ours, theirs = ([run["score"] for run in runs[library]] for library in comparison.LIBRARIES)
        mean, (_, low, high) = intervals.interval(ours)[0], intervals.interval(theirs)
        verdict = "**below**" if mean < low else "above" if mean > high else "inside"
        scores = [intervals.shown(ours, 1), intervals.shown(theirs, 1)]
        rows.append([*name.split("/"), len(ours), *scores, verdict])
    header = [
        "algorithm",
        "env",
        "steps",
        "seeds",
        "caffepg",
        "Stable-Baselines3",
        "ours, to their interval",
    ]
    report.table("comparison.md", "head to head", header, rows)


def draw(results: dict[str, comparison.Results]) -> None:
    drawing = plots.figure(2.4 * len(results), 5.2)
    columns = drawing.subplots(2, len(results), sharey="col", squeeze=False).T
    for (name, runs), column in zip(results.items(), columns):
        for axes, against in zip(column, ("steps", "seconds")):
            comparison.draw(axes, runs, against)
        column[0].set_title(name.replace("/", " "), fontsize=10)
        column[1].set_xlabel("seconds")
    for axes in columns[0]:
        axes.set_ylabel("mean return")
    drawing.legend(*columns[0][0].get_legend_handles_labels(), loc="outside lower center", ncol=2)
    plots.save(drawing, report.RESULTS / "head_to_head.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="ALGO/ENV/STEPS", help="default: all of them")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args = parser.parse_args()
    for name in args.tasks or TASKS:
        algorithm, env, steps = name.split("/")
        options = {**algorithms.preset(algorithm, env), "steps": 1000 * int(steps.rstrip("k"))}
        runs = comparison.compare(algorithm, env, options, FEWER_SEEDS.get(name, SEEDS), args.jobs)
        stored = report.store("head_to_head", name, runs)
        results = {task: stored[task] for task in TASKS if task in stored}
        publish(results)
        draw(results)


if __name__ == "__main__":
    main()
