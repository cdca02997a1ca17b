"""Trains caffepg and Stable-Baselines3 with the same settings, and makes a table and curves."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, Dict, List

import numpy as np

from caffepg.agent.build import settings_of
from caffepg.interop.compare import formatting, intervals, peer_options, race
from caffepg.report import plots
from caffepg.training.opening import new_run

Results = Dict[str, List[Dict[str, Any]]]  # by library, one entry for each seed
LIBRARIES = {"caffepg": race.CAFFEPG, "sb3": race.SB3}
_OF_A_COPY = """
Stable-Baselines3 trained a PyTorch copy of this net, from the same first weights. The copy is
slower than a module written by hand, and its process has loaded Caffe too. So its last three
figures are only bounds.
"""


def options_for(algorithm: str, env: str, given: dict[str, Any], config: Any) -> dict[str, Any]:
    """Return the options that differ from the algorithm's defaults, as `train` would have them."""
    sources = new_run(algorithm, env, given, config).sources
    settings = settings_of(sources)
    defaults = sources.kind()
    return {n: value for n, value in vars(settings).items() if value != getattr(defaults, n)}


def compare(
    algorithm: str,
    env: str,
    options: dict[str, Any],
    seeds: int,
    jobs: int,
    peer_launcher: Path | None = None,
) -> Results:
    """Train each seed in both libraries. `race.python_for` explains `peer_launcher`."""
    # These two calls refuse a comparison that cannot be made, before anything is trained.
    peer_options.for_peers(algorithm, options)
    race.python_for(race.SB3, peer_launcher)

    def one(job: tuple[int, str]) -> dict[str, Any]:
        seed, name = job
        library = LIBRARIES[name]
        seeded = {**options, "seed": seed}
        result = race.run(library, algorithm, env, seeded, episodes=20, peer_launcher=peer_launcher)
        print(f"{library.title}, seed {seed}: {result['score']:.1f}", flush=True)
        steps = result["steps"]  # The rows need not be evenly spaced.
        kept = np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], 40)))
        curves = {key: [result[key][i] for i in kept] for key in ("seconds", "steps", "returns")}
        return json.loads(
            json.dumps({**result, **curves}), parse_float=lambda x: round(float(x), 2)
        )

    with ThreadPoolExecutor(jobs) as pool:
        runs = list(pool.map(one, [(seed, name) for seed in range(seeds) for name in LIBRARIES]))
    return {name: runs[index :: len(LIBRARIES)] for index, name in enumerate(LIBRARIES)}


def _speed(runs: list[dict[str, Any]]) -> str:
    speeds = [run["steady"] for run in runs if run["steady"]]
    return f"{median(speeds):,.0f}" if speeds else "too short to time"


def table(results: Results, uses_copy: bool) -> str:
    score = "final score: IQM [95%]" if len(results["caffepg"]) > 1 else "final score"
    rows = [
        [
            LIBRARIES[name].title,
            intervals.shown([run["score"] for run in runs]),
            _speed(runs),
            f"{median(run['first'] for run in runs):.1f}",
            f"{median(run['peak_mb'] for run in runs):.0f}",
        ]
        for name, runs in results.items()
    ]
    header = ["library", score, "steps/s", "first update (s)", "peak MB"]
    return formatting.markdown(header, rows) + _OF_A_COPY * uses_copy


def draw(axes: Any, results: Results, against: str) -> None:
    for index, (name, runs) in enumerate(results.items()):
        points = [
            [{"x": x, "y": y} for x, y in zip(run[against], run["returns"]) if y is not None]
            for run in runs
        ]
        plots.band(
            axes, [plots.curve(run, "y", "x") for run in points], LIBRARIES[name].title, f"C{index}"
        )
    axes.set_xlabel({"steps": "env steps", "seconds": "seconds since the process started"}[against])
