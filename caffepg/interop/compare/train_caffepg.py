"""Runs one job of race.py in caffepg."""

from __future__ import annotations

import argparse
import bisect
import json
import math
import os
import tempfile
import time
from typing import Any

import caffepg
from caffepg.interop.compare.recorder import peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=json.loads, help="as `race.run` writes it, in JSON")
    job: dict[str, Any] = parser.parse_args().job
    result: dict[str, Any] = {"seconds": [], "steps": [], "returns": [], "score": None}

    def note(metrics: dict[str, float]) -> bool:
        result["seconds"].append(time.time() - job["started"])
        result["steps"].append(metrics["time/total_timesteps"])
        result["returns"].append(metrics.get("rollout/ep_rew_mean"))
        warm = bisect.bisect(result["steps"], job["learning_starts"]) + 1
        seconds, limit = result["seconds"], job["steady_seconds"] or math.inf
        return warm >= len(seconds) or seconds[-1] - seconds[warm] < limit

    with tempfile.TemporaryDirectory() as folder:
        options = {"out": folder, "preset": False, "callback": note, "threads": 1, **job["options"]}
        policy = caffepg.train(job["algorithm"], job["env"], **options).policy
    if job["episodes"]:
        result["score"] = caffepg.evaluate(policy, job["env"], job["episodes"]).mean()
    result["peak_mb"] = peak_mb()
    if os.environ.get("PMI_RANK", "0") == "0":
        print(json.dumps(result))


if __name__ == "__main__":
    main()
