"""A rollout: the transitions of all slots, one slot after the other, with no padding."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

import numpy as np

from caffepg.data.samples import Codecs, Samples
from caffepg.envs.observations import Inputs
from caffepg.envs.slots import Ends


class Step(NamedTuple):
    """One step of all slots. Each array has a row for each slot."""

    raw_inputs: Inputs
    inputs: Inputs
    legal: np.ndarray | None
    idle: list[int]  # the slots for which this step is no transition
    raw_actions: np.ndarray
    rewards: Sequence[float]
    ends: Ends | None
    extras: Inputs = {}  # anything else that each row is to have


@dataclass(eq=False, repr=False)
class Rollout(Samples):
    """The rows fall into pieces, each all or part of one episode. A piece that the rollout's end
    cuts short counts as truncated, which is just what an estimator should do with it.

    Row i of `inputs` leads to row `next_row[i]`. That is i + 1 inside a piece; the pieces' last
    observations follow after the rows of all transitions.
    """

    rewards: np.ndarray  # to learn from: after any clipping and scaling
    terminated: np.ndarray
    truncated: np.ndarray
    next_row: np.ndarray
    starts: np.ndarray  # each piece's first row,
    lengths: np.ndarray  # its number of rows,
    slots: np.ndarray  # its slot,
    finished: np.ndarray  # and whether its episode ended
    # The env's own return of each episode that ended, from its start.
    episode_returns: np.ndarray = field(default_factory=lambda: np.zeros(0))
    from_start: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # for each piece
    part_rewards: np.ndarray | None = None  # (rows, parts of the action), with that option
    extras: Inputs = field(default_factory=dict)
    version: int = -1  # of the weights that acted

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated

    @property
    def first_of_slot(self) -> np.ndarray:
        """For each piece."""
        return np.diff(self.slots, prepend=-1) > 0


def assemble(
    codecs: Codecs, steps: Sequence[Step], last_inputs: Inputs, last_legal: np.ndarray | None
) -> Rollout:
    """The pieces' last observations are left raw, in `inputs` too."""
    n_slots = len(steps[0].raw_actions)

    # Tables by slot and time. Where a piece ends, `tail` numbers its last observation: first those
    # of the episodes that ended, and then those of the slots that the rollout's end cuts off.
    real = np.ones((n_slots, len(steps)), bool)
    terminated, tail = np.zeros_like(real), np.full(real.shape, -1)
    ends, n_ended = [], 0
    for time, step in enumerate(steps):
        if step.idle:
            real[step.idle, time] = False
        if step.ends:
            ends.append(step.ends)
            for slot, flag in zip(step.ends.slots, step.ends.terminated):
                terminated[slot, time], tail[slot, time] = flag, n_ended
                n_ended += 1
    cut = (real[:, -1] & (tail[:, -1] < 0)).nonzero()[0]
    tail[cut, -1] = np.arange(n_ended, n_ended + len(cut))

    # The real cells become the rows. `order` is each one's place among the steps, end to end.
    slot_of, time_of = real.nonzero()
    order = time_of * n_slots + slot_of
    tail, terminated = tail[real], terminated[real]
    last_rows = (tail >= 0).nonzero()[0]
    next_row = np.arange(1, len(order) + 1)
    next_row[last_rows] = len(order) + tail[last_rows]
    starts = np.concatenate([[0], last_rows[:-1] + 1])
    with_tails = np.concatenate([order, real.size + np.arange(n_ended + len(cut))])

    def joined(seen: list[np.ndarray], finals: list[np.ndarray], last: np.ndarray) -> np.ndarray:
        return np.concatenate([*seen, *finals, last[cut]]).take(with_tails, 0)

    def joined_inputs(seen: list[Inputs]) -> Inputs:
        return {
            name: joined([part[name] for part in seen], [end.obs[name] for end in ends], last)
            for name, last in last_inputs.items()
        }

    inputs = raw_inputs = joined_inputs([step.inputs for step in steps])
    if steps[0].raw_inputs is not steps[0].inputs:
        raw_inputs = joined_inputs([step.raw_inputs for step in steps])
    legal = None
    if last_legal is not None:
        legal = joined([step.legal for step in steps], [end.legal for end in ends], last_legal)  # type: ignore[misc]
    return Rollout(
        codecs=codecs,
        inputs=inputs,
        raw_inputs=raw_inputs,
        legal=legal,
        raw_actions=np.concatenate([step.raw_actions for step in steps]).take(order, 0),
        rewards=np.array([step.rewards for step in steps]).take(order),
        terminated=terminated,
        truncated=(tail >= 0) & ~terminated,
        next_row=next_row,
        starts=starts,
        lengths=last_rows + 1 - starts,
        slots=slot_of[starts],
        finished=tail[last_rows] < n_ended,
        extras={
            name: np.concatenate([step.extras[name] for step in steps]).take(order, 0)
            for name in steps[0].extras
        },
    )
