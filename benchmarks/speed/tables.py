"""Makes the tables and the picture of the speed benchmark's race."""

from __future__ import annotations

import itertools
from statistics import median
from typing import Any, Dict, Iterator, List, Tuple

from benchmarks import report
from benchmarks.peers.libraries import LIBRARIES
from benchmarks.speed.tasks import ENTRIES, OTHERS, OURS, TASKS
from caffepg.interop.compare import formatting
from caffepg.report import plots

Runs = Dict[str, List[Dict[str, float]]]  # of one task: for each entry, one run in each turn
Table = Tuple[List[str], List[List[str]]]

_TASKS_FOR_COSTS = ("CartPole 8 x 32 / 256 / 20", "Pendulum 4 x 1024 / 64 / 10")
_PANELS = (
    ("CartPole 8 x 32 / 256 / 20", "CartPole 64 x 128 / 1024 / 4"),
    ("Pendulum 4 x 1024 / 64 / 10", "Pendulum 64 x 64 / 256 / 4"),
    ("CartPole 1 x 2048 / 64 / 10", "HalfCheetah 8 x 256 / 256 / 10, 256-256"),
)
_COLORS = {
    **{"caffepg": "#08519c", "vector": "#4292c6", "envpool": "#9ecae1", "stock": "#c7c7c7"},
    **{"sb3": "#636363", "sbx": "#9467bd", "rltools": "#2ca02c", "rejax": "#ff7f0e"},
}


def _middle(runs: Runs, key: str, figure: str = "steady") -> float:
    return median(run[figure] for run in runs[key])


def _rows(results: dict[str, Runs]) -> Iterator[tuple[str, str, Runs]]:
    """Yield a name, our entry and the task's runs. The tasks with plain envs come first."""
    for key in OURS:
        for name, runs in results.items():
            if key in runs:
                yield name if key == "caffepg" else f"{name}, {ENTRIES[key].label}", key, runs


def ratios(results: dict[str, Runs]) -> Table:
    def cell(runs: Runs, ours: str, other: str) -> str:
        if other not in runs or (other == "stock" and ours != "caffepg"):
            return ""
        found = [a["steady"] / b["steady"] for a, b in zip(runs[ours], runs[other])]
        return report.times(found, 2 if median(found) < 2 else 1)

    def heading(key: str) -> str:
        turns = max(len(runs.get(key, [])) for runs in results.values())
        return f"over {ENTRIES[key].label}, {turns} turn{'s' * (turns != 1)}"

    others = [key for key in OTHERS if any(key in runs for runs in results.values())]
    rows = [
        [name, formatting.rounded(_middle(runs, ours)), *(cell(runs, ours, x) for x in others)]
        for name, ours, runs in _rows(results)
    ]
    return ["caffepg on", "steps/s", *map(heading, others)], rows


def publish_headline(stored: dict[str, Any]) -> None:
    """Write the range of our median ratios over each peer. Rejax meets our vector env."""
    parts = ([stored[x] for x in TASKS if x in stored], stored.get("off_policy", {}).values())
    rows = []
    for peer in ("sb3", "sbx", "rltools", "rejax"):
        ours = "vector" if peer == "rejax" else "caffepg"
        cells = []
        for part in parts:
            found = [
                median(a["steady"] / b["steady"] for a, b in zip(runs[ours], runs[peer]))
                for runs in part
                if ours in runs and peer in runs
            ]
            ends = sorted({pick(found) for pick in (min, max)}) if found else []
            cells.append(" to ".join(f"{ratio:.{2 if ratio < 2 else 1}f}x" for ratio in ends))
        rows.append([LIBRARIES[peer].title + ", with vector envs" * (peer == "rejax"), *cells])
    report.table("headline ratios", ["caffepg over", "PPO and A2C", "SAC and DQN"], rows)


def costs(results: dict[str, Runs]) -> Table:
    rows = []
    for name in _TASKS_FOR_COSTS:
        runs = results[name]
        for key in (key for key in LIBRARIES if key in runs):
            first, seconds = (_middle(runs, key, figure) for figure in ("first", "compile"))
            compiling = f"{seconds:.1f}, in each run" if seconds else "none"
            if key == "rltools":  # the first turn compiles, and the others find the result
                compiling = f"{runs[key][0]['compile']:.1f}, once for each set of options"
            peak = _middle(runs, key, "peak_mb")
            task = name if key == "caffepg" else ""
            rows.append([task, ENTRIES[key].label, f"{first:.1f}", compiling, f"{peak:.0f}"])
    return ["task", "library", "first update, s", "compiling, s", "peak MB"], rows


def picture(results: dict[str, Runs]) -> Any:
    drawing = plots.figure(9, 6.4)
    heights = [max(len(results[name]) for name in row) for row in _PANELS]
    grid = drawing.add_gridspec(len(_PANELS), 2, height_ratios=heights)
    for place, name in zip(grid, itertools.chain(*_PANELS)):
        runs, axes = results[name], drawing.add_subplot(place)
        keys = [key for key in (*OURS, *OTHERS) if key in runs]
        speeds = [_middle(runs, key) / 1000 for key in keys]
        labels = [_label(key) for key in keys]
        bars = axes.barh(labels, speeds, 0.75, color=[_COLORS[key] for key in keys])
        axes.bar_label(bars, [f"{speed:.3g}" for speed in speeds], padding=3, fontsize=9)
        axes.set_title(name, fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.15 * max(speeds)), ylim=(len(keys) - 0.5, -0.5))
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    title = "PPO on one core, in thousands of steps per second (envs x steps / batch / epochs)"
    drawing.suptitle(title, fontsize=11)
    return drawing


def _label(key: str) -> str:
    entry = ENTRIES[key]
    if key == "rejax":
        return "Rejax, compiled env"
    if entry.library == "caffepg" and key != "caffepg":
        return f"caffepg, {entry.label}"
    return LIBRARIES[entry.library].title


def publish(results: dict[str, Runs]) -> None:
    for table in (ratios, costs):
        report.table(table.__name__, *table(results))
    plots.save(picture(results), report.RESULTS / "speed.png")
