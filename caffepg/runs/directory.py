"""Creates, locks, writes and opens run directories. docs/reference/runs.md lists their files.

All writes to a run go through its `RunWriter`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import itertools
import os
import re
from pathlib import Path
from typing import Any, Iterator, Mapping, TypeVar

from caffepg import files, limits, migrate, own_files
from caffepg.backend import runtime
from caffepg.backend.prototxt import python_layers
from caffepg.backend.prototxt.graph import Graph
from caffepg.config import config_file, convert
from caffepg.config.off_policy import ReplayOptions
from caffepg.config.settings import AgentSettings
from caffepg.data import demos
from caffepg.errors import CaffePGError
from caffepg.runs import advice, checkpoints, record

_LOCK = ".lock"
_STARTING = ".starting"  # This file exists until the first checkpoint, and marks a failed start.
WEIGHTS_SCALING = "source/weights.json"  # It has the scaling of weights that are from another run.
# A run may have these files and folders before its first checkpoint.
_FIRST_FILES = [
    *("net.prototxt", "train.prototxt", "solver.prototxt", "metrics.csv", ".*.draft"),
    *("source", "source/net.prototxt", "source/critic_net.prototxt", "source/solver.prototxt"),
    *("source/weights.caffemodel", WEIGHTS_SCALING, "source/env.sha256", "source/.*.draft"),
    "source/demos.npz",
    *("tensorboard", "tensorboard/events.out.tfevents.*"),
    *("checkpoints", "checkpoints/draft", "checkpoints/draft/*"),
]
_held: set[int] = set()
S = TypeVar("S", bound=AgentSettings)
BEST = "best."  # In a checkpoint, the names of the best model's files have this prefix.
# The options whose files are copied into the run, and the suffix of each copy.
COPIED = {**dict.fromkeys(("net", "critic_net", "solver"), "prototxt"), "weights": "caffemodel"}


class RunWriter:
    """Writes to the directory that `open_writer` locked, even if the working directory changes."""

    def __init__(self, given: Path, lock: int) -> None:
        self._given, self._absolute, self._lock = given, given.resolve(), lock

    @property
    def name(self) -> Path:
        """The path as it was given, or the absolute path if the given path leads elsewhere."""
        return self._given if self._is_ours(self._given) else self._absolute

    @property
    def path(self) -> Path:
        """The path to write to. Reading it raises CaffePGError if the locked directory is gone."""
        if not self._is_ours(self._absolute):
            raise CaffePGError(
                f"the run directory {self._absolute} was deleted, moved or replaced, so the run "
                "stops here. If it was moved, resume it in its new place"
            )
        return self.name

    def _is_ours(self, path: Path) -> bool:
        """Return whether the lock file in `path` is the file that this writer has locked."""
        try:
            return os.path.samestat(os.stat(path / _LOCK), os.fstat(self._lock))
        except OSError:
            return False

    def start(self) -> None:
        """Begin a new run, and remove the files of a run that never reached a checkpoint."""
        check_unused(self.path)
        with files.writing(self.path):
            for path in filter(Path.is_file, _failed_start(self.path)):
                path.unlink()
            (self.path / _STARTING).touch()

    def write(self, name: str, data: bytes | str) -> None:
        files.write_atomic(self.path / name, data)

    def save(self, step: int, contents: Mapping[str, Any]) -> None:
        """Write a checkpoint, and publish its settings and parameters."""
        checkpoints.save(self.path / "checkpoints", step, contents)
        if (self.path / _STARTING).exists():  # A kill may have left this to a resume.
            record.begin(self.path)
            (self.path / _STARTING).unlink()
        self.publish(contents)

    def publish(self, contents: Mapping[str, bytes]) -> None:
        """Copy a checkpoint's settings and parameters to the top of the run directory.

        A file there that comes from no checkpoint is the user's work, so it is moved aside.
        """
        for name in ("config.yaml", "model.caffemodel"):
            path = self.path / name
            with files.writing(path):
                current = path.read_bytes() if path.is_file() else None
            if current and not checkpoints.with_copy(self.path / "checkpoints", name, current):
                own_files.keep(path)
            self.write(name, contents[name])


def check_unused(path: Path) -> None:
    """Raise CaffePGError unless `path` is new, is empty, or holds only a failed start."""
    with files.writing(path):
        ours = {path / _LOCK, path / _STARTING, *_failed_start(path)}
        if path.exists() and (not path.is_dir() or any(x not in ours for x in path.rglob("*"))):
            how = advice.to_resume(path)
            raise CaffePGError(
                f"{path} already exists, and a run never overwrites anything. Choose another `out`"
                + (f", or continue that run {how}" if how else "")
            )


def _failed_start(path: Path) -> list[Path]:
    """Return the files and folders that a start has left in `path`, if the start failed."""
    patterns = _FIRST_FILES if (path / _STARTING).exists() else []
    return [found for pattern in patterns for found in path.glob(pattern)]


@contextlib.contextmanager
def open_writer(path: Path) -> Iterator[RunWriter]:
    """Lock a run directory for writing. The kernel frees the lock however the process ends."""
    with files.writing(path):
        path.mkdir(parents=True, exist_ok=True)
        lock = os.open(path / _LOCK, os.O_CREAT | os.O_RDWR, 0o666)
    _held.add(lock)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CaffePGError(f"{path} is in use: another process is writing this run") from None
        yield RunWriter(path, lock)
    finally:
        _held.discard(lock)
        os.close(lock)


def _drop_locks() -> None:
    """Close the locks in a forked child, which would otherwise hold them after its parent died."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_locks)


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
        config_file.read(path)
    except config_file.NewerFormat:
        raise
    except CaffePGError:  # Each checkpoint has its own copy of config.yaml.
        if not (path / "checkpoints").is_dir():
            raise CaffePGError(f"{path} is not a run directory: it has no checkpoints") from None


