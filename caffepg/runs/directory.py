"""Creates and opens run directories. docs/runs.md describes their files."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
from pathlib import Path
from typing import Any, TypeVar

from caffepg import files, limits
from caffepg.backend import runtime
from caffepg.backend.prototxt import python_layers
from caffepg.backend.prototxt.graph import Graph
from caffepg.config import sources
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError, log
from caffepg.runs import checkpoints
from caffepg.runs.writer import RunWriter

S = TypeVar("S", bound=AgentSettings)
BEST = "best."  # In a checkpoint, the names of the best model's files have this prefix.
# The options whose files are copied into the run, and the suffix of each copy.
_COPIED = {**dict.fromkeys(("net", "critic_net", "solver"), "prototxt"), "weights": "caffemodel"}


def as_path(path: Any) -> Path:
    """Check a path that a user has given, and return it with `~` expanded."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in str(path):
        raise CaffePGError(f"{path!r:.80} is not a path")
    return Path(os.path.expanduser(path))


def check_is_run(path: Path) -> None:
    """Raise CaffePGError unless `path` is a run directory that this release can read."""
    if not os.path.isdir(path):
        raise CaffePGError(f"{path} is not a run directory: there is no such folder")
    try:
        sources.read(path)
    except sources.NewerFormat:
        raise
    except CaffePGError:  # Each checkpoint has its own copy of config.yaml.
        if not (path / "checkpoints").is_dir():
            raise CaffePGError(f"{path} is not a run directory: it has no checkpoints") from None


def open_run(given: Any) -> tuple[checkpoints.Checkpoint, sources.Config]:
    """Return the newest intact checkpoint of the run at a user's path, and its settings."""
    path = as_path(given)
    check_is_run(path)
    checkpoint = checkpoints.latest(path / "checkpoints")
    return checkpoint, settings_of(checkpoint)


def settings_of(checkpoint: checkpoints.Checkpoint) -> sources.Config:
    """Return a checkpoint's settings, and let Caffe find the run's copies of Python layers."""
    if any(checkpoint.source.glob("*.py")):
        runtime.find_modules_in(checkpoint.source.resolve())
    text = checkpoint.files["config.yaml"].decode()
    return sources.parse(text, checkpoint.source.with_name("config.yaml"))


def keep_edits(writer: RunWriter, checkpoint: checkpoints.Checkpoint) -> None:
    """Copy an edited config.yaml aside, because resuming rewrites it from the checkpoint."""
    current, aside = writer.path / "config.yaml", writer.path / "config.edited.yaml"
    if current.is_file() and current.read_bytes() != checkpoint.files["config.yaml"]:
        writer.write(aside.name, current.read_bytes())
        log.warning("a run resumes with its checkpoint's settings; other ones are now in %s", aside)


def fresh_path(*words: Any, base: Path = Path()) -> Path:
    """Create and return runs/WORDS, or runs/WORDS-2 and so on if that name is taken."""
    name = re.sub(r"[^\w.-]+", "_", "-".join(str(word) for word in words if word is not None))
    for number in itertools.count(1):
        path = Path(base, "runs", name if number == 1 else f"{name}-{number}")
        with files.writing(path):
            path.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
    return path


def keep_sources(writer: RunWriter, settings: S, graph: Graph) -> S:
    """Copy the user's files into the run, and return settings that name the copies."""
    changes: dict[str, Any] = {}
    layers = python_layers.as_written(graph).layers
    modules = [layer.python_param.module for layer in layers if layer.type == "Python"]
    for name, value in sources.own_files(settings).items():
        if name not in _COPIED:  # An algorithm's own file is not copied, so its path is absolute.
            changes[name] = os.path.abspath(value)
            continue
        source, changes[name] = Path(value), f"source/{name}.{_COPIED[name]}"
        writer.write(changes[name], files.read_bytes(source, limits.MODEL_BYTES))
        for module in (source.with_name(f"{m}.py") for m in modules if m.isidentifier()):
            if module.is_file():
                writer.write(f"source/{module.name}", module.read_bytes())
    return dataclasses.replace(settings, **changes)
