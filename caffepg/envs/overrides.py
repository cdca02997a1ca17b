"""Makes the env for an evaluation: the run's own env, with the changes that the caller asks for."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from typing import Any, Mapping, NamedTuple

import gymnasium as gym

from caffepg.envs import contract
from caffepg.envs.make import EnvFactory, is_object
from caffepg.envs.vec_env import SerialVecEnv, VecEnv
from caffepg.errors import CaffePGError, log


class EnvOverrides(NamedTuple):
    """The arguments of `evaluate` that change the env."""

    env_kwargs: Mapping[str, Any] | None = None
    reset_options: Mapping[str, Any] | None = None
    render: bool = False

    def apply(self, factory: EnvFactory, source: Any) -> EnvFactory:
        """Return a copy of `factory` that makes `source`, an id or a function, with the changes."""
        name = source if isinstance(source, str) else None
        kwargs = {**factory.kwargs_for(name), **(self.env_kwargs or {})}
        if self.render and name:
            kwargs["render_mode"] = "human"
        return dataclasses.replace(factory, id=name, kwargs=kwargs)

    def with_reset_options(self, vec_env: VecEnv) -> VecEnv:
        """Wrap each env so that every reset gets `reset_options`."""
        if not self.reset_options:
            return vec_env
        if not isinstance(vec_env, SerialVecEnv):
            raise CaffePGError(
                "reset_options needs an env id, a function or an env, not a VectorEnv"
            )
        return vec_env.wrapped(functools.partial(_WithOptions, options=self.reset_options))

    def make_vec_env(self, factory: EnvFactory, source: Any, stack: contextlib.ExitStack) -> VecEnv:
        """Make the env to evaluate on, and have `stack` close it."""
        if is_object(source) and self.env_kwargs:
            raise CaffePGError("env_kwargs needs an env id or a function, not an env that exists")
        vec_env = self.apply(factory, source).make_vec_env(source, 1)
        stack.callback(vec_env.close)
        env = vec_env.envs[0] if isinstance(vec_env, SerialVecEnv) else source
        if self.render and env.render_mode != "human":
            raise CaffePGError("render needs an env id, or an env whose render_mode is 'human'")
        if isinstance(vec_env, SerialVecEnv):
            _check_wrappers(factory, env, is_object(source))
        return self.with_reset_options(vec_env)


class _WithOptions(gym.Wrapper):
    """Passes a new copy of `options` to every reset."""

    def __init__(self, env: gym.Env, options: Mapping[str, Any]) -> None:
        super().__init__(env)
        self._options = dict(options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, options=copy.deepcopy(self._options))


def _check_wrappers(factory: EnvFactory, env: gym.Env, is_used_as_it_is: bool) -> None:
    """Warn if the env lacks one of the run's wrappers, or has one of them twice."""
    present, wanted = list(contract.wrapper_names(env)), factory.wrapper_names()
    for name in dict.fromkeys(wanted):
        if is_used_as_it_is and name not in present:
            log.warning("an env object is used as it is, and this one lacks the run's %s", name)
        elif not is_used_as_it_is and present.count(name) > wanted.count(name):
            log.warning(
                "the env has a %s of its own, and the run's now wraps it again. To have it used as "
                "it is, give the env itself in place of its id or function",
                name,
            )
