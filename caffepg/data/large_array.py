"""An array that a checkpoint writes straight from where it lies, because a copy may not fit."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np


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
