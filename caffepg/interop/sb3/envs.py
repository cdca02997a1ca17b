"""Reads a Stable-Baselines3 model's env: its id, wrappers, frame stack and VecNormalize."""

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

# These wrappers either leave the observations alone, or do what caffepg does itself.
_IGNORED = (
    *("Monitor", "RecordEpisodeStatistics", "RecordVideo", "VecMonitor", "VecCheckNan"),
    *("VecVideoRecorder", "VecTransposeImage", "VecNormalize"),
)


class EnvSetup(NamedTuple):
    """All that a run needs to know about the env that a model was trained on."""

    id: str | None
    options: dict[str, Any]
    observation_space: Any  # before Stable-Baselines3 moves an image's channels
    vec_normalize: Any


def setup_of(model: Any, env: str | None, vec_normalize: Any, given: dict[str, Any]) -> EnvSetup:
    """Return the setup of the model's env. The arguments override what the model's env has."""
    outside_in, vec_env = [], model.get_env()
    while hasattr(vec_env, "venv"):
        outside_in.append(vec_env)
        vec_env = vec_env.venv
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
    if env is None and vec_env is not None:
        env, found = _env_options(vec_env, outside_in)
        given = {**found, **given}
    elif env is None:
        log.warning("the model has no env, so the run has no env id and no VecNormalize statistics")
    if env:
        env_factory = EnvFactory(env, given.get("env_kwargs", {}), given.get("wrappers", []))
        space = _checked_space(env_factory, space)
    if vec_normalize:
        given = {**given, "normalize_obs": vec_normalize.norm_obs}
        given["normalize_reward"] = vec_normalize.norm_reward
    return EnvSetup(env, given, space, vec_normalize)


def _env_options(vec_env: Any, outside_in: list[Any]) -> tuple[str | None, dict[str, Any]]:
    """Return the env's id, and the options with which caffepg makes the same env.

    If the env cannot be made again, the id is None, so that no other env is mistaken for it.
    """
    spec, wrappers, lost = vec_env.get_attr("spec", 0)[0], [], []
    for wrapper in spec.additional_wrappers if spec else ():
        if wrapper.name not in _IGNORED and _can_be_saved(wrapper.kwargs):
            wrappers.append({wrapper.entry_point: wrapper.kwargs})
        elif wrapper.name not in _IGNORED:
            lost.append(wrapper.name)
    for wrapper in reversed(outside_in):
        name = type(wrapper).__name__
        if name == "VecFrameStack" and isinstance(wrapper.observation_space, gym.spaces.Box):
            frames = wrapper.stacked_obs
            arguments = {"stack_size": frames.n_stack, "axis": frames.repeat_axis}
            wrappers.append({f"{JoinedFrames.__module__}:JoinedFrames": arguments})
        elif name not in _IGNORED:
            lost.append(name)

    kwargs = dict(spec.kwargs) if spec else {}
    kwargs.pop("render_mode", None)
    registered = spec and gym.registry.get(spec.id)
    if registered and spec.max_episode_steps != registered.max_episode_steps:
        kwargs["max_episode_steps"] = spec.max_episode_steps or -1
    if not (registered and _can_be_saved(kwargs)):
        lost.insert(0, "the env itself")
    if lost:
        log.warning(
            "not carried over: %s. So the run has no env id, and is to be evaluated on an env "
            "object that gives what the model saw; or call from_sb3 with env= and wrappers=",
            ", ".join(lost),
        )
        return None, {}
    return spec.id, {"env_kwargs": kwargs, "wrappers": wrappers}


def _can_be_saved(arguments: Any) -> bool:
    """Return whether `arguments` are known and can be written as YAML."""
    try:
        return arguments is not None and bool(yamltext.dump(arguments))
    except CaffePGError:
        return False


def _checked_space(env_factory: EnvFactory, model_space: Any) -> Any:
    """Return the env's observation space, which must fit the model's but for the channel order."""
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
    if not fits(space, model_space):
        raise CaffePGError(
            f"{env_factory.id} has the space {space}, and the model is for {model_space}"
        )
    return space


def _obs_statistics(vec_normalize: Any) -> dict[str, Any]:
    """Return VecNormalize's running statistics for each input of the net that it normalises."""
    if not (vec_normalize and vec_normalize.norm_obs):
        return {}
    found = vec_normalize.obs_rms
    if isinstance(found, dict):
        return {key: found[key] for key in vec_normalize.norm_obs_keys}
    return {"obs": found}


def _rms_state(statistics: Any, epsilon: float) -> dict[str, Any]:
    """Return the state of our RunningMeanStd, with a variance that makes up for our epsilon."""
    variance = np.maximum(statistics.var + epsilon - EPSILON, 0)
    return RunningMeanStd.state_with(statistics.mean, variance, statistics.count)


def normalizer(vec_normalize: Any, observations: Observations) -> ObservationNormalizer | None:
    """Return the normaliser that does what `vec_normalize` does to observations, if anything."""
    if not (vec_normalize and vec_normalize.norm_obs):
        return None
    by_input = _obs_statistics(vec_normalize)
    if by_input.keys() & observations.images:
        raise CaffePGError("VecNormalize on an image cannot be carried over")
    result = ObservationNormalizer(observations, float(vec_normalize.clip_obs))
    result.restore({name: _rms_state(rms, vec_normalize.epsilon) for name, rms in by_input.items()})
    return result


def reward_statistics(vec_normalize: Any) -> dict[str, Any] | None:
    return _rms_state(vec_normalize.ret_rms, vec_normalize.epsilon) if vec_normalize else None


def typical_obs(obs: Any, vec_normalize: Any, rng: np.random.Generator) -> Any:
    """Redraw the normalised parts of `obs` near their mean, so that few values are clipped."""
    for name, statistics in _obs_statistics(vec_normalize).items():
        near = rng.normal(statistics.mean, 2 * np.sqrt(statistics.var)).astype(np.float32)
        obs = {**obs, name: near} if isinstance(obs, dict) else near
    return obs
