"""Turns the commonest numpy calls into steps that run numpy's inner loops without Python.

Each function here returns whether it has added the steps for a call. It does so only where those
steps are sure to give numpy's bits. The tape replays any other call as a Python object.
"""

from __future__ import annotations

import operator
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from caffepg.recording.program import Steps
from caffepg.recording.proxy import Traced, real

_TYPES = "?Bilfd"  # replay.hpp has its copying loops for these dtypes, in this order.
_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_IN_PLACE = {getattr(operator, f"__i{name}__"): ufunc for name, ufunc in _OPERATORS.items()}
_UFUNCS: dict[Any, Any] = {
    **{getattr(operator, f"__{name}__"): ufunc for name, ufunc in _OPERATORS.items()},
    **_IN_PLACE,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.neg: np.negative,
    operator.abs: np.absolute,
    operator.invert: np.invert,
}
# The results of these are defined to the bit. For others, numpy picks among approximations by the
# layout of the operands, so those run only where numpy makes the very same call.
_EXACT = {*_UFUNCS.values(), np.sqrt, np.square, np.sign, np.isfinite, np.isnan}
_EXACT |= {np.maximum, np.minimum, np.floor, np.ceil, np.rint}
_APPROXIMATED = {np.exp, np.expm1, np.log, np.log1p, np.logaddexp, np.tanh, np.arctanh}
_APPROXIMATED |= {np.sin, np.cos, np.sinh, np.cosh}
_LOGICAL = {np.logical_and, np.logical_or, np.logical_not}
_REDUCTIONS: dict[str, Any] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}
_REDUCTIONS.update(amax=np.maximum, amin=np.minimum)
_PAIRWISE = 8  # numpy adds fewer terms than this from left to right.
_BUFFER = 8192  # numpy may split a longer sum.
_SUM_OF_ZEROS = np.add.reduce(np.array([-0.0]))  # A sum starts from this, whose sign has varied.


def lowered(
    steps: Steps,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    named: Mapping[str, Any],
    result: np.ndarray,
) -> bool:
    """Add the loops for a call that writes to `result`, if there are any for such a call."""
    if not _is_supported(result):
        return False
    name = getattr(function, "__name__", "")
    if function is operator.pow and type(arguments[1]) in (int, float) and arguments[1] == 2:
        is_float_array = isinstance(arguments[0], np.ndarray) and arguments[0].dtype.kind == "f"
        return is_float_array and _elementwise(steps, np.square, arguments[:1], result)
    if function in _UFUNCS or isinstance(function, np.ufunc):
        return _ufunc(steps, function, arguments, named, result)
    if function is np.where and len(arguments) == 3:
        return _where(steps, arguments, result)
    if function is operator.setitem:
        index = arguments[1] if type(arguments[1]) is tuple else (arguments[1],)
        is_view = all(type(x) in (int, slice) for x in index if x is not Ellipsis)
        if not is_view:
            return False
        return _assignment(steps, arguments[2], result[index if ... in index else (*index, ...)])
    if function is np.copy and type(arguments[0]) is np.ndarray:
        return copied(steps, arguments[0], result)
    if not arguments or type(arguments[0]) is not Traced or not _is_numpys(function, arguments[0]):
        return False
    if name in ("copy", "astype", "flatten", "item") and result.size == arguments[0].array.size:
        source = arguments[0].array
        if name == "flatten" and (arguments[1:] or named or not source.flags.c_contiguous):
            return False
        return _is_supported(source) and copied(steps, source.reshape(result.shape), result)
    if name == "take" and len(arguments) == 3 and named.keys() <= {"out", "mode"}:
        return _rows(steps, arguments[0].array, arguments[1], arguments[2], result)
    if name in _REDUCTIONS and len(arguments) <= 2 and named.keys() <= {"axis", "keepdims"}:
        axis = arguments[1] if arguments[1:] else named.get("axis")
        return _reduction(steps, name, arguments[0].array, axis, result)
    return False


def copied(steps: Steps, source: np.ndarray, target: np.ndarray) -> bool:
    """Add the loop that converts and broadcasts `source` to `target`, unless it could overflow."""
    if not (np.can_cast(source.dtype, target.dtype) or target.dtype.kind in "bf"):
        return False
    index = _TYPES.index(source.dtype.char) * len(_TYPES) + _TYPES.index(target.dtype.char)
    _add_loop(steps, "copy", index, [source, target], target.shape)
    return True


