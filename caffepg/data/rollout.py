"""The transitions that `Agent.collect` returns, and the buffer in which they are collected."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping

import numpy as np

from caffepg import kernels
from caffepg.data.samples import Samples
from caffepg.envs.slots import EpisodeEnds
from caffepg.spaces.compatibility import Codecs
from caffepg.spaces.observations import Inputs

# These keys of a step in the buffer are numbers, so that no input of a net can have their names.
ACTIONS, REWARDS, MASK, RAW, INFO = range(5)
_FEW_STEPS = 16


@dataclass(eq=False, repr=False)
class Rollout(Samples):
    """The transitions of all slots, one slot after the other, with no padding.

    The rows fall into pieces, each of which is all or part of one episode. A piece that the end of
    the rollout cuts short counts as truncated, so that an estimator bootstraps from it.

    Attributes:
        rewards: The rewards to learn from, after any clipping and scaling. They may be changed.
        terminated: Whether each step ended its episode in a terminal state.
        truncated: Whether each step ended its piece in any other way.
        starts: The first row of each piece.
        lengths: The number of rows in each piece.
        episode_returns: The env's own return of each episode that ended, from its first step.
        part_rewards: With that option, the (rows, parts) rewards of each part of the action.
        infos: For each key in the `info_keys` of `collect`, its value in each step's `info`.
    """

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    infos: Inputs
    # Row i of the inputs leads to row next_row[i], which is i + 1 inside a piece. The last
    # observation of each piece has a row after those of all transitions.
    next_row: np.ndarray
    slots: np.ndarray  # the slot of each piece
    finished: np.ndarray  # whether each piece has its episode's last step
    # Whether each piece has its episode's first step.
    from_start: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    episode_returns: np.ndarray = field(default_factory=lambda: np.zeros(0))
    part_rewards: np.ndarray | None = None
    clocks: tuple[int, int] = (-1, -1)  # the collector's count of steps, before and after
    # With a reward normaliser, this function undoes what that has done to `rewards`.
    unnormalized: Callable[[np.ndarray], np.ndarray] | None = None
    version: int = -1  # of the parameters that acted
    # The critic's estimates under the parameters that acted, once a forward pass has found them.
    old_values: np.ndarray | None = field(default=None, init=False)
    _traced_fields = (
        *Samples._traced_fields,  # noqa: SLF001
        *("rewards", "terminated", "truncated", "starts", "lengths", "infos", "next_row"),
        *("slots", "finished", "from_start", "episode_returns", "part_rewards"),
    )

    @property
    def ended(self) -> np.ndarray:
        """Whether each step is the last of its piece."""
        return self.terminated | self.truncated

    @property
    def next_obs(self) -> Any:
        """The observation that each step led to. At an episode's end, it is the final one."""
        return self._next_obs

    @functools.cached_property
    def _next_obs(self) -> Any:
        return self._obs_at(self.next_row)

    @property
    def next_inputs(self) -> Inputs:
        """`next_obs` in the form of `inputs`."""
        return self._inputs_at(self.next_row)


