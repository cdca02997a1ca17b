"""A rollout: the transitions of all slots, one slot after the other, with no padding."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Sequence

import numpy as np

from caffepg.data.samples import Codecs, Samples
from caffepg.envs.slots import EpisodeEnds, Rewards
from caffepg.spaces.observations import Inputs


class Step(NamedTuple):
    """One step of all slots. Each array has a row for each slot."""

    raw_inputs: Inputs
    inputs: Inputs
    action_mask: np.ndarray | None
    idle: list[int]  # the slots for which this step is no transition
    raw_actions: np.ndarray
    rewards: Rewards
    ends: EpisodeEnds | None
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
        first = np.empty(len(self.slots), bool)
        first[:1], first[1:] = True, self.slots[1:] != self.slots[:-1]
        return first


def assemble(
    codecs: Codecs, steps: Sequence[Step], last_inputs: Inputs, last_mask: np.ndarray | None
) -> Rollout:
    """The pieces' last observations are left raw, in `inputs` too."""
    raws, seen, legals, idles, actions, rewards, all_ends, extras = zip(*steps)
    n_slots, ends = len(actions[0]), [end for end in all_ends if end]

    # A cell is one slot in one step, and the cells are numbered step by step. A piece's last cell
    # has a tail, its last observation. The ended episodes' come first, and then those cut off.
    firsts = range(0, len(steps) * n_slots, n_slots)
    ended = [first + slot for first, end in zip(firsts, all_ends) if end for slot in end.slots]
    at_rest = {*idles[-1], *(all_ends[-1].slots if all_ends[-1] else ())}
    cut = [slot for slot in range(n_slots) if slot not in at_rest]
    last_cells = ended + [firsts[-1] + slot for slot in cut]
    is_terminal = [flag for end in ends for flag in end.terminated] + [False] * len(cut)
    n_cells, tails = firsts.stop, np.arange(len(last_cells))

    # The rows are the cells that are not idle, slot by slot.
    cells = np.arange(n_cells).reshape(-1, n_slots).T.ravel()
    if any(idles):
        is_idle = np.zeros(n_cells, bool)
        is_idle[[first + slot for first, idle in zip(firsts, idles) for slot in idle]] = True
        cells = cells[~is_idle[cells]]
    tail_of_cell = np.full(n_cells, -1)
    tail_of_cell[last_cells] = tails
    tail_of_row = tail_of_cell[cells]
    is_last = tail_of_row >= 0
    last_rows = is_last.nonzero()[0]
    tail_of_piece, stops = tail_of_row[last_rows], last_rows + 1
    starts = np.zeros(len(stops), np.intp)
    starts[1:] = stops[:-1]
    next_row = np.arange(1, len(cells) + 1)
    next_row[last_rows] = len(cells) + tail_of_piece
    terminated = np.zeros(len(cells), bool)
    terminated[last_rows] = np.array(is_terminal, bool)[tail_of_piece]
    with_tails = np.concatenate([cells, n_cells + tails])

    def joined(arrays: list[Any], last: np.ndarray) -> np.ndarray:
        return np.concatenate([*arrays, last.take(cut, 0)]).take(with_tails, 0)

    def joined_inputs(of_steps: Sequence[Inputs]) -> Inputs:
        parts = [*of_steps, *(end.obs for end in ends)]
        return {
            name: joined([part[name] for part in parts], last) for name, last in last_inputs.items()
        }

    inputs, action_mask = joined_inputs(seen), None
    if last_mask is not None:
        action_mask = joined([*legals, *(end.action_mask for end in ends)], last_mask)
    return Rollout(
        codecs=codecs,
        inputs=inputs,
        raw_inputs=inputs if raws[0] is seen[0] else joined_inputs(raws),
        action_mask=action_mask,
        raw_actions=np.concatenate(actions).take(cells, 0),
        rewards=np.array(rewards).take(cells),
        terminated=terminated,
        truncated=is_last ^ terminated,
        next_row=next_row,
        starts=starts,
        lengths=stops - starts,
        slots=cells[starts] % n_slots,
        finished=tail_of_piece < len(ended),
        extras={
            name: np.concatenate([step[name] for step in extras]).take(cells, 0)
            for name in extras[0]
        },
    )
