"""A ring buffer of past transitions. It stores observations unnormalised, and images as uint8."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import numpy as np

from caffepg import limits
from caffepg.config.options import whole_number
from caffepg.data.rollout import Rollout
from caffepg.data.samples import Codecs, Samples
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats
from caffepg.spaces.observations import Inputs

_SCALAR_BYTES = 8 + 8 + 1  # a transition's action, reward and `terminated`


class Transitions(NamedTuple):
    """Transitions that were drawn from a replay buffer, with one row for each.

    Attributes:
        samples: The observations, and the actions that were taken.
        rewards: The rewards, with the shape (rows,).
        terminated: Whether the step led to a terminal state. A time limit does not count.
        next_samples: The observations that the steps led to. Their actions have no meaning.
    """

    samples: Samples
    rewards: np.ndarray
    terminated: np.ndarray
    next_samples: Samples


class ReplayBuffer:
    """Keeps the latest transitions for off-policy learning. `Agent.replay_buffer` makes one.

    The public interface is `add`, `sample` and `len`. A buffer can be part of an algorithm's
    `state()`.

    Args:
        capacity: The number of transitions to keep.
        codecs: The agent's encoders of observations and actions.
        normalized: Applies the agent's current observation normaliser.
        adopted: Checks that a rollout fits the agent, and returns it in the agent's encoding.
        rng: Draws the samples.

    Raises:
        CaffePGError: `capacity` is below 1, or the buffer would need too much RAM.
    """

    def __init__(
        self,
        capacity: int,
        codecs: Codecs,
        normalized: Callable[[Inputs], Inputs],
        adopted: Callable[[Rollout], Rollout],
        rng: np.random.Generator,
    ) -> None:
        self.capacity = whole_number("capacity", capacity, at_least=1)
        self._codecs, self._normalized, self._rng = codecs, normalized, rng
        self._adopted = adopted
        self._row_bytes = 2 * codecs.observations.row_bytes + codecs.actions.width + _SCALAR_BYTES
        size, advice = self.capacity * self._row_bytes, "lower buffer_size"
        limits.check("the replay buffer", size, limits.BUFFER_BYTES, "bytes", advice)
        self._added = 0
        # The keys, which checkpoints store, are actions, rewards, terminated, obs/NAME and
        # next_obs/NAME. Any action masks are under legal and next_legal.
        self._columns: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, rollout: Rollout) -> None:
        """Store a rollout's transitions. Once the buffer is full, they replace the oldest.

        Args:
            rollout: The result of `Agent.collect`.

        Raises:
            CaffePGError: `rollout` is not a rollout, or does not fit the agent.
        """
        if not isinstance(rollout, Rollout):
            raise CaffePGError(f"a replay buffer takes what collect returns, not {rollout!r:.80}")
        rollout, steps = self._adopted(rollout), len(rollout)
        rows = {
            "actions": rollout.raw_actions,
            "rewards": floats("rewards", rollout.rewards, (steps,)),
            "terminated": rollout.terminated,
        }
        for name, array in rollout.raw_inputs.items():
            rows[f"obs/{name}"], rows[f"next_obs/{name}"] = array[:steps], array[rollout.next_row]
        if (mask := rollout.action_mask) is not None:
            rows["legal"], rows["next_legal"] = mask[:steps], mask[rollout.next_row]
        self._write(rows, np.arange(self._added, self._added + steps) % self.capacity)
        self._added += steps

    def _write(self, rows: Mapping[str, np.ndarray], places: np.ndarray) -> None:
        for name, array in rows.items():
            if name not in self._columns:
                self._columns[name] = np.zeros((self.capacity, *array.shape[1:]), array.dtype)
            self._columns[name][places] = array

    def sample(self, size: int) -> Transitions:
        """Draw transitions uniformly, with replacement.

        Args:
            size: The number of transitions.

        Returns:
            `samples, rewards, terminated, next_samples`. The net's inputs in the samples are
                normalised with the current statistics.

        Raises:
            CaffePGError: The buffer is empty, or `size` is below 1 or too large.
        """
        size = whole_number("size", size, at_least=1)
        limits.check("a sample", size * self._row_bytes, limits.BUFFER_BYTES, "bytes")
        if not len(self):
            raise CaffePGError("the replay buffer is empty; add a rollout first")
        rows = self._rng.integers(len(self), size=size)
        drawn = {name: column.take(rows, 0) for name, column in self._columns.items()}

        def samples(prefix: str) -> Samples:
            raw = {name: drawn[f"{prefix}obs/{name}"] for name in self._codecs.observations.shapes}
            action_mask = drawn.get(f"{prefix}legal")
            return Samples(self._codecs, self._normalized(raw), raw, action_mask, drawn["actions"])

        return Transitions(samples(""), drawn["rewards"], drawn["terminated"], samples("next_"))

    def state(self) -> dict[str, Any]:
        """Report the buffer's contents, for a checkpoint.

        Returns:
            The capacity, the number of transitions ever added, and views of the rows in use.
        """
        used = {name: array[: len(self)] for name, array in self._columns.items()}
        return {"capacity": self.capacity, "added": self._added, "columns": used}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Fill an empty buffer from a checkpoint.

        Args:
            state: The result of `state` for a buffer with the same capacity.
        """
        self._added = state["added"]
        self._write(state["columns"], np.arange(len(self)))
