"""V(s): the return that the policy can expect from a state."""

from __future__ import annotations

import numpy as np

from caffepg.data.rollout import Rollout
from caffepg.outputs.base import Critic, Nets
from caffepg.spaces.composite import Actions
from caffepg.spaces.observations import Inputs, count_rows


class Value(Critic):
    blob = "value"

    def __init__(self, actions: Actions) -> None:
        """It is the same for all actions."""

    def state_values(self, nets: Nets, inputs: Inputs, rows: int) -> np.ndarray:
        return nets.read(("value",), inputs, rows)[0][:, 0]

    def of_rollout(self, nets: Nets, rollout: Rollout, rng: np.random.Generator) -> np.ndarray:
        return self.state_values(nets, rollout.inputs, count_rows(rollout.inputs))
