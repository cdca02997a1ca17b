"""The small array operations that surround each pass through a net.

On a few rows, numpy's cost for each call is far above the work itself. So when the tuned path
loads, it replaces each function here with its C++ version from backend/tuned/kernels.cpp. That
version gives the same bits, and it hands any arguments that it does not know to the function here.
Callers must write `kernels.NAME`, because a name that they import would miss the replacement.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, Union

import numpy as np

from caffepg.errors import CaffePGError

Arrays = Mapping[Any, np.ndarray]
Rows = Union[np.ndarray, slice]  # The array holds indices.


def all_finite(array: np.ndarray) -> bool:
    """Return whether an array holds neither NaN nor infinity."""
    return bool(np.count_nonzero(np.isfinite(array)) == array.size)


def require_finite(array: np.ndarray, refuse: Callable[[str], None], name: str) -> None:
    """Call `refuse(name)`, which raises an error, if an array holds NaN or infinity."""
    if not all_finite(array):
        refuse(name)


def require_within(value: float, low: float, high: float, refuse: Callable[..., None]) -> None:
    """Call `refuse(value)`, which raises an error, unless a number is finite and within bounds."""
    if not (low <= value <= high and math.isfinite(value)):
        refuse(value)


def finite_copy(values: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the values as a new float32 array, or None unless they are finite and of `shape`."""
    return _finite_array(values, shape, np.float32)


def finite_numbers(values: Any, count: int) -> np.ndarray | None:
    """Return the values as a new float64 array, or None unless they are `count` finite numbers."""
    return _finite_array(values, (count,), np.float64)


def _finite_array(values: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray | None:
    try:
        array = np.array(values, dtype, order="C")
    except (TypeError, ValueError, LookupError):
        return None
    return array if array.shape == shape and all_finite(array) else None


# These move rows into and out of a net's blobs.


def feed(targets: Arrays, sources: Arrays, rows: Rows) -> None:
    """Fill each target with `rows` of its source, and any rest with copies of the first of them.

    Padding with zeros could make a layer such as Log give NaN, which a zero in the mask would not
    cancel.
    """
    for name, target in targets.items():
        part = sources[name][rows]
        if len(part) >= len(target):
            target[...] = part[: len(target)]
        elif len(part):
            target[: len(part)], target[len(part) :] = part, part[0]


def read(sources: Arrays, rows: Rows) -> dict[Any, np.ndarray]:
    """Return a copy of `rows` of each source."""
    return {name: source[rows].copy() for name, source in sources.items()}


def write(targets: Arrays, sources: Arrays, rows: Rows) -> None:
    """Set `rows` of each target to its source, if it has one, and all else to zero."""
    for name, target in targets.items():
        target.fill(0)
        if name in sources:
            target[rows] = sources[name]


# These serve a minibatch. `columns[rows]` has the columns that each row's action selects.


def pick(table: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the selected entries of each row of a table."""
    if table.shape[1] == 1 == columns.shape[1]:
        return table.copy()
    return table[np.arange(len(rows))[:, None], columns[rows]]


def scatter(
    weights: np.ndarray, scale: float, columns: np.ndarray, rows: np.ndarray, width: int
) -> np.ndarray:
    """Return a (rows, width) mask, which is `scale * weights` at the selected entries.

    The weights are one for each row, or one for each selected entry.
    """
    values = (weights[:, None] if weights.ndim == 1 else weights) * np.array(scale, np.float32)
    if width == 1:
        return values.astype(np.float32)
    mask = np.zeros((len(rows), width), np.float32)
    mask[np.arange(len(rows))[:, None], columns[rows]] = values
    return mask


def standardize(values: np.ndarray, allreduce: Callable[..., Any] | None) -> np.ndarray:
    """Return (values − mean) / (std + 1e-8) in float32, and refuse a value that is not finite.

    `allreduce(count, total, squares)` adds those three sums up over the MPI ranks.
    """
    values, sums = np.array(values, np.float32), (0.0, 0.0, 0.0)
    if values.size:  # The sums are in float64, and cumsum fixes the order of their terms.
        wide = values.ravel().astype(float)
        sums = float(len(wide)), wide.cumsum().item(-1), (wide * wide).cumsum().item(-1)
    count, total, squares = allreduce(*sums) if allreduce else sums
    if not math.isfinite(squares):
        raise CaffePGError("the values to standardise hold NaN or infinity")
    if count < 2:
        return values
    centre = total / count
    deviation = math.sqrt(max(squares - total * centre, 0) / (count - 1))
    return (values - np.float32(centre)) * np.float32(1 / (deviation + 1e-8))


def quantile_sums(
    quantiles: np.ndarray, targets: np.ndarray, levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each quantile's sums of w Huber(u) and of w clip(u, −1, 1) over its row's targets.

    u is the target minus the quantile, and w is |level − 1[u < 0]|.
    """
    losses = np.zeros_like(quantiles)
    slopes = np.zeros_like(quantiles)
    for target in targets.T:
        errors = target[:, None] - quantiles
        clipped = np.minimum(np.maximum(errors, -1), 1)
        slope = np.where(errors < 0, 1 - levels, levels) * clipped
        slopes += slope
        losses += slope * (errors - clipped * np.float32(0.5))
    return losses, slopes


def interpolate(targets: Arrays, sources: Arrays, tau: float) -> None:
    """Set each target to (1 − tau) times itself plus tau times its source."""
    for name, target in targets.items():
        target[...] = np.float32(1 - tau) * target + np.float32(tau) * sources[name]


def integers(rng: np.random.Generator, stop: int, size: int) -> np.ndarray:
    """Return `size` whole numbers that are drawn uniformly from 0 to `stop` - 1."""
    return rng.integers(stop, size=size)


# These serve one step of all slots.


def best(
    scores: np.ndarray, noise: np.ndarray | None, mask: np.ndarray | None, sizes: np.ndarray
) -> np.ndarray:
    """Return the argmax of scores + noise within each run of `sizes` columns, where `mask` is."""
    if noise is not None:
        scores = scores + noise
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    if len(sizes) == 1:
        return scores.argmax(1, keepdims=True)
    return np.stack([part.argmax(1) for part in np.split(scores, sizes.cumsum()[:-1], 1)], 1)


def append(columns: Arrays, rows: Arrays, first: int) -> bool:
    """Write each array to its column from the row `first` on, if all fit and have its dtype."""
    for key, array in rows.items():
        column = columns.get(key)
        if column is None or column.dtype != array.dtype or first + len(array) > len(column):
            return False
    for key, array in rows.items():
        columns[key][first : first + len(array)] = array
    return True


def store(columns: Arrays, row: Mapping[Any, Any], step: int) -> None:
    """Write each value of `row` to entry `step` of its column."""
    for key, values in row.items():
        columns[key][step] = values
