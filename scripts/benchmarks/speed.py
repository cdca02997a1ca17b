"""The speed benchmark. Run it on an idle machine; docs/speed.md has the method.

scripts/run python scripts/benchmarks/speed.py [race] [recurrent] [floor] [growth] [memory] [start]
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from functools import partial
from statistics import median
from typing import Any, Callable, Iterable

import gymnasium as gym
import numpy as np
import race as racing
import report

from caffepg.report import plots
from caffepg.training.trainer import in_memory

REPEATS = 5
CORE = [max(os.sched_getaffinity(0))]
CARTPOLE = "CartPole-v1"


def _ppo(*sizes: int, **more: Any) -> dict[str, Any]:
    return {**dict(zip(("n_envs", "n_steps", "batch_size", "n_epochs"), sizes)), **more}


# Each task: the algorithm, the env, the options, and the steps of caffepg, Stable-Baselines3 and
# SBX. The last two are mostly timed on shorter runs, which keeps the benchmark short.
TASKS = {
    "PPO 1 x 2048 / 64 / 10": ("ppo", CARTPOLE, _ppo(1, 2048, 64, 10), 100_000, 8_192, 100_000),
    "PPO 8 x 32 / 256 / 20": ("ppo", CARTPOLE, _ppo(8, 32, 256, 20), 100_000, 8_000, 8_000),
    "PPO 4 x 128 / 128 / 4": ("ppo", CARTPOLE, _ppo(4, 128, 128, 4), 100_000, 10_000, 8_000),
    "PPO 64 x 128 / 1024 / 4": ("ppo", CARTPOLE, _ppo(64, 128, 1024, 4), 100_000, 57_344, 57_344),
    "A2C 8 x 5": ("a2c", CARTPOLE, {"n_envs": 8, "n_steps": 5}, 100_000, 10_000, 0),
    "PPO 8 x 256 / 256 / 10, HalfCheetah, 256-256": (
        *("ppo", "HalfCheetah-v5", _ppo(8, 256, 256, 10, net="wide")),
        *(8_192, 8_192, 8_192),
    ),
}


def race(names: Iterable[str] = TASKS) -> None:
    for name in names:
        algorithm, env, options, steps, sb3_steps, sbx_steps = TASKS[name]
        entries = {"caffepg": ("caffepg", {}), "sb3": ("sb3", {"steps": sb3_steps})}
        if sbx_steps:  # it has no A2C
            entries["sbx"] = ("sbx", {"steps": sbx_steps})
        if env == CARTPOLE:
            entries["native"] = ("caffepg", {"native_vector": True, "steps": 40_000})
        runs: dict[str, list[Any]] = {entry: [] for entry in entries}
        for seed in range(REPEATS):
            for entry, (library, own) in entries.items():
                settings = {**options, "steps": steps, "seed": seed, **own}
                result = racing.run(library, algorithm, env, settings, cores=CORE)
                result["first"] = result["seconds"][0]
                keys = ("steady", "total", "first", "peak_mb")
                runs[entry].append({key: round(result[key], 2) for key in keys})
        stored = report.store("speed", name, runs)
        _publish_race({task: stored[task] for task in TASKS if task in stored})


def _publish_race(results: dict[str, Any]) -> None:
    def cell(runs: Any, entry: str, key: str, form: str) -> str:
        return format(median(run[key] for run in runs[entry]), form) if entry in runs else ""

    def ratios(runs: Any, entry: str) -> list[float]:
        pairs = zip(runs.get(entry, []), runs["sb3"])
        return [ours["steady"] / theirs["steady"] for ours, theirs in pairs]

    def times(runs: Any, entry: str) -> str:
        return report.times(ratios(runs, entry), 1) if entry in runs else ""

    steady, whole = [], []
    for name, runs in results.items():
        speeds = [cell(runs, entry, "steady", ",.0f") for entry in ("sb3", "sbx", "caffepg")]
        steady.append([name, *speeds, times(runs, "sbx"), f"**{times(runs, 'caffepg')}**"])
        columns = [("total", ".1f", ["caffepg", "sbx"]), ("first", ".1f", racing.NAMES)]
        columns.append(("peak_mb", ".0f", racing.NAMES))
        cells = [
            " / ".join(cell(runs, e, key, f) or "-" for e in entries) for key, f, entries in columns
        ]
        whole.append(
            [name, f"{TASKS[name][3]:,} / {TASKS[name][5]:,}".replace("/ 0", "/ -"), *cells]
        )
    for name, runs in results.items():
        if "native" in runs:
            speed = cell(runs, "native", "steady", ",.0f")
            steady.append([f"{name}, native vector env", "", "", speed, "", times(runs, "native")])
    header = ["task", "SB3", "SBX", "caffepg", "SBX over SB3", "caffepg over SB3"]
    report.table("speed.md", "steady", header, steady)
    header = ["task", "steps: caffepg / SBX", "whole process, s: caffepg / SBX"]
    header += ["first update, s: caffepg / SB3 / SBX", "peak MB: caffepg / SB3 / SBX"]
    report.table("speed.md", "whole", header, whole)

    drawing = plots.figure(8, 3.8)
    axes, places = drawing.add_subplot(), np.arange(len(results))
    for index, (entry, label) in enumerate(racing.NAMES.items()):
        found = [median(ratios(runs, entry) or [np.nan]) for runs in results.values()]
        bars = axes.barh(places + 0.27 * (index - 1), found, 0.27, label=label)
        axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    axes.set_yticks(places, [name.replace(", ", "\n", 1) for name in results])
    axes.set_title("Training speed on one core (envs x steps / batch / epochs)", fontsize=10)
    axes.set(
        xlabel="steady steps per second, over Stable-Baselines3's", ylim=(len(places) - 0.5, -0.5)
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    plots.save(drawing, report.RESULTS / "speed.png")


def recurrent() -> None:
    """Two LSTM-64 towers, beside sb3-contrib's RecurrentPPO."""
    entries: dict[str, tuple[str, dict[str, Any]]] = {
        "sb3-contrib": ("sb3", {"steps": 4_096}),
        "caffepg, stock layers": ("caffepg", {"steps": 4_096, "fast": False}),
        "caffepg": ("caffepg", {"steps": 4_096}),
    }
    speeds: dict[str, list[float]] = {entry: [] for entry in entries}
    for seed in range(REPEATS):
        for entry, (library, own) in entries.items():
            settings = _ppo(8, 32, 256, 20, net="lstm", seed=seed, **own)
            result = racing.run(library, "ppo", CARTPOLE, settings, cores=CORE)
            speeds[entry].append(round(result["steady"], 1))
    report.store("speed", "recurrent", speeds)
    rows = []
    for entry, own_speeds in speeds.items():
        ratios = np.divide(own_speeds, speeds["sb3-contrib"]).tolist()
        shown = report.times(ratios, 1) if entry != "sb3-contrib" else ""
        rows.append([entry, f"{median(own_speeds):,.0f}", shown])
    report.table("speed.md", "recurrent", ["", "steps per second", "over sb3-contrib"], rows)


