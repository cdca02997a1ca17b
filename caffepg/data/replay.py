"""A ring buffer of past transitions. It stores the env's own values, and each frame once."""

from __future__ import annotations

import math
import threading
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
from numpy.typing import ArrayLike

from caffepg import kernels, limits, machine, process, tracing
from caffepg.config.options import whole_number
from caffepg.config.settings import AgentSettings
from caffepg.data.compact import Compact
from caffepg.data.frames import Frames
from caffepg.data.large_array import LargeArray, in_chunks
from caffepg.data.rollout import Rollout
from caffepg.data.samples import Samples
from caffepg.envs.normalizers import RewardNormalizer
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats, fraction, shaped, singles
from caffepg.spaces.compatibility import Codecs
from caffepg.spaces.observations import Inputs

_SCALAR_BYTES = 4 + 1 + 8  # These hold a transition's reward, `terminated` and `following`.
_SHARE_OF_RAM = 0.75  # The rest is left for the process, and for reading a checkpoint.


class _Fields(NamedTuple):
    samples: Samples
    rewards: np.ndarray
    terminated: np.ndarray
    next_samples: Samples


class Transitions(_Fields):
    """Transitions from a replay buffer, with a row for each. It unpacks as its first four fields.

    Attributes:
        samples: The observations, and the actions that were taken.
        rewards: The discounted sum of the rewards of up to `n_steps` steps, with the shape (rows,).
        terminated: Whether those steps led to a terminal state. A time limit does not count.
        next_samples: The observations that those steps led to. Their actions have no meaning.
        discounts: γ to the power of the number of those steps, for the value of `next_samples`.
        indices: The place of each transition in the buffer.
    """

    discounts: np.ndarray
    indices: np.ndarray
    _traced_fields = (*_Fields._fields, "discounts", "indices")


class ReplayContext(NamedTuple):
    """What a replay buffer needs of its agent."""

    settings: AgentSettings
    codecs: Codecs
    normalized: Callable[[Inputs], Inputs]  # It applies the current observation normaliser.
    reencode: Callable[
        [Rollout], Rollout
    ]  # It checks a rollout, and gives it the agent's encoding.
    reward_normalizer: RewardNormalizer | None
    rng: np.random.Generator
    ranks: int


