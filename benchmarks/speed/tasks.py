"""Lists the tasks of the speed benchmark, and the libraries that run them."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

CORE = [max(os.sched_getaffinity(0))]
TURNS = 5
CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"


class Entry(NamedTuple):
    label: str
    library: str
    options: dict[str, Any]
    turns: int = TURNS


ENTRIES = {
    "caffepg": Entry("caffepg", "caffepg", {}),
    "vector": Entry("vector env", "caffepg", {"native_vector": True}),
    "envpool": Entry("envpool", "caffepg", {"envpool": True}),
    "rltools": Entry("RLtools", "rltools", {}),
    # Fewer turns keep the benchmark short: the peers among these take long to start.
    "rejax": Entry("Rejax", "rejax", {}, turns=3),
    "stock": Entry("stock Caffe", "caffepg", {"fast": False}, turns=3),
    "sb3": Entry("SB3", "sb3", {}, turns=3),
    "sbx": Entry("SBX", "sbx", {}, turns=2),
}
OURS = ("caffepg", "vector", "envpool")
OTHERS = ("stock", "sb3", "sbx", "rltools", "rejax")


class Task(NamedTuple):
    env: str
    options: dict[str, Any]
    more_entries: tuple[str, ...] = ()
    algorithm: str = "ppo"
    steady_seconds: float = 0.8

    def entries(self) -> list[str]:
        return [key for key in ENTRIES if key in ("caffepg", "stock", "sb3", *self.more_entries)]


def ppo(*sizes: int, **more: Any) -> dict[str, Any]:
    return {**dict(zip(("n_envs", "n_steps", "batch_size", "n_epochs"), sizes)), **more}


TASKS = {
    "CartPole 1 x 2048 / 64 / 10": Task(CARTPOLE, ppo(1, 2048, 64, 10), ("vector",)),
    "CartPole 4 x 128 / 128 / 4": Task(CARTPOLE, ppo(4, 128, 128, 4), ("vector",)),
    "CartPole 8 x 32 / 256 / 20": Task(CARTPOLE, ppo(8, 32, 256, 20), ("vector", "sbx", "rejax")),
    "CartPole 64 x 128 / 1024 / 4": Task(
        CARTPOLE, ppo(64, 128, 1024, 4), ("vector", "envpool", "sbx", "rejax")
    ),
    "CartPole 8 x 5, A2C": Task(CARTPOLE, {"n_envs": 8, "n_steps": 5}, ("vector",), "a2c"),
    "CartPole 8 x 32 / 256 / 20, LSTM": Task(CARTPOLE, ppo(8, 32, 256, 20, net="lstm")),
    "Pendulum 4 x 1024 / 64 / 10": Task(PENDULUM, ppo(4, 1024, 64, 10), ("rltools",)),
    "Pendulum 64 x 64 / 256 / 4": Task(PENDULUM, ppo(64, 64, 256, 4), ("rltools",)),
    "HalfCheetah 8 x 256 / 256 / 10, 256-256": Task(
        "HalfCheetah-v5", ppo(8, 256, 256, 10, net="wide"), ("sbx",)
    ),
}