class RolloutBuffer:
    """Preallocated (steps, slots, ...) arrays, which grow if more than `steps` steps are added."""

    def __init__(self, slots: int, steps: int) -> None:
        self._slots, self._capacity, self._steps = slots, steps, 0
        self._columns: dict[Any, np.ndarray] = {}
        # A cell is one slot in one step. The cells are numbered step by step.
        self._idle_cells: list[int] = []
        self._last_cells: list[int] = []  # of the episodes that ended
        self.ends: list[EpisodeEnds] = []

    def add(self, row: Mapping[Any, Any], idle: list[int], ends: EpisodeEnds | None) -> None:
        """Store one step of all slots.

        Args:
            row: A value for each slot under each of the net's inputs, under ACTIONS and REWARDS,
                and perhaps under MASK, (RAW, input) and (INFO, key).
            idle: The slots for which this step is no transition.
            ends: The episodes that ended in this step.
        """
        step, columns = self._steps, self._columns
        if step == self._capacity:
            self._capacity *= 2
            for key, column in columns.items():
                columns[key] = np.concatenate([column, np.empty_like(column)])
        for key in row.keys() - columns.keys() if len(row) > len(columns) else ():
            first = np.asarray(row[key])
            columns[key] = np.empty((self._capacity, *first.shape), first.dtype)
        kernels.store(columns, row, step)
        if idle:
            self._idle_cells += [step * self._slots + slot for slot in idle]
        if ends:
            self._last_cells += [step * self._slots + slot for slot in ends.slots]
            self.ends.append(ends)
        self._steps += 1

    def finish(self, codecs: Codecs, inputs: Inputs, action_mask: np.ndarray | None) -> Rollout:
        """Return the rollout. `inputs` and `action_mask` are what the slots see after it.

        The last observation of each piece is left as the env gave it, in `net_inputs` too.
        """
        terminal = [flag for end in self.ends for flag in end.terminated]
        if terminal or self._idle_cells or self._steps > _FEW_STEPS:
            layout = _layout(self._steps, self._slots, self._idle_cells, self._last_cells, terminal)
        else:
            layout = _layout_without_ends(self._steps, self._slots)
        cells, cut, fields = layout

        def rows(key: Any, *tails: Any) -> np.ndarray:
            column = self._columns.pop(key)
            column = column.reshape(-1, *column.shape[2:])
            if not tails:
                return column.take(cells, 0)
            result = np.empty((len(cells) + len(fields["starts"]), *column.shape[1:]), column.dtype)
            column.take(cells, 0, result[: len(cells)], "clip")  # This mode needs no buffer.
            np.concatenate(tails, out=result[len(cells) :])
            return result

        net_inputs, raw_inputs = {}, {}
        for name, latest in inputs.items():
            tails = [*(end.obs[name] for end in self.ends), latest.take(cut, 0)]
            net_inputs[name] = rows(name, *tails)
            if name in codecs.observations.shapes:
                is_normalized = (RAW, name) in self._columns
                raw_inputs[name] = rows((RAW, name), *tails) if is_normalized else net_inputs[name]
        if action_mask is not None:
            action_mask = rows(MASK, *(end.action_mask for end in self.ends), action_mask[cut])
        return Rollout(
            *(codecs, net_inputs, raw_inputs, action_mask, rows(ACTIONS), rows(REWARDS)),
            infos={key[1]: rows(key) for key in list(self._columns)},
            **{name: array.copy() for name, array in fields.items()},
        )


def _layout(
    steps: int, slots: int, idle_cells: list[int], end_cells: list[int], terminal: list[bool]
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Divide the cells of a buffer into pieces of episodes.

    Returns:
        The cell of each row, the slots whose episodes are cut off, and the fields of `Rollout` that
        describe the pieces.
    """
    n_cells = steps * slots
    cells = np.arange(n_cells).reshape(-1, slots).T.ravel()  # They go slot by slot.
    if idle_cells:
        is_transition = np.ones(n_cells, bool)
        is_transition[idle_cells] = False
        cells = cells[is_transition[cells]]
    at_rest = {*idle_cells[-slots:], *end_cells[-slots:]}
    cut = [slot for slot in range(slots) if n_cells - slots + slot not in at_rest]
    # The last observations of the episodes that ended come first, and then the cut-off ones.
    last_cells = end_cells + [n_cells - slots + slot for slot in cut]

    tail_of_cell = np.full(n_cells, -1)
    tail_of_cell[last_cells] = np.arange(len(last_cells))
    tail_of_row = tail_of_cell[cells]
    is_last = tail_of_row >= 0
    last_rows = is_last.nonzero()[0]
    tail_of_piece, stops = tail_of_row[last_rows], last_rows + 1
    starts = np.zeros(len(stops), np.intp)
    starts[1:] = stops[:-1]
    next_row = np.arange(1, len(cells) + 1)
    next_row[last_rows] = len(cells) + tail_of_piece
    terminated = np.zeros(len(cells), bool)
    terminated[last_rows] = np.array(terminal + [False] * len(cut), bool)[tail_of_piece]
    fields = {
        "terminated": terminated,
        "truncated": is_last ^ terminated,
        "starts": starts,
        "lengths": stops - starts,
        "next_row": next_row,
        "slots": cells[starts] % slots,
        "finished": tail_of_piece < len(end_cells),
    }
    return cells, np.array(cut, np.intp), fields


@functools.lru_cache(maxsize=4)
def _layout_without_ends(steps: int, slots: int) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Return the layout that most short rollouts have, which costs more than their steps do."""
    return _layout(steps, slots, [], [], [])
