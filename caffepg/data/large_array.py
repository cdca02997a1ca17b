"""Arrays that a checkpoint writes and reads without a second copy, which may not fit."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from caffepg.errors import CaffePGError

_CHUNK_BYTES = 2**20


@dataclass
class LargeArray:
    """The array's bytes are those of `parts`, one after the other. `np.asarray` joins them."""

    parts: Sequence[Any]  # Each is `bytes` or a contiguous array.
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> LargeArray:
        return cls([np.ascontiguousarray(array)], array.dtype.str, array.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.frombuffer(bytearray().join(self.parts), self.dtype).reshape(self.shape)


@dataclass
class StoredArray:
    """An array in a file of a checkpoint. A slice of its rows reads only those rows."""

    path: Path
    dtype: Any = None
    shape: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        width = math.prod(self.shape[1:])
        try:
            values = np.fromfile(
                self.path,
                self.dtype,
                count=(stop - start) * width,
                offset=start * width * self.dtype.itemsize,
            )
        except OSError as error:
            raise CaffePGError(f"cannot read {self.path}: {error.strerror}") from None
        return values.reshape(stop - start, *self.shape[1:])


def in_chunks(array: Any, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
    """Yield the rows from `start` to `stop` of an array or a StoredArray, a few at a time."""
    stop = len(array) if stop is None else stop
    step = max(_CHUNK_BYTES // (math.prod(array.shape[1:]) * array.dtype.itemsize), 1)
    for first in range(start, stop, step):
        yield array[first : min(first + step, stop)]
