"""Reads how a Stable-Baselines3 model's env was made, as an id and the options of `train`.

The result is wrong if the env was changed after it was made, so `episodes.py` checks it.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from typing import Any, NamedTuple

import gymnasium as gym

from caffepg.config import yamltext
from caffepg.envs.source import EnvSource
from caffepg.envs.stacking import JoinedFrames
from caffepg.errors import CaffePGError

_RECORDERS = ("Monitor", "RecordEpisodeStatistics", "VecMonitor")
# These wrappers leave the episodes as they are. The work of an AtariWrapper is done by the wrappers
# that it has put inside itself.
PASSIVE = (
    *("PassiveEnvChecker", "OrderEnforcing", "HumanRendering", "RenderCollection", "RecordVideo"),
    *("AtariWrapper", "VecCheckNan", "VecVideoRecorder", *_RECORDERS),
)
_WITH_STATISTICS = ("NormalizeObservation", "NormalizeReward")  # A run cannot store these.


class Wrapper(NamedTuple):
    """One wrapper of a single env. `kwargs` is None if they are not known."""

    name: str
    entry_point: str
    kwargs: dict[str, Any] | None
    is_inferred: bool = False  # whether `kwargs` were read from attributes, and were not recorded


class EnvRecord(NamedTuple):
    """How to make a model's env again.

    Attributes:
        id: The env's id, with the module that registers it, or None if the env has no id.
        options: `env_kwargs` and `wrappers`.
        lost: The name of each part that `options` lack.
        inferred: The name of each wrapper whose arguments were read from its attributes.
    """

    id: str | None
    options: dict[str, Any]
    lost: list[str]
    inferred: list[str]


def vec_wrappers(vec_env: Any) -> list[Any]:
    """Return the wrappers of a VecEnv, from the inside out."""
    return [*vec_wrappers(vec_env.venv), vec_env] if hasattr(vec_env, "venv") else []


def gym_wrappers(env: Any) -> list[Any]:
    """Return the wrappers of a single env, from the inside out."""
    return [*gym_wrappers(env.env), env] if isinstance(env, gym.Wrapper) else []


def read(vec_env: Any) -> EnvRecord:
    """Return how the first env of a VecEnv was made, with the VecEnv's frame stack."""
    inner = vec_env.unwrapped
    if hasattr(inner, "envs"):
        spec, found = inner.envs[0].unwrapped.spec, list(map(_read, gym_wrappers(inner.envs[0])))
    else:  # An env in another process shows only its spec, which has one time limit and no order.
        try:
            spec = inner.get_attr("spec", 0)[0]
        except EOFError:
            raise CaffePGError(
                "the process of the model's env has ended, as it does if the env's spec cannot be "
                "pickled. Give the model a DummyVecEnv with set_env"
            ) from None
        found = _from_spec(spec) if spec else []
    if not (spec and spec.id in gym.registry):
        return EnvRecord(None, {}, ["the env itself"], [])
    kwargs = {name: value for name, value in spec.kwargs.items() if name != "render_mode"}
    if not _can_be_saved(kwargs):
        return EnvRecord(None, {}, ["the env's arguments"], [])

    found, limit = _beyond_make(found, spec.id, kwargs)
    if limit != gym.registry[spec.id].max_episode_steps:
        kwargs["max_episode_steps"] = limit or -1
    entries, lost = _entries(found, vec_env)
    inferred = [x.name for x in found if x.is_inferred and x.name not in PASSIVE]
    return EnvRecord(_full_id(spec), {"env_kwargs": kwargs, "wrappers": entries}, lost, inferred)


def _read(wrapper: gym.Wrapper) -> Wrapper:
    """Describe a wrapper. Arguments that it has not recorded are looked for in its attributes."""
    kind, own = type(wrapper), vars(wrapper)
    name, entry_point = kind.__name__, f"{kind.__module__}:{kind.__name__}"
    if getattr(sys.modules.get(kind.__module__), name, None) is not kind:
        return Wrapper(name, entry_point, None)  # The class cannot be imported by its name.
    if "_saved_kwargs" in own:
        kwargs = {key: value for key, value in own["_saved_kwargs"].items() if key != "env"}
        return Wrapper(name, entry_point, kwargs)
    kwargs = {}
    for parameter in list(inspect.signature(kind.__init__).parameters)[2:]:
        attribute = parameter if parameter in own else f"_{parameter}"
        if attribute not in own:
            return Wrapper(name, entry_point, None)
        kwargs[parameter] = own[attribute]
    return Wrapper(name, entry_point, kwargs, is_inferred=True)


