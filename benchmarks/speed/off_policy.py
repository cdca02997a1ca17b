"""Times SAC and DQN beside the other libraries, once learning has started."""

from __future__ import annotations

from statistics import median

from benchmarks import report
from benchmarks.speed import turns
from benchmarks.speed.tables import Runs, Table, publish_headline
from benchmarks.speed.tasks import CARTPOLE, ENTRIES, PENDULUM, Task
from caffepg.interop.compare import formatting

_PEERS = ("sb3", "sbx", "rltools")
_SECONDS = 2.0  # The slowest library needs this long for a few hundred steps.
TASKS = {
    "SAC, Pendulum, 64-64, batch 100": Task(
        PENDULUM, {"net_arch": [64, 64], "batch_size": 100}, ("sbx", "rltools"), "sac", _SECONDS
    ),
    "SAC, Pendulum, 256-256, batch 256": Task(PENDULUM, {}, ("sbx",), "sac", _SECONDS),
    # ε has its final value from the start, since a library may skip the net for a random action.
    "DQN, CartPole, 64-64, batch 32": Task(
        CARTPOLE, {"exploration_initial_eps": 0.05}, ("sbx",), "dqn", _SECONDS
    ),
}


def table(results: dict[str, Runs]) -> Table:
    rows = []
    for name, runs in results.items():
        for key in (key for key in ("caffepg", *_PEERS) if key in runs):
            speeds = [run["steady"] for run in runs[key]]
            ratios = [ours["steady"] / speed for ours, speed in zip(runs["caffepg"], speeds)]
            task, ratio = name, ""
            if key != "caffepg":
                task, ratio = "", report.times(ratios, 2 if median(ratios) < 2 else 1)
            rows.append(
                [
                    task,
                    ENTRIES[key].label,
                    formatting.rounded(median(speeds)),
                    ratio,
                    str(len(speeds)),
                ]
            )
    return ["task", "library", "steps/s", "caffepg over it", "turns"], rows


def off_policy() -> None:
    results = {}
    for name, task in TASKS.items():
        print(name, flush=True)
        results[name] = turns.in_turns(task, ("caffepg", *_PEERS))
    publish_headline(report.store("speed", "off_policy", results))
    report.table("off-policy", *table(results))


if __name__ == "__main__":
    report.run_parts(__doc__, [off_policy])
