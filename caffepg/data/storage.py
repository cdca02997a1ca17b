"""A ring of transitions. It stores the env's own values, and each frame once."""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from caffepg import kernels, limits, machine, tracing
from caffepg.data.compact import Compact
from caffepg.data.frames import Frames
from caffepg.data.large_array import LargeArray, in_chunks
from caffepg.data.rollout import Rollout
from caffepg.errors import CaffePGError
from caffepg.spaces.compatibility import Codecs
from caffepg.spaces.observations import Inputs

_SCALAR_BYTES = 4 + 1 + 8  # These hold a transition's reward, `terminated` and `following`.
_SHARE_OF_RAM = 0.75  # The rest is left for the process, and for reading a checkpoint.


class Storage:
    """The latest `size` transitions. They are numbered from 0, and number n is in row n % size.

    Attributes:
        columns: The keys, which checkpoints store, are actions, rewards, terminated, following,
            obs/NAME and next_obs/NAME. Any action masks are under legal and next_legal. `following`
            has the number of the episode's next transition, or -1.
        added: The number of transitions so far.
        unfinished: The latest transition of each slot whose episode may go on.
        sample_bytes: The size of one drawn transition.
    """

    def __init__(self, size: int, codecs: Codecs, frame_stack: int) -> None:
        self.size = size
        observations, actions = codecs
        self._names = list(observations.shapes)
        self._frames = {
            name: Frames(shape, np.float32 if name in observations.float_images else np.uint8)
            for name, shape in observations.shapes.items()
            if name in observations.images
        }
        self._compact = {x: Compact(observations, x) for x in self._names if x not in self._frames}
        step_bytes = _SCALAR_BYTES + 8 * actions.entries + 2 * actions.mask_width
        self.sample_bytes = step_bytes + 2 * observations.row_bytes
        for name, frames in self._frames.items():  # The first of four axes counts stacked frames.
            stacks = math.prod(observations.spaces[name].shape[:-3])
            step_bytes += frames.bytes_per_step(max(frame_stack, stacks))
        step_bytes += sum(2 * compact.row_bytes for compact in self._compact.values())
        limit = int(_SHARE_OF_RAM * machine.ram_bytes())
        advice = f"that is {_SHARE_OF_RAM:.0%} of the RAM that may be used. Lower buffer_size"
        limits.check("the replay buffer", size * step_bytes, limit, "bytes", advice)

        self.columns: dict[str, np.ndarray] = {}
        self.added = 0
        self.unfinished: dict[int, int] = {}
        self._clock = -1  # The latest rollout ended at this step of the collector.
        self._layout = 0  # It counts the changes of `columns`, which outdate any recording.

    def __len__(self) -> int:
        return min(self.added, self.size)

    def add(self, rollout: Rollout, rewards: np.ndarray, is_own: bool) -> np.ndarray:
        """Store a rollout, and return its rows. Only the agent's own rollouts continue episodes."""
        next_row = rollout.next_row
        steps = len(next_row)
        rows = {
            "actions": rollout.raw_actions,
            "rewards": rewards,
            "terminated": rollout.terminated,
            "following": self._linked(rollout, is_own),
        }
        for name, array in rollout.raw_inputs.items():
            if name in self._frames:
                array = self._frames[name].of_rollout(array, rollout)
            else:
                array = self._compact[name].packed(array)
            rows[f"obs/{name}"] = array[:steps]
            rows[f"next_obs/{name}"] = array.take(next_row, 0)
        if (mask := rollout.action_mask) is not None:
            rows["legal"] = mask[:steps]
            rows["next_legal"] = mask[next_row]
        elif "legal" in self.columns:  # A transition without a mask allows every action.
            rows["legal"] = rows["next_legal"] = np.ones_like(self.columns["legal"][:1]).repeat(
                steps, 0
            )

        first = self.added % self.size
        indices = np.arange(first, first + steps)
        if not kernels.append(self.columns, rows, first):
            indices %= self.size
            for name, array in rows.items():
                self._store(name, indices, array)
        self.added += steps
        return indices

    def _linked(self, rollout: Rollout, is_own: bool) -> np.ndarray:
        """Return a rollout's column `following`, and join it to the episodes that it continues."""
        before = self.unfinished if is_own and rollout.clocks[0] == self._clock else {}
        unfinished = {}
        added = self.added
        following = np.arange(added + 1, added + 1 + len(rollout.next_row))
        for (slot, start, length, finished), from_start in zip(rollout.pieces, rollout.from_start):
            earlier = -1 if from_start else before.get(slot, -1)
            if earlier >= 0 and earlier >= added - self.size:
                self.columns["following"][earlier % self.size] = added + start
            following[start + length - 1] = -1
            if not finished:
                unfinished[slot] = added + start + length - 1
        if is_own:
            self.unfinished = unfinished
            self._clock = rollout.clocks[1]
        return following

    def _store(self, name: str, places: Any, array: np.ndarray) -> None:
        column = self.columns.get(name)
        if column is None:
            column = self.columns[name] = self._new_column(name, array)
            self._layout += 1
        elif array.itemsize > column.itemsize and "obs/" in name:  # A value has left its space.
            column = self.columns[name] = column.astype(array.dtype)
            self._layout += 1
        column[places] = array

    def _new_column(self, name: str, like: np.ndarray) -> np.ndarray:
        fill: Any = np.ones if name in ("legal", "next_legal") else np.zeros
        try:
            return fill((self.size, *like.shape[1:]), like.dtype)
        except MemoryError:
            raise CaffePGError(
                "the replay buffer does not fit into the RAM that is left. Give the process more "
                "memory, or start a run with a lower buffer_size"
            ) from None

    # Reading

    def read(self, rows: np.ndarray, *keys: str) -> dict[str, np.ndarray]:
        """Return these rows of the columns `keys`, of those that there are."""
        tracing.watch(self, "_layout")
        columns = {key: self.columns[key] for key in keys if key in self.columns}
        return tracing.call(kernels.read, columns, rows) if columns else {}

    def observations(self, prefix: str, rows: np.ndarray) -> Inputs:
        """Return the inputs for these rows, or with the prefix "next_" those that they led to."""
        found = self.read(rows, *(f"{prefix}obs/{name}" for name in self._compact))
        inputs = {}
        for name in self._names:
            key = f"{prefix}obs/{name}"
            if name in self._frames:
                inputs[name] = tracing.call(self._frames[name].images, self.columns[key], rows)
            else:
                inputs[name] = self._compact[name].unpacked(found[key])
        return inputs

    # Checkpoints

    def state(self) -> dict[str, Any]:
        """Return plain data, in which the columns are not copied."""
        used = {name: array[: len(self)] for name, array in self.columns.items()}
        frames = {
            name: own.packed(np.stack([used.pop(f"obs/{name}"), used.pop(f"next_obs/{name}")], 1))
            for name, own in self._frames.items()
            if used
        }
        return {
            "is_compact": True,
            "added": self.added,
            "columns": {name: LargeArray.of(array) for name, array in used.items()},
            "frames": frames,
            "unfinished": list(self.unfinished.items()),
            "clock": self._clock,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Fill an empty ring from the `state` of one of its size, a few rows at a time."""
        self._load(state, range(max(state["added"] - self.size, 0), state["added"]), 0)
        self.added = state["added"]
        self._clock = state["clock"]
        self.unfinished = dict(state["unfinished"])

    def add_shares(self, states: Sequence[Mapping[str, Any]], rank: int, ranks: int) -> None:
        """Add this rank's share of each of several stored rings, which may have any sizes."""
        for turn, state in enumerate(states, rank):
            count = len(state["columns"].get("rewards", ()))
            oldest = state["added"] - count
            part = turn % ranks
            numbers = range(oldest + count * part // ranks, oldest + count * (part + 1) // ranks)
            numbers = numbers[-self.size :]
            self._load(state, numbers, self.added - numbers.start)
            self.added += len(numbers)

    def _load(self, state: Mapping[str, Any], numbers: range, shift: int) -> None:
        """Copy in the stored transitions with these numbers, and add `shift` to each number."""
        if not numbers:
            return
        for name, column in state["columns"].items():
            prefix, _, key = name.partition("/")
            for places, rows in self._chunks(column, numbers, shift):
                if name == "following":
                    rows = np.where((rows >= 0) & (rows < numbers.stop), rows + shift, -1)
                elif prefix in ("obs", "next_obs") and not state["is_compact"]:
                    rows = self._compact[key].packed(rows)
                self._store(name, places, rows)
        for name, packed in state["frames"].items():
            channels = Frames.channels(packed)
            for places, rows in self._chunks(packed["indices"], numbers, shift):
                self._store(f"obs/{name}", places, channels[rows[:, 0]])
                self._store(f"next_obs/{name}", places, channels[rows[:, 1]])

    def _chunks(self, column: Any, numbers: range, shift: int) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield the rows of a stored ring with these numbers, after their places in this ring."""
        number = numbers.start
        while number < numbers.stop:
            start = number % len(column)
            for rows in in_chunks(column, start, min(start + numbers.stop - number, len(column))):
                yield (np.arange(len(rows)) + number + shift) % self.size, rows
                number += len(rows)
