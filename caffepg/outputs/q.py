"""Q(s, a): the return that the policy can expect after an action."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from caffepg.backend.prototxt import heads
from caffepg.data.rollout import Rollout
from caffepg.errors import CaffePGError
from caffepg.outputs.base import ACTION, Critic, Nets, Places
from caffepg.spaces.composite import Actions
from caffepg.spaces.observations import Inputs


class Q(Critic):
    """One value for each action of a Discrete."""

    blob = "q"
    can_be_recurrent = False

    def __init__(self, actions: Actions) -> None:
        self.actions, self.width = actions, actions.width
        self._listable = isinstance(actions.space, spaces.Discrete)
        self.own_net = None if self._listable else "action_value"

    def wired(self, takes_action: bool, origin: str) -> Critic:
        if takes_action:
            return QOfAction(self.actions)
        if not self._listable:
            raise CaffePGError(
                f"{origin}: for {self.actions.space}, `q` needs an input {ACTION!r}; "
                "critic_net=action_value is such a critic"
            )
        return self

    def cells(self, actions: np.ndarray, rows: np.ndarray, places: Places) -> Places:
        return np.arange(len(rows)) * self.width + actions[rows, 0]

    def action_values(self, nets: Nets, inputs: Inputs, actions: np.ndarray) -> np.ndarray:
        (table,) = nets.read(("q",), inputs, len(actions))
        return np.take_along_axis(table, actions, 1)[:, 0]

    def state_values(self, nets: Nets, inputs: Inputs, rows: int) -> np.ndarray:
        log_probs, table = nets.read((heads.LOG_PROBS, "q"), inputs, rows)
        return (np.exp(log_probs) * table).sum(axis=1)

    def of_rollout(self, nets: Nets, rollout: Rollout, rng: np.random.Generator) -> np.ndarray:
        """No action was taken at a last observation, so the policy draws one."""
        steps = len(rollout)
        last_inputs = {name: array[steps:] for name, array in rollout.inputs.items()}
        last_mask = None if rollout.action_mask is None else rollout.action_mask[steps:]
        actions = np.concatenate([rollout.raw_actions, nets.choose(last_inputs, last_mask, rng)])
        return self.action_values(nets, rollout.inputs, actions)


class QOfAction(Q):
    """One value, for the action in the input ACTION. Any action space can have it."""

    def __init__(self, actions: Actions) -> None:
        super().__init__(actions)
        self.width = 1

    def net_inputs(self, actions: np.ndarray) -> Inputs:
        return {ACTION: self.actions.features(actions)}

    def cells(self, actions: np.ndarray, rows: np.ndarray, places: Places) -> Places:
        return places

    def action_values(self, nets: Nets, inputs: Inputs, actions: np.ndarray) -> np.ndarray:
        return nets.read(("q",), {**inputs, **self.net_inputs(actions)}, len(actions))[0][:, 0]

    def state_values(self, nets: Nets, inputs: Inputs, rows: int) -> np.ndarray:
        return self.action_values(nets, inputs, nets.choose(inputs, None))
