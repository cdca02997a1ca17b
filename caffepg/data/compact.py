"""Converts between one input of a net and the smallest form that holds the env's own values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from caffepg import tracing
from caffepg.spaces.observations import Observations, is_numeric, width
from caffepg.spaces.structure import choices, entries, leaves


class Compact:
    """Stores a discrete value as its index and not one-hot, and whole numbers as integers.

    Attributes:
        dtype: The type that holds every value of the space.
        row_bytes: The size of one observation in that type.
    """

    def __init__(self, observations: Observations, name: str) -> None:
        self._shape = observations.shapes[name]
        self._encoded_dtype = observations.dtypes[name]
        parts = list(leaves(observations.spaces[name]))
        is_indices = name in observations.indices
        self._has_one_hot = not is_indices and not all(map(is_numeric, parts))
        if self._has_one_hot:
            self._is_number = np.repeat(list(map(is_numeric, parts)), list(map(width, parts)))
            self._sizes = np.concatenate([choices(x)[0] for x in parts if not is_numeric(x)])
        self.dtype = np.result_type(*map(_smallest_type, parts))
        if self.dtype.itemsize >= self._encoded_dtype.itemsize:
            self.dtype = self._encoded_dtype
        self.is_identity = self.dtype == self._encoded_dtype and not self._has_one_hot
        self.row_bytes = self.dtype.itemsize * sum(map(entries, parts))

    def packed(self, encoded: np.ndarray) -> np.ndarray:
        """Return the compact rows. They keep their type if a value lies outside its space."""
        if self.is_identity:
            return encoded
        rows = encoded.reshape(len(encoded), math.prod(self._shape))
        if self._has_one_hot:
            hot = rows[:, ~self._is_number].nonzero()[1].reshape(len(rows), len(self._sizes))
            indices = hot - (self._sizes.cumsum() - self._sizes)
            rows = np.hstack([rows[:, self._is_number], indices.astype(rows.dtype)])
        with np.errstate(invalid="ignore", over="ignore"):
            small = rows.astype(self.dtype)
        return small if np.array_equal(small, rows) else rows

    def unpacked(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.is_identity else tracing.call(self._expanded, rows)

    def _expanded(self, rows: np.ndarray) -> np.ndarray:
        if self._has_one_hot:
            count = len(self._sizes)
            hot = rows[:, -count:].astype(np.intp) + (self._sizes.cumsum() - self._sizes)
            encoded = np.zeros((len(rows), len(self._is_number)), self._encoded_dtype)
            encoded[:, self._is_number] = rows[:, :-count]
            np.put_along_axis(encoded, np.flatnonzero(~self._is_number)[hot], 1, axis=1)
            rows = encoded
        return rows.astype(self._encoded_dtype, copy=False).reshape(len(rows), *self._shape)


def _smallest_type(leaf: Any) -> np.dtype:
    if not isinstance(leaf, spaces.Box):
        return np.min_scalar_type(choices(leaf)[0].max() - 1)
    if leaf.low.dtype.kind == "f":
        return leaf.low.dtype
    ends = (int(leaf.low.min()), int(leaf.high.max()))
    kinds = map(np.dtype, ("u1", "i1", "u2", "i2"))
    fitting = (x for x in kinds if np.iinfo(x).min <= ends[0] and ends[1] <= np.iinfo(x).max)
    return next(fitting, np.dtype(float))
