"""What a model's env is made of: its id, its wrappers, its stack of frames and its VecNormalize."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from caffepg.config import yamltext
from caffepg.envs.make import EnvFactory
from caffepg.envs.normalizers import EPSILON, ObservationNormalizer, RunningMeanStd
from caffepg.envs.stacking import JoinedFrames
from caffepg.errors import CaffePGError, log
from caffepg.spaces.observations import Observations
from caffepg.spaces.structure import same_layout

# These change nothing that a policy sees, or nothing that caffepg does not do itself.
_HARMLESS = (
    *("Monitor", "RecordEpisodeStatistics", "RecordVideo", "VecMonitor", "VecCheckNan"),
    *("VecVideoRecorder", "VecTransposeImage", "VecNormalize"),
)


class Setting(NamedTuple):
    id: str | None
    options: dict[str, Any]
    observation_space: Any  # before Stable-Baselines3 moves an image's channels
    vec_normalize: Any


def setting_of(model: Any, env: str | None, vec_normalize: Any, given: dict[str, Any]) -> Setting:
    outside_in, vector = [], model.get_env()
    while hasattr(vector, "venv"):
        outside_in.append(vector)
        vector = vector.venv
    vec_normalize = vec_normalize or model.get_vec_normalize_env()
    kinds = [type(wrapper).__name__ for wrapper in outside_in]
    around_normalizer = kinds[: kinds.index("VecNormalize")] if "VecNormalize" in kinds else []
    if "VecFrameStack" in around_normalizer and vec_normalize.norm_obs:
        raise CaffePGError(
            "a VecFrameStack around a VecNormalize cannot be carried over, since it pads with "
            "zeros after the normalising. One inside it can"
        )

    space = model.observation_space
    if "VecTransposeImage" in kinds:
        space = outside_in[kinds.index("VecTransposeImage")].venv.observation_space
    if env is None and vector is not None:
        env, found = _env_options(vector, outside_in)
        given = {**found, **given}
    elif env is None:
        log.warning(
            "the model has no env, so the run has no env id and no VecNormalize's statistics"
        )
    if env:
        space = _space_of(
            EnvFactory(env, given.get("env_kwargs", {}), given.get("wrappers", [])), space
        )
    if vec_normalize:
        given = {**given, "normalize_obs": vec_normalize.norm_obs}
        given["normalize_reward"] = vec_normalize.norm_reward
    return Setting(env, given, space, vec_normalize)


def _env_options(vector: Any, outside_in: list[Any]) -> tuple[str | None, dict[str, Any]]:
    """Without an id if the env cannot be made again, so that no other is taken for it."""
    spec, wrappers, lost = vector.get_attr("spec", 0)[0], [], []
    for wrapper in spec.additional_wrappers if spec else ():
        if wrapper.name not in _HARMLESS and _is_plain(wrapper.kwargs):
            wrappers.append({wrapper.entry_point: wrapper.kwargs})
        elif wrapper.name not in _HARMLESS:
            lost.append(wrapper.name)
    for wrapper in reversed(outside_in):
        name = type(wrapper).__name__
        if name == "VecFrameStack" and isinstance(wrapper.observation_space, gym.spaces.Box):
            frames = wrapper.stacked_obs
            arguments = {"stack_size": frames.n_stack, "axis": frames.repeat_axis}
            wrappers.append({f"{JoinedFrames.__module__}:JoinedFrames": arguments})
        elif name not in _HARMLESS:
            lost.append(name)

    kwargs = (
        {key: value for key, value in spec.kwargs.items() if key != "render_mode"} if spec else {}
    )
    registered = spec and gym.registry.get(spec.id)
    if registered and spec.max_episode_steps != registered.max_episode_steps:
        kwargs["max_episode_steps"] = spec.max_episode_steps or -1
    if not (registered and _is_plain(kwargs)):
        lost.insert(0, "the env itself")
    if lost:
        log.warning(
            "not carried over: %s. So the run has no env id, and is to be evaluated on an env "
            "object that gives what the model saw; or call from_sb3 with env= and wrappers=",
            ", ".join(lost),
        )
        return None, {}
    return spec.id, {"env_kwargs": kwargs, "wrappers": wrappers}


def _is_plain(arguments: Any) -> bool:
    try:
        return arguments is not None and bool(yamltext.dump(arguments))
    except CaffePGError:
        return False


def _space_of(env_factory: EnvFactory, theirs: Any) -> Any:
    from stable_baselines3.common.preprocessing import is_image_space
    from stable_baselines3.common.vec_env import VecTransposeImage

    def fits(ours: Any, other: Any) -> bool:
        if isinstance(ours, gym.spaces.Dict) and isinstance(other, gym.spaces.Dict):
            return list(ours) == list(other) and all(fits(ours[key], other[key]) for key in ours)
        if same_layout(ours, other):
            return True
        return is_image_space(ours) and same_layout(VecTransposeImage.transpose_space(ours), other)

    with contextlib.closing(env_factory.make(env_factory.id)) as env:
        space = env.observation_space
    if not fits(space, theirs):
        raise CaffePGError(f"{env_factory.id} has the space {space}, and the model is for {theirs}")
    return space


def _statistics(vec_normalize: Any) -> dict[str, Any]:
    """By the net's input."""
    if not (vec_normalize and vec_normalize.norm_obs):
        return {}
    found = vec_normalize.obs_rms
    if isinstance(found, dict):
        return {key: found[key] for key in vec_normalize.norm_obs_keys}
    return {"obs": found}


def _state(statistics: Any, epsilon: float) -> dict[str, Any]:
    variance = np.maximum(statistics.var + epsilon - EPSILON, 0)
    return RunningMeanStd.state_with(statistics.mean, variance, statistics.count)


def normalizer(vec_normalize: Any, observations: Observations) -> ObservationNormalizer | None:
    by_input = _statistics(vec_normalize)
    if not (vec_normalize and vec_normalize.norm_obs):
        return None
    if by_input.keys() & observations.images:
        raise CaffePGError("VecNormalize on an image cannot be carried over")
    ours = ObservationNormalizer(observations, float(vec_normalize.clip_obs))
    ours.restore({name: _state(own, vec_normalize.epsilon) for name, own in by_input.items()})
    return ours


def rewards(vec_normalize: Any) -> dict[str, Any] | None:
    return _state(vec_normalize.ret_rms, vec_normalize.epsilon) if vec_normalize else None


def near_those_seen(obs: Any, vec_normalize: Any, rng: np.random.Generator) -> Any:
    """Or the normaliser would clip most values of a random observation."""
    for name, seen in _statistics(vec_normalize).items():
        near = rng.normal(seen.mean, 2 * np.sqrt(seen.var)).astype(np.float32)
        obs = {**obs, name: near} if isinstance(obs, dict) else near
    return obs
