"""The shipped algorithms. Each is one short file that uses only the public interface.

This module finds an algorithm, shipped or a user's own, by the name that a run records.
"""

from __future__ import annotations

import fnmatch
import functools
import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

from caffepg import process, trust
from caffepg.algorithms.base import Algorithm
from caffepg.config import options
from caffepg.config.settings import Settings
from caffepg.errors import CaffePGError, unknown

NAMES = (
    "reinforce",
    "qac",
    "a2c",
    "ppo",
    "trpo",
    "rloo",
    "grpo",
    "dqn",
    "c51",
    "ddpg",
    "td3",
    "sac",
    "tqc",
)
_SHIPPED = {name: f"{__name__}.{name}:{name.upper()}" for name in NAMES}


def find(algorithm: Any) -> type[Algorithm]:
    """Return the checked class for a shipped algorithm's name, "module:Class", or a class."""
    if isinstance(algorithm, str):
        if algorithm not in NAMES and ":" not in algorithm:
            raise CaffePGError(f"{unknown('algorithm', algorithm, NAMES)}; yours is module:Class")
        algorithm = imported(_SHIPPED.get(algorithm, algorithm))
    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        raise CaffePGError(f"{algorithm!r:.80} is not a subclass of caffepg.Algorithm")
    _check(algorithm)
    return algorithm


def find_again(recorded: str | None, given: Any, run: Path) -> type[Algorithm]:
    """Return the algorithm that a run has recorded. `given` names the class if it has moved."""
    if recorded is None:
        raise CaffePGError(
            f"{run} was saved by an Agent or imported, so it has no algorithm to resume. Start a "
            "new run from it with --from"
        )
    if given is not None:
        algorithm = find(given)
        if _class_name(name_of(algorithm)) != _class_name(recorded):
            raise CaffePGError(f"{run} was trained with {recorded}, not {name_of(algorithm)}")
        return algorithm
    try:
        return find(recorded)
    except CaffePGError as error:
        raise CaffePGError(
            f"{run} needs its algorithm to resume: {error}. Resume from the folder that has it, or "
            "say where it is now, with --algorithm or algorithm="
        ) from error


def name_of(algorithm: type[Algorithm]) -> str:
    """Return the name that a run records: a shipped algorithm's short name, or module:Class."""
    module = algorithm.__module__
    name = f"{_main_name() if module == '__main__' else module}:{algorithm.__qualname__}"
    return next((short for short, full in _SHIPPED.items() if full == name), name)


def preset(algorithm: str, env: str | None) -> dict[str, Any]:
    """Return a shipped algorithm's tuned options for an env id, or an empty dict."""
    if env and algorithm in NAMES and "-ram-" not in env:  # Atari's presets are for images.
        for pattern, values in presets(algorithm).items():
            if fnmatch.fnmatchcase(env.split(":")[-1], pattern):
                return dict(values)
    return {}


@functools.lru_cache(maxsize=None)
def presets(algorithm: str) -> dict[str, Any]:
    """Return all presets of a shipped algorithm. Each key is an env id or a glob pattern."""
    from caffepg.config import yamltext  # `caffepg --help` need not wait for PyYAML.

    return yamltext.read(Path(__file__).with_name("presets") / f"{algorithm}.yaml")


def _class_name(name: str) -> str:
    """Return a name without its module. A leading colon keeps users' names apart from ours."""
    return name if name in NAMES else ":" + name.partition(":")[2].rpartition(".")[2]


def _main_name() -> str:
    """Return the name under which another process can import the running script."""
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None) and main.__spec__:
        return main.__spec__.name
    return Path(getattr(main, "__file__", "__main__")).stem


def imported(name: str) -> Any:
    """Import and return the object that "module:Class" names."""
    module_name, _, path = name.partition(":")
    if module_name.endswith(".py") or "/" in module_name:
        raise CaffePGError(f"{name} names a file; name its module, as in mine:Mine for mine.py")
    with process.global_lock():
        importlib.invalidate_caches()  # The file may be newer than this process.
    trust.check_import(module_name)
    try:
        found = importlib.import_module("__main__" if module_name == _main_name() else module_name)
        return functools.reduce(getattr, path.split("."), found)
    except Exception as error:  # A user's module can raise anything.
        raise CaffePGError(f"cannot import {name} ({type(error).__name__}: {error})") from error


def _check(algorithm: type[Algorithm]) -> None:
    """Refuse a class that the training loop could not construct, update or resume."""
    name = algorithm.__name__
    if algorithm.update is Algorithm.update:
        raise CaffePGError(f"{name} needs a method update(self, agent)")
    if algorithm.state is not Algorithm.state and algorithm.restore is Algorithm.restore:
        raise CaffePGError(f"{name} has a state but no restore, so a resumed run would lose it")
    if not (isinstance(algorithm.Settings, type) and issubclass(algorithm.Settings, Settings)):
        raise CaffePGError(f"{name}.Settings must be a subclass of caffepg.Settings")
    options.declared(algorithm.Settings)
    try:
        inspect.signature(algorithm).bind("settings")
    except TypeError:
        raise CaffePGError(
            f"{name}.__init__ must take the settings, and pass them on to super().__init__"
        ) from None
