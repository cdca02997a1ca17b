"""What each kind of argument is to a recording, and the guards that check it in a replay."""

from __future__ import annotations

from typing import Any

import numpy as np

from caffepg.recording import tree
from caffepg.recording.program import PLAIN_VALUES
from caffepg.recording.tape import Tape, copy_with_layout


def _is_input(value: Any) -> bool:
    """Return whether an argument may have another value in each replay."""
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc"
    return type(value) is float or isinstance(value, np.floating)


def _is_batch(value: Any) -> bool:
    return hasattr(type(value), "_recording_key")


def described(node: Any) -> Any:
    """Return a key that is equal for arguments that can share a recording."""
    found = tree.parts(node)
    if found:
        get, keys = found
        return type(node), keys, *(described(get(node, key)) for key in keys)
    if _is_input(node):
        return (node.dtype, node.shape, node.strides) if type(node) is np.ndarray else type(node)
    if _is_batch(node):
        return node._recording_key  # noqa: SLF001
    return (type(node), repr(node)) if isinstance(node, PLAIN_VALUES) else id(node)


def objects(node: Any) -> list[Any]:
    """Return the arguments whose attributes the function could read."""
    leaves = tree.leaves(node)
    return [x for x in leaves if not (_is_input(x) or type(x) is np.random.Generator)]


def traced(tape: Tape, node: Any, register: Any) -> Any:
    """Return an argument as the recorded function gets it. `register` has it in a replay.

    The run that is only compared gets the caller's own arrays, so that it may change them.
    """
    guards = tape.program and tape.program.guards
    found = tree.parts(node)
    if guards and (found or _is_input(node) or _is_batch(node)):
        guards.expect(guards.call(type, register), type(node))
    if found:
        get, keys = found
        if guards and get is not getattr:
            size: Any = tuple if type(node) is dict else len
            guards.expect(guards.call(size, register), size(node), by_value=True)
        old = [get(node, key) for key in keys]
        new = [
            traced(tape, child, guards and guards.call(get, register, key))
            for key, child in zip(keys, old)
        ]
        return tree.rebuilt(node, *new) if tree.differ(old, new) else node
    if _is_batch(node):
        tape.let_vary(node, register)
        if guards:
            key = guards.call(getattr, register, "_recording_key")
            guards.expect(key, described(node), by_value=True)
        return node
    if not _is_input(node):
        if guards:
            guards.expect(register, node)
        return tape.traced(node) if type(node) is np.random.Generator else node
    if not guards:
        return tape.input(node, None)
    is_array = type(node) is np.ndarray
    proxy = tape.input(copy_with_layout(node) if is_array else node, register)
    (guards.load if is_array else guards.store)(register, proxy.array)
    return proxy
