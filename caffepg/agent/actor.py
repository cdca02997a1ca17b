"""Chooses the action of every slot in one forward pass."""

from __future__ import annotations

from typing import Any

import numpy as np

from caffepg import tracing
from caffepg.agent.model import Model
from caffepg.data.rollout import ACTIONS, MASK, RAW
from caffepg.distributions.base import Mask
from caffepg.distributions.exploration import ActionNoise, Exploration
from caffepg.envs.slots import EpisodeEnds
from caffepg.recording.decorator import jit_part
from caffepg.spaces.actions import BoxActions
from caffepg.spaces.observations import Inputs


class Actor:
    """The acting net, and what it carries from step to step in each of `size` slots.

    Attributes:
        states: The recurrent states. A step replaces the arrays with new ones.
        action_noise: Adds noise to squashed actions. It is None for any other actions.
    """

    def __init__(self, model: Model, size: int, rng: np.random.Generator) -> None:
        self._model = model
        self._size = size
        self._net, self._views = model.network.make_net(model.acting_blobs, size)
        self.states = model.recurrent_state.zeros(size)
        self.action_noise = None
        if model.is_squashed:
            self.action_noise = ActionNoise(rng, size, model.actions.width)

    @jit_part
    def act(
        self,
        inputs: Inputs,
        action_mask: Mask,
        noise: Any,
        exploration: Exploration | None,
        observes: bool,
    ) -> tuple[dict[Any, np.ndarray], np.ndarray | None]:
        """Sample the actions.

        Args:
            inputs: The observations, and any recurrent states.
            action_mask: The actions that each slot may take.
            noise: What the distribution has yielded for this step.
            exploration: For `action_noise`, unless there is none to add.
            observes: Whether to add the observations to the statistics of a normaliser.

        Returns:
            The step as a `RolloutBuffer` stores it, and the env's actions if they are in a Box.
        """
        model = self._model
        row: dict[Any, np.ndarray] = dict(inputs)
        if normalizer := tracing.watch(model, "normalizer"):
            if observes:
                normalizer.observe(inputs, [])
            row.update(normalizer(inputs))
            row.update({(RAW, name): inputs[name] for name in normalizer.affine})
        if action_mask is not None:
            row[MASK] = action_mask
        self._net.forward(row)
        blobs = [tracing.live(self._views[name]) for name in model.distribution.sample_blobs]
        actions = model.distribution.sample(blobs, action_mask, noise)
        if exploration and self.action_noise:
            actions = self.action_noise.applied(actions, exploration)
        row[ACTIONS] = actions
        return row, model.actions.decode(actions) if isinstance(model.actions, BoxActions) else None

    def advance(self, idle: list[int], ends: EpisodeEnds | None) -> None:
        """Take the next recurrent states, and start afresh in the slots that ended or were idle."""
        blobs = zip(self.states, self._model.recurrent_state.next_blobs)
        self.states = {name: self._views[blob].copy() for name, blob in blobs}
        if ends:
            ends.obs.update({name: state[ends.slots] for name, state in self.states.items()})
        if ends or idle:
            self._reset([*idle, *(ends.slots if ends else ())])

    def start_episodes(self) -> None:
        self.states = self._model.recurrent_state.zeros(self._size)
        self._reset(slice(None))

    def _reset(self, slots: Any) -> None:
        for state in self.states.values():
            state[slots] = 0
        if self.action_noise:
            self.action_noise.reset(slots)
