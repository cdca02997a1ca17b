"""Gymnasium spaces as plain data, so that a saved policy needs neither its env nor pickle."""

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
    """The (key, space) pairs of a Dict or a Tuple."""
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def leaves(space: Any) -> Iterator[Any]:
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


def entries(space: Any) -> int:
    """The numbers in one value of a space."""
    return sum(math.prod(leaf.shape) for leaf in leaves(space))


def is_supported(space: Any) -> bool:
    if isinstance(space, NESTED):
        return len(space) > 0 and all(is_supported(child) for _, child in children(space))
    return isinstance(space, _LEAVES)


def choices(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The number of values, and the first value, of each entry of a discrete space."""
    if isinstance(space, spaces.MultiBinary):
        sizes = np.full(int(np.prod(space.shape)), 2)
        return sizes, np.zeros_like(sizes)
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return sizes.astype(np.int64), np.ravel(space.start).astype(np.int64)


def describe(space: Any) -> dict[str, Any]:
    if isinstance(space, NESTED):
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        return {"kind": kind, "spaces": [[key, describe(part)] for key, part in children(space)]}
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


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()


def rebuild(description: dict[str, Any]) -> Any:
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
        space.dtype = np.dtype(fields.get("dtype", "int64"))  # no argument before Gymnasium 1.2
        return space
    return getattr(spaces, kind)(**fields)


def _key(stored: Any) -> Any:
    """JSON has made a list of a key that was a tuple."""
    return tuple(map(_key, stored)) if isinstance(stored, list) else stored


def same_layout(one: Any, other: Any) -> bool:
    """Whether a net for one space fits the other. Dtypes and a Box's bounds do not matter."""
    if isinstance(one, spaces.Box) and isinstance(other, spaces.Box):
        return one.shape == other.shape
    if isinstance(one, NESTED) and type(one) is type(other):
        ours, theirs = dict(children(one)), dict(children(other))
        return set(ours) == set(theirs) and all(same_layout(ours[k], theirs[k]) for k in ours)
    for kind in DISCRETE:
        if isinstance(one, kind) and isinstance(other, kind):
            return one.shape == other.shape and np.array_equal(choices(one), choices(other))
    return False