def _is_supported(array: np.ndarray) -> bool:
    dtype = array.dtype
    return dtype.char in _TYPES and dtype.isnative and array.flags.aligned and array.size > 0


def _is_numpys(function: Any, operand: Traced) -> bool:
    """Return whether a function is a method of the operand, or numpy's function of that name."""
    owners = (type(operand.value), np)
    return any(getattr(owner, function.__name__, None) is function for owner in owners)


def _ufunc(
    steps: Steps, function: Any, operands: Sequence[Any], named: Mapping[str, Any], out: np.ndarray
) -> bool:
    ufunc = _UFUNCS.get(function, function)
    if named.keys() - {"out", "dtype"} or ufunc.nout != 1 or len(operands) != ufunc.nin:
        return False
    if not all(isinstance(x, (np.ndarray, np.generic, float, int)) for x in operands):
        return False
    values = real(operands)
    # Python's own arithmetic differs from numpy's for integers, and for a division by zero.
    is_pythons = function in _UFUNCS and all(type(x) in (bool, int, float) for x in values)
    if is_pythons and (out.dtype.kind != "f" or ufunc is np.true_divide):
        return False
    has_given_out = function in _IN_PLACE or "out" in named
    if has_given_out and (out.dtype != np.result_type(*values) or "dtype" in named):
        return False  # numpy computes in another type, and then converts.
    if ufunc in _LOGICAL and np.result_type(*values).kind != "b":
        return False
    return _elementwise(steps, ufunc, operands, out)


def _elementwise(steps: Steps, ufunc: np.ufunc, operands: Sequence[Any], out: np.ndarray) -> bool:
    dtype = np.result_type(*real(operands)) if out.dtype == bool else out.dtype
    signature = f"{dtype.char * ufunc.nin}->{out.dtype.char}"
    if signature not in ufunc.types or not all(_converts(x, dtype) for x in operands):
        return False
    arrays = [x.array if type(x) is Traced else np.asarray(x) for x in operands]
    if any(x.ndim > out.ndim for x in arrays):  # numpy 1 compares unequal shapes as a whole.
        return False
    if any(np.may_share_memory(x, out) and not _is_same_view(x, out) for x in arrays):
        return False
    if ufunc in _APPROXIMATED:
        is_one_call = all(x.shape == out.shape and x.flags.c_contiguous for x in [*arrays, out])
        is_uncast = all(x.dtype == dtype for x in arrays)
        if not (is_one_call and (out.size > 1 or (out.ndim > 1 and is_uncast))):
            return False
    elif ufunc not in _EXACT and ufunc not in _LOGICAL:
        return False
    inputs = [_converted(steps, x, dtype) for x in operands]
    _add_loop(steps, ufunc, ufunc.types.index(signature), [*inputs, out], out.shape)
    return True


def _is_same_view(one: np.ndarray, other: np.ndarray) -> bool:
    return one.__array_interface__ == other.__array_interface__


def _converts(operand: Any, dtype: np.dtype) -> bool:
    """Return whether `_converted` gives what numpy makes of an operand."""
    array = operand.array if type(operand) is Traced else np.asarray(operand)
    if not (_is_supported(array) and dtype.char in _TYPES):
        return False
    if type(real(operand)) is int:  # numpy checks its range, and rounds it through a float.
        return type(operand) is int and abs(operand) < 2**24 and dtype.kind in "if"
    return bool(np.can_cast(array.dtype, dtype)) or dtype.kind == "f"


def _converted(steps: Steps, operand: Any, dtype: np.dtype) -> np.ndarray:
    if type(operand) is not Traced:
        return np.asarray(operand, dtype)
    if operand.array.dtype == dtype:
        return operand.array
    array = np.empty(operand.array.shape, dtype)
    copied(steps, operand.array, array)
    return array


def _where(steps: Steps, operands: Sequence[Any], out: np.ndarray) -> bool:
    dtypes = (np.dtype(bool), out.dtype, out.dtype)
    are_arrays = all(isinstance(x, (np.ndarray, np.generic, float, int)) for x in operands)
    if not (are_arrays and all(map(_converts, operands, dtypes))):
        return False
    inputs = [_converted(steps, x, dtype) for x, dtype in zip(operands, dtypes)]
    _add_loop(steps, "where", _TYPES.index(out.dtype.char), [*inputs, out], out.shape)
    return True


