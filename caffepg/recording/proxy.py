"""The stand-ins for arrays, numbers and generators while a function is recorded.

A proxy computes each result with numpy at once, so the function runs for real. Outside its
recording, a proxy acts as the value that it wraps.
"""

from __future__ import annotations

import copy
import functools
import math
import operator
from typing import Any, Callable, Iterator

import numpy as np

from caffepg import tracing
from caffepg.recording import tree

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_COMPARISONS = "lt le gt ge eq ne"
_UNARY = "neg pos abs invert"
_LAYOUT = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides", "flags"}
_ABOUT_LAYOUT = {
    *(np.shape, np.ndim, np.size, np.result_type, np.common_type, np.can_cast),
    *(np.iscomplexobj, np.isrealobj, np.may_share_memory, np.shares_memory),
}
# These give Python something that depends on the values, which the function could branch on.
_CONVERSIONS: dict[str, Callable[..., Any]] = {
    "bool": bool,
    "float": float,
    "int": int,
    "complex": complex,
    "index": operator.index,
    "round": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "hash": hash,
    "str": str,
    "repr": repr,
    "format": format,
    "contains": operator.contains,
}
_METHODS = set(
    "all any argmax argmin argpartition argsort astype choose clip conj conjugate copy cumprod "
    "cumsum diagonal dot fill flatten item max mean min partition prod put ravel repeat reshape "
    "round searchsorted sort squeeze std sum swapaxes take trace transpose var view".split()
)


class Traced(tracing.Proxy):
    """Wraps an array or a number. It is no subclass of ndarray, which `np.asarray` would not show.

    Attributes:
        value: The array, numpy scalar or Python number.
        array: The memory in which each replay has the value.
        recording: Identifies the recording that has made this proxy.
        number: The proxy's place among those of that recording.
    """

    __slots__ = ("__weakref__", "array", "number", "recording", "value")

    def __init__(self, value: Any, recording: object, number: int) -> None:
        self.value = value
        self.array = value if isinstance(value, np.ndarray) else np.array(value)
        self.recording = recording
        self.number = number

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Let `isinstance` answer as it does in the plain function."""
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # numpy would read the memory through `__array_interface__`.
            raise AttributeError(name)
        found = getattr(self.value, name)
        if name in _LAYOUT:
            return found
        if name in ("T", "mT", "real", "imag"):
            return applied(getattr, self, name)
        if name in _METHODS:
            return functools.partial(applied, getattr(type(self.value), name), self)
        tracing.give_up(f"uses `{name}` of an array that it has computed")
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Traced.__slots__:
            object.__setattr__(self, name, value)
        else:
            tracing.give_up(f"assigns to `{name}` of an array")
            setattr(self.value, name, real(value))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        tracing.give_up("converts an array that it has computed, as `np.asarray` does")
        return np.array(self.value, dtype) if copy else np.asarray(self.value, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
        if any(map(_has_own_operators, inputs)):
            return NotImplemented
        return applied(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **named)

    def __array_function__(self, function: Any, types: Any, arguments: Any, named: Any) -> Any:
        if function in _ABOUT_LAYOUT:
            return function(*real(arguments), **real(named))
        return applied(function, *arguments, **named)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        iter(self.value)  # A number refuses this.
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return applied(operator.getitem, self, index)

    def __setitem__(self, index: Any, values: Any) -> None:
        applied(operator.setitem, self, index, values)

    def __copy__(self) -> Any:
        return applied(copy.copy, self)

    def __deepcopy__(self, memo: Any) -> Any:
        return applied(copy.copy, self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        tracing.give_up("pickles an array that it has computed")
        return operator.getitem, ([self.value], 0)

    def __divmod__(self, other: Any) -> Any:
        return applied(divmod, self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return applied(divmod, other, self)


class TracedGenerator(tracing.Proxy):
    """Wraps a numpy generator, from which each replay draws anew."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, generator: np.random.Generator) -> None:
        self.value = generator

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.value, name)
        if name in ("bit_generator", "bytes", "spawn") or name.startswith("_"):
            tracing.give_up(f"uses `{name}` of a generator")
            return found
        return functools.partial(applied, found)


def real(node: Any) -> Any:
    """Return a container or a value with each proxy replaced by what it wraps."""
    return tree.mapped(_real_leaf, node)


def _real_leaf(leaf: Any) -> Any:
    if type(leaf) is slice and any(map(is_proxy, (leaf.start, leaf.stop, leaf.step))):
        tracing.give_up("slices with a number that it has computed")
        return slice(*real((leaf.start, leaf.stop, leaf.step)))
    return leaf.value if is_proxy(leaf) else leaf


def is_proxy(value: Any) -> bool:
    return type(value) is Traced or type(value) is TracedGenerator


def applied(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Call one of numpy's functions, and note the call if a function is being recorded."""
    tape = tracing.state.tape
    if tape is None:
        return function(*real(arguments), **real(named))
    return tape.apply(function, arguments, named)


def _has_own_operators(other: Any) -> bool:
    """Return whether an operand, such as one of autograd's boxes, has to handle an operation."""
    is_numpys = isinstance(other, (np.ndarray, np.generic, tracing.Proxy))
    return not is_numpys and hasattr(type(other), "__array_priority__")


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if _has_own_operators(operands[-1]):
            return NotImplemented
        return applied(function, *(operands[::-1] if is_reflected else operands))

    return method


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Traced, other: Any) -> Any:
        if not isinstance(self.value, np.ndarray):  # Python then makes a new number.
            return NotImplemented
        return applied(function, self, other)

    return method


def _conversion(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    cause = "branches on a value" if name == "bool" else f"takes the `{name}` of a value"

    def method(*operands: Any) -> Any:
        result = function(*real(operands))  # numpy tries `__index__` on any index, and may go on.
        tracing.give_up(f"{cause} that can change in each call")
        return result

    return method


for _name in _ARITHMETIC.split():
    setattr(Traced, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), True))
    setattr(Traced, f"__i{_name}__", _in_place(getattr(operator, f"__i{_name}__")))
for _name in f"{_ARITHMETIC} {_COMPARISONS} {_UNARY}".split():
    setattr(Traced, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name, _function in _CONVERSIONS.items():
    setattr(Traced, f"__{_name}__", _conversion(_name, _function))
