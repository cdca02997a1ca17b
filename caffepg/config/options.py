"""Options are dataclass fields. Each field defines a flag, its help, a config key and checks."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import inspect
import operator
import sys
from typing import Any, Callable, ForwardRef, Mapping, Sequence

import typing_extensions

from caffepg.config import kinds
from caffepg.config.kinds import OptionType, Schedule
from caffepg.errors import CaffePGError, unknown

_BOUNDS: dict[str, Callable[[Any, Any], bool]] = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
# No option may be named like an argument of `train`, a flag of `caffepg train` or `caffepg tune`,
# or a key in the header of a config file.
_NARROWED = [(kinds.FILE, kinds.TEXT), (kinds.TRAIN_FREQ, kinds.INT)]
_RESERVED = {"algorithm", "env", "out", "callback", "config", "preset", "verbose"}
_RESERVED |= {"help", "seeds", "no_preset", "caffe_log", "format_version"}
_RESERVED |= {"trials", "space", "jobs", "confirm", "trust_code"}


class Trait(enum.Flag):
    """What one of caffepg's own options is about, which decides how it merges."""

    NET = enum.auto()  # It decides the layers.
    ACTIONS = enum.auto()  # It decides what the net's outputs mean.
    SCALE = enum.auto()  # It decides the units of what the net sees and learns.
    WRAPPING = enum.auto()  # It changes each env after that has been made.
    OF_ENV = enum.auto()  # It means something only for one env.
    ENV_MAKING = enum.auto()  # It needs an env id, or at least a function.
    AUTOMATIC = enum.auto()  # caffepg chooses it if it is None. False switches it off.
    IN_NET_FILE = enum.auto()  # A user's net file takes its place.
    IN_SOLVER_FILE = enum.auto()  # A user's solver file takes its place.


class Fact(enum.Flag):
    """Something about the env or the net, without which an option has no effect."""

    BOX = enum.auto()
    SDE = enum.auto()
    RECURRENT = enum.auto()
    NUMBERS = enum.auto()
    GRID = enum.auto()


CONDITIONS = {
    Fact.BOX: "the actions have a Box",
    Fact.SDE: "use_sde is set",
    Fact.RECURRENT: "the net has a recurrent layer",
    Fact.NUMBERS: "the observations have more than images and an Embed layer's indices",
    Fact.GRID: "the observations have a small array of bytes",
}


def built_in(
    default: Any, help: str, traits: Trait, only_with: Fact | None = None, **rules: Any
) -> Any:
    """Declare an option as `option` does, with the traits that caffepg's own options have."""
    field = option(default, help, **rules)
    field.metadata = {**field.metadata, "traits": traits}
    if only_with:
        field.metadata = {**field.metadata, "only_with": only_with}
    return field


def names_with(traits: Trait, settings: type) -> list[str]:
    """Return the options of a settings class that have any of `traits`."""
    rules = {name: option.rules for name, option in declared(settings).items()}
    return [name for name in rules if traits & rules[name].get("traits", Trait(0))]


def switched_off(settings: type) -> dict[str, Any]:
    """Return False for each option that caffepg would otherwise choose."""
    return dict.fromkeys(names_with(Trait.AUTOMATIC, settings), False)


def option(
    default: Any,
    help: str = "",
    *,
    choices: Sequence[Any] | None = None,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    only_if: tuple[str, Callable[[Any], Any]] | None = None,
) -> Any:
    """Declare a field of a `Settings` dataclass, with its help text and its allowed values.

    Example:
        n_epochs: int = caffepg.option(10, "passes over each rollout", at_least=1)

    The choices and bounds apply to each item of a list, and to the first value of a schedule.

    Args:
        default: The default value. Each settings object gets its own copy of a list or a dict.
        help: The text that `--help` shows.
        choices: The only values that are allowed.
        at_least: An inclusive lower bound.
        above: An exclusive lower bound.
        at_most: An inclusive upper bound.
        below: An exclusive upper bound.
        only_if: The condition under which the option has an effect: in words, and as a function of
            the settings. Otherwise a value that the user gives is refused.

    Returns:
        A dataclass field.
    """
    bounds = {"at_least": at_least, "above": above, "at_most": at_most, "below": below}
    rules = {"help": help or None, "choices": choices, "only_if": only_if, **bounds}
    metadata = {rule: value for rule, value in rules.items() if value is not None}
    if isinstance(default, (list, dict)):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Option:
    """One option of a settings class.

    Attributes:
        name: The name of the field.
        kind: The type of the values.
        optional: Whether None is allowed.
        default: The default value.
        rules: The help text, the choices and the bounds that were passed to `option`.
    """

    name: str
    kind: OptionType
    optional: bool = False
    default: Any = None
    rules: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def choices(self) -> Sequence[Any]:
        """The allowed values. An empty sequence allows any value."""
        return self.rules.get("choices", self.kind.choices)

    def convert(self, given: Any) -> Any:
        """Convert a value, or a flag's text, to the option's type, and check the option's rules."""
        if self.optional and (given is None or self._says_none(given)):
            return None
        try:
            value = self.kind.convert(given)
        except CaffePGError:
            raise
        except (TypeError, ValueError, KeyError, OverflowError):
            expected = self.kind.expected
            raise CaffePGError(f"{self.name} must be {expected}, not {given!r:.80}") from None
        if self.rules or self.choices:
            items = value if self.kind.form == "list" else [value]
            for item in items:
                self._check(item, given)
        return value

    def _says_none(self, given: Any) -> bool:
        """Return whether `given` is the word "none" or "null", and that word is not a choice."""
        words = given if isinstance(given, list) else [given]  # The flag of a list gives a list.
        is_word = len(words) == 1 and isinstance(words[0], str)
        return is_word and words[0].lower() in ("none", "null") and words[0] not in self.choices

    def _check(self, value: Any, given: Any) -> None:
        if self.choices and value not in self.choices:
            raise CaffePGError(unknown(self.name, value, map(str, self.choices)))
        number = scheduled(value, 1) if self.kind is kinds.SCHEDULE else value
        bounds = {rule: self.rules[rule] for rule in _BOUNDS if rule in self.rules}
        if not all(_BOUNDS[rule](number, bound) for rule, bound in bounds.items()):
            allowed = " and ".join(f"{rule.replace('_', ' ')} {n}" for rule, n in bounds.items())
            raise CaffePGError(f"{self.name} must be {allowed}, not {given!r:.80}")