@tracing.recordable("sample")
class ReplayBuffer:
    """Keeps the latest transitions for off-policy learning. `Agent.replay_buffer` makes one.

    The public interface is `add`, `sample` and `len`. A buffer can be part of an algorithm's
    `state()`. Under MPI each rank has its own buffer, with its share of the capacity.

    Args:
        capacity: The number of transitions to keep, over all ranks.
        renormalize: Whether to normalise rewards when they are drawn, and not when they are added.
        context: The parts of the agent.

    Raises:
        CaffePGError: `capacity` is below 1, or the buffer would need too much RAM.
    """

    def __init__(self, capacity: int, renormalize: bool | None, context: ReplayContext) -> None:
        self.capacity, self._context = whole_number("capacity", capacity, at_least=1), context
        self._size = math.ceil(self.capacity / context.ranks)
        if renormalize is None:
            renormalize = bool(context.reward_normalizer and context.reward_normalizer.is_linear)
        self._rewards = context.reward_normalizer if renormalize else None
        observations, actions = context.codecs
        self._frames = {
            name: Frames(shape, np.float32 if name in observations.float_images else np.uint8)
            for name, shape in observations.shapes.items()
            if name in observations.images
        }
        self._compact = {
            name: Compact(observations, name)
            for name in observations.shapes
            if name not in self._frames
        }
        step_bytes = _SCALAR_BYTES + 8 * actions.entries + 2 * actions.mask_width
        self._sample_bytes = step_bytes + 2 * observations.row_bytes
        for name in observations.shapes:
            if name in self._frames:  # The first of four axes counts stacked frames.
                stacks = math.prod(observations.spaces[name].shape[:-3])
                stacked = max(context.settings.frame_stack, stacks)
                step_bytes += self._frames[name].bytes_per_step(stacked)
            else:
                step_bytes += 2 * self._compact[name].row_bytes
        limit = int(_SHARE_OF_RAM * machine.ram_bytes())
        advice = f"that is {_SHARE_OF_RAM:.0%} of the RAM that may be used. Lower buffer_size"
        limits.check("the replay buffer", self._size * step_bytes, limit, "bytes", advice)

        # The keys, which checkpoints store, are actions, rewards, terminated, obs/NAME and
        # next_obs/NAME. Any action masks are under legal and next_legal. The column `following`
        # has the number of the episode's next transition, or -1. Transitions are numbered from 0.
        self._columns: dict[str, np.ndarray] = {}
        self._added, self._lock = 0, threading.RLock()
        self._locks = [self._lock]
        self._layout = 0  # It counts the changes of `_columns`, which outdate any recording.
        self._unfinished: dict[int, int] = {}  # It has the latest transition of such slots.
        self._clock = -1  # The latest rollout ended at this step of the collector.

    def __len__(self) -> int:
        return min(self._added, self._size)

    def add(self, rollout: Rollout) -> np.ndarray:
        """Store a rollout's transitions. Once the buffer is full, they replace the oldest.

        Args:
            rollout: The result of `Agent.collect`.

        Returns:
            The index at which each transition has been stored.

        Raises:
            CaffePGError: `rollout` is not a rollout, or does not fit the agent.
        """
        if not isinstance(rollout, Rollout):
            raise CaffePGError(f"a replay buffer takes what collect returns, not {rollout!r:.80}")
        with self._lock:
            return self._append(self._rows_of(rollout), len(rollout.next_row))

    def _rows_of(self, rollout: Rollout) -> dict[str, np.ndarray]:
        is_own = rollout.codecs is self._context.codecs
        if not is_own:
            rollout = self._context.reencode(rollout)
        next_row = rollout.next_row
        steps = len(next_row)
        rewards = rollout.rewards
        if self._rewards and rollout.normalization:  # What an algorithm has added is kept.
            raw, normalized, factor = rollout.normalization
            added = shaped("rewards", rewards, (steps,)) - normalized
            rewards = raw + added / factor if np.count_nonzero(added) else raw
        rows = {
            "actions": rollout.raw_actions,
            "rewards": singles("rewards", rewards, (steps,)),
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
        return rows

    def _linked(self, rollout: Rollout, is_own: bool) -> np.ndarray:
        """Return a rollout's column `following`, and join it to the episodes that it continues."""
        before = self._unfinished if is_own and rollout.clocks[0] == self._clock else {}
        self._unfinished = {}
        self._clock = rollout.clocks[1] if is_own else -1
        added = self._added
        following = np.arange(added + 1, added + 1 + len(rollout.next_row))
        for (slot, start, length, _), from_start in zip(rollout.pieces, rollout.from_start):
            earlier = -1 if from_start else before.get(slot, -1)
            if earlier >= 0 and earlier >= added - self._size:
                self._columns["following"][earlier % self._size] = added + start
            following[start + length - 1] = -1
            self._unfinished[slot] = added + start + length - 1
        return following

    def _append(self, rows: Mapping[str, np.ndarray], count: int) -> np.ndarray:
        first = self._added % self._size
        indices = np.arange(first, first + count)
        if not kernels.append(self._columns, rows, first):
            indices %= self._size
            for name, array in rows.items():
                self._store(name, indices, array)
        self._added += count
        return indices

    def _store(self, name: str, places: Any, array: np.ndarray) -> None:
        column = self._columns.get(name)
        if column is None:
            column = self._columns[name] = self._new_column(name, array)
            self._layout += 1
        elif array.itemsize > column.itemsize and "obs/" in name:  # A value has left its space.
            column = self._columns[name] = column.astype(array.dtype)
            self._layout += 1
        column[places] = array

    def _new_column(self, name: str, like: np.ndarray) -> np.ndarray:
        # A transition that was stored without a mask allows every action.
        fill: Any = np.ones if name in ("legal", "next_legal") else np.zeros
        try:
            return fill((self._size, *like.shape[1:]), like.dtype)
        except MemoryError:
            raise CaffePGError(
                "the replay buffer does not fit into the RAM that is left. Give the process more "
                "memory, or start a run with a lower buffer_size"
            ) from None

    @process.takes_turns
    def sample(
        self,
        size: int | None = None,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        indices: ArrayLike | None = None,
    ) -> Transitions:
        """Draw transitions uniformly and with replacement, or take those at given indices.

        Args:
            size: The number of transitions. Under MPI each rank draws its share of them.
            n_steps: The length of the n-step return. It is cut short at the end of an episode, and
                at the latest step that has been added.
            gamma: The discount; by default, the agent's option.
            indices: In place of `size`, the indices to take, as a prioritised replay chooses them.

        Returns:
            `samples, rewards, terminated, next_samples`, with the attributes `discounts` and
                `indices`. The net's inputs are normalised with the current statistics.

        Raises:
            CaffePGError: The buffer is empty, or an argument is out of range.
        """
        context = self._context
        first = last = self._chosen(size, indices)
        gamma = context.settings.gamma if gamma is None else fraction("gamma", gamma)
        tracing.watch(context.settings, "gamma")
        tracing.watch(self, "_layout")
        rewards = self._rewards_at(first)
        discounts = np.ones(len(first)) * gamma
        for _ in range(whole_number("n_steps", n_steps, at_least=1) - 1):
            following = self._rows(last, "following")["following"]
            goes_on = following >= 0
            last = np.where(goes_on, following % self._size, last)
            rewards += goes_on * discounts * self._rewards_at(last)
            discounts = np.where(goes_on, discounts * gamma, discounts)

        ends = self._rows(last, "terminated", *self._keys("next_"))
        starts = self._rows(first, "actions", *self._keys(""))
        samples = self._samples("", first, starts, starts["actions"])
        next_samples = self._samples("next_", last, ends, starts["actions"])
        drawn = Transitions(samples, rewards, ends["terminated"], next_samples)
        drawn.discounts = discounts
        drawn.indices = first
        return drawn

    def _keys(self, prefix: str) -> list[str]:
        """Return the columns with the observations or the next ones, but for those of images."""
        keys = [f"{prefix}obs/{name}" for name in self._compact]
        return [*keys, f"{prefix}legal"] if "legal" in self._columns else keys

    def _rows(self, rows: np.ndarray, *keys: str) -> dict[str, np.ndarray]:
        return tracing.call(kernels.read, {key: self._columns[key] for key in keys}, rows)

    def _samples(self, prefix: str, rows: np.ndarray, read: Inputs, actions: np.ndarray) -> Samples:
        context = self._context
        raw = {}
        for name in context.codecs.observations.shapes:
            key = f"{prefix}obs/{name}"
            if name in self._frames:
                raw[name] = tracing.call(self._frames[name].images, self._columns[key], rows)
            else:
                raw[name] = self._compact[name].unpacked(read[key])
        mask = read.get(f"{prefix}legal")
        return Samples(context.codecs, context.normalized(raw), raw, mask, actions)

    def _chosen(self, size: Any, indices: Any) -> np.ndarray:
        if indices is None:
            size = math.ceil(whole_number("size", size, at_least=1) / self._context.ranks)
            limits.check("a sample", size * self._sample_bytes, limits.BUFFER_BYTES, "bytes")
        elif size is not None:
            raise CaffePGError("sample takes either a size or indices")
        if not self._added:
            raise CaffePGError("the replay buffer is empty; add a rollout first")
        return tracing.call(self._drawn, size) if indices is None else self._checked(indices)

    def _drawn(self, size: int) -> np.ndarray:
        return kernels.integers(self._context.rng, min(self._added, self._size), size)

    @tracing.as_one_call
    def _checked(self, indices: Any) -> np.ndarray:
        given = floats("indices", indices, (np.size(indices),))
        if not len(given) or ((given < 0) | (given >= len(self)) | (given % 1 != 0)).any():
            raise CaffePGError(f"indices must be some whole numbers from 0 to {len(self) - 1}")
        return given.astype(np.intp)

    def _rewards_at(self, rows: np.ndarray) -> np.ndarray:
        rewards = self._rows(rows, "rewards")["rewards"].astype(float)
        if self._rewards:
            return self._rewards.scaled(rewards) * self._context.settings.reward_scale
        return rewards

    def state(self) -> dict[str, Any]:
        """Report the buffer's contents, for a checkpoint. This is not public.

        Returns:
            Plain data, in which the columns are not copied.
        """
        used = {name: array[: len(self)] for name, array in self._columns.items()}
        frames = {
            name: own.packed(np.stack([used.pop(f"obs/{name}"), used.pop(f"next_obs/{name}")], 1))
            for name, own in self._frames.items()
            if used
        }
        return {
            "capacity": self.capacity,
            **({"renormalize": True} if self._rewards else {}),
            "is_compact": True,
            "added": self._added,
            "columns": {name: LargeArray.of(array) for name, array in used.items()},
            "frames": frames,
            "unfinished": list(self._unfinished.items()),
            "clock": self._clock,
        }

    def restore(self, states: Sequence[Mapping[str, Any]], rank: int) -> None:
        """Fill an empty buffer from a checkpoint, a few rows at a time. This is not public.

        Args:
            states: Each rank's result of `state`. If the number of ranks has changed, this rank
                takes its share of each.
            rank: This rank.
        """
        ranks = self._context.ranks
        if len(states) == ranks:
            state = states[rank]
            self._load(state, range(max(state["added"] - self._size, 0), state["added"]), 0)
            self._added = state["added"]
            self._clock = state["clock"]
            self._unfinished = dict(state["unfinished"])
            return
        for turn, state in enumerate(states, rank):
            count = len(state["columns"].get("rewards", ()))
            oldest, part = state["added"] - count, turn % ranks
            numbers = range(oldest + count * part // ranks, oldest + count * (part + 1) // ranks)
            self._load(state, numbers, self._added - numbers.start)
            self._added += len(numbers)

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
                yield (np.arange(len(rows)) + number + shift) % self._size, rows
                number += len(rows)
