"""Decides the env of an imported run, and converts observations between the run and the model.

The run's policy takes what the model's env gives before its VecNormalize, and with images as they
were before Stable-Baselines3 moved their channels to the front.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, NamedTuple

import numpy as np
from gymnasium import spaces

from caffepg.config import convert
from caffepg.config.settings import AgentSettings
from caffepg.envs.make import is_same_id
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError, log
from caffepg.interop.sb3 import normalizers, wrappers
from caffepg.interop.sb3.normalizers import Normalizers
from caffepg.spaces.structure import choices, same_layout


class EnvSetup(NamedTuple):
    """All that a run needs to know about the env that a model was trained on.

    Attributes:
        id: The run's env id, or None if the env cannot be made again.
        options: `env_kwargs` and `wrappers`, which go with `id`.
        space: The observation space of the run's policy.
        transposed: The keys whose channels the model has first, and the run last. None stands for
            a whole observation.
        normalizers: The model's VecNormalizes.
        record: What was read from the model's env, if it has one.
    """

    id: str | None
    options: dict[str, Any]
    space: Any
    transposed: set[Any]
    normalizers: Normalizers
    record: wrappers.EnvRecord | None

    def make(self) -> Any:
        """Make the run's env."""
        kwargs, entries = self.options.get("env_kwargs", {}), self.options.get("wrappers", [])
        return EnvSource(self.id, kwargs, entries).make()

    def for_model(self, obs: Any) -> Any:
        """Return one of the run's observations as the model sees it."""
        obs = self.normalizers.of_obs.normalize_obs(obs) if self.normalizers.of_obs else obs
        return by_key(lambda key, x: np.moveaxis(x, -1, 0) if key in self.transposed else x, obs)

    def without_env(self, cause: str) -> EnvSetup:
        """Return the setup of a run that has no env id, and warn of that."""
        log.warning(
            "%s. So the run has no env id, and is to be evaluated on an env object that gives what "
            "the model saw; or call from_sb3 with env= and wrappers=",
            cause,
        )
        return self._replace(id=None, options={})


def by_key(function: Callable[[Any, Any], Any], value: Any) -> Any:
    """Apply `function(key, part)` to each part of a dict or a Dict, or with None to the whole."""
    if isinstance(value, spaces.Dict):
        return spaces.Dict([(key, function(key, part)) for key, part in value.items()])
    if isinstance(value, dict):
        return {key: function(key, part) for key, part in value.items()}
    return function(None, value)


def parts(value: Any) -> dict[Any, Any]:
    """Return the parts of an observation or a space, with the keys that `by_key` uses."""
    return dict(value) if isinstance(value, (dict, spaces.Dict)) else {None: value}


def transposed_in(vec_env: Any) -> set[Any]:
    """Return the keys whose channels the wrappers of a VecEnv move to the front."""
    found = [x for x in wrappers.vec_wrappers(vec_env) if type(x).__name__ == "VecTransposeImage"]
    return set().union(*map(wrappers.transposed_keys, found))


def setup_of(model: Any, env: str | None, vec_normalize: Any, given: dict[str, Any]) -> EnvSetup:
    """Return the setup of the model's env. The arguments override what the model's env has."""
    for space in (*parts(model.observation_space).values(), model.action_space):
        if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) and choices(space)[1].any():
            raise CaffePGError(f"Stable-Baselines3 ignores the start of {space}; caffepg does not")
    vec_env, given = model.get_env(), convert.converted(AgentSettings, given)
    found, transposed = normalizers.of_model(model, vec_normalize), transposed_in(vec_env)
    record = None if vec_env is None else wrappers.read(vec_env)
    space = _channels_last(model.observation_space, transposed)
    setup = EnvSetup(env, given, space, transposed, found, record)

    if record and env is None and record.lost and not (record.id and "wrappers" in given):
        return setup.without_env(f"not carried over: {', '.join(record.lost)}")
    if record and (env is None or is_same_id(env, record.id)):
        kwargs = {**record.options["env_kwargs"], **given.get("env_kwargs", {})}
        options = {**record.options, **given, "env_kwargs": kwargs}
        setup = setup._replace(id=env or record.id, options=options)
    if setup.id is None:
        lacks = "" if found.of_obs else " and no VecNormalize statistics"
        log.warning("the model has no env, so the run has no env id%s", lacks)
        return setup
    try:
        return _with_space_of_env(setup, model)
    except CaffePGError as error:
        if env or given:
            raise
        return setup.without_env(str(error))


def _channels_last(space: Any, keys: set[Any]) -> Any:
    """Return a space in which the images under `keys` have their first axis moved to the end."""

    def moved(key: Any, part: Any) -> Any:
        if key not in keys:
            return part
        low, high = np.moveaxis(part.low, 0, -1), np.moveaxis(part.high, 0, -1)
        return spaces.Box(low, high, dtype=part.dtype)

    return by_key(moved, space)


def _with_space_of_env(setup: EnvSetup, model: Any) -> EnvSetup:
    """Return the setup with its env's observation space. The env's spaces must fit the model."""
    from stable_baselines3.common.preprocessing import is_image_space

    with contextlib.closing(setup.make()) as env:
        space, action_space = env.observation_space, env.action_space
    ours, theirs = parts(space), parts(model.observation_space)
    transposed = setup.transposed | {
        key
        for key in ours.keys() & theirs.keys()
        if is_image_space(theirs[key]) and ours[key].shape != theirs[key].shape
    }
    expected = _channels_last(model.observation_space, transposed)
    if not same_layout(space, expected):
        raise CaffePGError(f"{setup.id} has the space {space}, and the model is for {expected}")
    if action_space != model.action_space:
        raise CaffePGError(
            f"{setup.id} has the space {action_space}, and the model is for {model.action_space}"
        )
    return setup._replace(space=space, transposed=transposed)
