"""Runs envpool's version of a Gymnasium env as a VecEnv.

`task_for` translates a Gymnasium id, with a run's arguments and wrappers, into the envpool task
that behaves the same. The run keeps the Gymnasium env's spaces, so its policy works on both.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any, Mapping, NamedTuple, Sequence, Tuple

import gymnasium as gym

from caffepg import machine
from caffepg.envs.gym_vec_env import GymVecEnv
from caffepg.envs.time_limit import NO_LIMIT
from caffepg.envs.vec_env import Start
from caffepg.errors import CaffePGError, install_hint, optional_import
from caffepg.spaces.images import is_image
from caffepg.spaces.structure import same_layout

Wrapper = Tuple[str, str, Mapping[str, Any]]  # a wrapper's module, name and arguments

_FAMILIES = ("classic_control", "toy_text", "box2d", "mujoco")
_ATARI_KWARGS = {"frameskip", "repeat_action_probability", "full_action_space"}
_PREPROCESSING = {"noop_max": 30, "frame_skip": 4, "screen_size": 84}  # Gymnasium's defaults
_LEAST = {"noop_max": 1, "frame_skip": 2, "screen_size": 1}
_ATARI_SCREEN = (210, 160)
_ATARI_FRAMES = 108_000  # ALE truncates an episode after this many frames.


class Task(NamedTuple):
    """The name of an envpool env, and the arguments to make it with."""

    name: str
    config: dict[str, Any]


def task_for(
    gym_env: gym.Env, kwargs: Mapping[str, Any], wrappers: Sequence[Wrapper], frame_stack: int
) -> Task:
    """Return the task that behaves like `gym_env`, which was made with the other arguments."""
    core: Any = gym_env.unwrapped
    spec = gym.spec(core.spec.id)
    entry_point = str(spec.entry_point)
    if entry_point.startswith("ale_py"):
        size = tuple(core.ale.getScreenDims())
        if size != _ATARI_SCREEN:
            raise CaffePGError(f"envpool crops the screen of {spec.id}, {size}, to {_ATARI_SCREEN}")
        return _atari_task(spec, kwargs, wrappers, frame_stack)
    if not entry_point.startswith(tuple(f"gymnasium.envs.{family}" for family in _FAMILIES)):
        raise CaffePGError(
            f"envpool runs Atari games and Gymnasium's own envs of {', '.join(_FAMILIES)}; "
            f"{spec.id} is none of them"
        )
    if wrappers:
        raise CaffePGError(f"envpool cannot apply wrappers, such as {wrappers[0][1]}")
    if frame_stack > 1:
        raise CaffePGError("envpool takes frame_stack only for Atari games")
    if is_image(core.observation_space):
        raise CaffePGError(f"envpool draws the images of {spec.id} differently from Gymnasium")
    _check_names("env_kwargs", kwargs, {"max_episode_steps"})
    limit = kwargs.get("max_episode_steps") or spec.max_episode_steps
    config = {"max_episode_steps": limit if 0 < (limit or 0) < NO_LIMIT else NO_LIMIT}
    if entry_point.startswith("gymnasium.envs.mujoco"):
        config["post_constraint"] = True  # Without this, the v4 envs see no contact forces.
    return Task(spec.id, config)


def _atari_task(
    spec: Any, kwargs: Mapping[str, Any], wrappers: Sequence[Wrapper], frame_stack: int
) -> Task:
    if [wrapper[:2] for wrapper in wrappers] != [("gymnasium.wrappers", "AtariPreprocessing")]:
        names = ", ".join(name for _, name, _ in wrappers) or "none"
        raise CaffePGError(
            f"envpool's Atari games need AtariPreprocessing and no other wrappers, as in the "
            f"presets of ppo and a2c; this run has {names}"
        )
    _check_names("env_kwargs", kwargs, _ATARI_KWARGS)
    _check_names("arguments of AtariPreprocessing", wrappers[0][2], set(_PREPROCESSING))
    ale, frames = {**spec.kwargs, **kwargs}, {**_PREPROCESSING, **wrappers[0][2]}
    for name, least in _LEAST.items():
        if not (isinstance(frames[name], int) and frames[name] >= least):
            raise CaffePGError(
                f"envpool needs a whole number from {least} up as {name}, not {frames[name]!r:.80}"
            )
    config = {
        "repeat_action_probability": float(ale["repeat_action_probability"]),
        "full_action_space": bool(ale.get("full_action_space")),
        "max_episode_steps": _ATARI_FRAMES // frames["frame_skip"],
        "noop_max": frames["noop_max"],
        "frame_skip": frames["frame_skip"],
        "img_height": frames["screen_size"],
        "img_width": frames["screen_size"],
        "stack_num": frame_stack,
        "use_fire_reset": False,  # In Gymnasium the policy has to press FIRE itself.
    }
    return Task("".join(map(str.capitalize, ale["game"].split("_"))) + "-v5", config)


def _check_names(what: str, given: Mapping[str, Any], known: set[str]) -> None:
    others = sorted(given.keys() - known)
    if others:
        raise CaffePGError(
            f"of the {what}, envpool takes {', '.join(sorted(known))}, and not {', '.join(others)}"
        )


def package() -> Any:
    """Import envpool and return it, or explain why it cannot be used."""
    if sys.version_info < (3, 11):
        raise CaffePGError("envpool needs Python 3.11 or later")
    envpool = optional_import("envpool", "envpool")
    if not hasattr(envpool.make_spec("CartPole-v1").config, "env_seed"):
        raise CaffePGError(f"envpool {envpool.__version__} is too old; {install_hint('envpool')}")
    return envpool


class EnvPoolVecEnv(GymVecEnv):
    """Steps envpool's envs. envpool takes seeds only at creation, so `start` makes new envs.

    Args:
        task: The envpool env to run.
        size: The number of envs.
        gym_env: The Gymnasium env that the policy is for. Its spaces must match the task's.
    """

    def __init__(self, task: Task, size: int, gym_env: gym.Env) -> None:
        self._task, self._envpool = task, package()
        if task.name not in self._envpool.list_all_envs():
            raise CaffePGError(f"envpool {self._envpool.__version__} has no env {task.name}")
        if "action_mask" in gym_env.reset(seed=0)[1]:
            raise CaffePGError(f"envpool's {task.name} lacks the action masks of Gymnasium's")
        super().__init__(self._make([0]), owned=True)
        pairs = {
            "observations": (self.observation_space, gym_env.observation_space),
            "actions": (self.action_space, gym_env.action_space),
        }
        for what, (ours, theirs) in pairs.items():
            if not _is_alike(ours, theirs):
                raise CaffePGError(
                    f"envpool's {task.name} has the {what} {ours}, and Gymnasium's {theirs}"
                )
        self.observation_space, self.action_space = gym_env.observation_space, gym_env.action_space
        self.size, self.seeds_each = size, True
        limit = task.config["max_episode_steps"]
        self.time_limit = limit if limit < NO_LIMIT else None

    def _make(self, seeds: Sequence[int]) -> Any:
        threads = min(len(seeds), machine.cpu_count())
        config = {**self._task.config, "num_envs": len(seeds), "num_threads": threads}
        with warnings.catch_warnings():
            # This warning is about the bounds of envpool's spaces.
            warnings.filterwarnings("ignore", ".*precision lowered")
            env = self._envpool.make_gymnasium(self._task.name, seed=list(seeds), **config)
            _ = env.observation_space, env.action_space  # Their first use makes the spaces.
        return env

    def start(self, seeds: Sequence[int]) -> Start:
        self.env = None  # This frees the old envs first.
        self.env = self._make(seeds)
        return self._read(*self.env.reset())

    def close(self) -> None:
        self.env = None  # envpool's threads end only when the env is freed.


def _is_alike(ours: Any, theirs: Any) -> bool:
    """Return whether two spaces match. envpool gives even a single frame an axis for the stack."""
    if isinstance(ours, gym.spaces.Box) and ours.shape == (1, *(theirs.shape or ())):
        return isinstance(theirs, gym.spaces.Box)
    return same_layout(ours, theirs)
