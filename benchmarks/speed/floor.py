"""Splits a step's time, and finds the least that its matrix products could take."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, Iterator

import numpy as np

from benchmarks import report
from benchmarks.speed import product_rate
from benchmarks.speed.tasks import CORE, TASKS, TURNS, Task
from caffepg.interop.compare.peer_options import unscaled
from caffepg.training.opening import in_memory

_SECONDS_IN_A_TURN = 0.2


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORE)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _flops_in_a_step(trainer: Any) -> int:
    """Return the FLOPs of the products for one env step.

    A step needs one forward pass to act or to value. In each epoch it needs a forward pass, the
    parameters' gradients, and the inputs' gradients, which the first layers do not need.
    """
    epochs, forward, training = getattr(trainer.settings, "n_epochs", 1), 0, 0
    for name, matrix in trainer.agent.model.params.items():
        if matrix.ndim == 2:
            forward += 2 * matrix.size
            training += 2 * matrix.size * epochs * (2 if "fc1" in name else 3)
    return forward + training


def _time_calls(owner: Any, method: str, totals: dict[str, float], key: str) -> None:
    function = getattr(owner, method)

    def timed(*arguments: Any, **named: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments, **named)
        totals[key] += time.perf_counter() - began
        return result

    setattr(owner, method, timed)


def _measure(task: Task) -> tuple[list[float], int]:
    """Return the seconds of a step and of each of its parts, and its FLOPs."""
    samples = []
    with in_memory(task.algorithm, task.env, threads=1, **unscaled(task.options)) as trainer:
        trainer.update()
        collector, solver = (
            trainer.agent._collector,
            trainer.agent._learner.optimizer.solver,
        )
        timed: dict[str, list[tuple[Any, str]]] = {
            "envs": [(collector.slots.vec_env, "step"), (collector.slots.vec_env, "restart")],
            "collect": [(collector, "collect")],
            "values": [(trainer.agent, "log_probs"), (trainer.agent, "advantages")],
            "caffe": [(solver.net, "_forward"), (solver.net, "_backward"), (solver, "_update")],
        }
        spent = dict.fromkeys(timed, 0.0)
        for key, methods in timed.items():
            for owner, method in methods:
                _time_calls(owner, method, spent, key)
        for _ in range(3):  # The update is recorded again, now with the timers.
            trainer.update()
        for _ in range(TURNS):
            spent.update(dict.fromkeys(spent, 0.0))
            first, total, began = trainer.steps, 0.0, time.perf_counter()
            while total < _SECONDS_IN_A_TURN:
                trainer.update()
                total = time.perf_counter() - began
            assert all(spent.values()), f"a timed method was not called: {spent}"
            envs, collect, values, caffe = spent.values()
            parts = [total, envs, collect - envs, values, caffe, total - collect - values - caffe]
            steps = trainer.steps - first
            samples.append([part / steps for part in parts])
        return np.median(samples, axis=0).tolist(), _flops_in_a_step(trainer)


def floor() -> None:
    measured, rates = {}, []
    with _one_core():
        for name, task in TASKS.items():
            if task.options.get("net") != "lstm":
                measured[name] = _measure(task)
                rates.append(product_rate.measured())
    rate, kernel = max(rates)
    steps = {}
    for name, (parts, flops) in measured.items():
        products = flops / rate / 1e9
        steps[name] = [round(1e6 * part, 1) for part in (*parts, products)]
    flops_by_task = {name: counts for name, (_, counts) in measured.items()}
    raw = {"gflops": rate, "kernel": kernel, "flops": flops_by_task}
    report.store("speed", "floor", {**raw, "microseconds": steps})
    header = ["task", "all", "envs", "acting", "values", "Caffe", "the rest"]
    header.append(f"the products alone, at {rate:.0f} GFLOP/s")
    report.table("floor", header, [[name, *row] for name, row in steps.items()])


if __name__ == "__main__":
    report.run_parts(__doc__, [floor])
