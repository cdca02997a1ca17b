"""Locks a run directory and writes to it. All writes to a run go through its `RunWriter`."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shlex
import shutil
from pathlib import Path
from typing import Iterator, Mapping

from caffepg import files
from caffepg.errors import CaffePGError
from caffepg.runs import checkpoints

_LOCK = ".lock"
_STARTING = ".starting"  # This file exists until the first checkpoint, and marks a failed start.
# A run has these files and folders before its first checkpoint.
_FIRST_FILES = {"net.prototxt", "train.prototxt", "solver.prototxt", "metrics.csv"}
_FIRST_FOLDERS = {"source", "tensorboard", "checkpoints"}
_held: set[int] = set()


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
            (self.path / _STARTING).touch()
            for name in _FIRST_FILES:
                (self.path / name).unlink(missing_ok=True)
            for name in _FIRST_FOLDERS:
                shutil.rmtree(self.path / name, ignore_errors=True)

    def write(self, name: str, data: bytes | str) -> None:
        files.write_atomic(self.path / name, data)

    def save(self, step: int, contents: Mapping[str, bytes]) -> None:
        """Write a checkpoint, and publish its settings and parameters."""
        checkpoints.save(self.path / "checkpoints", step, contents)
        (self.path / _STARTING).unlink(missing_ok=True)
        self.publish(contents)

    def publish(self, contents: Mapping[str, bytes]) -> None:
        """Copy a checkpoint's settings and parameters to the top of the run directory."""
        for name in ("config.yaml", "model.caffemodel"):
            self.write(name, contents[name])


def check_unused(path: Path) -> None:
    """Raise CaffePGError unless `path` is new, is empty, or holds only a failed start."""
    with files.writing(path):
        if not path.exists():
            return
        names = set(os.listdir(path)) - {_LOCK} if path.is_dir() else {path.name}
        if _STARTING in names and not any(path.glob("checkpoints/[0-9]*")):
            drafts = {f".{name}.draft" for name in _FIRST_FILES}
            names -= {_STARTING, *_FIRST_FILES, *_FIRST_FOLDERS, *drafts}
        if names:
            raise CaffePGError(
                f"{path} already exists, and a run never overwrites anything. Choose another "
                f"`out`, or continue that run with: {resume_command(path)}"
            )


def resume_command(path: Path) -> str:
    return shlex.join(["caffepg", "resume", str(path)])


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