def _time_calls(owner: Any, method: str, totals: dict[str, float], key: str) -> None:
    function = getattr(owner, method)

    def timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        totals[key] += time.perf_counter() - began
        return result

    setattr(owner, method, timed)


def _seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - began) / repeats


def _env_floor(name: str) -> float:
    env = gym.make(name, disable_env_checker=True)
    env.reset(seed=0)
    actions = [np.asarray(env.action_space.sample()) for _ in range(2000)]
    actions = [action if action.ndim else action.item() for action in actions]
    return _seconds(lambda: [any(env.step(a)[2:4]) and env.reset() for a in actions]) / len(actions)


def _product_floor(trainer: Any) -> float:
    """The matrix products for one env step, through numpy: acting, the values, and each epoch."""
    s, batch, total = trainer.settings, trainer.parts.learner.size, 0.0
    for name, w in trainer.parts.model.params.items():
        if w.ndim == 2:
            x, dy = np.ones((batch, w.shape[1]), "f4"), np.ones((batch, len(w)), "f4")
            products = [(x, w.T), (dy.T, x), (dy, w), (np.ones((s.n_envs, x.shape[1]), "f4"), w.T)]
            forward, weights, inputs, act = (_seconds(partial(np.dot, *p), 100) for p in products)
            backward = weights + (0 if "fc1" in name else inputs)
            total += getattr(s, "n_epochs", 1) * (forward + backward) / batch
            total += forward / batch if name.startswith("v") else act / s.n_envs
    return total


