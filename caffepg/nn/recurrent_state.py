"""The state of a recurrent net.

Each state is an input beside the observations, so a rollout holds the states for each of its rows.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from caffepg.backend.prototxt import recurrent
from caffepg.backend.prototxt.graph import Graph
from caffepg.data.rollout import Rollout
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats
from caffepg.nn.base_network import BaseNetwork
from caffepg.spaces.composite import spans
from caffepg.spaces.observations import Inputs, count_rows

NEEDS_ROLLOUTS = "a recurrent policy learns from rollouts, whose rows follow each other in time"


class RecurrentState:
    """The layout of a net's states. For a net without recurrent layers, it is empty and false.

    Attributes:
        widths: The number of values in each state, by the input that takes it.
        next_blobs: The blob that holds each of those states one step later.
    """

    def __init__(self, graph: Graph) -> None:
        following = recurrent.states(graph)
        self.widths = {name: graph.inputs[name][1] for name in following}
        self.next_blobs = tuple(following.values())
        self.size = sum(self.widths.values())

    def __bool__(self) -> bool:
        return bool(self.widths)

    def zeros(self, rows: int) -> Inputs:
        return {name: np.zeros((rows, width), np.float32) for name, width in self.widths.items()}

    def split(self, state: Any, shape: tuple[int, ...]) -> Inputs:
        """Return the inputs for a user's state, which has all states side by side."""
        if state is None:
            state = np.zeros((*shape, self.size), np.float32)
        state = floats("state", state, (*shape, self.size), np.float32).reshape(-1, self.size)
        columns = spans(list(self.widths.values()))
        return {name: state[:, span] for name, span in zip(self.widths, columns)}

    def recomputed(self, network: BaseNetwork, rollout: Any, from_stored: bool) -> Rollout:
        """Return `rollout` with the states that `network` reaches, step by step.

        With `from_stored`, each piece starts from the state that the rollout holds. Otherwise it
        starts from zeros, which is right only at the start of an episode.
        """
        if not isinstance(rollout, Rollout):
            raise CaffePGError(NEEDS_ROLLOUTS)
        if not (from_stored or all(rollout.from_start)):
            raise CaffePGError(
                "a recurrent policy can evaluate another policy's rollout only if that rollout "
                "has whole episodes"
            )
        states = self.zeros(count_rows(rollout.net_inputs))
        for name in states if from_stored else ():
            states[name][rollout.starts] = rollout.net_inputs[name][rollout.starts]
        inputs = {**rollout.net_inputs, **states}
        for time in range(rollout.lengths.max()):
            rows = rollout.starts[rollout.lengths > time] + time
            now = {name: array[rows] for name, array in inputs.items()}
            for name, after in zip(states, network.predict(self.next_blobs, now, len(rows))):
                states[name][rollout.next_row[rows]] = after
        return dataclasses.replace(rollout, net_inputs=inputs)
