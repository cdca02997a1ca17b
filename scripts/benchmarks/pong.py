"""Record the start of PPO's learning curve on Pong, with one thread for each rank.

scripts/peers/run mpiexec -n 2 python scripts/benchmarks/pong.py [--seconds N]
"""

from __future__ import annotations

import argparse

import numpy as np
import report

import caffepg
from caffepg import comm
from caffepg.report import plots

_KEYS = ("time/total_timesteps", "time/time_elapsed", "rollout/ep_rew_mean")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1500)
    seconds = parser.parse_args().seconds
    run = caffepg.train(
        "ppo",
        "ALE/Pong-v5",
        threads=1,
        verbose=True,
        callback=lambda metrics: metrics["time/time_elapsed"] < seconds,
    )
    world = comm.world()
    if world.rank == 0:
        rows = [row for row in run.metrics if _KEYS[2] in row]
        if not rows:
            raise SystemExit(f"no episode ended in {seconds:g} seconds; the run is in {run.path}")
        curve = {key: [round(row[key], 2) for row in rows] for key in _KEYS}
        report.store("pong", "ranks", world.size)
        draw(report.store("pong", "curve", curve)["curve"])
        print(f"run saved in {run.path}")


def draw(curve: dict[str, list[float]]) -> None:
    steps, seconds, returns = (np.array(curve[key]) for key in _KEYS)
    drawing = plots.figure(7, 2.8)
    axes = drawing.add_subplot(xlabel="env steps (4 frames each)")
    axes.set_ylim(-21.5, max(-16, *returns) + 1)
    plots.band(axes, [(steps, returns)], "", "C0")
    axes.set_title(f"PPO on Pong: only the first {seconds[-1] / 60:.0f} minutes, one seed")
    axes.set_ylabel("mean of last 100 episodes")
    plots.save(drawing, report.RESULTS / "pong.png")


if __name__ == "__main__":
    main()
