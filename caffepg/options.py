"""Options are dataclass fields. Their checks, flags, help and config keys all come from there."""

from __future__ import annotations

import dataclasses
import math
import numbers
import operator
import os
import sys
from typing import Any, Callable, Union

from caffepg.errors import CaffePGError, unknown

Schedule = Union[float, str]  # a number, or "lin_NUMBER" for one that falls linearly to zero
File = str  # a path, or the name of a shipped file

_BOUNDS: dict[str, Callable[[Any, Any], bool]] = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
}
_WORDS = {"true": True, "yes": True, "on": True, "1": True}
_WORDS.update({"false": False, "no": False, "off": False, "0": False})


def option(default: Any, help: str, **rules: Any) -> Any:
    """A field. `rules` are `choices`, and the bounds `at_least`, `above` and `at_most`."""
    metadata = {"help": help, **rules}
    if isinstance(default, (list, dict)):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    kind: str  # the annotation, without "| None" and without parameters
    optional: bool
    default: Any
    rules: dict[str, Any]

    def convert(self, given: Any) -> Any:
        """`given` as this option's type. It may be text, from a flag."""
        if self.optional and (given is None or str(given).lower() in ("none", "null")):
            return None
        convert, expected = _KINDS[self.kind]
        try:
            value = convert(given)
        except CaffePGError:
            raise
        except (TypeError, ValueError, KeyError, OverflowError):
            raise CaffePGError(f"{self.name} must be {expected}, not {given!r:.80}") from None
        if value not in self.rules.get("choices", [value]):
            raise CaffePGError(unknown(self.name, value, self.rules["choices"]))
        number = scheduled(value, 1) if self.kind == "Schedule" else value
        bounds = {rule: self.rules[rule] for rule in _BOUNDS if rule in self.rules}
        if not all(_BOUNDS[rule](number, bound) for rule, bound in bounds.items()):
            allowed = " and ".join(f"{rule.replace('_', ' ')} {n}" for rule, n in bounds.items())
            raise CaffePGError(f"{self.name} must be {allowed}, not {given!r:.80}")
        return value


def declared(settings: Any) -> dict[str, Option]:
    """The options of a settings class. One that gives an inherited option a new default, without
    `option`, keeps its help and its rules."""
    found: dict[str, Option] = {}
    for base in reversed(settings.__mro__[:-1]):
        for field in dataclasses.fields(base):
            kind, _, rest = str(field.type).partition(" | ")
            default: Any = field.default
            if field.default_factory is not dataclasses.MISSING:
                default = field.default_factory()
            rules = dict(field.metadata) or found[field.name].rules
            found[field.name] = Option(field.name, kind.split("[")[0], bool(rest), default, rules)
    return found


def scheduled(value: Schedule, remaining: float) -> float:
    """The value when `remaining` of the run, from 1 down to 0, is still to come."""
    return float(value[4:]) * remaining if isinstance(value, str) else value


def passed_multiple(every: int, before: int, after: int) -> bool:
    """Whether a thing that is due `every` so many steps fell due between these two counts."""
    return before // every < after // every


def _float(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _int(value: Any) -> int:
    exact = isinstance(value, numbers.Integral) or str(value).isdigit()
    if isinstance(value, bool) or not (exact or _float(value).is_integer()):
        raise ValueError
    return int(value) if exact else int(float(value))


def _schedule(value: Any) -> Schedule:
    if isinstance(value, str) and value.startswith("lin_"):
        return f"lin_{_float(value[4:])}"
    return _float(value)


def _text(value: Any) -> str:
    text = os.fspath(value)
    if not isinstance(text, str) or not text or "\0" in text:
        raise ValueError
    return text


def _mapping(value: Any) -> dict[str, Any]:
    if not all(isinstance(key, str) for key in dict(value or {})):
        raise ValueError
    return dict(value or {})


def _wrappers(value: Any) -> list[Any]:
    entries = list(value) if isinstance(value, (list, tuple)) else [value] if value else []
    for index, entry in enumerate(entries):
        if callable(entry):  # kept by name, which is how a run can save it
            module, name = getattr(entry, "__module__", ""), getattr(entry, "__name__", "")
            if getattr(sys.modules.get(module), name, None) is not entry:
                raise CaffePGError(f"the wrapper {entry!r} has no name to import it by")
            entries[index] = f"{module}:{name}"
        elif not isinstance(entry, str):
            ((name, arguments),) = _mapping(entry).items()
            entries[index] = {name: _mapping(arguments)}
    return entries


_KINDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "int": (_int, "a whole number"),
    "float": (_float, "a finite number"),
    "bool": (lambda value: _WORDS[str(value).lower()], "true or false"),
    "str": (_text, "text"),
    "File": (_text, "a path"),
    "Schedule": (_schedule, "a number, or lin_ and a number, such as lin_1e-3"),
    "dict": (_mapping, "a mapping with names as its keys"),
    "list": (_wrappers, "a list in which each item is a name, or {name: {arguments}}"),
}
