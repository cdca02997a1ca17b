"""Times the libraries in turns. As a program, it is a trial that stores nothing:

benchmarks/peers/run python -m benchmarks.speed.turns Pendulum --entries caffepg rltools
"""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path
from typing import Any, Collection

from benchmarks.peers import libraries
from benchmarks.speed import tables
from benchmarks.speed.tasks import CARTPOLE, CORE, ENTRIES, TASKS, TURNS, Task
from caffepg.interop.compare import formatting


def timed(task: Task, key: str, seed: int) -> dict[str, Any]:
    entry = ENTRIES[key]
    options = {**task.options, **entry.options, "steps": 10**9, "seed": seed}
    result = libraries.run(
        entry.library,
        task.algorithm,
        task.env,
        options,
        cores=CORE,
        steady_seconds=task.steady_seconds,
    )
    figures = {
        "steady": result["steady"],
        "steady_seconds": result["timed"],
        "first": result["first"],
        "compile": result.get("compile", 0),
        "peak_mb": result["peak_mb"],
    }
    return {name: round(value, 2) for name, value in figures.items()}


def warm_up() -> None:
    """Compile our C++, and delete RLtools' so that its first turn times its compilation."""
    libraries.run("caffepg", "ppo", CARTPOLE, {"steps": 1})
    forget_rltools()


def forget_rltools() -> None:
    shutil.rmtree(Path(sys.prefix, "var", "rltools"), ignore_errors=True)


def in_turns(task: Task, keys: Collection[str] = ENTRIES, turns: int = TURNS) -> dict[str, Any]:
    """Return each entry's runs under its key."""
    runs: dict[str, list[Any]] = {key: [] for key in task.entries() if key in keys}
    for turn in range(turns):
        for key, own_runs in runs.items():
            if turn < ENTRIES[key].turns:
                own_runs.append(timed(task, key, turn))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="", help="only tasks with this in their name")
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--turns", type=int, choices=range(1, TURNS + 1), default=3)
    args = parser.parse_args()
    tasks = {name: task for name, task in TASKS.items() if args.text in name}
    if not tasks:
        parser.error(f"the tasks are {'; '.join(TASKS)}")
    keys = {"caffepg", *args.entries}
    results = {name: in_turns(task, keys, args.turns) for name, task in tasks.items()}
    print(formatting.markdown(*tables.ratios(results)))


if __name__ == "__main__":
    main()
