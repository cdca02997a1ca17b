"""How caffepg's own code tells a recording of `caffepg.jit` about its work.

While a function is recorded, its arrays are proxies that note each numpy call. Any other work goes
through the functions here. Outside a recording they only do that work, or nothing.
Callers must write `tracing.NAME`, because built-in functions take the places of the commonest ones
while no thread is recording.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from typing import Any, Callable, Iterator, TypeVar, cast

import numpy as np

Class = TypeVar("Class", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])


class _State(threading.local):
    tape: Any = None  # The function that this thread is recording writes to this `Tape`.


state = _State()


class Proxy:
    """The base class of what stands for an array or a number in a recording."""

    __slots__ = ()


def is_traced(value: Any) -> bool:
    return state.tape is not None and isinstance(value, Proxy)


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function now and in each replay.

    The function gets real arrays, and must not keep those that the recorded function has computed.
    Any arrays that it returns must have the same shapes each time.
    """
    tape = state.tape
    return function(*arguments) if tape is None else tape.call(function, arguments)


def live(array: Any) -> Any:
    """Return an array that keeps its address, in a form that each replay reads or writes anew."""
    tape = state.tape
    return array if tape is None else tape.live(array)


def empty(shape: tuple[int, ...], dtype: Any) -> Any:
    """Return an array that the caller fills completely, also in each replay."""
    return live(np.empty(shape, dtype))


def traced(value: Any) -> Any:
    """Return a value in a form whose uses are recorded. A real array is taken to be constant."""
    tape = state.tape
    return value if tape is None else tape.traced(value)


def read(owner: Any, name: str) -> Any:
    """Return an attribute that each replay reads anew. It has arrays or a number."""
    tape = state.tape
    return getattr(owner, name) if tape is None else tape.read(owner, name)


def reference(owner: Any, name: str) -> Any:
    """Return an attribute that is only handed to the functions here.

    If `owner` is a batch among the arguments, or is from this function, each replay has its own.
    """
    tape = state.tape
    return tape.reference(owner, name) if tape and tape.varies(owner) else getattr(owner, name)


def keep(owner: Any, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Do what `call` does, and set an attribute to each call's own result."""
    tape = state.tape
    if tape is not None:
        return tape.call(function, arguments, (owner, name))
    result = function(*arguments)
    setattr(owner, name, result)
    return result


def fresh(values: Any) -> Any:
    """Return arrays for a function in `call` that keeps them. Each replay gives it copies."""
    tape = state.tape
    return values if tape is None else tape.fresh(values)


def untraced(values: Any) -> Any:
    """Return the real arrays, to be kept. Each replay overwrites them with its own values."""
    tape = state.tape
    return values if tape is None else tape.run(_same, (values,), {})


def _same(values: Any) -> Any:
    return values


def watch(owner: Any, name: str) -> Any:
    """Return an attribute, and let the recording be replayed only while that has this value."""
    if state.tape is not None:
        state.tape.watch(owner, name)
    return getattr(owner, name)


def give_up(cause: str) -> None:
    """Make the function that is being recorded run plain. `cause` completes "The function ..."."""
    if state.tape is not None:
        state.tape.give_up(cause)


@contextlib.contextmanager
def writing_to(tape: Any) -> Iterator[None]:
    """Make this thread's calls go to a tape."""
    with _tapes_lock:
        _tapes.append(tape)
        globals().update(_FOR_TAPES)
    state.tape = tape
    try:
        yield
    finally:
        state.tape = None
        with _tapes_lock:
            _tapes.remove(tape)
            globals().update(_FOR_TAPES if _tapes else _BUILT_IN)


_tapes: list[Any] = []
_tapes_lock = threading.Lock()
_FOR_TAPES = {"call": call, "read": read, "reference": reference, "watch": watch}
_BUILT_IN = {**dict.fromkeys(_FOR_TAPES, getattr), "call": getattr(operator, "call", call)}
globals().update(_BUILT_IN)


def as_one_call(function: Function) -> Function:
    """Let a function of arrays be recorded as a whole. A replay then runs its Python."""

    @functools.wraps(function)
    def whole(*arguments: Any, **named: Any) -> Any:
        tape = state.tape
        if tape is None:
            return function(*arguments, **named)
        return tape.apply(function, arguments, named)

    return cast(Function, whole)


def recordable(*names: str) -> Callable[[Class], Class]:
    """Return a class decorator which says that only these public members can be recorded.

    A function that uses any other public member runs plain. A recording does not look into the
    instances, and a replay holds the locks in their attribute `_locks`.
    """

    def decorate(owner: Class) -> Class:
        for name, member in list(vars(owner).items()):
            if name in names or (name.startswith("_") and name != "__len__"):
                continue
            cause = f"uses {owner.__name__}.{name}"
            if isinstance(member, property) and member.fget:
                setattr(owner, name, member.getter(_giving_up(member.fget, cause)))
            elif callable(member):
                setattr(owner, name, _giving_up(member, cause))
        owner._is_recordable = True  # type: ignore[attr-defined]  # noqa: SLF001
        return owner

    return decorate


def _giving_up(method: Callable[..., Any], cause: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def plain(*arguments: Any, **named: Any) -> Any:
        tape = state.tape
        if tape is None:
            return method(*arguments, **named)
        tape.give_up(cause)
        return tape.run(method, arguments, named)

    return plain
