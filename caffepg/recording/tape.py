"""The notes of one run of a function on proxies."""

from __future__ import annotations

import copy
import functools
import operator
import sys
import weakref
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from caffepg import tracing
from caffepg.recording import effects, loops, tree
from caffepg.recording.program import PLAIN_VALUES, Program, Register
from caffepg.recording.proxy import Traced, TracedGenerator, real

FOREIGN_ARRAY = "uses an array that is not one of its arguments"
_LIBRARIES = ("caffepg", "numpy", "autograd", "copy", "scipy")
_MOST_CALLS = 20_000
_MOST_BYTES = 2**28


class Problem(NamedTuple):
    """Why a function cannot be recorded."""

    cause: str  # It completes the sentence "The function ...".
    file: str
    line: int


class Tape:
    """Notes the calls of one run of a function.

    Args:
        function: The function.
        program: Gets the steps. Without it, the run is only compared with the next one.

    Attributes:
        problem: The first thing that could not be recorded. After it, calls are only run.
        recording: Identifies this run.
        notes: The place of each call, and all about the call that must be the same in every run.
        watched: The attributes of caffepg's objects that the notes depend on, with their values.
    """

    def __init__(self, function: Callable[..., Any], program: Program | None) -> None:
        self.program = program
        self.problem: Problem | None = None
        self.notes: list[tuple[tuple[str, int], Any]] = []
        self.watched: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._code = function.__code__
        self._proxies: list[tuple[weakref.ref[Any], tuple[str, int]]] = []
        self.recording = object()  # The proxies must not keep the tape alive.
        self._varying: dict[int, Register | None] = {}
        self._arguments: dict[int, Register | None] = {}
        self._copies: dict[int, Any] = {}
        self._referenced: list[Any] = []  # No other object may get the id of one of these.
        self._read_only: list[np.ndarray] = []
        self._bytes = 0

    def give_up(self, cause: str) -> None:
        self.problem = self.problem or Problem(cause, *self._place())

    def run(self, function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """Call a function on the real values, and note nothing that it does."""
        arguments, named = real(arguments), real(named)
        tracing.state.tape = None
        try:
            return function(*arguments, **named)
        finally:
            tracing.state.tape = self

    # What the function is given

    def input(self, value: Any, register: Register | None) -> Traced:
        """Return the proxy for an array or a number that the function may not change."""
        proxy = self._proxy(value)
        self._read_only.append(proxy.array)
        self._arguments[proxy.number] = register
        return proxy

    def let_vary(self, batch: Any, register: Register | None) -> None:
        """Let each replay use the object in `register` in place of this one."""
        self._varying[id(batch)] = register

    def varies(self, owner: Any) -> bool:
        return id(owner) in self._varying

    # The functions of caffepg/tracing.py

    def call(
        self, function: Callable[..., Any], arguments: Sequence[Any], place: Any = None
    ) -> Any:
        """`place` has an object and the name of the attribute that gets the result."""
        result = self.run(function, arguments, {})
        if place:
            setattr(place[0], place[1], result)
        if self.problem:
            return result
        given = tree.leaves(arguments)
        self._note(function, [x for x in given if self._is_ours(x) or isinstance(x, PLAIN_VALUES)])
        register = self._add_call(function, arguments, {})
        if place:
            self._add_call(setattr, (*place, register), {})
        return self._results(result, register, lambda x: self._proxy(self._own(x)))

    def live(self, array: np.ndarray) -> Any:
        return array if self.problem else self._proxy(array)

    def traced(self, value: Any) -> Any:
        if self.problem or self._is_ours(value):
            return value
        if type(value) is np.random.Generator:
            proxy = TracedGenerator(value)
            self._proxies.append((weakref.ref(proxy), self._place()))
            return proxy
        return self.apply(np.copy, [value], {}) if isinstance(value, np.ndarray) else value

    def read(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        if self.problem or value is None or type(value) is Traced:
            return value
        return self.call(getattr, (owner, name))

    def fresh(self, values: Any) -> Any:
        copies = tree.mapped(copy.copy, real(values))
        if self.program and not self.problem:
            self._copies = {}
            self._varying[id(copies)] = self._operand(values, copies=True)
            self._referenced.append(copies)
        return copies

    def reference(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        if not (value is None or self.varies(value)):
            self._varying[id(value)] = self._add_call(getattr, (owner, name), {})
            self._referenced.append(value)
        return value

    def watch(self, owner: Any, name: str) -> None:
        self.watched.setdefault((id(owner), name), (owner, name, getattr(owner, name)))

    # The calls of numpy

    def apply(self, function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """Call one of numpy's functions, and return proxies for its results."""
        if not self.problem and effects.has_varying_shape(function, arguments, named):
            self.give_up("computes an array whose shape or place depends on values")
        if self.problem:
            return self.run(function, arguments, named)
        given = tree.leaves((arguments, named))
        frozen: tuple[Any, Any] = tree.mapped(self._frozen, (tuple(arguments), dict(named)))
        result = self.run(function, arguments, named)
        written = [x for x in effects.written(function, arguments, named, result) if x is not None]
        constants = [real(x) for x in given if isinstance(x, np.ndarray) and not self._is_ours(x)]
        arrays = [x for x in tree.leaves(result) if isinstance(x, np.ndarray)]
        if any(np.may_share_memory(x, constant) for x in arrays for constant in constants):
            written.append(constants[0])
        self._check(given, written)
        if self.problem:
            return result

        self._note(function, tree.leaves(frozen))
        if written:
            self._add_steps(function, *frozen, written[0].array if len(written) == 1 else None)
            return tree.mapped(lambda x: x if x is None else self._proxy(x), result)
        if not _is_number(result):
            return self._results(result, self._add_call(function, *frozen), self._proxy)
        proxy = self._proxy(result)
        if not any(np.may_share_memory(proxy.array, x.array) for x in given if self._is_ours(x)):
            self._bytes += proxy.array.nbytes
            register = self._add_steps(function, *frozen, proxy.array)
            if register and self.program:
                self.program.body.store(register, proxy.array)
        elif not effects.only_makes_views(function):
            self._add_call(function, *frozen)
        return proxy

    def _check(self, given: Sequence[Any], written: Sequence[Any]) -> None:
        if any(type(x) is Traced and not self._is_ours(x) for x in given):
            self.give_up(FOREIGN_ARRAY)
        for array in written:
            if not self._is_ours(array):
                self.give_up("writes a result into an array that does not come from its arguments")
            else:
                self.will_write(array)

    def will_write(self, proxy: Any) -> None:
        """Give up if a replay could only change its own copy of an array."""
        is_ours = self._is_ours(proxy)
        if is_ours and any(np.may_share_memory(proxy.array, x) for x in self._read_only):
            self.give_up("changes an argument in place")

    def _frozen(self, leaf: Any) -> Any:
        """Return a constant as it is now, since the function may change it later."""
        if self._is_ours(leaf) or not isinstance(leaf, (np.ndarray, tracing.Proxy)):
            return leaf
        return copy_with_layout(leaf) if type(leaf := real(leaf)) is np.ndarray else leaf

    def _add_steps(
        self, function: Any, arguments: Any, named: Any, result: np.ndarray | None
    ) -> Register | None:
        """Add the loops that write `result`, or else a call, and return that call's register."""
        if self.program is None:
            return None
        body = self.program.body
        if result is not None and loops.lowered(body, function, arguments, named, result):
            return None
        return self._add_call(function, arguments, named)

    def _add_call(self, function: Any, arguments: Any, named: Any) -> Register | None:
        if self.program is None:
            return None
        body, named = self.program.body, self._operand(dict(named))
        if type(named) is Register:
            return body.call(_called, function, self._operand(tuple(arguments)), named)
        function = functools.partial(function, **named) if named else function
        return body.call(function, *map(self._operand, arguments))

    def _operand(self, node: Any, copies: bool = False) -> Any:
        """Return the constant or the register that stands for `node` in a step.

        With `copies`, each replay has arrays and containers of its own there.
        """
        assert self.program
        body, found = self.program.body, tree.parts(node)
        if id(node) in self._varying:
            return self._varying[id(node)]
        if found:
            get, keys = found
            children = [self._operand(get(node, key), copies) for key in keys]
            if copies or any(type(child) is Register for child in children):
                if type(node) in (tuple, dict):
                    return body.container(keys if type(node) is dict else None, children)
                like = tree.rebuilt(node, *[None] * len(keys))
                return body.call(tree.rebuilt, like, *children)
            return real(node)
        if self._is_ours(node) and not isinstance(node.value, np.ndarray):
            is_numpys = isinstance(node.value, np.generic)
            if node.number in self._arguments:
                return self._arguments[node.number]
            return (
                body.call(node.array.__getitem__, ()) if is_numpys else body.call(node.array.item)
            )
        if copies and self._is_ours(node):  # The plain function too gives one array each time.
            if node.number not in self._copies:
                self._copies[node.number] = self._copy(node.value)
            return self._copies[node.number]
        if copies and isinstance(node, np.ndarray):
            return self._copy(self._frozen(node))
        return real(node)

    def _copy(self, array: np.ndarray) -> Register:
        assert self.program
        body = self.program.body
        return body.copy(array) if array.flags.c_contiguous else body.call(array.copy, "K")

    def _results(self, node: Any, register: Any, wrap: Callable[[Any], Traced]) -> Any:
        """Return a call's result with proxies, whose arrays each replay fills from `register`."""
        body, found = self.program and self.program.body, tree.parts(node)
        if found:
            get, keys = found
            children = [
                self._results(get(node, key), body and body.call(get, register, key), wrap)
                for key in keys
            ]
            return tree.rebuilt(node, *children)
        if not _is_number(node):
            if node is not None:
                self.give_up(f"computes a {type(node).__name__}")
            return node
        proxy = wrap(node)
        if body:
            body.store(register, proxy.array)
        return proxy

    # The end

    def returned(self, result: Any) -> Any:
        """Note the function's result, and return the operand that has it in a replay."""
        leaves = tree.leaves(result)
        self._check(leaves, [])
        self._note(self.returned, [self._frozen(leaf) for leaf in leaves])
        self._copies = dict(self._arguments)
        return self._operand(result, copies=True) if self.program else None

    def check_leaks(self) -> None:
        """Give up if the function has stored one of its arrays, which a replay would not do."""
        for proxy, place in self._proxies:
            if proxy() is not None and not self.problem:
                self.problem = Problem("keeps this result after it has returned", *place)

    def has_live_proxies(self) -> bool:
        return any(proxy() is not None for proxy, _ in self._proxies)

    def _proxy(self, value: Any) -> Traced:
        proxy = Traced(value, self.recording, len(self._proxies))
        self._proxies.append((weakref.ref(proxy), self._place()))
        return proxy

    def _own(self, value: Any) -> Any:
        """Return an array that replays may overwrite, since `value` may belong to someone else."""
        if self.program and isinstance(value, np.ndarray):
            self._bytes += value.nbytes
            return copy_with_layout(value)
        return value

    def _is_ours(self, value: Any) -> bool:
        return type(value) is Traced and value.recording is self.recording

    def _note(self, function: Any, operands: Sequence[Any]) -> None:
        def described(operand: Any) -> Any:
            if type(operand) is Traced:
                return operand.number
            if isinstance(operand, np.ndarray):
                return operand.shape, operand.dtype, hash(operand.tobytes())
            return repr(operand) if isinstance(operand, PLAIN_VALUES) else type(operand)

        name = getattr(function, "__name__", "")
        self.notes.append((self._place(), (name, *map(described, operands))))
        if len(self.notes) > _MOST_CALLS or self._bytes > _MOST_BYTES:
            self.give_up(f"makes over {_MOST_CALLS:,} calls or {_MOST_BYTES >> 20} MB of arrays")

    def _place(self) -> tuple[str, int]:
        """Return the file and the line that the function's author would call the current one."""
        frame: Any = sys._getframe(1)  # noqa: SLF001
        while frame and frame.f_code is not self._code:
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                break
            if frame.f_code.co_name == "_recorded":  # The function is not running.
                return self._code.co_filename, self._code.co_firstlineno
            frame = frame.f_back
        return frame.f_code.co_filename, frame.f_lineno


def _is_number(value: Any) -> bool:
    """Return whether a value is a number, or a plain array of numbers."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biufc"
    return type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63)


def _called(function: Callable[..., Any], arguments: Any, named: Any) -> Any:
    return function(*arguments, **named)


def copy_with_layout(array: np.ndarray) -> np.ndarray:
    """Return a copy with the same strides, on which the order of numpy's sums depends."""
    if not array.size or array.dtype.hasobject:
        return array.copy()
    reaches = list(map(operator.mul, array.strides, (length - 1 for length in array.shape)))
    memory = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
    offset = -sum(reach for reach in reaches if reach < 0)
    result: np.ndarray = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    result[...] = array
    return result
