"""Which output each part of an action gets."""

from __future__ import annotations

from typing import Any, Mapping

from gymnasium import spaces

from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError, unknown
from caffepg.outputs.base import Distribution
from caffepg.outputs.bernoulli import Bernoulli
from caffepg.outputs.categorical import Categorical
from caffepg.outputs.composite import Composite
from caffepg.outputs.gaussian import Gaussian
from caffepg.outputs.sde import StateDependent
from caffepg.outputs.von_mises import VonMises
from caffepg.spaces.composite import Actions, CompositeActions, for_space, parts_of

_FOR_BOX = {kind.distribution: kind for kind in (Gaussian, VonMises, StateDependent)}
_FOR_CHOICES = {kind.distribution: kind for kind in (Categorical, Bernoulli)}
_ALL: dict[str, Any] = {**_FOR_BOX, **_FOR_CHOICES}


def chosen(space: Any, settings: AgentSettings) -> dict[str, str]:
    """By part, the distributions that the options ask for. One name is for every part it suits."""
    parts, given = dict(parts_of(space)), settings.distribution or {}
    boxes = [name for name, part in parts.items() if isinstance(part, spaces.Box)]
    if isinstance(given, str):
        suited = [name for name in parts if (name in boxes) == (given in _FOR_BOX)]
        given = dict.fromkeys(suited or parts, given)
    for name, distribution in given.items():
        if name not in parts:
            raise CaffePGError(f"distribution: {unknown('part', name, filter(None, parts))}")
        if distribution not in _ALL:
            raise CaffePGError(unknown("distribution", distribution, _ALL))
        if (name in boxes) != (distribution in _FOR_BOX):
            raise CaffePGError(f"the distribution {distribution} does not suit {parts[name]}")

    found = {**dict.fromkeys(boxes, "sde" if settings.use_sde else "gaussian"), **given}
    for option, is_set, needed in [
        ("use_sde", settings.use_sde, "sde"),
        ("concentration", settings.concentration is not None, "von_mises"),
    ]:
        if is_set and needed not in found.values():
            raise CaffePGError(f"{option} needs a Box action whose distribution is {needed}")
    return found


def actions_for(space: Any, squash: bool, distributions: Mapping[str, str]) -> Actions:
    angles = [part for part, name in distributions.items() if name == VonMises.distribution]
    actions = for_space(space, squash, angles)
    if squash and angles and not actions.squash:
        raise CaffePGError("squash does not go with von_mises, whose angles are wrapped")
    return actions


def policy_for(actions: Actions, distributions: Mapping[str, str]) -> Distribution:
    parts = actions.parts if isinstance(actions, CompositeActions) else {"": actions}
    outputs = []
    for name, part in parts.items():
        default = "categorical" if part.mask_width else "gaussian"
        outputs.append(_ALL[distributions.get(name, default)](part, name))
    return Composite(actions, outputs) if isinstance(actions, CompositeActions) else outputs[0]
