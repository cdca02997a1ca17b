"""Words the commands that messages advise, so that each command works as it is printed."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import Sequence

import gymnasium as gym

from caffepg.config import config_file
from caffepg.envs.make import parsed_wrapper
from caffepg.errors import CaffePGError, quiet


def argument(path: Path) -> str:
    """Return `path` as one word of a command, which is taken for neither a flag nor a home."""
    return shlex.quote(_unmistakable(path))


def _unmistakable(path: Path) -> str:
    return os.path.join(".", path) if str(path).startswith(("-", "~")) else str(path)


def to_resume(path: Path, objects: Sequence[str] = ()) -> str | None:
    """Return the words that follow "continue the run", or None if `path` cannot be resumed.

    They end in a shell command, unless the run needs something that only its own program has.
    `objects` names any such arguments of `resume` that the run's config does not show.
    """
    if not (path / "checkpoints").is_dir():
        return None
    try:
        with quiet():
            saved = config_file.read(path)
    except CaffePGError:
        return None
    if not isinstance(saved.algorithm, str):
        return None
    module = saved.algorithm.rpartition(":")[0]
    script = Path(getattr(sys.modules["__main__"], "__file__", "__main__")).stem
    wrappers = [parsed_wrapper(entry)[0] for entry in saved.options.get("wrappers") or ()]

    needed = list(objects)
    if saved.env is None:
        needed.append("env")
    if module in ("__main__", script) or "<locals>" in saved.algorithm:
        needed.append("algorithm")
    arguments = [repr(_unmistakable(path)), *(f"{name}=..." for name in needed)]
    call = f"caffepg.resume({', '.join(arguments)})"
    if "__main__" in wrappers:
        return f"in the program that defines its wrappers, with: {call}"
    if saved.env and not _needs_no_registering(str(saved.env)):
        return f"in the program that registers its env, with: {call}"
    if needed:
        return f"in Python, giving its {' and its '.join(needed)} again, with: {call}"
    place = f"in the folder that has the module {module}, " if module else ""
    return f"{place}with: caffepg resume {argument(path)}"


def _needs_no_registering(env: str) -> bool:
    """Return whether a new process finds an env id: module:Id, Atari's, or Gymnasium's own."""
    if ":" in env or env.startswith("ALE/") or "NoFrameskip-v" in env:
        return True
    specs = [spec for spec in gym.registry.values() if env in (spec.id, spec.name)]
    return any(str(spec.entry_point).startswith("gymnasium.envs.") for spec in specs)
