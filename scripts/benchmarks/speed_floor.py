"""Where a step's time goes, beside the least that its env and its matrix products could take."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, Iterator

import gymnasium as gym
import numpy as np
import product_rate
import report
from speed_tasks import CORE, TASKS, TURNS, Task

from caffepg.training.trainer import in_memory

_SECONDS_IN_A_TURN = 0.2


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORE)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def flops_in_a_step(trainer: Any) -> int:
    """One forward pass to act or to value. Then in each epoch a forward pass, the weights'
    gradients, and the inputs' gradients, which the first layers do not need."""
    epochs, total = getattr(trainer.settings, "n_epochs", 1), 0
    for name, weights in trainer.components.model.params.items():
        if weights.ndim == 2:
            total += 2 * weights.size * (1 + epochs * (2 if "fc1" in name else 3))
    return total


def _env_seconds(name: str) -> float:
    env = gym.make(name, disable_env_checker=True)
    env.reset(seed=0)
    drawn = [np.asarray(env.action_space.sample()) for _ in range(2000)]
    actions = [action if action.ndim else action.item() for action in drawn]
    began = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return (time.perf_counter() - began) / len(actions)


def _time_calls(owner: Any, method: str, totals: dict[str, float], key: str) -> None:
    function = getattr(owner, method)

    def timed(*arguments: Any, **named: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments, **named)
        totals[key] += time.perf_counter() - began
        return result

    setattr(owner, method, timed)


def _measure(task: Task) -> tuple[list[float], int]:
    """The seconds of each part of a step and of the env alone, and the step's FLOPs."""
    samples = []
    with in_memory(task.algorithm, task.env, threads=1, **task.options) as trainer:
        spent = dict.fromkeys(("envs", "collect", "learner"), 0.0)
        collector = trainer.components.collector
        for method in ("step", "restart"):
            _time_calls(collector.slots.vec_env, method, spent, "envs")
        _time_calls(collector, "collect", spent, "collect")
        for method in ("forward", "backward", "step"):
            _time_calls(trainer.components.learner, method, spent, "learner")
        trainer.update()
        for _ in range(TURNS):
            spent.update(dict.fromkeys(spent, 0.0))
            first, total, began = trainer.steps, 0.0, time.perf_counter()
            while total < _SECONDS_IN_A_TURN:
                trainer.update()
                total = time.perf_counter() - began
            assert all(spent.values()), f"a timed method was not called: {spent}"
            envs, collect, learner = spent.values()
            parts = [total, envs, collect - envs, learner, total - collect - learner]
            steps = trainer.steps - first
            samples.append([*(part / steps for part in parts), _env_seconds(task.env)])
        return np.median(samples, axis=0).tolist(), flops_in_a_step(trainer)


def floor() -> None:
    measured, rates = {}, []
    with _one_core():
        for name, task in TASKS.items():
            if task.options.get("net") != "lstm":
                measured[name] = _measure(task)
                rates.append(product_rate.measured())
    rate, kernel = max(rates)
    microseconds = {
        name: [round(1e6 * part, 1) for part in (*parts, flops / rate / 1e9)]
        for name, (parts, flops) in measured.items()
    }
    flops = {name: count for name, (_, count) in measured.items()}
    raw = {"gflops": rate, "kernel": kernel, "flops": flops, "microseconds": microseconds}
    report.store("speed", "floor", raw)
    header = ["task", "all", "envs", "acting", "the learner", "the rest", "floor: envs"]
    header.append(f"floor: products at {rate:.0f} GFLOP/s")
    report.table("speed.md", "floor", header, [[name, *row] for name, row in microseconds.items()])
