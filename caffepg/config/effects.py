"""Refuses an option that the user has given, if it would have no effect."""

from __future__ import annotations

from typing import Any, Collection

from caffepg.config import options
from caffepg.config.options import Fact
from caffepg.errors import CaffePGError

_ALL_FACTS = ~Fact(0)


def unmet_condition(settings: Any, name: str, facts: Fact = _ALL_FACTS) -> str | None:
    """Return the condition under which an option would apply, or None if it applies."""
    rules = options.declared(type(settings))[name].rules
    if "only_if" in rules:
        condition, holds = rules["only_if"]
        if not holds(settings):
            return condition
    if "only_with" in rules and not facts & rules["only_with"]:
        return options.CONDITIONS[rules["only_with"]]
    return None


def check(settings: Any, given: Collection[str], facts: Fact) -> None:
    """Refuse any of the options `given` that neither applies nor has its default, nor is off."""
    declared = options.declared(type(settings))
    for name in given:
        value = getattr(settings, name)
        asks_for_nothing = value is None or value is False or value == declared[name].default
        if not asks_for_nothing and (condition := unmet_condition(settings, name, facts)):
            raise CaffePGError(
                f"{name}={value} would have no effect, because it applies only if {condition}"
            )
