"""envpool's envs as a pool. They train in place of a Gymnasium env, whose spaces the run keeps."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any, Sequence

import gymnasium as gym

from caffepg.envs.envpool_tasks import Task
from caffepg.envs.pools import Start
from caffepg.envs.spaces import same_layout
from caffepg.envs.vector import VectorPool
from caffepg.errors import CaffePGError, install_hint, optional_import


def package() -> Any:
    if sys.version_info < (3, 11):
        raise CaffePGError("envpool needs Python 3.11 or later")
    envpool = optional_import("envpool", "envpool")
    if not hasattr(envpool.make_spec("CartPole-v1").config, "env_seed"):
        raise CaffePGError(f"envpool {envpool.__version__} is too old; {install_hint('envpool')}")
    return envpool


class EnvPool(VectorPool):
    """envpool takes its seeds only when it is made, so each `start` makes it anew."""

    def __init__(self, task: Task, size: int, twin: gym.Env) -> None:
        """`twin` is the Gymnasium env that the policy is for."""
        self._task, self._envpool = task, package()
        if task.name not in self._envpool.list_all_envs():
            raise CaffePGError(f"envpool {self._envpool.__version__} has no env {task.name}")
        if "action_mask" in twin.reset(seed=0)[1]:
            raise CaffePGError(f"envpool's {task.name} lacks the action masks of Gymnasium's")
        super().__init__(self._made([0]), owned=True)
        pairs = {
            "observations": (self.observation_space, twin.observation_space),
            "actions": (self.action_space, twin.action_space),
        }
        for what, (ours, theirs) in pairs.items():
            if not _is_alike(ours, theirs):
                raise CaffePGError(
                    f"envpool's {task.name} has the {what} {ours}, and Gymnasium's {theirs}"
                )
        self.observation_space, self.action_space = twin.observation_space, twin.action_space
        self.size, self.seeds_each = size, True

    def _made(self, seeds: Sequence[int]) -> Any:
        threads = min(len(seeds), len(os.sched_getaffinity(0)))
        config = {**self._task.config, "num_envs": len(seeds), "num_threads": threads}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of its own spaces' bounds
            env = self._envpool.make_gymnasium(self._task.name, seed=list(seeds), **config)
            _ = env.observation_space, env.action_space  # they are made on their first use
        return env

    def start(self, seeds: Sequence[int]) -> Start:
        self.env = None  # frees the old envs first
        self.env = self._made(seeds)
        return self._read(*self.env.reset())

    def close(self) -> None:
        self.env = None  # only this ends its threads


def _is_alike(ours: Any, theirs: Any) -> bool:
    """A stack of one frame has an axis more."""
    if isinstance(ours, gym.spaces.Box) and ours.shape == (1, *(theirs.shape or ())):
        return isinstance(theirs, gym.spaces.Box)
    return same_layout(ours, theirs)
