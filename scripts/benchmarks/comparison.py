"""Train caffepg and Stable-Baselines3 with the same settings, and compare them.

    scripts/run python scripts/compare.py ALGO ENV --seeds N [--steps N] [--set KEY=VALUE ...]

Both get caffepg's preset for the env. Writes results.json, table.md and curves.png into --out.
"""

from __future__ import annotations

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, Dict, List

import intervals
import numpy as np
import race
import report

from caffepg import CaffePGError
from caffepg.cli.arguments import pairs
from caffepg.runs import config, plots

Results = Dict[str, List[Dict[str, Any]]]  # by library, one entry for each seed
LIBRARIES = ("caffepg", "sb3")
HEADER = ["library", "final score: IQM [95%]", "steps/s", "first update (s)", "peak MB"]


def compare(algorithm: str, env: str, options: dict[str, Any], seeds: int, jobs: int) -> Results:
    race.for_peers(algorithm, options)  # refuses before anything is trained

    def one(job: tuple[int, str]) -> dict[str, Any]:
        result = race.run(job[1], algorithm, env, {**options, "seed": job[0]}, episodes=20)
        print(f"{race.NAMES[job[1]]}, seed {job[0]}: {result['score']:.1f}", flush=True)
        kept = np.unique(np.linspace(0, len(result["steps"]) - 1, 40).astype(int))
        curves = {key: [result[key][i] for i in kept] for key in ("seconds", "steps", "returns")}
        return json.loads(
            json.dumps({**result, **curves}), parse_float=lambda x: round(float(x), 2)
        )

    with ThreadPoolExecutor(jobs) as pool:
        runs = list(pool.map(one, [(seed, name) for seed in range(seeds) for name in LIBRARIES]))
    return {name: runs[index :: len(LIBRARIES)] for index, name in enumerate(LIBRARIES)}


def rows(results: Results) -> list[list[str]]:
    return [
        [
            race.NAMES[name],
            intervals.shown([run["score"] for run in runs], 1),
            f"{median(run['steady'] for run in runs):,.0f}",
            f"{median(run['seconds'][0] for run in runs):.1f}",
            f"{median(run['peak_mb'] for run in runs):.0f}",
        ]
        for name, runs in results.items()
    ]


def draw(axes: Any, results: Results, against: str) -> None:
    for index, (name, runs) in enumerate(results.items()):
        points = [
            [{"x": x, "y": y} for x, y in zip(run[against], run["returns"]) if y is not None]
            for run in runs
        ]
        plots.band(
            axes, [plots.curve(run, "y", "x") for run in points], race.NAMES[name], f"C{index}"
        )
    axes.set_xlabel({"steps": "env steps", "seconds": "seconds since the process started"}[against])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=["ppo", "a2c"])
    parser.add_argument("env")
    parser.add_argument("--seeds", type=int, default=5, help="train seeds 0 to N - 1")
    parser.add_argument("--steps", type=int, help="default: the preset's")
    parser.add_argument("--set", type=pairs, nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; 1 for clean timings")
    parser.add_argument("--out", type=Path, help="default: runs/compare-ALGO-ENV")
    args = parser.parse_args()
    if min(args.seeds, args.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    options = config.preset(args.algorithm, args.env)
    for more in [*args.set, {"steps": args.steps} if args.steps else {}]:
        options.update(more)
    try:
        results = compare(args.algorithm, args.env, options, args.seeds, args.jobs)
    except CaffePGError as error:
        parser.error(str(error))

    out = args.out or Path("runs", f"compare-{args.algorithm}-{args.env.replace('/', '_')}")
    drawing = plots.figure(9, 3.4)
    for axes, against in zip(drawing.subplots(1, 2, sharey=True), ("steps", "seconds")):
        draw(axes, results, against)
    drawing.axes[0].set_ylabel("mean return of the last 100 episodes")
    drawing.axes[0].legend(frameon=False)
    drawing.suptitle(
        f"{args.algorithm.upper()}, {args.env}: median and range of {args.seeds} seeds"
    )
    plots.save(drawing, out / "curves.png")
    raw = {"hardware": report.hardware(), "options": options, **results}
    (out / "results.json").write_text(json.dumps(raw) + "\n")
    (out / "table.md").write_text(report.markdown(HEADER, rows(results)))
    print(report.markdown(HEADER, rows(results)), f"written to {out}", sep="")


if __name__ == "__main__":
    main()
