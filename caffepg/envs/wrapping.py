"""The env that a policy is evaluated on: the run's recipe, with what the caller changes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from typing import Any, Mapping, NamedTuple

import gymnasium as gym

from caffepg.envs.make import Recipe, is_object
from caffepg.envs.pools import Pool, SerialPool
from caffepg.errors import CaffePGError, log


class Changes(NamedTuple):
    env_kwargs: Mapping[str, Any] | None = None
    reset_options: Mapping[str, Any] | None = None
    render: bool = False


class _WithOptions(gym.Wrapper):
    def __init__(self, env: gym.Env, options: Mapping[str, Any]) -> None:
        super().__init__(env)
        self._options = dict(options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, options=copy.deepcopy(self._options))


def changed(recipe: Recipe, source: Any, changes: Changes) -> Recipe:
    """For `source`, an id or a function."""
    name = source if isinstance(source, str) else None
    kwargs = {**recipe.kwargs_for(name), **(changes.env_kwargs or {})}
    if changes.render and name:
        kwargs["render_mode"] = "human"
    return dataclasses.replace(recipe, id=name, kwargs=kwargs)


def with_reset_options(pool: Pool, changes: Changes) -> Pool:
    if not changes.reset_options:
        return pool
    if not isinstance(pool, SerialPool):
        raise CaffePGError("reset_options needs an env id, a function or an env, not a VectorEnv")
    return pool.wrapped(functools.partial(_WithOptions, options=changes.reset_options))


def pool_for(recipe: Recipe, source: Any, changes: Changes, stack: contextlib.ExitStack) -> Pool:
    """`stack` closes it."""
    if is_object(source) and changes.env_kwargs:
        raise CaffePGError("env_kwargs needs an env id or a function, not an env that exists")
    pool = stack.enter_context(contextlib.closing(changed(recipe, source, changes).pool(source, 1)))
    env = pool.envs[0] if isinstance(pool, SerialPool) else source
    if changes.render and env.render_mode != "human":
        raise CaffePGError("render needs an env id, or an env whose render_mode is 'human'")
    if isinstance(pool, SerialPool):
        _check_wrappers(recipe, env, is_object(source))
    return with_reset_options(pool, changes)


def _check_wrappers(recipe: Recipe, env: gym.Env, is_used_as_it_is: bool) -> None:
    present = []
    while isinstance(env, gym.Wrapper):
        present.append(type(env).__name__)
        env = env.env
    wanted = recipe.wrapper_names()
    for name in dict.fromkeys(wanted):
        if is_used_as_it_is and name not in present:
            log.warning("an env object is used as it is, and this one lacks the run's %s", name)
        elif not is_used_as_it_is and present.count(name) > wanted.count(name):
            log.warning(
                "the env has a %s of its own, and the run's now wraps it again. To have it used as "
                "it is, give the env itself in place of its id or function",
                name,
            )
