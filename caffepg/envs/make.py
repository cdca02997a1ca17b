"""Makes envs and VecEnvs from what the user gave as `env`, and from the options for the env.

`EnvFactory` makes a run's envs, and `EnvOverrides` changes them for an evaluation.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import sys
from dataclasses import dataclass, field, replace
from typing import Any, Iterator, Mapping, NamedTuple

import gymnasium as gym

from caffepg.envs import contract, envpool_vec_env
from caffepg.envs.gym_vec_env import GymVecEnv
from caffepg.envs.subproc_vec_env import EnvMaker, SubprocVecEnv
from caffepg.envs.vec_env import SerialVecEnv, VecEnv
from caffepg.errors import CaffePGError, install_hint, log, optional_import, unknown

# If an import error mentions one of these words, this extra of caffepg installs the package.
_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "ale_py": "atari", "opencv": "atari"}


@dataclass
class EnvFactory:
    """Makes the envs of a run, with the run's arguments and wrappers.

    Attributes:
        id: The run's Gymnasium id. It is None if the run was given a function or an env object.
        kwargs: The option `env_kwargs`.
        wrappers: The option `wrappers`. `parsed_wrapper` reads each entry.
        frame_stack: The number of observations that are stacked, after the wrappers.
    """

    id: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[Any] = field(default_factory=list)
    frame_stack: int = 1

    @classmethod
    def of(cls, env: Any, options: Mapping[str, Any]) -> EnvFactory:
        name = env if isinstance(env, str) else None
        return cls(name, options["env_kwargs"], options["wrappers"], options["frame_stack"])

    def make(self, source: Any, **extra: Any) -> gym.Env:
        """Make one wrapped env from an id or a function. Only an id gets the arguments `extra`."""
        if isinstance(source, str):
            with _explained(source):
                kwargs = {"disable_env_checker": True, **self.kwargs_for(source), **extra}
                env = gym.make(source, **kwargs)
        else:
            env = source(**self.kwargs_for(None))
            if not isinstance(env, gym.Env):
                raise CaffePGError(f"the env function returned {env!r}, not a gymnasium.Env")
        for entry in self.wrappers:
            env = _wrapped(env, entry)
        if self.frame_stack > 1:
            env = gym.wrappers.FrameStackObservation(env, self.frame_stack)
        return env

    def kwargs_for(self, name: str | None) -> dict[str, Any]:
        """Return `kwargs` for the run's own id, and no arguments for any other env."""
        return self.kwargs if name == self.id else {}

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

    def _wrappers_in_main(self) -> dict[str, Any]:
        main = vars(sys.modules["__main__"])
        names = [parsed_wrapper(entry)[:2] for entry in self.wrappers]
        return {name: main[name] for home, name in names if home == "__main__" and name in main}

    def make_vec_env(
        self, source: Any, size: int, workers: int = 0, native: bool = False
    ) -> VecEnv:
        """Return a VecEnv of `size` envs. An env object is used as it is, and is never closed."""
        if is_object(source):
            if type(source) is gym.vector.SyncVectorEnv:  # Its envs can be stepped one by one.
                return SerialVecEnv(source.envs, owned=False)
            if isinstance(source, gym.vector.VectorEnv):  # envpool's envs are also a gym.Env.
                return GymVecEnv(source, owned=False)
            return SerialVecEnv([source], owned=False)
        if not (isinstance(source, str) or callable(source)):
            raise CaffePGError(
                f"env must be a Gymnasium id, a function that returns an env, or a VectorEnv, "
                f"not {source!r}"
            )
        if native:
            if not isinstance(source, str) or self.wrappers or self.frame_stack > 1 or workers:
                raise CaffePGError("native_vector takes an env id, and no wrappers or workers")
            with _explained(source):
                vector = gym.make_vec(source, size, "vector_entry_point", **self.kwargs)
            return GymVecEnv(vector, owned=True)
        make = functools.partial(self.make, source)
        if workers:
            spec = gym.registry.get(source) if isinstance(source, str) else None
            return SubprocVecEnv(EnvMaker(make, spec, self._wrappers_in_main()), size, workers)
        return SerialVecEnv.of(make, size)

    def make_envpool(self, source: Any, size: int) -> VecEnv:
        """Return `size` of envpool's envs, which behave like the envs that `make` returns."""
        if not isinstance(source, str):
            raise CaffePGError("envpool takes an env id, not a function")
        envpool_vec_env.package()
        with contextlib.closing(self.make(source)) as gym_env:
            kwargs, wrappers = self.kwargs_for(source), list(map(parsed_wrapper, self.wrappers))
            task = envpool_vec_env.task_for(gym_env, kwargs, wrappers, self.frame_stack)
            return envpool_vec_env.EnvPoolVecEnv(task, size, gym_env)


def is_object(source: Any) -> bool:
    """Return whether `source` is an env that exists already, and not an id or a function."""
    return isinstance(source, (gym.Env, gym.vector.VectorEnv))


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn what `gym.make` raises into an error that says what to do."""
    if name.startswith("ALE/") or "NoFrameskip-v" in name:
        optional_import("ale_py", "atari")  # The import registers the Atari envs.
    try:
        yield
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        spec = gym.registry.get(name)
        clues = f"{error} {spec.entry_point if spec else ''}".lower()
        extra = next((extra for clue, extra in _EXTRAS.items() if clue in clues), None)
        if extra and "mujoco_py" not in clues:  # Only retired envs need mujoco_py.
            raise CaffePGError(f"{name} needs a missing package; {install_hint(extra)}") from None
        raise CaffePGError(f"cannot make {name}: {error}") from None
    except gym.error.UnregisteredEnv:
        hint = "" if ":" in name else " An env that a package registers is named module:Id"
        raise CaffePGError(unknown("env", name.split(":")[-1], gym.registry) + hint) from None
    except CaffePGError:
        raise
    except (gym.error.Error, TypeError, ValueError, AssertionError, KeyError) as error:
        raise CaffePGError(f"cannot make {name!r}: {str(error) or repr(error)}") from error


def parsed_wrapper(entry: Any) -> tuple[str, str, dict[str, Any]]:
    """Return a wrapper's module, name and arguments, given its name or {name: arguments}."""
    full_name, kwargs = next(iter(entry.items())) if isinstance(entry, dict) else (entry, None)
    home, _, name = full_name.replace(":", ".").rpartition(".")
    return home or "gymnasium.wrappers", name, kwargs or {}


def _wrapped(env: gym.Env, entry: Any) -> gym.Env:
    home, name, kwargs = parsed_wrapper(entry)
    try:
        module = importlib.import_module(home)
        if not hasattr(module, name):
            raise CaffePGError(unknown("wrapper", name, dir(module)))
        wrapped = getattr(module, name)(env, **kwargs)
    except CaffePGError:
        raise
    except (gym.error.Error, ImportError, TypeError, ValueError, AssertionError) as error:
        raise CaffePGError(f"cannot apply the wrapper {name}: {error!r}") from error
    if not isinstance(wrapped, gym.Env):
        raise CaffePGError(f"the wrapper {name} returned {wrapped!r}, not a gymnasium.Env")
    return wrapped


Recipe = EnvFactory  # Policies that release 0.1.0 pickled refer to the class by this name.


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
        return replace(factory, id=name, kwargs=kwargs)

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
