"""All that caffepg knows of MPI. Without mpiexec, `world` is one process and MPI is not loaded."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import sys
import time
import traceback
import zlib
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from caffepg.errors import CaffePGError, optional_import

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # MPICH and Slurm's PMI; Open MPI
_OTHER_SIGNS = ("PMI_PORT", "PMIX_RANK")  # A launcher that does not tell the size sets these.
_SLURM_SIZE = "SLURM_STEP_NUM_TASKS"  # Without such a sign, Slurm's tasks are no MPI job.
_DIFFERENT_PATHS = (
    "the MPI ranks have taken different paths. Decide on numbers that are the same on every rank, "
    "such as those of agent.mean"
)


class Comm:
    """The communicator of a single process. All ranks must make the same calls in one order."""

    rank, size = 0, 1

    def allreduce(self, array: np.ndarray) -> np.ndarray:
        """Return the sum over all ranks, which has the same bits on each of them."""
        return array

    def allreduce_scalars(self, *numbers: float) -> Sequence[float]:
        """Return the sum over all ranks of each of a few floats."""
        return numbers

    def allgather(self, value: Any, topic: str) -> list[Any]:
        """Return the value of each rank. `topic` tells this call apart from other calls."""
        return [value]

    def gather(self, value: Any, topic: str) -> list[Any]:
        """Return what `allgather` does on rank 0. The other ranks get nothing, which saves RAM."""
        return [value]

    def guard(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which an exception ends all ranks, so that none waits forever."""
        return contextlib.nullcontext()

    def in_place_allreduce(self, arrays: Sequence[np.ndarray], scale: float) -> Callable[[], None]:
        """Return a function that sets each flat array to `scale` times its sum over the ranks."""
        return lambda: None

    def mean(self, values: np.ndarray) -> float:
        count, total = self.allreduce_scalars(values.size, float(values.sum()))
        return total / count if count else math.nan

    def own_part(self, count: int, what: str) -> range:
        """Return this rank's part of `count` things. `what` names the things in an error."""
        if count < self.size:
            raise CaffePGError(f"{self.size} MPI ranks cannot share {count} {what}; raise n_envs")
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)


class _MPI(Comm):
    def __init__(self) -> None:
        mpi = self._mpi = optional_import("mpi4py.MPI", "mpi")
        self._world, self._in_place = mpi.COMM_WORLD, mpi.IN_PLACE
        self._largest = mpi.MAX
        # This form of the communicator can send objects above 2 GB, such as replay buffers.
        self._objects = optional_import("mpi4py.util.pkl5", "mpi").Intracomm(self._world)
        self.rank, self.size = self._world.rank, self._world.size

    def _check_in_step(self, mark: int, cause: str = _DIFFERENT_PATHS) -> None:
        """Abort unless all ranks give the same `mark`, which is a call's topic or size.

        Ranks that make different calls would wait for each other forever, or mix their numbers.
        """
        extremes = np.array([mark, -mark])
        self._world.Allreduce(self._in_place, extremes, self._largest)
        if extremes[0] != -extremes[1]:
            self._abort(cause, status=2)

    def allreduce(self, array: np.ndarray) -> np.ndarray:
        self._check_in_step(array.size)
        result = np.empty_like(array)
        self._world.Allreduce(array, result)
        return result

    def allreduce_scalars(self, *numbers: float) -> Sequence[float]:
        return self.allreduce(np.array(numbers, float)).tolist()

    def in_place_allreduce(self, arrays: Sequence[np.ndarray], scale: float) -> Callable[[], None]:
        flat = np.zeros(sum(map(len, arrays)), np.float32)  # All arrays go in this one message.
        parts = np.split(flat, np.cumsum([len(array) for array in arrays[:-1]], dtype=int))

        def add_up() -> None:
            np.concatenate(arrays, out=flat)
            self._check_in_step(flat.size)
            self._world.Allreduce(self._in_place, flat)
            for array, part in zip(arrays, parts):
                np.multiply(part, scale, out=array)

        return add_up

    def allgather(self, value: Any, topic: str) -> list[Any]:
        self._check_in_step(-zlib.crc32(topic.encode()))
        return self._objects.allgather(value)

    def gather(self, value: Any, topic: str) -> list[Any]:
        self._check_in_step(-zlib.crc32(topic.encode()))
        return self._objects.gather(value) or []

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            known = isinstance(error, CaffePGError)
            self._abort(str(error) if known else traceback.format_exc(), 2 if known else 1)
            raise  # MPICH's Abort can return before this rank is killed.

    def _abort(self, message: str, status: int) -> None:
        print(f"caffepg: error on rank {self.rank}: {message}", file=sys.stderr, flush=True)
        time.sleep(0.2)  # This gives mpiexec time to pass the message on.
        self._world.Abort(status)

    def leave(self) -> None:
        """End the job if this rank exits while another is still calling caffepg."""
        if not self._mpi.Is_finalized():
            cause = "an MPI rank has ended its program, and another rank is still training"
            self._check_in_step(-zlib.crc32(b"exit"), cause)


def world() -> Comm:
    """Return the communicator of all ranks that the launcher has started."""
    has_sign = any(name in os.environ for name in _OTHER_SIGNS)
    sizes = [os.environ.get(name, "") for name in (*_SIZE_VARIABLES, *[_SLURM_SIZE] * has_sign)]
    promised = max((int(size) for size in sizes if size.isdigit()), default=None)
    if promised == 1 or (promised is None and not has_sign):
        return Comm()
    joined = _joined()
    if joined.size < (promised or 1):
        raise CaffePGError(
            f"a launcher has started {promised} ranks, and mpi4py's MPI sees {joined.size}. Use "
            "the mpiexec of the MPI that mpi4py was built for"
        )
    return joined if joined.size > 1 else Comm()


@functools.lru_cache(maxsize=None)
def _joined() -> _MPI:
    joined = _MPI()
    if joined.size > 1:
        atexit.register(joined.leave)  # MPI's own exit would wait for the other ranks for ever.
    return joined
