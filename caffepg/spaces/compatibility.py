"""Checks that a policy's weights mean the same on another env, or with other options.

`evaluate` and `resume` keep the policy's own encoding of observations and actions, so they need
only `check_spaces`. `start_from` and `under=` use the weights with another encoding, so they need
`check_encoding`, which asks for more.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from caffepg.errors import CaffePGError, log
from caffepg.spaces import structure
from caffepg.spaces.actions import AngleActions, RescaledActions
from caffepg.spaces.composite import Actions, CompositeActions, parts_of
from caffepg.spaces.images import is_image
from caffepg.spaces.observations import Observations


class Codecs(NamedTuple):
    """The converters between the env's observations and actions and the net's arrays."""

    observations: Observations
    actions: Actions


def check_spaces(ours: Codecs, observation_space: Any, action_space: Any, what: str) -> None:
    """Refuse spaces in which a policy cannot act. `what` names their owner in the messages."""
    _check_layouts(ours, observation_space, action_space, what)
    for own, other in _other_bounds(ours.actions.space, action_space):
        log.warning(
            "%s has the actions %s, and the policy was trained with the bounds of %s. Its actions "
            "are not rescaled; the wrapper RescaleAction does that",
            *(what, other, own),
        )


def check_encoding(ours: Codecs, theirs: Codecs, what: str) -> None:
    """Refuse an encoding in which the net's inputs or outputs would stand for something else."""
    observation_space, action_space = theirs.observations.space, theirs.actions.space
    _check_layouts(ours, observation_space, action_space, what)
    own, other = (_described(codecs) for codecs in (ours, theirs))
    for name in own:
        if own[name] != other[name]:
            raise CaffePGError(
                f"{what} has {name}: {other[name]}, and the policy {name}: {own[name]}"
            )
    for part, other_part in zip(_parts(ours.actions), _parts(theirs.actions)):
        is_scaled = part.squash or isinstance(part, (AngleActions, RescaledActions))
        if is_scaled and _other_bounds(part.space, other_part.space):
            raise CaffePGError(
                f"{what} has the actions {other_part.space}, and the policy's outputs are relative "
                f"to the bounds of {part.space}. The wrapper RescaleAction gives an env those "
                "bounds"
            )
    check_spaces(ours, observation_space, action_space, what)


def _check_layouts(ours: Codecs, observation_space: Any, action_space: Any, what: str) -> None:
    def refuse(own: Any, other: Any, cause: str = "") -> None:
        raise CaffePGError(f"{what} has the space {other}, and the policy is for {own}{cause}")

    observations, own_actions = ours.observations, ours.actions.space
    if not observations.fits(observation_space):
        refuse(observations.space, observation_space)
    if not structure.same_layout(own_actions, action_space):
        refuse(own_actions, action_space)
    for name, space in observations.spaces.items():
        given = observation_space[name] if observations.per_key else observation_space
        for own, other in _paired_leaves(space, given):
            if is_image(own) and is_image(other) and own.high.max() != other.high.max():
                refuse(own, other, "; the pixels have another range")
    if _discrete_parts(own_actions) != _discrete_parts(action_space):
        refuse(own_actions, action_space, "; an action mask would follow another order of keys")


def _described(codecs: Codecs) -> dict[str, Any]:
    """Return all that two encodings of spaces with the same layout have to share."""
    observations, parts = codecs.observations, _parts(codecs.actions)
    orders = {name: _key_order(space) for name, space in observations.spaces.items()}
    return {
        "inputs of the shapes": observations.shapes,
        "inputs whose channels move first": sorted(observations.transposed),
        "inputs of indices": list(observations.indices),
        "observation keys in the order": {name: keys for name, keys in orders.items() if keys},
        "action keys in the order": _key_order(codecs.actions.space),
        "squash": codecs.actions.squash,
        "rescale_actions": is_rescaled(codecs.actions),
        "parts in which von_mises wraps an angle": [isinstance(x, AngleActions) for x in parts],
    }


def is_rescaled(actions: Actions) -> bool:
    """Return whether the option `rescale_actions` has an effect on any part of the actions."""
    return any(isinstance(part, RescaledActions) for part in _parts(actions))


def _parts(actions: Actions) -> list[Any]:
    return list(actions.parts.values()) if isinstance(actions, CompositeActions) else [actions]


def _discrete_parts(space: Any) -> list[str]:
    return [name for name, part in parts_of(space) if isinstance(part, structure.DISCRETE)]


def _key_order(space: Any) -> list[Any]:
    """Return the keys of a space and of the spaces in it, in the order of flattening."""
    if not isinstance(space, structure.NESTED):
        return []
    return [x for key, child in structure.children(space) for x in (key, *_key_order(child))]


def _paired_leaves(one: Any, other: Any) -> list[tuple[Any, Any]]:
    """Return the leaves of two spaces with the same layout, matched by their keys."""
    return list(zip(structure.leaves(one), structure.leaf_values(one, other)))


def _other_bounds(one: Any, other: Any) -> list[tuple[Any, Any]]:
    """Return the pairs of Boxes whose bounds differ by more than the rounding of a dtype."""
    return [
        (a, b)
        for a, b in _paired_leaves(one, other)
        if isinstance(a, spaces.Box) and not np.allclose([a.low, a.high], [b.low, b.high], atol=0)
    ]
