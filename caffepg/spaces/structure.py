"""Inspects and compares Gymnasium spaces, and converts them to and from plain data.

A saved policy stores its spaces as plain data, so loading it needs neither its env nor pickle.
"""

from __future__ import annotations

import math
from typing import Any, Iterator

import numpy as np
from gymnasium import spaces

from caffepg.errors import CaffePGError

DISCRETE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LEAVES = (spaces.Box, *DISCRETE)
NESTED = (spaces.Dict, spaces.Tuple)


def children(space: Any) -> list[tuple[Any, Any]]:
    """Return the (key, space) pairs of a Dict or a Tuple."""
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def leaves(space: Any) -> Iterator[Any]:
    """Yield the spaces inside nested Dicts and Tuples in order, and refuse unsupported spaces."""
    if isinstance(space, _LEAVES):
        yield space
    elif isinstance(space, NESTED) and len(space):
        for key, child in children(space):
            if isinstance(space, spaces.Dict) and not isinstance(child, (*_LEAVES, *NESTED)):
                raise CaffePGError(
                    f"the observation's key {key!r} is a {type(child).__name__}, which is not "
                    "supported; use a FilterObservation wrapper to drop it, or a net with an "
                    "input for each of the other keys"
                )
            yield from leaves(child)
    else:
        raise CaffePGError(
            f"the observation space {space} is not supported; use a Box, Discrete, MultiDiscrete "
            "or MultiBinary, or a Tuple or Dict of those"
        )


def leaf_values(space: Any, value: Any) -> list[Any]:
    """Return the part of `value` for each leaf of `space`, in the order of `leaves`."""
    if not isinstance(space, NESTED):
        return [value]
    return [leaf for key, child in children(space) for leaf in leaf_values(child, value[key])]


def nested(space: Any, values: Iterator[Any]) -> Any:
    """Undo `leaf_values`: arrange a value for each leaf in dicts and tuples, as `space` is."""
    if not isinstance(space, NESTED):
        return next(values)
    return container(space, {key: nested(child, values) for key, child in children(space)})


def container(space: Any, parts: dict[Any, Any]) -> Any:
    """Return the values of a space's children as a dict for a Dict, and as a tuple for a Tuple."""
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def entries(space: Any) -> int:
    """Return how many numbers one value of a space holds."""
    return sum(math.prod(leaf.shape) for leaf in leaves(space))


def is_supported(space: Any) -> bool:
    if isinstance(space, NESTED):
        return len(space) > 0 and all(is_supported(child) for _, child in children(space))
    return isinstance(space, _LEAVES)


def choices(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of values, and the first value, of each entry of a discrete space."""
    if isinstance(space, spaces.MultiBinary):
        sizes = np.full(int(np.prod(space.shape)), 2)
        return sizes, np.zeros_like(sizes)
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return sizes.astype(np.int64), np.ravel(space.start).astype(np.int64)


def describe(space: Any) -> dict[str, Any]:
    """Return a description of a space that JSON can store, and that `rebuild` reads."""
    if isinstance(space, NESTED):
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        parts = [[plain_key(key), describe(part)] for key, part in children(space)]
        return {"kind": kind, "spaces": parts}
    if isinstance(space, spaces.Discrete):
        values = {"n": int(space.n), "start": int(space.start)}
        return {"kind": "Discrete", **values, "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": list(space.shape)}
    if isinstance(space, spaces.MultiDiscrete):
        arrays = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"kind": "MultiDiscrete", **arrays, "dtype": str(space.dtype)}
    bounds = {"low": _compact(space.low), "high": _compact(space.high)}
    return {"kind": "Box", **bounds, "shape": list(space.shape), "dtype": str(space.dtype)}


def plain_key(key: Any) -> Any:
    """Return a Dict's key as plain data that equals the key."""
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    plain = key.item() if isinstance(key, np.generic) else key
    if not (plain is None or isinstance(plain, (str, int, float))):
        raise CaffePGError(
            f"the space has the key {key!r:.80}, which a run cannot store. The keys of a Dict must "
            "be text, numbers or tuples of those"
        )
    return plain


def _compact(bound: np.ndarray) -> Any:
    """Return a Box's bound as one number if all its entries are equal, and else as a list."""
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()


def rebuild(description: dict[str, Any]) -> Any:
    """Return the space that `describe` has described."""
    fields = dict(description)
    kind = fields.pop("kind")
    if kind in ("Dict", "Tuple"):
        parts = [(_key(key), rebuild(part)) for key, part in fields["spaces"]]
        return spaces.Dict(parts) if kind == "Dict" else spaces.Tuple([p for _, p in parts])
    if kind == "Box":
        shape, dtype = tuple(fields["shape"]), fields["dtype"]
        low, high = (np.full(shape, fields[key], dtype) for key in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    if kind == "Discrete":
        space: Any = spaces.Discrete(fields["n"], start=fields["start"])
        space.dtype = np.dtype(fields.get("dtype", "int64"))  # Gymnasium 1.1 has no such argument.
        return space
    return getattr(spaces, kind)(**fields)


def _key(stored: Any) -> Any:
    """Restore a Dict's key. JSON turns a key that was a tuple into a list."""
    return tuple(map(_key, stored)) if isinstance(stored, list) else stored


def same_layout(one: Any, other: Any) -> bool:
    """Return whether a net for one space fits the other. Dtypes and a Box's bounds may differ."""
    if isinstance(one, spaces.Box) and isinstance(other, spaces.Box):
        return one.shape == other.shape
    if isinstance(one, NESTED) and type(one) is type(other):
        ours, theirs = dict(children(one)), dict(children(other))
        return set(ours) == set(theirs) and all(same_layout(ours[k], theirs[k]) for k in ours)
    for kind in DISCRETE:
        if isinstance(one, kind) and isinstance(other, kind):
            return one.shape == other.shape and np.array_equal(choices(one), choices(other))
    return False
