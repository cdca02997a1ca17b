"""The transitions that `Agent.collect` returns, and the buffer in which they are collected."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence, Tuple

import numpy as np

from caffepg import kernels, tracing
from caffepg.data.samples import Samples
from caffepg.envs.slots import EpisodeEnds
from caffepg.spaces.compatibility import Codecs
from caffepg.spaces.observations import Inputs

# These keys of a step in the buffer are numbers, so that no input of a net can have their names.
ACTIONS, REWARDS, MASK, RAW, INFO = range(5)
_OF_LAYOUT = ("terminated", "truncated", "starts", "lengths", "next_row", "slots", "finished")
_FEW_STEPS = 16
_FEW_CELLS = 8
_NO_NUMBERS = np.zeros(0)
Piece = Tuple[int, int, int, bool]  # It has the slot, the first row, the length, and `finished`.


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
    pieces: Sequence[Piece] = ()  # It has the same as some arrays above, for quick loops.
    from_start: Sequence[bool] = ()  # whether each piece has its episode's first step
    episode_returns: np.ndarray = field(default_factory=_NO_NUMBERS.view)
    part_rewards: np.ndarray | None = None
    clocks: tuple[int, int] = (-1, -1)  # the collector's count of steps, before and after
    # With a reward normaliser, this has the rewards before and after it, and its factor.
    normalization: tuple[np.ndarray, np.ndarray, float] | None = None
    version: int = -1  # of the parameters that acted
    # The critic's estimates under the parameters that acted, once a forward pass has found them.
    old_values: np.ndarray | None = field(default=None, init=False)
    _traced_fields = (
        *Samples._traced_fields,  # noqa: SLF001
        *("rewards", "terminated", "truncated", "starts", "lengths", "infos", "next_row"),
        *("slots", "finished", "episode_returns", "part_rewards"),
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


@dataclass(eq=False)
class Layout:
    """How the cells of a buffer fall into pieces of episodes.

    A cell is one slot in one step, and the cells are numbered step by step. The fields from
    `terminated` on are those of `Rollout`. Short rollouts share their layouts, so none may change.
    """

    cells: np.ndarray  # the cell of each row
    cut: np.ndarray  # the slots whose episodes are cut off
    terminated: np.ndarray
    truncated: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    next_row: np.ndarray
    slots: np.ndarray
    finished: np.ndarray

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        """The value of `Rollout.pieces`."""
        columns = (self.slots, self.starts, self.lengths, self.finished)
        return list(zip(*map(np.ndarray.tolist, columns)))


class RolloutBuffer:
    """Preallocated (steps, slots, ...) arrays, which grow if more than `steps` steps are added.

    Attributes:
        columns: The array for each key of a step.
        steps: The number of steps that have been added.
        ends: The episodes that have ended, for each step in which any did.
    """

    def __init__(self, slots: int, steps: int) -> None:
        self._slots = slots
        self._capacity = steps
        self._idle_cells: list[int] = []
        self._last_cells: list[int] = []  # of the episodes that ended
        self.columns: dict[Any, np.ndarray] = {}
        self.steps = 0
        self.ends: list[EpisodeEnds] = []

    def add(self, row: Mapping[Any, Any], idle: list[int], ends: EpisodeEnds | None) -> None:
        """Store one step of all slots.

        Args:
            row: An array with a value for each slot under each of the net's inputs, under ACTIONS
                and REWARDS, and perhaps under MASK, (RAW, input) and (INFO, key).
            idle: The slots for which this step is no transition.
            ends: The episodes that ended in this step.
        """
        step = self.steps
        columns = self.columns
        if step == self._capacity:
            self._capacity *= 2
            for key, column in columns.items():
                columns[key] = np.concatenate([column, np.empty_like(column)])
        if len(row) > len(columns):
            for key, first in row.items():
                if key not in columns:
                    columns[key] = np.empty((self._capacity, *first.shape), first.dtype)
        kernels.store(columns, row, step)
        if idle:
            self._idle_cells += [step * self._slots + slot for slot in idle]
        if ends:
            self._last_cells += [step * self._slots + slot for slot in ends.slots]
            self.ends.append(ends)
        self.steps = step + 1

    def empty(self) -> None:
        """Forget the steps, and keep the arrays for as many more."""
        self.steps = 0
        if self.ends or self._idle_cells:
            self.ends = []
            self._idle_cells = []
            self._last_cells = []

    def has_common_layout(self) -> bool:
        """Return whether many rollouts are likely to have the layout of this one."""
        if self.ends or self._idle_cells:
            return self.steps * self._slots <= _FEW_CELLS
        return self.steps <= _FEW_STEPS

    def layout(self) -> Layout:
        """Divide the cells into pieces."""
        terminal = (
            tuple([flag for end in self.ends for flag in end.terminated]) if self.ends else ()
        )
        make = _shared_layout if self.has_common_layout() else _layout
        return make(self.steps, self._slots, (*self._idle_cells,), (*self._last_cells,), terminal)

    def final_observations(self) -> dict[Any, list[np.ndarray]]:
        """Return the last values of the episodes that ended, under each input and under MASK."""
        if not self.ends:
            return {}
        finals: dict[Any, list[Any]] = {MASK: [end.action_mask for end in self.ends]}
        for name in self.ends[0].obs:
            finals[name] = [end.obs[name] for end in self.ends]
        return finals


def gathered(
    columns: dict[Any, np.ndarray],
    layout: Layout,
    finals: Mapping[Any, list[np.ndarray]],
    inputs: Inputs,
    action_mask: np.ndarray | None,
    codecs: Codecs,
) -> dict[str, Any]:
    """Return the fields of a `Rollout` but for `codecs`, and empty the buffer's `columns`.

    `inputs` and `action_mask` are what the slots see after the last step. The last observation of
    each piece is left as the env gave it, in `net_inputs` too.
    """
    cells = layout.cells

    def rows(key: Any, tails: list[np.ndarray]) -> np.ndarray:
        column = columns.pop(key)
        column = column.reshape(-1, *column.shape[2:])
        if not tails:
            return column.take(cells, 0)
        shape = (len(cells) + len(layout.starts), *column.shape[1:])
        result = tracing.empty(shape, column.dtype)
        column.take(cells, 0, out=result[: len(cells)], mode="clip")  # This mode needs no buffer.
        result[len(cells) :] = np.concatenate(tails) if tails[1:] else tails[0]
        return result

    net_inputs = {}
    raw_inputs = {}
    for name, latest in inputs.items():
        tails = [*finals.get(name, ()), latest.take(layout.cut, 0)]
        net_inputs[name] = rows(name, tails)
        if name in codecs.observations.shapes:
            is_normalized = (RAW, name) in columns
            raw_inputs[name] = rows((RAW, name), tails) if is_normalized else net_inputs[name]
    if action_mask is not None:
        action_mask = rows(MASK, [*finals.get(MASK, ()), action_mask.take(layout.cut, 0)])
    return {
        "net_inputs": net_inputs,
        "raw_inputs": raw_inputs,
        "action_mask": action_mask,
        "raw_actions": rows(ACTIONS, []),
        "rewards": rows(REWARDS, []),
        "infos": {key[1]: rows(key, []) for key in list(columns)},
        **{name: getattr(layout, name).copy() for name in _OF_LAYOUT},
    }


def _layout(
    steps: int,
    slots: int,
    idle_cells: Sequence[int],
    end_cells: Sequence[int],
    terminal: Sequence[bool],
) -> Layout:
    n_cells = steps * slots
    cells = np.arange(n_cells).reshape(-1, slots).T.ravel()  # They go slot by slot.
    if idle_cells:
        is_transition = np.ones(n_cells, bool)
        is_transition[list(idle_cells)] = False
        cells = cells[is_transition[cells]]
    at_rest = {*idle_cells[-slots:], *end_cells[-slots:]}
    cut = [slot for slot in range(slots) if n_cells - slots + slot not in at_rest]
    # The last observations of the episodes that ended come first, and then the cut-off ones.
    last_cells = [*end_cells, *(n_cells - slots + slot for slot in cut)]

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
    terminated[last_rows] = np.array([*terminal, *[False] * len(cut)], bool)[tail_of_piece]
    return Layout(
        cells=cells,
        cut=np.array(cut, np.intp),
        terminated=terminated,
        truncated=is_last ^ terminated,
        starts=starts,
        lengths=stops - starts,
        next_row=next_row,
        slots=cells[starts] % slots,
        finished=tail_of_piece < len(end_cells),
    )


_shared_layout = functools.lru_cache(maxsize=256)(_layout)
