"""Times one training run of caffepg or of a peer, in a process of its own."""

from __future__ import annotations

import bisect
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from caffepg.errors import CaffePGError, install_hint
from caffepg.interop.compare.peer_options import for_peers, resolved, unscaled


class Library(NamedTuple):
    title: str
    package: str  # This is the name under which the library is imported.
    program: str  # This module takes a job as its argument, and prints the result in JSON.


CAFFEPG = Library("caffepg", "caffepg", "caffepg.interop.compare.train_caffepg")
SB3 = Library("Stable-Baselines3", "stable_baselines3", "caffepg.interop.compare.train_sb3")


def python_for(library: Library, peer_launcher: Path | None) -> list[str]:
    """Return the command of a Python that has the library.

    If this Python lacks it, `peer_launcher` is used, which runs a command in another environment.
    """
    if importlib.util.find_spec(library.package):
        return [sys.executable]
    if peer_launcher is None:
        raise CaffePGError(f"cannot import {library.package}; {install_hint('sb3')}")
    subprocess.run([peer_launcher, "true"], check=True)  # Building the environment is not timed.
    return [str(peer_launcher), "python"]


def run(
    library: Library,
    algorithm: str,
    env: str,
    options: dict[str, Any],
    episodes: int = 0,
    cores: Sequence[int] = (),
    launcher: Sequence[str] = (),
    steady_seconds: float | None = None,
    peer_launcher: Path | None = None,
    goal: dict[str, float] | None = None,
) -> dict[str, Any]:
    """Train with `options` on top of caffepg's defaults, and evaluate on `episodes` episodes.

    Each side makes a record after each update, or every `log_freq` steps if it is off-policy. The
    steady speed is timed from the second record after `learning_starts`, and the run ends early
    with the first record that is `steady_seconds` later than that one. With a `goal`, the policy
    plays that many `episodes` at each multiple of `every` steps, which is not timed, and the run
    ends once it has the `score`.

    For each record, the result has the `seconds` since the process was started, the `steps` and the
    mean `returns`. It also has the `score`, `peak_mb`, the `total` seconds and the figures of
    `_timing`. It has the seconds that a peer took to `compile`, and whether the goal `is_solved`.
    """
    learning_starts = resolved(algorithm, options).get("learning_starts", 0)
    options = unscaled(options) if library == CAFFEPG else for_peers(algorithm, options)
    command = [*launcher, *python_for(library, peer_launcher), "-m", library.program]
    if cores:
        command = ["taskset", "-c", ",".join(map(str, cores)), *command]
    job: dict[str, Any] = {
        "algorithm": algorithm,
        "env": env,
        "options": options,
        "steady_seconds": steady_seconds,
        "learning_starts": learning_starts,
        "goal": goal,
    }
    job.update(episodes=episodes, started=(started := time.time()))
    environ = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    places = [environ.get("PYTHONPATH"), os.getcwd()]  # the second for the user's own modules
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, places))
    process = subprocess.run(
        [*command, json.dumps(job)], capture_output=True, text=True, env=environ
    )
    total = time.time() - started
    if process.returncode:
        raise SystemExit(f"{library.title} failed:\n{process.stderr}")
    result = json.loads(process.stdout.splitlines()[-1])
    return {
        **result,
        "total": total,
        **_timing(result["seconds"], result["steps"], learning_starts),
    }


def _timing(seconds: list[float], steps: list[int], learning_starts: int) -> dict[str, Any]:
    """Return the `steady` steps per second, the seconds `timed`, and those to the `first` update.

    The speed is None if the run was too short to separate it from the steps before learning.
    """
    first = min(bisect.bisect(steps, learning_starts), len(steps) - 1)
    warm = min(first + 1, len(steps) - 2)  # The first two updates compile and allocate.
    if warm < first:
        steady = None if learning_starts else steps[0] / seconds[0]
        return {"steady": steady, "timed": 0.0, "first": seconds[first]}
    timed = seconds[-1] - seconds[warm]
    return {"steady": (steps[-1] - steps[warm]) / timed, "timed": timed, "first": seconds[first]}
