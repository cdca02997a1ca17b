"""Observations with the actions taken in them: what a training batch is drawn from."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from caffepg.spaces.composite import Actions
from caffepg.spaces.observations import Inputs, Observations


class Codecs(NamedTuple):
    """Between the env's observations and actions, and the net's."""

    observations: Observations
    actions: Actions


@dataclass(eq=False, repr=False)
class Samples:
    """`len`, `obs` and `actions` are public. The fields are the same data as the net takes it, and
    those of observations may have more rows than there are samples."""

    codecs: Codecs
    inputs: Inputs  # as the net sees them
    raw_inputs: Inputs  # before normalisation
    action_mask: np.ndarray | None  # (rows, choices)
    raw_actions: np.ndarray  # (samples, entries)

    def __len__(self) -> int:
        return len(self.raw_actions)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} rows>"

    @functools.cached_property
    def obs(self) -> Any:
        """The observations as the env gave them, in a batch that `policy.act` takes."""
        real = {name: array[: len(self)] for name, array in self.raw_inputs.items()}
        return _read_only(self.codecs.observations.decode(real))

    @functools.cached_property
    def actions(self) -> Any:
        """The actions as the env got them, except that those in a Box are not clipped."""
        return _read_only(self.codecs.actions.unclipped(self.raw_actions))


def _read_only(value: Any) -> Any:
    """The net is fed from the fields, so an edit of these arrays could go unseen."""
    if isinstance(value, dict):
        return {key: _read_only(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_read_only, value))
    view = value.view()
    view.flags.writeable = False
    return view
