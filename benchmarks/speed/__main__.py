"""Run the speed benchmark. It needs an idle machine, and docs/results/speed.md has the method.

benchmarks/peers/run python -m benchmarks.speed [PART ...]
"""

from __future__ import annotations

import platform
from importlib import metadata

from benchmarks import report
from benchmarks.speed import tables, turns
from benchmarks.speed.acting import acting
from benchmarks.speed.costs import growth, memory, start
from benchmarks.speed.floor import floor
from benchmarks.speed.off_policy import off_policy
from benchmarks.speed.solved import solved
from benchmarks.speed.tasks import TASKS

_PACKAGES = (
    *("gymnasium", "numpy", "mujoco", "envpool", "stable-baselines3", "sb3-contrib", "torch"),
    *("sbx-rl", "jax", "rejax", "gymnax", "rltools", "scipy-openblas32"),
)


def _versions() -> dict[str, str]:
    try:
        found = {name: metadata.version(name) for name in _PACKAGES}
    except metadata.PackageNotFoundError as error:
        raise SystemExit(f"{error}: run the race with benchmarks/peers/run") from None
    return {"python": platform.python_version(), **found}


def race() -> None:
    report.store("speed", "versions", _versions())
    turns.warm_up()
    results = {}
    for name, task in TASKS.items():
        print(name, flush=True)
        results[name] = turns.in_turns(task)
        stored = report.store("speed", name, results[name])
    tables.publish(results)
    tables.publish_headline(stored)


if __name__ == "__main__":
    report.run_parts(__doc__, [solved, race, off_policy, acting, floor, growth, memory, start])
