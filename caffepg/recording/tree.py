"""Looks into the containers that hold a recorded function's arguments and results."""

from __future__ import annotations

import copy
import operator
from typing import Any, Callable, Sequence


def parts(node: Any) -> tuple[Callable[[Any, Any], Any], Sequence[Any]] | None:
    """Return the function that gets a container's children, and their keys. A leaf has none."""
    kind = type(node)
    if kind is tuple or kind is list:
        return operator.getitem, range(len(node))
    if kind is dict:
        return operator.getitem, tuple(node)
    fields = getattr(kind, "_traced_fields", getattr(kind, "_fields", None))
    return (getattr, fields) if isinstance(fields, tuple) else None


def rebuilt(like: Any, *children: Any) -> Any:
    """Return a container of the kind of `like`, with other children."""
    kind = type(like)
    if kind is tuple or kind is list:
        return kind(children)
    if kind is dict:
        return dict(zip(like, children))
    fields = dict(zip(getattr(kind, "_traced_fields", None) or kind._fields, children))
    if isinstance(like, tuple):
        node = kind._make(fields.pop(name) for name in kind._fields)
    else:
        node = copy.copy(like)
        for name in [name for name in vars(node) if name.startswith("_")]:
            delattr(node, name)  # It is a cached property.
    for name, value in fields.items():
        setattr(node, name, value)
    return node


def mapped(function: Callable[[Any], Any], node: Any) -> Any:
    """Apply a function to each leaf. A container whose leaves all stay the same stays the same."""
    found = parts(node)
    if found is None:
        return function(node)
    get, keys = found
    old = [get(node, key) for key in keys]
    new = [mapped(function, child) for child in old]
    return rebuilt(node, *new) if differ(old, new) else node


def differ(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return not all(map(operator.is_, old, new))


def leaves(node: Any) -> list[Any]:
    found = parts(node)
    if found is None:
        return [node]
    get, keys = found
    return [leaf for key in keys for leaf in leaves(get(node, key))]
