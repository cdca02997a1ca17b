"""Keeps a copy of conda-forge's Caffe in the user's cache, for use from any Python version."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Iterator

from caffepg import files
from caffepg.errors import CaffePGError, log

INDEX = Path(__file__).with_name("repodata.json")  # It has the SHA-256 of each pin.
_NEEDED_BYTES = 1_500_000_000
_ATTEMPTS = 3
_OLDEST_GLIBC = (2, 17)
_EXACT_PIN = re.compile(r"^(?:  - |# unsolved: )([\w-]+=[\w.]+=\w+)$", re.MULTILINE)


def pins() -> list[str]:
    """Return the exact builds in environment.yml as NAME=VERSION=BUILD, with Caffe's first."""
    return _EXACT_PIN.findall(Path(__file__).with_name("environment.yml").read_text())


def root() -> Path:
    """Return the folder of caffepg's cache."""
    caches = os.path.expanduser(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification says that a relative path is to be ignored.
    default = Path(caches if os.path.isabs(caches) else "~/.cache", "caffepg")
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("CAFFEPG_CACHE") or default)))


def prefix() -> Path:
    """Return the folder in which the pinned packages are installed. Its name hashes the pins."""
    return root() / f"caffe-{hashlib.sha256(' '.join(pins()).encode()).hexdigest()[:12]}"


def _downloads() -> Path:
    """Return the folder for the packages of an installation that is under way.

    The cache may be a folder in which the user has files too. So whatever is deleted from the cache
    has the hash of the pins in its name.
    """
    return prefix().with_suffix(".downloads")


def is_fetched() -> bool:
    return (prefix() / "complete").exists()


def fetched() -> Path:
    """Install the pinned packages unless they are there already, and return their `prefix`.

    An installation counts only once the file `complete` has been written. An interrupted
    installation is started again, and reuses its downloads.
    """
    place = prefix()
    if not is_fetched():
        _check_platform()
        _check_path()
        with locked(root()) as lock:
            if not is_fetched():  # Another process may have installed them in the meantime.
                shutil.rmtree(place, ignore_errors=True)
                _check_space()
                log.warning("Caffe is not here yet, so it is fetched into %s", place)
                _fetch_all(place, lock)
                os.sync()
                files.write_atomic(place / "complete", "\n".join(pins()))
    return place


def complete_pycaffe_environment() -> None:
    """Add Caffe to this Python's environment, if `conda env create` made it from our pins."""
    caffe, *others = pins()
    if not _has(caffe) and all(map(_has, others)):
        with locked(root()) as lock:
            _fetch([caffe], Path(sys.prefix), lock)


def _has(pin: str) -> bool:
    return Path(sys.prefix, "conda-meta", f"{pin.replace('=', '-')}.json").exists()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Wait for the exclusive right to write `folder`, and yield the lock's file descriptor."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o666)
    except OSError as error:
        raise CaffePGError(
            f"cannot write {folder}: {error.strerror}. CAFFEPG_CACHE moves caffepg's cache"
        ) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.warning("waiting for another process that is setting up %s", folder)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock
    finally:
        os.close(lock)


def _fetch_all(place: Path, lock: int) -> None:
    """Install every pin. rattler repeats a failed request, but not a download that breaks off."""
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            return _fetch(pins(), place, lock)
        except CaffePGError as error:
            if attempt == _ATTEMPTS or "response body" not in str(error):
                raise
            log.warning("a download has broken off, so it is tried again")
            shutil.rmtree(place, ignore_errors=True)


def _fetch(wanted: list[str], target: Path, lock: int) -> None:
    command = [sys.executable, str(Path(__file__).with_name("fetch.py"))]
    command += [str(target), str(_downloads()), str(INDEX), *wanted]
    # The child holds the lock too, since it goes on writing if this process is killed.
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, pass_fds=[lock])
    if result.returncode:
        cause = result.stdout.strip() or f"exit status {result.returncode}"
        raise CaffePGError(
            f"cannot fetch Caffe: {cause}. The first use needs the network and room in {root()}. "
            "`caffepg setup` tries again, CAFFEPG_CHANNEL names a mirror of conda-forge, and "
            "CAFFEPG_CACHE moves the cache"
        )
    shutil.rmtree(_downloads(), ignore_errors=True)


def _check_platform() -> None:
    system, machine = platform.system(), platform.machine()
    if (system, machine) != ("Linux", "x86_64"):
        raise CaffePGError(
            f"conda-forge's Caffe is for x86-64 Linux, and this is {system} on {machine}. Use a "
            "container, or put the python folder of your own Caffe 1.0 build on PYTHONPATH"
        )
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < _OLDEST_GLIBC:
        found = f"{library} {version}" if library == "glibc" else "another C library"
        raise CaffePGError(f"conda-forge's Caffe needs glibc 2.17 or later, and this has {found}")


def _check_path() -> None:
    found = re.search(r"[%|\\\t\n]", str(root()))  # These have a meaning in GCC's specs.
    if found:
        raise CaffePGError(
            f"Caffe's compiler cannot run in {root()}, because that path has {found[0]!r} in it. "
            "CAFFEPG_CACHE moves caffepg's cache"
        )


def _check_space() -> None:
    kept = sum(path.lstat().st_size for path in _downloads().rglob("*"))
    free = shutil.disk_usage(root()).free
    if free + kept < _NEEDED_BYTES:
        raise CaffePGError(
            f"Caffe and its compiler need {_NEEDED_BYTES / 1e9:.1f} GB in {root()}, and "
            f"{free / 1e9:.1f} GB are free. CAFFEPG_CACHE moves that folder"
        )