def whole_number(name: str, given: Any, at_least: int) -> int:
    """Convert and check an integer argument of a function in the same way as an option."""
    if type(given) is int and given >= at_least:
        return given
    return Option(name, kinds.INT, rules={"at_least": at_least}).convert(given)


def declared(settings: type) -> Mapping[str, Option]:
    """Return the options of a settings class by name, and refuse a faulty declaration."""
    return _declared(settings)  # Through this function, mypy accepts a dataclass as hashable.


@functools.lru_cache(maxsize=64)
def _declared(settings: type) -> Mapping[str, Option]:
    found: dict[str, Option] = {}
    for base in reversed(settings.__mro__):
        annotated = _annotations(base)
        is_dataclass = "__dataclass_fields__" in vars(base)
        if annotated and not is_dataclass:
            raise CaffePGError(f"{base.__qualname__} needs @dataclass, or it declares no options")
        for name, value in vars(base).items():
            is_value = isinstance(value, (int, float, str, list, dict, type(None)))
            is_untyped = name.islower() and not name.startswith("_") and name not in annotated
            if is_untyped and (is_value or name in found):
                raise CaffePGError(f"{base.__qualname__}.{name} needs a type, or it sets nothing")
        if not is_dataclass:
            continue
        for field in dataclasses.fields(base):
            if field.name in annotated and field.init:
                found[field.name] = _read(base, field, annotated[field.name], found.get(field.name))
    return found


def _annotations(base: type) -> dict[str, Any]:
    """Return a class's own annotations. From Python 3.14 on, an unknown name is a ForwardRef."""
    backport: Any = typing_extensions  # The stubs in mypy for Python 3.8 lack these two names.
    return backport.get_annotations(base, format=backport.Format.FORWARDREF)


def values(settings: Any) -> dict[str, Any]:
    """Return the values of a settings object's options, without its other attributes."""
    fields = dataclasses.fields(settings)
    return {field.name: getattr(settings, field.name) for field in fields if field.init}


def _read(
    settings: type, field: dataclasses.Field[Any], annotation: Any, inherited: Option | None
) -> Option:
    """Return the option that a field of a settings class declares."""
    where = f"{settings.__qualname__}.{field.name}"
    hides_method = any(
        inspect.isfunction(vars(base).get(field.name)) for base in settings.__mro__[1:]
    )
    if field.name in _RESERVED or hides_method:
        raise CaffePGError(f"{where}: caffepg has its own use for that name; choose another")
    default = field.default
    if field.default_factory is not dataclasses.MISSING:
        default = field.default_factory()
    try:
        if isinstance(annotation, ForwardRef):
            annotation = annotation.__forward_arg__
        if isinstance(annotation, str):
            annotation = _evaluated(annotation, settings.__module__)
        annotation, optional = kinds.without_none(annotation)
        kind = kinds.kind_of(annotation)
    except (NameError, AttributeError, TypeError, CaffePGError) as error:
        raise CaffePGError(f"{where}: cannot read its type: {error}") from None
    own = Option(field.name, kind, optional or default is None, default, field.metadata)
    return _redeclared(inherited, own, where) if inherited else own


def _redeclared(inherited: Option, own: Option, where: str) -> Option:
    """Return `own` with the inherited help text and rules, which the base class relies on."""
    if inherited.choices and not set(own.choices) <= set(inherited.choices):
        raise CaffePGError(
            f"{where}: that option exists already, with other choices; choose another name"
        )
    # `net: str = "wide"` still names a file, and `train_freq: int = 4` can still be "episode".
    keeps_kind = (inherited.kind, own.kind) in _NARROWED
    kind = inherited.kind if keeps_kind else own.kind
    rules = {**inherited.rules, **own.rules}
    return Option(own.name, kind, own.optional or inherited.optional, own.default, rules)


@functools.lru_cache(maxsize=None)
def _evaluated(annotation: str, module: str) -> Any:
    """Evaluate an annotation that is text. Python before 3.10 needs a backport for `X | None`."""
    names = getattr(sys.modules.get(module), "__dict__", {})
    if sys.version_info >= (3, 10):
        return eval(annotation, names, {})  # typing.get_type_hints does the same.
    from eval_type_backport import eval_type_backport

    return eval_type_backport(ForwardRef(annotation), names, {})


def scheduled(value: Schedule | None, remaining: float) -> Any:
    """Return a schedule's value when the share `remaining` of the run, from 1 to 0, is left."""
    return float(value[len("lin_") :]) * remaining if isinstance(value, str) else value
