"""Makes one env from its Gymnasium id, and applies wrappers that are given by name."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
from typing import Any, Iterator, Mapping, Sequence

import gymnasium as gym

from caffepg import migrate, trust
from caffepg.envs import action_map, mask_keeping
from caffepg.envs.copies import copied
from caffepg.errors import CaffePGError, install_hint, optional_import, unknown

# If an import error mentions one of these words, this extra of caffepg installs the package.
_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "ale_py": "atari", "opencv": "atari"}

Recipe = EnvFactory = migrate.PickledEnv  # Stored pickles name these in this module.


def from_id(env_id: str, kwargs: Mapping[str, Any]) -> gym.Env:
    with explained(env_id):
        return gym.make(env_id, **{"disable_env_checker": True, **copied(dict(kwargs))})


def with_wrappers(env: gym.Env, wrappers: Sequence[Any], frame_stack: int) -> gym.Env:
    """Apply the entries of the option `wrappers`, and then stack frames. A failure closes `env`."""
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(env.close)
        inner = env
        for entry in wrappers:
            env = mask_keeping.wrapped(env, functools.partial(_wrapped, entry=entry))
        if frame_stack > 1:
            env = gym.wrappers.FrameStackObservation(env, frame_stack)
        if found := action_map.between(env, inner):
            setattr(env, action_map.ATTRIBUTE, found)
        on_failure.pop_all()
    return env


def is_same_id(one: Any, other: Any) -> bool:
    """Return whether two envs are the same. An id may leave out the module that registers it."""
    if isinstance(one, str) and isinstance(other, str):
        return one in (other, other.rpartition(":")[2]) or other == one.rpartition(":")[2]
    return one == other


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn what `gym.make` raises into an error that says what to do."""
    if name.startswith("ALE/") or "NoFrameskip-v" in name:
        optional_import("ale_py", "atari")  # The import registers the Atari envs.
    if ":" in name:
        trust.check_import(name.partition(":")[0])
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
    trust.check_import(home)
    try:
        module = importlib.import_module(home)
        if not hasattr(module, name):
            raise CaffePGError(unknown("wrapper", name, dir(module)))
        wrapped = getattr(module, name)(env, **copied(kwargs))
    except CaffePGError:
        raise
    except (gym.error.Error, ImportError, TypeError, ValueError, AssertionError) as error:
        raise CaffePGError(f"cannot apply the wrapper {name}: {error!r}") from error
    if not isinstance(wrapped, gym.Env):
        raise CaffePGError(f"the wrapper {name} returned {wrapped!r}, not a gymnasium.Env")
    return wrapped


class WithResetOptions(gym.Wrapper):
    """Passes a new copy of `options` to every reset."""

    def __init__(self, env: gym.Env, options: Mapping[str, Any]) -> None:
        super().__init__(env)
        self._options = dict(options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, options=copy.deepcopy(self._options))
