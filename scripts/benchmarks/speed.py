"""Run the speed benchmark. It needs an idle machine, and docs/results/speed.md has the method.

scripts/peers/run python scripts/benchmarks/speed.py [PART ...]
"""

from __future__ import annotations

import platform
from importlib import metadata

import report
import speed_tables
import speed_turns
from speed_costs import growth, memory, start
from speed_floor import floor
from speed_off_policy import off_policy
from speed_tasks import TASKS

_PACKAGES = (
    *("gymnasium", "numpy", "mujoco", "envpool", "stable-baselines3", "sb3-contrib", "torch"),
    *("sbx-rl", "jax", "rejax", "gymnax", "rltools", "scipy-openblas32"),
)


def _versions() -> dict[str, str]:
    try:
        found = {name: metadata.version(name) for name in _PACKAGES}
    except metadata.PackageNotFoundError as error:
        raise SystemExit(f"{error}: run the race with scripts/peers/run") from None
    return {"python": platform.python_version(), **found}


def race() -> None:
    report.store("speed", "versions", _versions())
    speed_turns.warm_up()
    results = {}
    for name, task in TASKS.items():
        print(name, flush=True)
        results[name] = speed_turns.in_turns(task)
        report.store("speed", name, results[name])
    speed_tables.publish(results)


if __name__ == "__main__":
    report.run_parts(__doc__, [race, off_policy, floor, growth, memory, start])
