"""Finds what a function may read besides its arguments, and what a replay could not repeat.

It follows the names in the function's code from the arguments, the closure and the globals, into
any objects and helper functions that those names lead to. It may find more than the function uses,
which can only make the function record again or run plain.
"""

from __future__ import annotations

import collections
import collections.abc
import dis
import functools
import inspect
import operator
import random
import sys
import types
from typing import Any, Callable, Iterable, NamedTuple

import numpy as np

from caffepg.recording.program import PLAIN_VALUES
from caffepg.recording.tape import FOREIGN_ARRAY, Problem

Place = tuple  # It has a file and a line.
_MOST_ITEMS = 256
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, collections.abc.Iterator)
_CONSTANTS = (*PLAIN_VALUES, np.dtype, np.ufunc, frozenset)
_SPECIAL_METHODS = ("__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__bool__")
_EFFECTS = {
    "STORE_ATTR": "assigns to an attribute",
    "DELETE_ATTR": "deletes an attribute",
    "STORE_GLOBAL": "assigns to a global",
    **dict.fromkeys(
        ("POP_EXCEPT", "SETUP_FINALLY", "SETUP_WITH", "BEFORE_WITH"), "has a `try` or a `with`"
    ),
}
_BUILTINS = ("print", "setattr", "vars", "open", "input", "breakpoint", "eval", "exec")


class Guard(NamedTuple):
    """A recording holds only while `get(*arguments)` gives `value`."""

    get: Callable[..., Any]
    arguments: tuple[Any, ...]
    value: Any
    place: Place

    @property
    def is_by_value(self) -> bool:
        return self.get in (tuple, frozenset) or isinstance(self.value, PLAIN_VALUES)

    @property
    def key(self) -> Any:
        return repr(self.value) if self.is_by_value else id(self.value)

    def holds(self) -> bool:
        try:
            return self._replace(value=self.get(*self.arguments)).key == self.key
        except (LookupError, AttributeError, ValueError):
            return False


class _Code(NamedTuple):
    attributes: dict[str, Place]
    variables: dict[str, Place]  # They are globals, or from the closure.
    problems: list[Problem]


@functools.lru_cache(maxsize=256)
def _read(code: types.CodeType) -> _Code:
    """Return the names that some code uses, with those of the functions that it defines."""
    found = _Code({}, {}, [])
    lines = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    for step in dis.get_instructions(code):
        line = lines.get(step.offset) or line
        place, name = (code.co_filename, line), step.argval
        if step.opname in _EFFECTS:
            found.problems.append(Problem(_EFFECTS[step.opname], *place))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            found.attributes.setdefault(name, place)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "STORE_DEREF"):
            found.variables.setdefault(name, place)
            if step.opname == "LOAD_GLOBAL" and name in _BUILTINS:
                found.problems.append(Problem(f"calls `{name}`", *place))
        elif isinstance(name, types.CodeType):
            inner = _read(name)
            found.attributes.update({**inner.attributes, **found.attributes})
            found.variables.update({**inner.variables, **found.variables})
            found.problems.extend(inner.problems)
    if {"getattr", "hasattr"} & found.variables.keys():
        found.problems.append(Problem("looks an attribute up by a string", code.co_filename, line))
    return found


