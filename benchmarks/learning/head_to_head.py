"""Train caffepg and Stable-Baselines3 with the same settings, and compare how they learn.

benchmarks/peers/run python -m benchmarks.learning.head_to_head [ALGO/ENV/STEPS ...] [--jobs N]
"""

from __future__ import annotations

from typing import Any

from benchmarks import report
from benchmarks.peers import libraries
from caffepg import algorithms
from caffepg.interop.compare import comparison, intervals
from caffepg.report import plots

SEEDS = 10
# Each task has its preset, except for the steps and for these options.
TASKS: dict[str, dict[str, Any]] = {
    "ppo/CartPole-v1/50k": {},
    "a2c/CartPole-v1/100k": {},
    "ppo/Acrobot-v1/80k": {},
    "a2c/Acrobot-v1/80k": {},
    "ppo/Pendulum-v1/60k": {},
    "ppo/Hopper-v5/100k": {},
    "sac/HalfCheetah-v5/21k": {"net_arch": [64, 64], "batch_size": 128, "learning_rate": 1e-3},
}
MORE_SEEDS = {"sac/HalfCheetah-v5/21k": 32}
MEASURES = {
    "final score": lambda run: run["score"],
    "area under the curve": lambda run: intervals.area(run["steps"], run["returns"]),
}


def publish(stored: dict[str, comparison.Results]) -> None:
    results = {task: stored[task] for task in TASKS if task in stored}
    header = ["algorithm", "env", "steps", "seeds", "caffepg", "Stable-Baselines3"]
    for title, measure in MEASURES.items():
        rows, pairs = [], []
        for name, runs in results.items():
            ours, theirs = ([measure(run) for run in runs[side]] for side in comparison.LIBRARIES)
            pairs.append((ours, theirs))
            cells = [*map(intervals.shown, pairs[-1]), intervals.improvement(pairs[-1:])]
            rows.append([*name.split("/"), len(ours), *cells])
        rows.append(["all", "", "", "", "", "", f"**{intervals.improvement(pairs)}**"])
        report.table(title, [*header, "probability of improvement"], rows)
    draw(results)


def draw(results: dict[str, comparison.Results]) -> None:
    drawing = plots.figure(11, 5.4)
    for index, (name, runs) in enumerate(results.items()):
        axes = drawing.add_subplot(2, 4, index + 1)
        comparison.draw(axes, runs, "steps")
        axes.set_title(name.replace("/", " "), fontsize=10)
        axes.set_ylabel("mean return" if index % 4 == 0 else "")
    drawing.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncol=2)
    plots.save(drawing, report.RESULTS / "head_to_head.png")


def main() -> None:
    names, n_jobs = report.chosen_tasks(__doc__, TASKS, "ALGO/ENV/STEPS")
    for name in names:
        algorithm, env, steps = name.split("/")
        options = {**algorithms.preset(algorithm, env), **TASKS[name]}
        options["steps"] = 1000 * int(steps.rstrip("k"))
        seeds = MORE_SEEDS.get(name, SEEDS)
        runs = comparison.compare(algorithm, env, options, seeds, n_jobs, libraries.LAUNCHER)
        publish(report.store("head_to_head", name, runs))


if __name__ == "__main__":
    main()
