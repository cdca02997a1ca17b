"""Times one training run of caffepg or of a peer, in a process of its own.

`run` starts it. As a program, this file is caffepg's side; peers/race*.py are the others'. They run
in this Python if it has them, and otherwise in the one that peers/run builds.
"""

from __future__ import annotations

import argparse
import bisect
import importlib.util
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Sequence

from peer_options import check_library, for_peers, resolved

HERE = Path(__file__).resolve().parent
PEERS = HERE.with_name("peers")
NAMES = {
    "caffepg": "caffepg",
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "rltools": "RLtools",
    "rejax": "Rejax",
}
# Each peer's module, and its program.
_SIDES = {
    "sb3": ("stable_baselines3", "race.py"),
    "sbx": ("sbx", "race.py"),
    "rltools": ("rltools", "race_rltools.py"),
    "rejax": ("rejax", "race_rejax.py"),
}


def run(
    library: str,
    algorithm: str,
    env: str,
    options: dict[str, Any],
    episodes: int = 0,
    cores: Sequence[int] = (),
    launcher: Sequence[str] = (),
    steady_seconds: float | None = None,
) -> dict[str, Any]:
    """Train with `options` on top of caffepg's defaults, and evaluate on `episodes` episodes.

    Each side makes a record after each update, or every `log_freq` steps if it is off-policy. The
    steady speed is timed from the second record after `learning_starts`, and the run ends early
    with the first record that is `steady_seconds` later than that one.

    For each record, the result has the `seconds` since the process was started, the `steps` and the
    mean `returns`. It also has the `score`, `peak_mb`, the `total` seconds and the figures of
    `_timing`. A peer's result has the seconds that it took to `compile`.
    """
    command = [*launcher, sys.executable, str(HERE / "race.py")]
    learning_starts = resolved(algorithm, options).get("learning_starts", 0)
    if library != "caffepg":
        module, program = _SIDES[library]
        check_library(library, NAMES[library], algorithm, options)
        command = [sys.executable, str(PEERS / program)]
        if not importlib.util.find_spec(module):
            subprocess.run([PEERS / "run", "true"], check=True)  # not on the clock
            command[:1] = [str(PEERS / "run"), "python"]
        options = for_peers(algorithm, options)
    if cores:
        command = ["taskset", "-c", ",".join(map(str, cores)), *command]
    job: dict[str, Any] = {
        "library": library,
        "algorithm": algorithm,
        "env": env,
        "options": options,
        "steady_seconds": steady_seconds,
        "learning_starts": learning_starts,
    }
    job.update(episodes=episodes, started=(started := time.time()))
    environ = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    places = [environ.get("PYTHONPATH"), os.getcwd()]  # the second for the user's own modules
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, places))
    process = subprocess.run(
        [*command, json.dumps(job)], capture_output=True, text=True, env=environ
    )
    total = time.time() - started
    if process.returncode:
        raise SystemExit(f"{NAMES[library]} failed:\n{process.stderr}")
    result = json.loads(process.stdout.splitlines()[-1])
    return {
        **result,
        "total": total,
        **_timing(result["seconds"], result["steps"], learning_starts),
    }


def _timing(seconds: list[float], steps: list[int], learning_starts: int) -> dict[str, Any]:
    """Return the `steady` steps per second, the seconds `timed`, and those to the `first` update.

    The speed is None if the run was too short to separate it from the steps before learning.
    """
    first = min(bisect.bisect(steps, learning_starts), len(steps) - 1)
    warm = min(first + 1, len(steps) - 2)  # The first two updates compile and allocate.
    if warm < first:
        steady = None if learning_starts else steps[0] / seconds[0]
        return {"steady": steady, "timed": 0.0, "first": seconds[first]}
    timed = seconds[-1] - seconds[warm]
    return {"steady": (steps[-1] - steps[warm]) / timed, "timed": timed, "first": seconds[first]}


def main() -> None:
    import caffepg

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=json.loads, help="as `run` writes it, in JSON")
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


def peak_mb() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


if __name__ == "__main__":
    main()
