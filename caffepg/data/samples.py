"""Observations with the actions taken in them, from which training batches are drawn."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from caffepg.spaces import masks
from caffepg.spaces.batches import mapped
from caffepg.spaces.compatibility import Codecs
from caffepg.spaces.observations import Inputs


@dataclass(eq=False, repr=False)
class Samples:
    """Observations and actions, one row for each step.

    `len(samples)` and the properties are public, and their arrays are read-only. The fields are
    private. They hold the same data as the net takes it, and may have more rows than `len`.
    """

    codecs: Codecs
    net_inputs: Inputs  # after normalisation, and with a recurrent net's states
    raw_inputs: Inputs  # before normalisation
    action_mask: np.ndarray | None  # (rows, choices)
    raw_actions: np.ndarray  # (samples, entries)
    # `caffepg.jit` looks into these fields of an argument.
    _traced_fields: ClassVar[tuple[str, ...]] = (
        *("codecs", "net_inputs", "raw_inputs", "action_mask", "raw_actions"),
    )

    def __len__(self) -> int:
        return len(self.raw_actions)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} rows>"

    # These two are plain properties, because a cached property would accept an assignment.

    @property
    def obs(self) -> Any:
        """The observations as the env gave them, in a batch that `policy.act` takes.

        If the net has inputs for only some keys of a Dict, the batch has only those keys and any
        `action_mask`.
        """
        return self._obs

    @property
    def actions(self) -> Any:
        """The actions as the env got them, except that an action in a Box is not clipped."""
        return self._actions

    @functools.cached_property
    def _obs(self) -> Any:
        return self._obs_at(slice(len(self)))

    @functools.cached_property
    def _actions(self) -> Any:
        return mapped(_read_only, self.codecs.actions.unclipped(self.raw_actions))

    @property
    def inputs(self) -> Inputs:
        """The encoded and normalised observations, as the mapping that `Network.forward` takes."""
        return self._inputs_at(slice(len(self)))

    @property
    def action_inputs(self) -> np.ndarray:
        """The actions as the input `action` of a critic takes them.

        Discrete actions are one-hot. An action in a Box is scaled to [-1, 1] with the option
        `squash` or `rescale_actions`, and is otherwise clipped to its bounds.
        """
        return self.codecs.actions.features(self.raw_actions)

    @property
    def action_masks(self) -> np.ndarray | None:
        """Whether each choice is allowed in each row, or None if the env gives no action masks."""
        return None if self.action_mask is None else _read_only(self.action_mask[: len(self)])

    def _obs_at(self, rows: Any) -> Any:
        raw = {name: array[rows] for name, array in self.raw_inputs.items()}
        observations, actions = self.codecs
        obs = observations.decode(raw)
        if observations.per_key and masks.KEY not in obs and self.action_mask is not None:
            observed = masks.ObservedMasks(observations.space, actions)
            if observed:
                obs[masks.KEY] = observed.as_observed(self.action_mask[rows])
        return mapped(_read_only, obs)

    def _inputs_at(self, rows: Any) -> Inputs:
        return mapped(_read_only, {name: self.net_inputs[name][rows] for name in self.raw_inputs})


def _read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. The net is fed from the fields, so an edit could go unnoticed."""
    view = array.view()
    view.flags.writeable = False
    return view
