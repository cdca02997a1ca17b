"""Measures caffepg's costs as the work grows, over a long run, and before its first step."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Callable
from unittest import mock

import numpy as np

from benchmarks import report
from benchmarks.peers import libraries
from benchmarks.speed.tasks import CARTPOLE, CORE, TURNS, ppo
from caffepg import backend
from caffepg.backend.install import compiler
from caffepg.backend.runtime import caffe
from caffepg.backend.tuned import native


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
            options = ppo(*size, 4, steps=max(2 * size[0] * size[1], 60_000))
            result = libraries.run("caffepg", "ppo", CARTPOLE, options, cores=CORE)
            runs[name].append([round(1e6 / result["steady"], 1), round(result["peak_mb"])])
    report.store("speed", "growth", runs)
    rows = [[name, *(f"{x:g}" for x in np.median(found, axis=0))] for name, found in runs.items()]
    report.table("growth", ["PPO, 4 epochs", "µs for each step", "peak MB"], rows)


def memory() -> None:
    rows = []
    for steps in (100_000, 1_000_000):
        result = libraries.run("caffepg", "ppo", CARTPOLE, ppo(8, 32, 256, 20, steps=steps))
        rows.append([f"{steps:,}", f"{result['peak_mb']:.1f}"])
    report.store("speed", "memory", rows)
    report.table("memory", ["steps", "peak MB"], rows)


def _compile_seconds(compile_into: Callable[[Path], Path]) -> float:
    """Time a compilation into an empty folder, with an empty cache."""
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, CAFFEPG_CACHE=empty):
        return timeit.timeit(partial(compile_into, Path(empty)), number=1)


def start() -> None:
    command = [Path(sys.executable).with_name("caffepg"), "--help"]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    seconds = {"`caffepg --help`": round(median(timeit.repeat(run, number=1, repeat=TURNS)), 3)}
    interface = Path(backend.__file__).parent / "binding" / "interface.cpp"
    libraries: dict[str, Callable[[Path], Path]] = {
        "the tuned layers": native.compiled_layers,
        "the array kernels": native.compiled_kernels,
        "the C interface": partial(compiler.compiled, interface, "C", caffe().libcaffe()),
    }
    for what, compile_into in libraries.items():
        seconds[f"compiling {what}, once"] = round(_compile_seconds(compile_into), 1)
    report.store("speed", "start", seconds)
    report.table("start", ["", "seconds"], list(seconds.items()))


if __name__ == "__main__":
    report.run_parts(__doc__, [growth, memory, start])
