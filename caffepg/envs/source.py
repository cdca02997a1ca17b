"""`EnvSource`, which makes envs from whatever a user has given as `env`."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
from dataclasses import dataclass, field, replace
from typing import Any, Mapping

import gymnasium as gym

from caffepg.envs import children, contract, envpool_vec_env, make, time_limit
from caffepg.envs.copies import copied
from caffepg.envs.gym_vec_env import GymVecEnv
from caffepg.envs.make import parsed_wrapper
from caffepg.envs.subproc_vec_env import SubprocVecEnv
from caffepg.envs.vec_env import MASKS, SerialVecEnv, VecEnv
from caffepg.errors import CaffePGError, log


@dataclass(frozen=True)
class EnvSource:
    """An env id, a function or an env object, together with its arguments and wrappers.

    Attributes:
        env: A Gymnasium id; a function that returns an env or a vector env; or an env object, which
            is used as it is and is never closed. It is None if a stored run had no id.
        kwargs: The option `env_kwargs`.
        wrappers: The option `wrappers`. `parsed_wrapper` reads each entry.
        frame_stack: The number of observations that are stacked, after the wrappers.
        reset_options: The `options` of every reset, which only an evaluation has.
        stands_for: The id of a resumed run, if a function or an object takes that env's place.
            `kwargs` are then the arguments of the id, and the function does not get them.
    """

    env: Any = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: list[Any] = field(default_factory=list)
    frame_stack: int = 1
    reset_options: Mapping[str, Any] | None = None
    stands_for: str | None = None

    @property
    def id(self) -> str | None:
        """The Gymnasium id that a run records, if there is one."""
        return self.env if isinstance(self.env, str) else self.stands_for

    @property
    def is_object(self) -> bool:
        """Whether the env exists already, so that no other instance can be made."""
        return isinstance(self.env, (gym.Env, gym.vector.VectorEnv))

    @property
    def num_envs(self) -> int | None:
        """The number of envs that an env object holds, or None for an id or a function."""
        return getattr(self.env, "num_envs", 1) if self.is_object else None

    def takes_kwargs_of(self, env_id: str | None, kwargs: Mapping[str, Any]) -> bool:
        """Return whether `kwargs` are meant for this env, if they come from a run on `env_id`."""
        if env_id is not None or not callable(self.env) or self.is_object:
            return env_id is not None and make.is_same_id(self.id, env_id)
        try:
            inspect.signature(self.env).bind(**kwargs)
        except (TypeError, ValueError):
            return False
        return True

    def refuse_for_object(self, **options: Any) -> None:
        """Refuse those of `options` that are set, if the env is an object, which ignores them."""
        for name, is_set in options.items():
            if is_set and self.is_object:
                other = "" if name in ("native_vector", "envpool") else " or a function"
                raise CaffePGError(f"{name} needs an env id{other}, not an env object")

    # Other sources

    def with_options(self, options: Mapping[str, Any]) -> EnvSource:
        """Return this env with a run's `env_kwargs`, `wrappers` and `frame_stack`."""
        return replace(
            self,
            kwargs=options["env_kwargs"],
            wrappers=options["wrappers"],
            frame_stack=options["frame_stack"],
        )

    def stored(self) -> EnvSource:
        """Return what a run or a policy keeps of this source, which is no function or object."""
        return EnvSource(self.id, self.kwargs, self.wrappers, self.frame_stack)

    def for_evaluation(
        self,
        env: Any,
        env_kwargs: Mapping[str, Any] | None = None,
        reset_options: Mapping[str, Any] | None = None,
    ) -> EnvSource:
        """Return `env` with these wrappers. It gets these arguments too if it has the same id."""
        other = EnvSource(env, {}, self.wrappers, self.frame_stack, reset_options)
        other.refuse_for_object(env_kwargs=env_kwargs)
        inherited = self.kwargs if make.is_same_id(other.id, self.id) else {}
        return replace(other, kwargs={**inherited, **(env_kwargs or {})})

    def rendering(self, mode: str) -> EnvSource:
        """Return this source in a render mode. Only an id can be given one."""
        if not isinstance(self.env, str):
            return self
        return replace(self, kwargs={**self.kwargs, "render_mode": mode})

    # Making envs

    def make(self) -> gym.Env:
        """Make one wrapped env from an id or a function."""
        return self._wrapped(self._make_unwrapped())

    def make_vec_env(
        self, size: int, workers: int = 0, native_vector: bool = False, envpool: bool = False
    ) -> VecEnv:
        """Return `size` envs. An env object, or a function's vector env, keeps its own size."""
        if envpool:
            return self._make_envpool(size, workers, native_vector)
        if self.is_object:
            return self._around(self.env, owned=False)
        if native_vector:
            return self._make_native(size, workers)
        if workers:
            return SubprocVecEnv(self.make, self.needs(), size, workers)
        first = self._make_unwrapped()
        if isinstance(first, gym.vector.VectorEnv) and not self.wrapper_names():
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(first.close)
                vec_env = self._around(first, owned=True)
                on_failure.pop_all()
            return vec_env
        envs = itertools.chain([first], (self._make_unwrapped() for _ in itertools.count()))
        return SerialVecEnv.of(lambda: self._wrapped(next(envs)), size)

    def needs(self, *other_ids: str | None) -> children.Needs:
        """Return what a new interpreter needs to make this env, and the envs `other_ids`."""
        specs = [gym.registry[x] for x in (self.id, *other_ids) if x in gym.registry]
        main = vars(sys.modules["__main__"])
        names = [name for home, name, _ in map(parsed_wrapper, self.wrappers) if home == "__main__"]
        return children.Needs(specs, {name: main[name] for name in names if name in main})

    def _make_unwrapped(self) -> Any:
        if isinstance(self.env, str):
            return make.from_id(self.env, self.kwargs)
        if not callable(self.env):
            raise CaffePGError(
                "env must be a Gymnasium id, an env, a VectorEnv, or a function that returns one "
                f"of the two, not {self.env!r:.80}{_hint_for(self.env)}"
            )
        env = self.env(**({} if self.stands_for else copied(dict(self.kwargs))))
        if not isinstance(env, (gym.Env, gym.vector.VectorEnv)):
            raise CaffePGError(
                f"the env function returned {env!r:.80}, not a gymnasium.Env or a VectorEnv"
                f"{_hint_for(env)}"
            )
        return env

    def _wrapped(self, env: Any) -> gym.Env:
        if isinstance(env, gym.vector.VectorEnv):
            env.close()
            raise CaffePGError(
                "the env function returned a vector env, and wrappers, frame_stack and workers "
                "need a function that returns a single env"
            )
        return self._with_reset_options(make.with_wrappers(env, self.wrappers, self.frame_stack))

    def _with_reset_options(self, env: gym.Env) -> gym.Env:
        return make.WithResetOptions(env, self.reset_options) if self.reset_options else env

    def _around(self, env: Any, owned: bool) -> VecEnv:
        """Return a VecEnv for an env that exists. A plain SyncVectorEnv's envs step one by one."""
        is_plain = type(env) is gym.vector.SyncVectorEnv and not hasattr(env, MASKS)
        if isinstance(env, gym.vector.VectorEnv) and not is_plain:  # envpool's is also a gym.Env.
            if self.reset_options:
                raise CaffePGError("reset_options needs single envs, not a VectorEnv")
            return GymVecEnv(env, owned)
        envs = env.envs if is_plain else [env]
        return SerialVecEnv([self._with_reset_options(x) for x in envs], owned)

    def _make_native(self, size: int, workers: int) -> VecEnv:
        if not isinstance(self.env, str) or self.wrapper_names() or workers:
            raise CaffePGError("native_vector takes an env id, and no wrappers or workers")
        with make.explained(self.env):
            vec_env = GymVecEnv(
                time_limit.make_native(self.env, size, copied(dict(self.kwargs))), owned=True
            )
        if vec_env.time_limit:
            vec_env.guard = time_limit.Guard(vec_env.time_limit, size)
        return vec_env

    def _make_envpool(self, size: int, workers: int, native_vector: bool) -> VecEnv:
        """Return envpool's envs, which behave like the envs that `make` returns."""
        if workers or native_vector:
            other = "workers" if workers else "native_vector"
            raise CaffePGError(f"envpool steps the envs in its own threads, so it takes no {other}")
        if not isinstance(self.env, str):
            raise CaffePGError("envpool takes an env id, not a function")
        envpool_vec_env.package()
        wrappers = [parsed_wrapper(entry) for entry in self.wrappers]
        with contextlib.closing(self.make()) as gym_env:
            task = envpool_vec_env.task_for(gym_env, self.kwargs, wrappers, self.frame_stack)
            return envpool_vec_env.EnvPoolVecEnv(task, size, gym_env)

    # Messages

    def wrapper_names(self) -> list[str]:
        names = [parsed_wrapper(entry)[1] for entry in self.wrappers]
        return names + ["FrameStackObservation"] * (self.frame_stack > 1)

    def wrapper_hint(self) -> str:
        """Return a note on the wrappers, for the end of an error about an observation or space."""
        steps = [parsed_wrapper(entry)[1] for entry in self.wrappers]
        if self.frame_stack > 1:
            steps.append(f"frame_stack={self.frame_stack} (the oldest frame first)")
        if not steps:
            return ""
        return (
            f". The policy takes observations after {', then '.join(steps)}. `evaluate` adds that "
            "to an env id or a function, but not to an env object, and `act` adds nothing"
        )

    def check_wrappers_of(self, env: gym.Env) -> None:
        """Warn if an env from this source lacks one of the wrappers, or has one of them twice."""
        present = list(contract.wrapper_names(env))
        wanted = self.wrapper_names()
        for name in dict.fromkeys(wanted):
            if self.is_object and name not in present:
                log.warning("an env object is used as it is, and this one lacks the run's %s", name)
            elif not self.is_object and present.count(name) > wanted.count(name):
                log.warning(
                    "the env has a %s of its own, and the run adds the same wrapper again. To use "
                    "the env unchanged, pass the env object instead of its id or function",
                    name,
                )


def _hint_for(env: Any) -> str:
    if not any(kind.__module__.startswith("pettingzoo") for kind in type(env).__mro__):
        return ""
    return ". docs/how-to/pettingzoo.md shows how to train on a PettingZoo env"
