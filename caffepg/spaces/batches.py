"""Handles batches that have a value for each env: lists, arrays, and dicts or tuples of arrays."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import numpy as np

from caffepg.spaces.structure import NESTED, children, container


class Columns:
    """A vector env's dict or tuple of arrays, which reads like a list with a value per env."""

    def __init__(self, space: Any, parts: Any, size: int) -> None:
        self.space, self.parts, self._size = space, parts, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, row: int) -> Any:
        if row >= self._size:
            raise IndexError(row)
        return container(
            self.space, {key: column(self, key)[row] for key, _ in children(self.space)}
        )


def of_vector_env(space: Any, values: Any, size: int) -> Any:
    """Return a vector env's values as a batch. `space` is the space of one env."""
    is_nested = isinstance(values, (dict, tuple)) and isinstance(space, NESTED)
    return Columns(space, values, size) if is_nested else values


def column(batch: Any, key: Any) -> Sequence[Any]:
    """Return the batch of one part of a Dict or a Tuple."""
    if isinstance(batch, Columns):
        values = batch.parts[key]
        return of_vector_env(batch.space[key], values, len(batch))
    return [value[key] for value in batch]


def mapped(function: Callable[[Any], Any], arrays: Any) -> Any:
    """Apply `function` to an array, or to each array in nested dicts and tuples."""
    if isinstance(arrays, dict):
        return {key: mapped(function, part) for key, part in arrays.items()}
    if isinstance(arrays, tuple):
        return tuple(mapped(function, part) for part in arrays)
    return function(arrays)


def rows(batch: Any, slots: Sequence[int]) -> Any:
    return batch.take(slots, 0) if isinstance(batch, np.ndarray) else [batch[s] for s in slots]


def replaced(batch: Any, new: Mapping[int, Any]) -> Any:
    """Return a copy with new values in some rows. It is a list if an array would alter them."""
    stays_array = isinstance(batch, np.ndarray) and all(
        isinstance(value, np.ndarray)
        and (value.dtype, value.shape) == (batch.dtype, batch.shape[1:])
        for value in new.values()
    )
    copy = batch.copy() if stays_array else list(batch)
    for row, value in new.items():
        copy[row] = value
    return copy


def cast(space: Any, arrays: Any) -> Any:
    """Return an array or a nest of arrays with the dtypes of `space`, and its order of keys."""
    if isinstance(arrays, (dict, tuple)):
        return container(space, {key: cast(part, arrays[key]) for key, part in children(space)})
    return np.asarray(arrays, space.dtype)
