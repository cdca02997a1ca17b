"""A rollout: the transitions of all slots, one slot after the other, with no padding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from caffepg.envs.observations import Inputs


@dataclass
class Samples:
    """What a training batch is drawn from. `obs` and `legal` may have more rows than `actions`."""

    obs: Inputs  # as the net saw them
    legal: np.ndarray | None
    actions: np.ndarray  # raw samples

    def __len__(self) -> int:
        return len(self.actions)


@dataclass
class Rollout(Samples):
    """Row i of `obs` leads to row `next_row[i]`. That is i + 1 inside an episode; the last
    observations of episodes, and of the rollout, follow after the rows of all transitions.

    The rows fall into pieces, each all or part of one episode. A piece that the rollout's end
    cuts short counts as truncated, which is just what an estimator should do with it.
    """

    raw_obs: Inputs  # before normalisation
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_row: np.ndarray
    starts: np.ndarray  # each piece's first row,
    lengths: np.ndarray  # its number of rows,
    slots: np.ndarray  # its slot,
    finished: np.ndarray  # and whether its episode ended

    def per_piece(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts)

    def per_row(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.lengths)


def assemble(steps: Sequence[tuple], last_obs: Inputs, last_legal: np.ndarray | None) -> Rollout:
    """Each of `steps` is one step of all slots, laid out as in the first line below. `obs` is
    left raw in the rows that follow the transitions."""
    raw_obs, obs, legal, idle, actions, rewards, ends = zip(*steps)
    shape = (len(actions[0]), len(steps))  # slot, time
    real, terminated = np.ones(shape, bool), np.zeros(shape, bool)
    tail = np.full(shape, -1)  # where a piece ends, the index of its last observation
    tails, count = [], 0
    for time in [time for time, slots in enumerate(idle) if slots]:
        real[idle[time], time] = False
    for time in [time for time, end in enumerate(ends) if end]:
        for slot, flag in zip(ends[time].slots, ends[time].terminated):
            terminated[slot, time], tail[slot, time], count = flag, count, count + 1
        tails.append(ends[time])
    cut = (real[:, -1] & (tail[:, -1] < 0)).nonzero()[0]
    tail[cut, -1] = np.arange(count, count + len(cut))

    slot_of, time_of = real.nonzero()
    order = time_of * shape[0] + slot_of  # each row's place among the steps, laid end to end
    tail, terminated = tail[real], terminated[real]
    last_rows = (tail >= 0).nonzero()[0]
    next_row = np.arange(1, len(order) + 1)
    next_row[last_rows] = len(order) + tail[last_rows]
    starts = np.concatenate([[0], last_rows[:-1] + 1])
    with_tails = np.concatenate([order, np.arange(real.size, real.size + count + len(cut))])

    def joined(
        parts: Sequence[np.ndarray], finals: list[np.ndarray], last: np.ndarray
    ) -> np.ndarray:
        return np.concatenate([*parts, *finals, last[cut]]).take(with_tails, 0)

    def inputs(parts: Sequence[Inputs]) -> Inputs:
        return {
            name: joined([part[name] for part in parts], [end.obs[name] for end in tails], last)
            for name, last in last_obs.items()
        }

    seen = inputs(obs)
    return Rollout(
        obs=seen,
        raw_obs=seen if obs[0] is raw_obs[0] else inputs(raw_obs),
        legal=None if last_legal is None else joined(legal, [e.legal for e in tails], last_legal),
        actions=np.concatenate(actions).take(order, 0),
        rewards=np.array(rewards).take(order),
        terminated=terminated,
        truncated=(tail >= 0) & ~terminated,
        next_row=next_row,
        starts=starts,
        lengths=last_rows + 1 - starts,
        slots=slot_of[starts],
        finished=tail[last_rows] < count,
    )
