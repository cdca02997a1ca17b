"""Runs one job of `race.run` in SBX, which has the interface of Stable-Baselines3."""

from __future__ import annotations

import json
import sys
from typing import Any

import flax.linen
import sbx
import torch

from benchmarks.peers import jax_compilation
from caffepg.interop.compare import train_sb3
from caffepg.interop.compare.recorder import Recorder


def make_model(job: dict[str, Any]) -> Any:
    """Return the model with the settings that match caffepg's options."""
    spec = train_sb3.model_spec(job, flax.linen.relu)
    if job["algorithm"] == "sac":
        del spec.settings["target_update_interval"]  # SBX's SAC does not have this option.
    if job["algorithm"] == "dqn":
        del spec.settings["max_grad_norm"]  # SBX's DQN does not have this option.
        widths = spec.policy_kwargs.setdefault("net_arch", [64, 64])  # SBX's default is 256-256.
        if len(widths) != 2 or widths[0] != widths[1]:
            raise SystemExit(f"SBX's DQN has two hidden layers of one width, and not {widths}")
    return spec.build(sbx)


def main() -> None:
    torch.set_num_threads(1)
    job = json.loads(sys.argv[1])
    recorder = Recorder(job)
    jax_compilation.watch(recorder)
    train_sb3.train(make_model(job), job, recorder)


if __name__ == "__main__":
    main()
