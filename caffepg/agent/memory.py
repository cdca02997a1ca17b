"""What a recurrent net remembers. Its states are inputs beside the observations, so a rollout has
them in each of its rows, and in those of its last observations."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

import numpy as np

from caffepg.backend.prototxt import recurrent
from caffepg.backend.prototxt.graph import Graph
from caffepg.data.rollout import Rollout
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats
from caffepg.outputs.base import Nets
from caffepg.spaces.composite import spans
from caffepg.spaces.observations import Inputs, count_rows

NEEDS_ROLLOUTS = "a recurrent policy learns from rollouts, whose rows follow each other in time"


class RecurrentState:
    def __init__(self, graph: Graph) -> None:
        following = recurrent.states(graph)
        self.widths = {name: graph.inputs[name][1] for name in following}  # by input
        self.next_blobs = tuple(following.values())
        self.size = sum(self.widths.values())

    def zeros(self, rows: int) -> Inputs:
        return {name: np.zeros((rows, width), np.float32) for name, width in self.widths.items()}

    def split(self, state: Any, shape: tuple[int, ...]) -> Inputs:
        """From a user's state, which has all of them side by side in each of `shape` rows."""
        if state is None:
            state = np.zeros((*shape, self.size), np.float32)
        state = floats("state", state, (*shape, self.size), np.float32).reshape(-1, self.size)
        columns = spans(list(self.widths.values()))
        return {name: state[:, span] for name, span in zip(self.widths, columns)}

    def of_rollout(
        self, rollout: Rollout, before: Inputs, after: Mapping[str, np.ndarray]
    ) -> Inputs:
        """The states of all rows, from each slot's `before` the rollout and each row's `after`."""
        states, goes_on = self.zeros(count_rows(rollout.inputs)), ~rollout.from_start
        for name, array in states.items():
            array[rollout.next_row] = after[name]
            array[rollout.starts[goes_on]] = before[name][rollout.slots[goes_on]]
        return states

    def replayed(self, nets: Nets, rollout: Any, from_stored: bool) -> Rollout:
        """`rollout` with the states that these nets come to, step by step. A piece that starts
        inside an episode needs `from_stored`, and then starts from the state that it has."""
        if not isinstance(rollout, Rollout):
            raise CaffePGError(NEEDS_ROLLOUTS)
        if not (from_stored or rollout.from_start.all()):
            raise CaffePGError(
                "a recurrent policy needs whole episodes to go through another policy's rollout"
            )
        states = self.zeros(count_rows(rollout.inputs))
        for name in states if from_stored else ():
            states[name][rollout.starts] = rollout.inputs[name][rollout.starts]
        inputs = {**rollout.inputs, **states}
        for time in range(rollout.lengths.max()):
            rows = rollout.starts[rollout.lengths > time] + time
            now = {name: array[rows] for name, array in inputs.items()}
            for name, after in zip(states, nets.read(self.next_blobs, now, len(rows))):
                states[name][rollout.next_row[rows]] = after
        return dataclasses.replace(rollout, inputs=inputs)