def open_run(given: Any) -> tuple[checkpoints.Checkpoint, config_file.Config]:
    """Return the newest intact checkpoint of the run at a user's path, and its settings."""
    path = as_path(given)
    check_is_run(path)
    checkpoint = checkpoints.latest(path / "checkpoints")
    return checkpoint, settings_of(checkpoint)


def settings_of(checkpoint: checkpoints.Checkpoint) -> config_file.Config:
    """Return a checkpoint's settings, and let a trusted run's modules be imported."""
    if any(checkpoint.source.glob("*.py")):
        runtime.find_modules_in(checkpoint.source.resolve())
    text = checkpoint.files["config.yaml"].decode()
    return config_file.parse(text, checkpoint.source.with_name("config.yaml"))


def state_of(checkpoint: checkpoints.Checkpoint, config: config_file.Config) -> Any:
    """Return a checkpoint's state in the current format. `config` is from `settings_of`."""
    state = checkpoints.unpack(checkpoint.files)
    return migrate.checkpoint_state(
        state, config.version, config.algorithm, config.env, config.options, checkpoint.files
    )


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
    own_files = convert.own_files(settings)
    if isinstance(settings, ReplayOptions) and settings.demos:
        own_files.pop("demos", None)
        changes["demos"] = "source/demos.npz"
        writer.write(changes["demos"], demos.as_npz(settings.demos))
    for name, value in own_files.items():
        if name not in COPIED:  # An algorithm's own file is not copied, so its path is absolute.
            changes[name] = os.path.abspath(value)
            continue
        source, changes[name] = Path(value), f"source/{name}.{COPIED[name]}"
        writer.write(changes[name], files.read_bytes(source, limits.MODEL_BYTES))
        for module in (source.with_name(f"{m}.py") for m in modules if m.isidentifier()):
            if module.is_file():
                writer.write(f"source/{module.name}", module.read_bytes())
    return dataclasses.replace(settings, **changes)