def _from_spec(spec: Any) -> list[Wrapper]:
    found = [Wrapper(x.name, x.entry_point, x.kwargs) for x in spec.additional_wrappers]
    limit = Wrapper("TimeLimit", "TimeLimit", {"max_episode_steps": spec.max_episode_steps})
    return [limit, *found] if spec.max_episode_steps else found


def _beyond_make(
    found: list[Wrapper], env_id: str, kwargs: dict[str, Any]
) -> tuple[list[Wrapper], int | None]:
    """Return the wrappers that `gym.make` does not apply itself, and its time limit."""
    with contextlib.closing(EnvSource(env_id, kwargs).make()) as env:
        built_in = [x.name for x in env.spec.additional_wrappers] if env.spec else []
    rest: list[Wrapper] = []
    limit = None
    for wrapper in found:
        is_innermost = all(other.name in PASSIVE for other in rest)
        if wrapper.name == "TimeLimit" and wrapper.kwargs and not (limit or rest):
            limit = wrapper.kwargs["max_episode_steps"]
        elif built_in[:1] == [wrapper.name] and is_innermost:
            del built_in[0]
        elif wrapper.name in _RECORDERS or wrapper.name not in PASSIVE:
            rest.append(wrapper)
    return rest, limit


def _entries(found: list[Wrapper], vec_env: Any) -> tuple[list[Any], list[str]]:
    """Return the option `wrappers`, and the names of the wrappers that it cannot hold."""
    from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

    entries: list[Any] = []
    lost, recorded_at = [], None
    for name, entry_point, kwargs, _ in found:
        if name in _RECORDERS:
            recorded_at = len(entries)
        elif name not in _WITH_STATISTICS and _can_be_saved(kwargs):
            entries.append({entry_point: kwargs})
        else:
            lost.append(name)
    # The outermost recorder gives the scores. It matters only if a wrapper is outside it.
    has_vec_monitor = any(isinstance(x, VecMonitor) for x in vec_wrappers(vec_env))
    if recorded_at not in (None, len(entries)) and not has_vec_monitor:
        entries.insert(recorded_at or 0, "RecordEpisodeStatistics")

    transposed: set[Any] = set()
    for wrapper in vec_wrappers(vec_env):
        name = type(wrapper).__name__
        if name == "VecTransposeImage":
            transposed = transposed_keys(wrapper)
        elif name == "VecFrameStack":
            entries.append(_joined_frames(wrapper.stacked_obs, transposed))
        elif name not in PASSIVE and not isinstance(wrapper, VecNormalize):
            lost.append(name)
    return entries, lost


def transposed_keys(transpose: Any) -> set[Any]:
    """Return the keys that a VecTransposeImage transposes. None stands for a whole observation."""
    if transpose.skip:
        return set()
    is_dict = isinstance(transpose.observation_space, gym.spaces.Dict)
    return set(transpose.image_space_keys) if is_dict else {None}


def _joined_frames(frames: Any, transposed: set[Any]) -> dict[str, Any]:
    """Return the wrapper that stacks as a VecFrameStack does, but before any transposition."""

    def axis_of(key: Any, part: Any) -> int:
        if key not in transposed:
            return part.repeat_axis
        return -1 if part.channels_first else -2  # These are the channels and the width.

    axis: Any
    if isinstance(frames.observation_space, gym.spaces.Dict):
        axis = {key: axis_of(key, part) for key, part in frames.sub_stacked_observations.items()}
    else:
        axis = axis_of(None, frames)
    arguments = {"stack_size": frames.n_stack, "axis": axis, "exact_zeros": True}
    return {f"{JoinedFrames.__module__}:JoinedFrames": arguments}


def _full_id(spec: Any) -> str:
    """Return an env's id as module:Id, so that another process can find a package's env."""
    entry = spec.entry_point
    module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
    is_known = module.partition(".")[0] in ("gymnasium", "ale_py", "functools", "__main__")
    return spec.id if is_known or module not in sys.modules else f"{module}:{spec.id}"


def _can_be_saved(arguments: Any) -> bool:
    """Return whether `arguments` are known and can be written as YAML."""
    try:
        return arguments is not None and bool(yamltext.dump(arguments))
    except CaffePGError:
        return False
