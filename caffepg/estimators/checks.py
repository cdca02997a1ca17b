"""Argument checks for the public estimators. Broadcasting would hide a wrong shape."""

from __future__ import annotations

import numbers

import numpy as np
from numpy.typing import ArrayLike

from caffepg.errors import CaffePGError


def floats(name: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """`values` as finite float64, with at least one axis, and of `shape` if that is given."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        raise CaffePGError(f"{name} must be an array of numbers") from None
    if array.ndim == 0 or (shape is not None and array.shape != shape):
        raise CaffePGError(f"{name} has shape {array.shape}, not {shape or 'that of a sequence'}")
    if not np.isfinite(array).all():
        raise CaffePGError(f"{name} holds NaN or infinity")
    return array


def fraction(name: str, value: float) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise CaffePGError(f"{name} must be between 0 and 1, not {value!r}")
    return float(value)
