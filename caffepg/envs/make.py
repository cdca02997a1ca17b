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

from caffepg.envs import children, contract, envpool_vec_env, mask_keeping, time_limit
from caffepg.envs.gym_vec_env import GymVecEnv
from caffepg.envs.subproc_vec_env import SubprocVecEnv
from caffepg.envs.vec_env import MASKS, SerialVecEnv, VecEnv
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
        reset_options: The `options` of every reset, which only an evaluation has.
    """

    id: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[Any] = field(default_factory=list)
    frame_stack: int = 1
    reset_options: Mapping[str, Any] | None = None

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
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(env.close)
            for entry in self.wrappers:
                env = mask_keeping.wrapped(env, functools.partial(_wrapped, entry=entry))
            if self.frame_stack > 1:
                env = gym.wrappers.FrameStackObservation(env, self.frame_stack)
            on_failure.pop_all()
        return _WithOptions(env, self.reset_options) if self.reset_options else env

    def kwargs_for(self, name: str | None) -> dict[str, Any]:
        """Return `kwargs` for the run's own id, and no arguments for any other env."""
        return self.kwargs if is_same_id(name, self.id) else {}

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

    def needs(self, *sources: Any) -> children.Needs:
        """Return what a new interpreter needs to make these envs."""
        specs = [gym.registry[x] for x in sources if isinstance(x, str) and x in gym.registry]
        main, names = vars(sys.modules["__main__"]), map(parsed_wrapper, self.wrappers)
        found = {name: main[name] for home, name, _ in names if home == "__main__" and name in main}
        return children.Needs(specs, found)

    def make_vec_env(
        self, source: Any, size: int, workers: int = 0, native: bool = False
    ) -> VecEnv:
        """Return a VecEnv of `size` envs. An env object is used as it is, and is never closed."""
        if is_object(source):
            return self._around(source)
        if not (isinstance(source, str) or callable(source)):
            raise CaffePGError(
                f"env must be a Gymnasium id, a function that returns an env, or a VectorEnv, "
                f"not {source!r}"
            )
        if native:
            if not isinstance(source, str) or self.wrappers or self.frame_stack > 1 or workers:
                raise CaffePGError("native_vector takes an env id, and no wrappers or workers")
            with _explained(source):
                vec_env = GymVecEnv(time_limit.make_native(source, size, self.kwargs), owned=True)
            if vec_env.time_limit:
                vec_env.guard = time_limit.Guard(vec_env.time_limit, size)
            return vec_env
        make = functools.partial(self.make, source)
        if workers:
            return SubprocVecEnv(make, self.needs(source), size, workers)
        return SerialVecEnv.of(make, size)

    def _around(self, env: Any) -> VecEnv:
        """Return a VecEnv for an env object. A plain SyncVectorEnv's envs step one by one."""
        is_plain = type(env) is gym.vector.SyncVectorEnv and not hasattr(env, MASKS)
        if isinstance(env, gym.vector.VectorEnv) and not is_plain:  # envpool's is also a gym.Env.
            if self.reset_options:
                raise CaffePGError(
                    "reset_options needs an env id, a function or an env, not a VectorEnv"
                )
            return GymVecEnv(env, owned=False)
        envs, options = env.envs if is_plain else [env], self.reset_options
        return SerialVecEnv([_WithOptions(x, options) for x in envs] if options else envs, False)

    def make_envpool(self, source: Any, size: int) -> VecEnv:
        """Return `size` of envpool's envs, which behave like the envs that `make` returns."""
        if not isinstance(source, str):
            raise CaffePGError("envpool takes an env id, not a function")
        envpool_vec_env.package()
        with contextlib.closing(self.make(source)) as gym_env:
            kwargs, wrappers = self.kwargs_for(source), list(map(parsed_wrapper, self.wrappers))
            task = envpool_vec_env.task_for(gym_env, kwargs, wrappers, self.frame_stack)
            return envpool_vec_env.EnvPoolVecEnv(task, size, gym_env)


def is_same_id(one: Any, other: Any) -> bool:
    """Return whether two envs are the same. An id may leave out the module that registers it."""
    if isinstance(one, str) and isinstance(other, str):
        return one in (other, other.rpartition(":")[2]) or other == one.rpartition(":")[2]
    return one == other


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
    if entry == "RecordEpisodeStatistics" and env.has_wrapper_attr("episode_returns"):
        return env  # The env records its scores already, and a second recorder would fail.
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
        return replace(factory, id=name, kwargs=kwargs, reset_options=self.reset_options)

    def make_vec_env(
        self, factory: EnvFactory, source: Any, stack: contextlib.ExitStack, workers: int = 0
    ) -> VecEnv:
        """Make one env to evaluate on, or one in each worker, and have `stack` close it."""
        if is_object(source) and self.env_kwargs:
            raise CaffePGError("env_kwargs needs an env id or a function, not an env object")
        if is_object(source) and workers:
            raise CaffePGError("workers needs an env id or a function, not an env object")
        vec_env = self.apply(factory, source).make_vec_env(source, workers or 1, workers)
        stack.callback(vec_env.close)
        env = vec_env.envs[0] if isinstance(vec_env, SerialVecEnv) else source
        if self.render and getattr(env, "render_mode", None) != "human":
            raise CaffePGError(
                "render needs an env id, or an env whose render_mode is 'human', and no workers"
            )
        if isinstance(vec_env, SerialVecEnv):
            _check_wrappers(factory, env, is_object(source))
        return vec_env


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
                "the env has a %s of its own, and the run adds the same wrapper again. To use "
                "the env unchanged, pass the env object instead of its id or function",
                name,
            )
