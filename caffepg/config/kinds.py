"""The types that an option can have, and the conversion of a value or a flag's text to each."""

from __future__ import annotations

import collections.abc
import functools
import math
import numbers
import os
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Dict, List, Literal, Union

from typing_extensions import Annotated, get_args, get_origin

from caffepg.errors import CaffePGError

_UNIONS = (Union, getattr(types, "UnionType", Union))  # `X | Y` has its own type from 3.10 on
_WORDS = {"true": True, "yes": True, "on": True, "1": True}
_WORDS.update({"false": False, "no": False, "off": False, "0": False})


@dataclass(frozen=True)
class OptionType:
    """How the values of an option are converted, described and given as a flag.

    Attributes:
        convert: Returns the converted value, or raises TypeError, ValueError, KeyError or
            OverflowError.
        expected: Completes the error message "NAME must be ...".
        metavar: The placeholder in `--help`.
        form: What the flag takes: "value", "list" or "mapping". A "switch" needs no value.
        choices: The allowed values, if the type is a Literal.
        items: The type of the items, if the type is a list.
    """

    convert: Callable[[Any], Any]
    expected: str
    metavar: str
    form: str = "value"
    choices: tuple[Any, ...] = ()
    items: OptionType | None = None


def _float(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _int(value: Any) -> int:
    exact = isinstance(value, numbers.Integral) or str(value).isdigit()
    if isinstance(value, bool) or not (exact or _float(value).is_integer()):
        raise ValueError
    return int(value) if exact else int(float(value))


def _schedule(value: Any) -> float | str:
    if isinstance(value, str) and value.startswith("lin_"):
        return f"lin_{_float(value[len('lin_') :])}"
    return _float(value)


def _number_or_text(value: Any) -> float | str:
    try:
        return _float(value)
    except ValueError:
        return _text(value)


def _train_freq(value: Any) -> int | str:
    """Convert to a number of steps, or to "episode". Stable-Baselines3's pairs are read too."""
    count, unit = value if isinstance(value, (list, tuple)) else (value, "step")
    if value == "episode" or (count, unit) == (1, "episode"):
        return "episode"
    if unit != "step" or _int(count) < 1:
        raise ValueError
    return _int(count)


def _reward_normalization(value: Any) -> bool | str:
    return value if value in ("return_rms", "reward_rms", "balanced_rms") else BOOL.convert(value)


def _text(value: Any) -> str:
    text = os.fspath(value)
    if not isinstance(text, str) or "\0" in text:
        raise ValueError
    os.fsencode(text)  # This refuses a lone surrogate.
    return text


def _file(value: Any) -> str:
    if not _text(value):
        raise ValueError
    return _text(value)


def _mapping(values: OptionType, value: Any) -> dict[str, Any]:
    given = dict(value or {})
    if not all(isinstance(key, str) for key in given):
        raise ValueError
    return {key: values.convert(item) for key, item in given.items()}


def _as_list(value: Any) -> list[Any]:
    """Return `value` as a list. None becomes an empty list, and a single value a list of one."""
    if isinstance(value, (list, tuple)):
        return list(value)
    return [] if value is None else [value]


def _wrapper(entry: Any) -> Any:
    """Convert one entry of `wrappers` to a name, or to {name: arguments}."""
    if isinstance(entry, str):
        return entry
    if callable(entry):  # A run can save a wrapper only by its name.
        module, name = getattr(entry, "__module__", ""), getattr(entry, "__name__", "")
        if getattr(sys.modules.get(module), name, None) is not entry:
            raise CaffePGError(f"the wrapper {entry!r} has no name to import it by")
        return f"{module}:{name}"
    ((name, arguments),) = _mapping(ANY, entry).items()
    return {name: _mapping(ANY, arguments)}


def _one_or_by_key(value: Any) -> str | dict[str, str]:
    """Convert to one name, or a name for each key. A flag gives [NAME] or [KEY=NAME, ...]."""
    entries = _as_list(value)
    if len(entries) == 1 and isinstance(entries[0], str) and "=" not in entries[0]:
        return entries[0]
    by_key: dict[Any, Any] = {}
    for entry in entries:
        if isinstance(entry, str):
            key, name = entry.rsplit("=", 1)
            entry = {key: name}
        by_key.update(entry)
    return {str(key): _text(name) for key, name in by_key.items()}


def _widths(value: Any) -> list[int]:
    if isinstance(value, str):
        value = value.strip("[]").replace(",", " ").split()
    widths = [_int(width) for width in _as_list(value)]
    if min(widths, default=1) < 1:
        raise ValueError
    return widths


def _net_arch(value: Any) -> list[int] | dict[str, list[int]]:
    """Convert to widths, or to widths for "pi" and "vf". A flag gives pi=WIDTHS and vf=WIDTHS."""
    entries, by_role = _as_list(value), {}
    for entry in entries:
        if isinstance(entry, str) and "=" in entry:
            role, widths = entry.split("=", 1)
            entry = {role: widths}
        if isinstance(entry, dict):  # Stable-Baselines3 calls the widths of a Q-function "qf".
            by_role.update({"vf" if role == "qf" else role: x for role, x in entry.items()})
    if not by_role:
        return [width for entry in entries for width in _widths(entry)]
    has_widths_too = not all(isinstance(entry, dict) or "=" in str(entry) for entry in entries)
    if has_widths_too or by_role.keys() - {"pi", "vf"}:
        raise ValueError
    return {role: _widths(by_role.get(role, [])) for role in ("pi", "vf")}


ANY = OptionType(lambda value: value, "plain data", "VALUE")
INT = OptionType(_int, "a whole number", "N")
FLOAT = OptionType(_float, "a finite number", "X")
BOOL = OptionType(lambda value: _WORDS[str(value).lower()], "true or false", "BOOL", "switch")
REWARD_NORMALIZATION = OptionType(
    _reward_normalization, "true, false, return_rms, reward_rms or balanced_rms", "HOW", "switch"
)
TEXT = OptionType(_text, "text", "NAME")
FILE = OptionType(_file, "a path", "FILE")
PATH = OptionType(lambda value: Path(_file(value)), "a path", "FILE")
SCHEDULE = OptionType(_schedule, "a number, or lin_ and a number, such as lin_1e-3", "X")
NUMBER_OR_TEXT = OptionType(_number_or_text, "a number or text", "X")
TRAIN_FREQ = OptionType(_train_freq, "a number of steps from 1 up, or one episode", "N")
WRAPPERS = OptionType(
    lambda value: [_wrapper(entry) for entry in _as_list(value or None)],
    "a list in which each item is a name, or {name: {arguments}}",
    "NAME",
    "list",
)
ONE_OR_BY_KEY = OptionType(_one_or_by_key, "a name, or a name for each key", "[KEY=]NAME", "list")
NET_ARCH = OptionType(_net_arch, "widths above 0, or such lists for pi and vf", "N", "list")
_PLAIN = {Any: ANY, int: INT, float: FLOAT, bool: BOOL, str: TEXT, Path: PATH}

Schedule = Annotated[Union[float, str], SCHEDULE]
"""The type of an option that is a constant, or text such as "lin_0.2".

"lin_0.2" falls linearly from 0.2 to 0 over the run. `Agent.scheduled` returns the current value.
"""
File = Annotated[str, FILE]  # a path, or the name of a shipped file
RewardNormalization = Annotated[Union[bool, str], REWARD_NORMALIZATION]
TrainFreq = Annotated[Union[int, str], TRAIN_FREQ]
Wrappers = Annotated[List[Any], WRAPPERS]
OneOrByKey = Annotated[Union[str, Dict[str, str]], ONE_OR_BY_KEY]
NetArch = Annotated[Union[List[int], Dict[str, List[int]]], NET_ARCH]


def without_none(annotation: Any) -> tuple[Any, bool]:
    """Return (X, True) for the annotation `X | None`, and (annotation, False) otherwise."""
    members = get_args(annotation)
    if get_origin(annotation) in _UNIONS and type(None) in members:
        return Union[tuple(member for member in members if member is not type(None))], True
    return annotation, False


def kind_of(annotation: Any) -> OptionType:
    """Return the OptionType for a type annotation, or raise CaffePGError if there is none."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if annotation in _PLAIN:
        return _PLAIN[annotation]
    if origin is Annotated:
        return arguments[1] if isinstance(arguments[1], OptionType) else kind_of(arguments[0])
    if origin in _UNIONS and set(arguments) == {float, str}:
        return NUMBER_OR_TEXT
    if origin is Literal:
        return _one_of(arguments)
    if origin in (list, collections.abc.Sequence):
        return _list_of(kind_of(arguments[0]) if arguments else ANY, list)
    if origin is tuple and len(set(arguments) - {...}) <= 1:
        length = None if ... in arguments else len(arguments) or None
        return _list_of(kind_of(arguments[0]) if arguments else ANY, tuple, length)
    if origin in (dict, collections.abc.Mapping) and arguments[:1] in [(), (str,)]:
        values = kind_of(arguments[1]) if arguments else ANY
        expected = f"a mapping with names as its keys, each for {values.expected}"
        return OptionType(functools.partial(_mapping, values), expected, "KEY=VALUE", "mapping")
    raise CaffePGError(
        f"an option cannot be a {annotation}. It can be an int, float, bool, str, Path, Literal or "
        "caffepg.Schedule, a list, tuple or dict of one of those, `float | str`, or `X | None`"
    )


def _one_of(choices: tuple[Any, ...]) -> OptionType:
    by_text = {str(choice): choice for choice in choices}
    return OptionType(lambda x: by_text.get(str(x), x), "a choice", "NAME", choices=choices)


def _list_of(items: OptionType, container: type, length: int | None = None) -> OptionType:
    def convert(value: Any) -> Any:
        converted = container(map(items.convert, _as_list(value)))
        if length not in (None, len(converted)):
            raise ValueError
        return converted

    counted = "a list" if length is None else f"a list of {length}"
    expected = f"{counted} in which each item is {items.expected}"
    return OptionType(convert, expected, items.metavar, "list", items.choices, items)
