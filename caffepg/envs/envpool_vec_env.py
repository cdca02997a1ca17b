"""envpool's envs as a pool. They train in place of a Gymnasium env, whose spaces the run keeps."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any, Mapping, NamedTuple, Sequence, Tuple

import gymnasium as gym

from caffepg.envs.gym_vec_env import GymVecEnv
from caffepg.envs.vec_env import Start
from caffepg.errors import CaffePGError, install_hint, optional_import
from caffepg.spaces.images import is_image
from caffepg.spaces.structure import same_layout

# A Gymnasium id, with a run's arguments and wrappers, as the envpool task that plays the same.

Wrapper = Tuple[str, str, Mapping[str, Any]]  # its module, name and arguments

_FAMILIES = ("classic_control", "toy_text", "box2d", "mujoco")
_ATARI_KWARGS = {"frameskip", "repeat_action_probability", "full_action_space"}
_PREPROCESSING = {"noop_max": 30, "frame_skip": 4, "screen_size": 84}  # with Gymnasium's defaults
_LEAST = {"noop_max": 1, "frame_skip": 2, "screen_size": 1}
_ATARI_SCREEN = (210, 160)
_ATARI_FRAMES = 108_000  # where ALE cuts a game off
_NO_LIMIT = 2**31 - 1


class Task(NamedTuple):
    name: str
    config: dict[str, Any]


def task_for(
    gym_env: gym.Env, kwargs: Mapping[str, Any], wrappers: Sequence[Wrapper], frame_stack: int
) -> Task:
    """`twin` is the Gymnasium env that was made with the other arguments."""
    core: Any = gym_env.unwrapped
    spec = gym.spec(core.spec.id)
    home = str(spec.entry_point)
    if home.startswith("ale_py"):
        screen = tuple(core.ale.getScreenDims())
        if screen != _ATARI_SCREEN:
            raise CaffePGError(
                f"envpool crops the screen of {spec.id}, {screen}, to {_ATARI_SCREEN}"
            )
        return _atari(spec, kwargs, wrappers, frame_stack)
    if not home.startswith(tuple(f"gymnasium.envs.{family}" for family in _FAMILIES)):
        raise CaffePGError(
            f"envpool runs Atari games and Gymnasium's own envs of {', '.join(_FAMILIES)}; "
            f"{spec.id} is none of them"
        )
    if wrappers:
        raise CaffePGError(f"envpool cannot apply wrappers, such as {wrappers[0][1]}")
    if frame_stack > 1:
        raise CaffePGError("envpool takes frame_stack only for Atari games")
    if is_image(core.observation_space):
        raise CaffePGError(f"envpool draws the images of {spec.id} otherwise than Gymnasium does")
    _check_names("env_kwargs", kwargs, {"max_episode_steps"})
    limit = kwargs.get("max_episode_steps") or spec.max_episode_steps
    config = {"max_episode_steps": limit if 0 < (limit or 0) < _NO_LIMIT else _NO_LIMIT}
    if home.startswith("gymnasium.envs.mujoco"):
        config["post_constraint"] = True  # or the v4 envs would see no contact forces
    return Task(spec.id, config)


def _atari(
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
    game, frames = {**spec.kwargs, **kwargs}, {**_PREPROCESSING, **wrappers[0][2]}
    for name, least in _LEAST.items():
        if not (isinstance(frames[name], int) and frames[name] >= least):
            raise CaffePGError(
                f"envpool needs a whole number from {least} up as {name}, not {frames[name]!r:.80}"
            )
    config = {
        "repeat_action_probability": float(game["repeat_action_probability"]),
        "full_action_space": bool(game.get("full_action_space")),
        "max_episode_steps": _ATARI_FRAMES // frames["frame_skip"],
        "noop_max": frames["noop_max"],
        "frame_skip": frames["frame_skip"],
        "img_height": frames["screen_size"],
        "img_width": frames["screen_size"],
        "stack_num": frame_stack,
        "use_fire_reset": False,  # Gymnasium leaves it to the policy to start a game
    }
    return Task("".join(map(str.capitalize, game["game"].split("_"))) + "-v5", config)


def _check_names(what: str, given: Mapping[str, Any], known: set[str]) -> None:
    others = sorted(given.keys() - known)
    if others:
        raise CaffePGError(
            f"of the {what}, envpool takes {', '.join(sorted(known))}, and not {', '.join(others)}"
        )


def package() -> Any:
    if sys.version_info < (3, 11):
        raise CaffePGError("envpool needs Python 3.11 or later")
    envpool = optional_import("envpool", "envpool")
    if not hasattr(envpool.make_spec("CartPole-v1").config, "env_seed"):
        raise CaffePGError(f"envpool {envpool.__version__} is too old; {install_hint('envpool')}")
    return envpool


class EnvPoolVecEnv(GymVecEnv):
    """envpool takes its seeds only when it is made, so each `start` makes it anew."""

    def __init__(self, task: Task, size: int, gym_env: gym.Env) -> None:
        """`twin` is the Gymnasium env that the policy is for."""
        self._task, self._envpool = task, package()
        if task.name not in self._envpool.list_all_envs():
            raise CaffePGError(f"envpool {self._envpool.__version__} has no env {task.name}")
        if "action_mask" in gym_env.reset(seed=0)[1]:
            raise CaffePGError(f"envpool's {task.name} lacks the action masks of Gymnasium's")
        super().__init__(self._made([0]), owned=True)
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