def floor() -> None:
    rows = []
    for name, (algorithm, env, options, steps, _, _) in TASKS.items():
        samples = []
        with in_memory(algorithm, env, threads=1, **options) as trainer:
            spent = dict.fromkeys(("envs", "collect", "solver"), 0.0)
            collector, learner = trainer.parts.collector, trainer.parts.learner
            _time_calls(collector.slots.pool, "step", spent, "envs")
            _time_calls(collector.slots.pool, "restart", spent, "envs")
            _time_calls(collector, "collect", spent, "collect")
            for method in ("_forward_to_losses", "_learn", "step"):
                _time_calls(learner, method, spent, "solver")
            _time_calls(learner.net, "feed", spent, "solver")
            trainer.update()
            for _ in range(REPEATS):
                spent.update(dict.fromkeys(spent, 0.0))
                first, total = trainer.steps, 0.0
                while trainer.steps < first + steps // 12:
                    total += _seconds(trainer.update)
                envs, collect, solver = spent.values()
                parts = [total, envs, collect - envs, solver, total - collect - solver]
                per_step = [part / (trainer.steps - first) for part in parts]
                samples.append([*per_step, _env_floor(env), _product_floor(trainer)])
        microseconds = (1e6 * np.median(samples, axis=0)).round(1).tolist()
        report.store("speed", f"floor: {name}", microseconds)
        rows.append([name, *microseconds])
    header = ["task", "all", "envs", "acting", "Caffe's solver", "the rest"]
    report.table("speed.md", "floor", [*header, "floor: envs", "floor: products"], rows)


def growth() -> None:
    sizes = {
        "8 x 1280 / 128": (8, 1280, 128),
        "10 times the slots": (80, 1280, 128),
        "10 times the rollout": (8, 12_800, 128),
        "10 times the batch": (8, 1280, 1280),
    }
    runs: dict[str, list[Any]] = {name: [] for name in sizes}
    for _ in range(3):
        for name, size in sizes.items():
            options = _ppo(*size, 4, steps=max(2 * size[0] * size[1], 60_000))
            result = racing.run("caffepg", "ppo", CARTPOLE, options, cores=CORE)
            runs[name].append([round(1e6 / result["steady"], 1), round(result["peak_mb"])])
    report.store("speed", "growth", runs)
    rows = [[name, *(f"{x:g}" for x in np.median(found, axis=0))] for name, found in runs.items()]
    report.table("speed.md", "growth", ["PPO, 4 epochs", "µs for each step", "peak MB"], rows)


def memory() -> None:
    rows = []
    for steps in (100_000, 1_000_000):
        result = racing.run("caffepg", "ppo", CARTPOLE, _ppo(8, 32, 256, 20, steps=steps))
        rows.append([f"{steps:,}", f"{result['peak_mb']:.1f}"])
    report.store("speed", "memory", rows)
    report.table("runs.md", "memory", ["steps", "peak MB"], rows)


def start() -> None:
    command = [os.path.join(os.path.dirname(sys.executable), "caffepg"), "--help"]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    seconds = [round(_seconds(run), 3) for _ in range(REPEATS)]
    report.store("speed", "help", seconds)
    report.table(
        "speed.md", "start", ["command", "seconds"], [["`caffepg --help`", median(seconds)]]
    )


if __name__ == "__main__":
    report.run_parts(__doc__, [race, recurrent, floor, growth, memory, start])
