"""One timed training run in a process of its own, by caffepg or by a peer.

`run` starts it. As a program, this file is caffepg's side; peers/race*.py are the others'. They run
in this Python if it has them, and otherwise in the one that peers/run builds.
"""

from __future__ import annotations

import argparse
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
_OF_THE_NET = ("critic_net", "blobs", "weights")
# What the peers are given. Any other option must be at its default.
SHARED = (
    *("steps", "seed", "n_envs", "n_steps", "batch_size", "n_epochs", "learning_rate", "gamma"),
    *("gae_lambda", "clip_range", "clip_range_vf", "ent_coef", "vf_coef", "max_grad_norm"),
    *("target_kl", "normalize_advantage", "normalize_obs", "normalize_reward", "log_std_init"),
    *("net", "env_kwargs", "wrappers", "frame_stack", "clip_reward"),
    *("use_sde", "sde_sample_freq", "ortho_init", "pytorch_init", "net_arch", "activation"),
    *_OF_THE_NET,
)
# What RLtools and Rejax take of those.
_OF_PLAIN_PPO = {
    *("steps", "seed", "n_envs", "n_steps", "batch_size", "n_epochs", "learning_rate", "gamma"),
    *("gae_lambda", "clip_range", "ent_coef"),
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

    The run ends early with the first update that is `steady_seconds` later than the second.
    The result has, for each update, the `seconds` since the process was started, the `steps` and
    the mean `returns`; `score`, `peak_mb`, `total` seconds and `steady` steps per second; and for
    a peer, the seconds that it took to `compile`.
    """
    command = [*launcher, sys.executable, str(HERE / "race.py")]
    if library != "caffepg":
        module, program = _SIDES[library]
        if program != "race.py" and (algorithm != "ppo" or options.keys() - _OF_PLAIN_PPO):
            raise SystemExit(f"{NAMES[library]} runs PPO, with {', '.join(sorted(_OF_PLAIN_PPO))}")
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
    seconds, steps = result["seconds"], result["steps"]
    warm = min(1, len(steps) - 2)  # the first two updates compile and allocate
    steady = (steps[-1] - steps[warm]) / (seconds[-1] - seconds[warm]) if warm >= 0 else None
    return {**result, "total": total, "steady": steady or steps[0] / seconds[0]}


def for_peers(algorithm: str, options: dict[str, Any]) -> dict[str, Any]:
    from caffepg import algorithms
    from caffepg.config import sources

    kind = algorithms.find(algorithm).Settings
    settings, defaults = vars(sources.resolve(kind, {}, None, options)), vars(kind())
    for name, value in settings.items():
        is_schedule = name == "ent_coef" and isinstance(value, str)
        if is_schedule or (name not in SHARED and value != defaults[name]):
            raise SystemExit(f"Stable-Baselines3 has nothing like {name}={value}")
    has_own_form = settings["net"] in (None, "separate", "wide", "nature_cnn", "lstm")
    is_changed = any(settings[name] != defaults[name] for name in _OF_THE_NET)
    is_changed |= settings["activation"] not in (None, "tanh", "relu")
    shared = {name: settings[name] for name in SHARED if name in settings}
    return {**shared, "uses_copy": is_changed or not has_own_form}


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
        seconds, limit = result["seconds"], job["steady_seconds"] or math.inf
        return len(seconds) < 3 or seconds[-1] - seconds[1] < limit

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