def _assignment(steps: Steps, values: Any, view: Any) -> bool:
    if not (isinstance(values, (np.ndarray, np.generic, float)) and _is_supported(view)):
        return False
    source = values.array if type(values) is Traced else np.asarray(values)
    if _is_same_view(source, view):  # This is the end of `x[index] += y`.
        return True
    if not _is_supported(source) or source.ndim > view.ndim or np.may_share_memory(source, view):
        return False
    return copied(steps, source, view)


def _rows(steps: Steps, array: np.ndarray, rows: Any, axis: Any, out: np.ndarray) -> bool:
    """Add the copy of some constant rows, if they follow each other."""
    if type(rows) is not np.ndarray or rows.ndim != 1 or axis != 0 or not array.ndim:
        return False
    first = int(rows[0])
    source = array[first : first + len(rows)]
    is_block = first >= 0 and len(source) == len(rows) and (np.diff(rows) == 1).all()
    return bool(is_block) and not np.may_share_memory(array, out) and copied(steps, source, out)


def _reduction(steps: Steps, name: str, array: np.ndarray, axis: Any, out: np.ndarray) -> bool:
    """Add the loops of a reduction over one axis or over all, with the terms in numpy's order."""
    is_plain = _is_supported(array) and array.flags.c_contiguous and out.flags.c_contiguous
    if not (is_plain and array.dtype == out.dtype and out.dtype.kind == "f"):
        return False
    if axis is not None and (type(axis) is not int or not array.ndim):
        return False
    count = array.size if axis is None else array.shape[axis]
    if count > _BUFFER:
        return False
    before = 1 if axis is None else int(np.prod(array.shape[: axis % array.ndim]))
    terms = array.reshape(before, count, -1)
    total = out.reshape(before, 1, -1)
    ufunc = _REDUCTIONS[name]
    if ufunc is np.add:
        copied(steps, np.array(_SUM_OF_ZEROS, out.dtype), total)
    else:
        copied(steps, terms[:, :1], total)
        terms = terms[:, 1:]
    is_in_turn = terms.shape[2] > 1 or count < (_PAIRWISE if ufunc is np.add else 3)
    order = (1, 0, 2) if is_in_turn else (0, 2, 1)  # The other order reduces in the inner loop.
    arrays = [x.transpose(order) for x in (total, terms, total)]
    index = ufunc.types.index(f"{out.dtype.char}{out.dtype.char}->{out.dtype.char}")
    _add_loop(steps, ufunc, index, arrays, arrays[1].shape, fixed_axis=order.index(1))
    if name == "mean":
        index = np.true_divide.types.index(f"{out.dtype.char}{out.dtype.char}->{out.dtype.char}")
        _add_loop(steps, np.true_divide, index, [out, np.array(count, out.dtype), out], out.shape)
    return True


def _add_loop(
    steps: Steps,
    function: np.ufunc | str,
    index: int,
    arrays: Sequence[np.ndarray],
    shape: Sequence[int],
    fixed_axis: int | None = None,
) -> None:
    """Add a loop over arrays that broadcast to `shape`, with as few and as long runs as can be.

    `fixed_axis` is the first or the last axis, and stays in that place.
    """
    axes: list[tuple[int, list[int]]] = []  # Each has its length, and the stride of each array.
    fixed = []
    for axis, length in enumerate(shape):
        back = axis - len(shape)
        strides = [x.strides[back] if x.ndim >= -back and x.shape[back] > 1 else 0 for x in arrays]
        if axis == fixed_axis:
            fixed.append((length, strides))
        elif axes and axes[-1][1] == [length * stride for stride in strides]:
            axes[-1] = (axes[-1][0] * length, strides)
        elif length > 1:
            axes.append((length, strides))
    if axes and axes[-1][0] < _PAIRWISE:
        axes.sort()
    axes = axes or [(1, [x.itemsize for x in arrays])]
    axes = [*axes, *fixed] if fixed_axis else [*fixed, *axes]
    steps.loop(function, index, arrays, [n for n, _ in axes], [strides for _, strides in axes])
