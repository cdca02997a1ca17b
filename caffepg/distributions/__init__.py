"""The distributions that a policy can have over its actions, and the choice among them.

A new distribution is one file with a subclass of `Distribution`, and one entry in `DISTRIBUTIONS`.
"""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
from gymnasium import spaces

from caffepg.config.settings import AgentSettings
from caffepg.distributions.base import Distribution
from caffepg.distributions.bernoulli import Bernoulli
from caffepg.distributions.categorical import Categorical
from caffepg.distributions.composite import Composite
from caffepg.distributions.gaussian import Gaussian
from caffepg.distributions.sde import StateDependent
from caffepg.distributions.von_mises import VonMises
from caffepg.errors import CaffePGError, unknown
from caffepg.spaces.actions import NO_BOUND, BoxActions, RescaledActions
from caffepg.spaces.composite import CompositeActions, parts_of
from caffepg.spaces.structure import DISCRETE

DISTRIBUTIONS: dict[str, Any] = {
    kind.name: kind for kind in (Gaussian, VonMises, StateDependent, Categorical, Bernoulli)
}


def chosen(space: Any, settings: AgentSettings) -> dict[str, str]:
    """Return the name of the distribution that the options give each part of an action.

    A single name in the option `distribution` applies to every part that it suits.
    """
    parts, given = dict(parts_of(space)), settings.distribution or {}
    boxes = [name for name, part in parts.items() if isinstance(part, spaces.Box)]

    def suits(distribution: str, part: str) -> bool:
        if distribution not in DISTRIBUTIONS:
            raise CaffePGError(unknown("distribution", distribution, DISTRIBUTIONS))
        return DISTRIBUTIONS[distribution].is_continuous == (part in boxes)

    if isinstance(given, str):
        given = dict.fromkeys([name for name in parts if suits(given, name)] or parts, given)
    for name, distribution in given.items():
        if name not in parts:
            raise CaffePGError(f"distribution: {unknown('part', name, filter(None, parts))}")
        if not suits(distribution, name):
            raise CaffePGError(f"the distribution {distribution} does not suit {parts[name]}")

    for part in (parts[name] for name in boxes if settings.squash):
        if part.is_bounded() and np.abs([part.low, part.high]).max(initial=0) >= NO_BOUND:
            raise CaffePGError(
                f"squash scales the actions to their bounds, and those of {part} only say that "
                "there is no bound. Give the env its real bounds, or use ppo or trpo without squash"
            )
    if settings.squash and settings.rescale_actions:
        raise CaffePGError("squash and rescale_actions both map actions to the bounds; choose one")

    found = {**dict.fromkeys(boxes, "sde" if settings.use_sde else "gaussian"), **given}
    if settings.use_sde and "sde" not in found.values():
        raise CaffePGError("use_sde needs a Box action whose distribution is sde")
    if settings.concentration is not None and "von_mises" not in found.values():
        raise CaffePGError("concentration needs a Box action whose distribution is von_mises")
    return found


def for_space(
    space: Any,
    names: Mapping[str, str],
    squash: bool = False,
    rescale: bool = False,
    clips_log_std: bool = False,
) -> Distribution:
    """Return the distribution for an action space. A part that `names` lacks gets the default."""
    leaves = []
    for name, part in parts_of(space):
        is_box = isinstance(part, spaces.Box) and np.issubdtype(part.dtype, np.floating)
        if not (is_box or isinstance(part, DISCRETE)):
            raise CaffePGError(
                f"the action space {part} is not supported; use a Discrete, MultiDiscrete or "
                "MultiBinary, a Box of floats, or a Dict or Tuple of those"
            )
        kind = DISTRIBUTIONS[names.get(name, "gaussian" if is_box else "categorical")]
        actions = kind.actions_for(part, squash)
        if rescale and type(actions) is BoxActions and not RescaledActions(part).is_identity:
            actions = RescaledActions(part)
        leaves.append(kind(actions, name))
        leaves[-1].clips_log_std = clips_log_std and kind is Gaussian and not name
    boxes = [leaf for leaf in leaves if isinstance(leaf.actions, BoxActions)]
    if squash and boxes and not any(leaf.actions.squash for leaf in boxes):
        raise CaffePGError(
            f"squash cannot be used with {boxes[0].name}, which bounds its own actions"
        )
    if not leaves[0].part:
        return leaves[0]
    return Composite(CompositeActions(space, {x.part: x.actions for x in leaves}), leaves)
