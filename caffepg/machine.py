"""The memory and the cores that this process may really use."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import resource
from pathlib import Path, PurePosixPath
from typing import Iterator

from caffepg.errors import CaffePGError

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def ram_bytes() -> int:
    """Return the machine's RAM, or any lower limit of this process or of its cgroups."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_process_limits()]
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # of cgroup versions 2 and 1
            sizes += _numbers(folder / name)
    return min(sizes)


def cpu_count() -> int:
    """Return the cores that this process may run on, or any lower quota of its cgroups."""
    counts = [len(os.sched_getaffinity(0))]
    for folder in _cgroups("cpu"):
        of_version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(
            folder / "cpu.cfs_period_us"
        )
        share = _numbers(folder / "cpu.max") or of_version_1
        if len(share) == 2 and min(share) > 0:
            counts.append(math.ceil(share[0] / share[1]))
    return min(counts)


def has_memory_cap() -> bool:
    """Return whether a limit such as `ulimit -v` can make a small allocation fail."""
    return bool(_process_limits())


def require_memory(size: int, what: str, advice: str) -> None:
    """Raise CaffePGError unless `size` more bytes can be allocated. `what` needs them."""
    with contextlib.suppress(OSError):
        if size <= ram_bytes():
            mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
            return
    raise CaffePGError(
        f"{what} needs {size / 2**20:,.0f} MiB, and too little memory is left; {advice}"
    )


def _process_limits() -> list[int]:
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return [limit for limit in limits if limit != resource.RLIM_INFINITY]


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup for a controller, and those above it."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names none.
            own = PurePosixPath(path.lstrip("/"))
            yield from (_CGROUPS / controllers / level for level in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """Return the numbers in a cgroup's file. There are none if it is missing or says "max"."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for word in path.read_text().split()]
    return []
