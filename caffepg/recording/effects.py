"""Tells what a call of numpy does besides computing new arrays of fixed shapes."""

from __future__ import annotations

import operator
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from caffepg.recording import tree
from caffepg.recording.proxy import Traced

# The shapes or the types of these functions' results depend on the values of any argument.
_SIZED_BY_VALUES = set(
    "argwhere bincount compress eig eigvals extract flatnonzero histogram histogram_bin_edges "
    "intersect1d lstsq min_scalar_type nonzero poly polydiv polyfit polymul real_if_close roots "
    "setdiff1d setxor1d trim_zeros union1d unique unique_all unique_counts unique_inverse "
    "unique_values".split()
)
# For these, they depend on the values of any argument but the first.
_SIZED_BY_LATER_VALUES = set(
    "array_split broadcast_to delete dsplit hsplit insert pad repeat reshape resize split tile "
    "transpose vsplit".split()
)
_VIEWS = set(
    "astype diagonal expand_dims getattr getitem ravel reshape squeeze swapaxes transpose "
    "view".split()
)
_IN_PLACE = {getattr(operator, name) for name in dir(operator) if name[:3] == "__i"}
_IN_PLACE -= {operator.inv, operator.invert, operator.index}


def has_varying_shape(function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> bool:
    """Return whether the shape, the type or the place of a result could differ in a replay."""
    name = getattr(function, "__name__", "")
    later = [x for x in tree.leaves((arguments[1:], named)) if type(x) is Traced]
    if function is operator.getitem:
        return any(x.array.dtype == bool or not x.array.ndim for x in later)
    if isinstance(function, np.ufunc) or getattr(function, "__module__", "") == "_operator":
        return False
    if name in _SIZED_BY_VALUES or "scimath" in (getattr(function, "__module__", None) or ""):
        return True
    if function is np.where:
        return len(arguments) == 1
    if name in _SIZED_BY_LATER_VALUES:
        return bool(later)
    is_drawn = isinstance(getattr(function, "__self__", None), np.random.Generator)
    if is_drawn:
        later += [x for x in tree.leaves(arguments[:1]) if type(x) is Traced]
    # A whole number could be a size or an axis, and so could a few of them.
    sizes = [x for x in later if x.array.dtype.kind in "biu" and (is_drawn or not x.array.ndim)]
    return bool(sizes) or any(type(named.get(x)) is Traced for x in ("shape", "size", "axis"))


def written(
    function: Any, arguments: Sequence[Any], named: Mapping[str, Any], result: Any
) -> list[Any]:
    """Return the arguments that a call has changed in place."""
    has_array_first = any(isinstance(x, (np.ndarray, list)) for x in arguments[:1])
    is_in_place = function in _IN_PLACE or (result is None and has_array_first)
    is_in_place |= getattr(function, "__name__", "") == "nan_to_num" and not named.get("copy", True)
    return [*(arguments[:1] if is_in_place else ()), *tree.leaves(named.get("out"))]


def only_makes_views(function: Callable[..., Any]) -> bool:
    """Return whether a function has computed nothing, if its result shares an argument's memory."""
    return getattr(function, "__name__", "") in _VIEWS
