"""Checks of the arrays and numbers that users pass in.

Shapes must match exactly, because broadcasting would hide a mistake.
"""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffepg import kernels, tracing
from caffepg.errors import CaffePGError

_SINGLE = np.dtype(np.float32)


def shaped(
    name: str, values: ArrayLike, shape: tuple[int, ...] | None = None, dtype: Any = np.float64
) -> np.ndarray:
    """Return `values` as an array with at least one axis, and of `shape` if that is given."""
    try:
        array = np.asarray(values, dtype) if tracing.state.tape is None else _traced(values, dtype)
    except (TypeError, ValueError):
        raise CaffePGError(f"{name} must be an array of numbers") from None
    if array.shape != shape and (shape is not None or array.ndim == 0):
        wanted = "that of a sequence" if shape is None else shape
        raise CaffePGError(f"{name} has shape {array.shape}, not {wanted}")
    return array


def _traced(values: Any, dtype: Any) -> Any:
    if tracing.is_traced(values) and isinstance(values, np.ndarray):
        return values.astype(dtype, copy=False)
    return tracing.traced(np.asarray(values, dtype))


def require_finite(name: str, array: np.ndarray) -> None:
    tracing.call(kernels.require_finite, array, _refuse, name)


def _refuse(name: str) -> None:
    raise CaffePGError(f"{name} holds NaN or infinity")


def floats(
    name: str, values: ArrayLike, shape: tuple[int, ...] | None = None, dtype: Any = np.float64
) -> np.ndarray:
    """Return what `shaped` returns, and refuse NaN and infinity too."""
    array = shaped(name, values, shape, dtype)
    require_finite(name, array)
    return array


def singles(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Return what `floats` returns as a new float32 array, which is what a net takes."""
    # Where the kernel refuses, `floats` gives the reason.
    array = kernels.finite_copy(values, shape) if tracing.state.tape is None else None
    return floats(name, values, shape, _SINGLE).copy() if array is None else array


def precision(values: ArrayLike) -> Any:
    """Return float32 for what a net has computed, and float64 for anything else."""
    return _SINGLE if getattr(values, "dtype", None) is _SINGLE else np.float64


def is_scalar(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.shape == () and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if type(value) is float and low <= value <= high and math.isfinite(value):
        return value
    refuse = functools.partial(_refuse_number, name, low, high)
    if not is_scalar(value):
        refuse(value)
    tracing.call(kernels.require_within, value, low, high, refuse)
    is_float = value.__class__ is float  # A proxy for one says so too.
    if tracing.is_traced(value) and not is_float:
        return tracing.call(float, value)
    return value if is_float else float(value)


def _refuse_number(name: str, low: float, high: float, value: Any) -> None:
    allowed = f"at least {low}" if low > -math.inf else "a finite number"
    if high < math.inf:
        allowed = f"between {low} and {high}"
    raise CaffePGError(f"{name} must be {allowed}, not {value!r:.80}")


def fraction(name: str, value: float) -> float:
    return number(name, value, 0, 1)


def support(values: ArrayLike) -> np.ndarray:
    atoms = floats("support", values)
    if atoms.ndim != 1 or len(atoms) < 2 or (np.diff(atoms) <= 0).any():
        raise CaffePGError("support must be an increasing sequence of at least 2 atoms")
    return atoms
