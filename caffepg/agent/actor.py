"""Acting for all slots in one forward pass."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from caffepg.agent.model import Model
from caffepg.spaces.observations import Inputs


class Actor:
    """It has a net of its own, whose inputs hold each slot's `states` from one step to the next."""

    def __init__(self, model: Model, slots: int) -> None:
        net, views = model.net(model.acting_blobs, slots)
        policy, names = (
            model.outputs.policy,
            model.recurrent_state.widths if model.recurrent_state else (),
        )
        self._forward, self._choose = net.forward, policy.choose
        self._blobs, next_states = views[: len(policy.acts_on)], views[len(policy.acts_on) :]
        self.states = {name: net.inputs[name] for name in names}
        self._carried = list(zip(self.states.values(), next_states))
        self._targets = [item for item in net.inputs.items() if item[0] not in self.states]

    def act(self, inputs: Inputs, action_mask: np.ndarray | None, noise: Any) -> np.ndarray:
        """Raw actions: samples, or without noise the likeliest."""
        for name, target in self._targets:
            target[...] = inputs[name]
        self._forward()
        for state, next_state in self._carried:
            state[...] = next_state
        return self._choose(self._blobs, action_mask, noise)

    def copy_states(self) -> Inputs:
        return {name: state.copy() for name, state in self.states.items()}

    def forget(self, slots: Sequence[int] | slice = slice(None)) -> None:
        for state in self.states.values():
            state[slots] = 0