class Reads:
    """What a function reaches from some objects among its arguments.

    Attributes:
        guards: The values that it may read from those objects and from its closure.
        problems: The reasons why it cannot be recorded.
        ours: caffepg's objects that it may use, which note their own work.
        params: The dicts of arrays that it may use. Only caffepg's objects may be given these.
    """

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.problems: list[Problem] = []
        self.ours: list[Any] = []
        self.params: list[dict[Any, Any]] = []
        self._names: dict[str, Place] = {}
        self._seen: dict[tuple[int, bool], Any] = {}
        self._objects: list[tuple[Any, bool, set[str]]] = []

    def find(self, function: Callable[..., Any], objects: Iterable[Any]) -> None:
        place = (function.__code__.co_filename, function.__code__.co_firstlineno)
        self._names.update(dict.fromkeys(_SPECIAL_METHODS, place))
        for value in (function, *objects):
            self._visit(value, place, True)
        while any(len(done) < len(self._names) for *_, done in self._objects):
            for owner, varies, done in self._objects:
                for name in [name for name in self._names if name not in done]:
                    done.add(name)
                    self._visit_attribute(owner, name, varies)

    def _follow(self, place: Place, varies: bool, get: Any, *arguments: Any) -> Any:
        value = get(*arguments)
        if varies:
            self.guards.append(Guard(get, arguments, value, place))
        self._visit(value, place, varies)

    def _visit(self, value: Any, place: Place, varies: bool) -> None:
        """Look into a value. It `varies` unless a global leads to it."""
        if isinstance(value, _CONSTANTS) or (id(value), varies) in self._seen:
            return
        self._seen[id(value), varies] = value
        if getattr(type(value), "_is_recordable", False):
            self.ours.append(value)
        elif isinstance(value, np.ndarray):
            if varies:
                self.problems.append(Problem(FOREIGN_ARRAY, *place))
        elif isinstance(value, _GENERATORS):
            cause = "uses a generator that is neither an argument nor `agent.rng`"
            self.problems.append(Problem(cause, *place))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, place, varies)
        elif isinstance(value, (types.MethodType, types.BuiltinFunctionType)):
            self._visit(getattr(value, "__func__", None), place, False)
            self._visit(value.__self__, place, varies)
        elif isinstance(value, functools.partial):
            self._visit((value.func, *value.args, *value.keywords.values()), place, varies)
        elif isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self._objects.append((value, False, set()))
        else:
            if isinstance(value, (tuple, list, dict, set, collections.deque)):
                self._visit_items(value, place, varies)
            self._objects.append((value, varies, set()))

    def _visit_items(self, items: Any, place: Place, varies: bool) -> None:
        if len(items) > _MOST_ITEMS:
            if varies:
                self.problems.append(Problem(f"uses over {_MOST_ITEMS} items", *place))
            return
        if isinstance(items, (tuple, set)):
            if varies and isinstance(items, set):
                self.guards.append(Guard(frozenset, (items,), frozenset(items), place))
            for item in items:
                self._visit(item, place, varies)
            return
        is_dict = isinstance(items, dict)
        if varies:
            get: Any = tuple if is_dict else len
            self.guards.append(Guard(get, (items,), get(items), place))
        is_params = is_dict and all(type(x) is np.ndarray for x in items.values())
        if is_params and varies:
            self.params.append(items)
        for key in list(items) if is_dict else range(len(items)):
            if is_params and varies:
                self.guards.append(Guard(operator.getitem, (items, key), items[key], place))
            else:
                self._follow(place, varies, operator.getitem, items, key)

    def _visit_function(self, function: Any, place: Place, varies: bool) -> None:
        if hasattr(function, "recordings"):  # It has the decorator `jit` too.
            return self._visit(function.__wrapped__, place, varies)
        module = function.__globals__.get("__name__", "")
        is_opaque = module.partition(".")[0] in ("numpy", "autograd")
        code = _Code({}, {}, []) if is_opaque else _read(function.__code__)
        self.problems += code.problems
        self._names.update({**code.attributes, **self._names})
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._visit(defaults, place, varies)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if cell != types.CellType():  # The variable has a value.
                self._follow(
                    code.variables.get(name, place), varies, getattr, cell, "cell_contents"
                )
        for name in code.variables.keys() - function.__code__.co_freevars:
            value = function.__globals__.get(name)
            home = getattr(value, "__module__", module) if callable(value) else module
            if home == module or not _is_library(home) or str(home).startswith("autograd"):
                self._visit(value, code.variables[name], False)
        return None

    def _visit_attribute(self, owner: Any, name: str, varies: bool) -> None:
        place = self._names[name]
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        members = [vars(x)[name] for x in classes if name in vars(x)]  # `super` reaches them all.
        is_method = False
        for member in members:
            for function in (member, *(getattr(member, x, None) for x in ("fget", "__func__"))):
                if isinstance(function, types.FunctionType):
                    self._visit(function, place, varies)
            is_method |= hasattr(member, "__get__") and not inspect.ismemberdescriptor(member)
        is_own = not isinstance(owner, type) and name in getattr(owner, "__dict__", ())
        if is_own or (members and not is_method and hasattr(owner, name)):
            self._follow(place, varies, getattr, owner, name)


def _is_library(module: Any) -> bool:
    """Return whether a module is caffepg's or an installed one, and so not the user's own."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if module == "__main__" or module not in sys.modules:
        return False
    is_installed = file is None or file.startswith((sys.prefix, sys.base_prefix))
    return is_installed or module.partition(".")[0] == "caffepg"
