"""Times each library from the start of its process until it has solved a task."""

from __future__ import annotations

from statistics import median
from typing import Any, NamedTuple

from benchmarks import report
from benchmarks.peers import libraries
from benchmarks.speed import turns
from benchmarks.speed.tables import Runs, Table
from benchmarks.speed.tasks import CARTPOLE, CORE, PENDULUM, ppo

SEEDS = 5
_EPISODES = 20


class Goal(NamedTuple):
    algorithm: str
    env: str
    options: dict[str, Any]
    score: float
    every: int  # steps between checks
    libraries: tuple[str, ...]


# The settings are the Zoo's for these envs, but without schedules, and SAC has small nets.
GOALS = {
    "PPO, CartPole, 475": Goal(
        algorithm="ppo",
        env=CARTPOLE,
        options=ppo(8, 32, 256, 20, gamma=0.98, gae_lambda=0.8, learning_rate=1e-3, steps=100_000),
        score=475,
        every=1024,
        libraries=("caffepg", "sb3", "sbx", "rejax"),
    ),
    "SAC, Pendulum, -200": Goal(
        algorithm="sac",
        env=PENDULUM,
        options={
            "net_arch": [64, 64],
            "batch_size": 100,
            "learning_rate": 1e-3,
            "steps": 20_000,
            "buffer_size": 20_000,  # Rejax takes longer over each step if the buffer is larger.
        },
        score=-200,
        every=500,
        libraries=("caffepg", "sb3", "sbx", "rltools", "rejax"),
    ),
}


def timed(goal: Goal, library: str, seed: int) -> dict[str, Any]:
    turns.forget_rltools()
    checks = {"score": goal.score, "every": goal.every, "episodes": _EPISODES}
    options = {**goal.options, "seed": seed}
    result = libraries.run(library, goal.algorithm, goal.env, options, cores=CORE, goal=checks)
    return {
        "seconds": round(result["seconds"][-1], 2),
        "compile": round(result["compile"], 2),
        "steps": result["steps"][-1],
        "is_solved": result["is_solved"],
    }


def _seconds(runs: list[dict[str, Any]]) -> list[float]:
    return [run["seconds"] if run["is_solved"] else float("inf") for run in runs]


def table(results: dict[str, Runs]) -> Table:
    rows = []
    for name, by_library in results.items():
        for library, runs in by_library.items():
            figures = [pick(_seconds(runs)) for pick in (median, min, max)]
            rows.append(
                [
                    name if library == "caffepg" else "",
                    libraries.LIBRARIES[library].title,
                    "{:.1f} ({:.1f} to {:.1f})".format(*figures).replace("inf", "never"),
                    f"{median(run['compile'] for run in runs):.1f}",
                    f"{median(run['steps'] for run in runs):,}",
                ]
            )
    return ["task", "library", "seconds", "of that, compiling", "steps"], rows


def headline(results: dict[str, Runs]) -> Table:
    rows = []
    for name, runs in results.items():
        medians = {key: f"{median(_seconds(own)):.1f}" for key, own in runs.items()}
        rows.append([name, *(medians.get(key, "") for key in libraries.LIBRARIES)])
    return ["seconds to a score", *(x.title for x in libraries.LIBRARIES.values())], rows


def solved() -> None:
    turns.warm_up()
    results: dict[str, Runs] = {}
    for name, goal in GOALS.items():
        print(name, flush=True)
        runs = results[name] = {library: [] for library in goal.libraries}
        for seed in range(SEEDS):
            for library in goal.libraries:
                runs[library].append(timed(goal, library, seed))
    report.store("speed", "solved", results)
    report.table("solved", *table(results))
    report.table("headline", *headline(results))


if __name__ == "__main__":
    report.run_parts(__doc__, [solved])
