"""Assembles the steps of a replay. backend/tuned/replay.hpp runs them, and defines each kind.

A step works on registers, which hold Python objects, and on arrays at fixed addresses. The first
steps are guards. If one of them fails, the replay has changed nothing and returns NotImplemented.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

CALL, IS, EQUALS, LOCK, LOAD, STORE, LOOP, COPY, TUPLE, DICT = range(10)
PLAIN_VALUES = (bool, int, float, complex, str, bytes, range, slice, np.generic, type(None))


class Register:
    """A place for an object that differs from replay to replay."""

    def __init__(self, number: int) -> None:
        self.number = number


ARGUMENTS, NAMED_ARGUMENTS = Register(0), Register(1)


class Steps:
    """A list of steps. Any operand that is not a `Register` is a constant."""

    def __init__(self, registers: list[Any]) -> None:
        self._registers = registers
        self.steps: list[tuple[Any, ...]] = []

    def call(self, function: Any, *arguments: Any) -> Register:
        """Call a Python object, and return the register that then has the result."""
        return self._with_result(CALL, function, *arguments)

    def copy(self, array: np.ndarray) -> Register:
        """Make a new copy of a contiguous array."""
        return self._with_result(COPY, array)

    def container(self, keys: Sequence[Any] | None, items: Sequence[Any]) -> Register:
        """Make a dict, or without keys a tuple."""
        if keys is None:
            return self._with_result(TUPLE, *items)
        return self._with_result(DICT, *(x for pair in zip(keys, items) for x in pair))

    def _with_result(self, kind: int, *operands: Any) -> Register:
        result = self.number(None)
        self.steps.append((kind, result, *map(self.number, operands)))
        return Register(result)

    def expect(self, found: Register, expected: Any, by_value: bool = False) -> None:
        kind = EQUALS if by_value or isinstance(expected, PLAIN_VALUES) else IS
        self.steps.append((kind, found.number, self.number(expected)))

    def lock(self, lock: Any) -> None:
        """Hold a lock until the replay ends. The guard fails if another thread holds it."""
        self.expect(self.call(lock.acquire, False), True)
        self.steps.append((LOCK, self.number(lock.release)))

    def load(self, argument: Register, array: np.ndarray) -> None:
        """Copy an array that has just the layout of `array`, or else fail as a guard."""
        self.steps.append((LOAD, argument.number, self.number(array)))

    def store(self, result: Register, array: np.ndarray) -> None:
        """Copy an array or a number."""
        self.steps.append((STORE, result.number, self.number(array)))

    def loop(
        self,
        function: np.ufunc | str,
        index: int,
        arrays: Sequence[np.ndarray],
        shape: Sequence[int],
        strides: Sequence[Sequence[int]],
    ) -> None:
        """Run an inner loop along the last axis of `shape`, for each place on the other axes."""
        self.steps.append(
            (LOOP, function, index, tuple(arrays), tuple(shape), *map(tuple, strides))
        )

    def number(self, operand: Any) -> int:
        """Return the number of a register, or of a new one that holds a constant."""
        if type(operand) is Register:
            return operand.number
        self._registers.append(operand)
        return len(self._registers) - 1


class Program:
    """The steps of one recording.

    Attributes:
        locks: The guards that take locks. They come first, so that the others see no change.
        guards: The other guards.
        body: The function's work.
    """

    def __init__(self) -> None:
        self._registers: list[Any] = [None, None]
        self.locks = Steps(self._registers)
        self.guards = Steps(self._registers)
        self.body = Steps(self._registers)

    def compiled(self, compile_replay: Callable[..., Any], result: Any) -> Callable[..., Any]:
        """Return the function of (arguments, named arguments) that replays and gives `result`."""
        number = self.body.number(result)
        guards = [*self.locks.steps, *self.guards.steps]
        steps = (*guards, *self.body.steps)
        return compile_replay((steps, tuple(self._registers), len(guards), number))
