"""As much of PPO's learning curve on Pong as an hour on one core gives.

scripts/run python scripts/pong.py [--seconds N]
"""

from __future__ import annotations

import argparse
import tempfile

import report

import caffepg
from caffepg.runs import plots


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3600)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder:
        run = caffepg.train(
            "ppo",
            "ALE/Pong-v5",
            out=folder,
            threads=1,
            verbose=True,
            callback=lambda metrics: metrics["time/time_elapsed"] < seconds,
        )
    keys = ("time/total_timesteps", "time/time_elapsed", "rollout/ep_rew_mean")
    rows = [{key: row[key] for key in keys} for row in run.metrics if keys[2] in row]
    report.store("pong", "curve", {key: [round(row[key], 2) for row in rows] for key in keys})

    drawing = plots.figure(7, 3.2)
    axes = drawing.add_subplot()
    plots.band(axes, [plots.curve(rows, keys[2])], "", "C0")
    title = f"PPO on Pong: the first {seconds / 60:.0f} minutes, one core, one seed"
    axes.set(title=title, xlabel="env steps (4 frames each)", ylabel="mean of last 100 episodes")
    plots.save(drawing, report.RESULTS / "pong.png")


if __name__ == "__main__":
    main()
