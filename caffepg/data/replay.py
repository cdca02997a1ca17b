"""A ring of past transitions. Observations stay raw, and images stay uint8."""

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
    samples: Samples
    rewards: np.ndarray
    terminated: np.ndarray
    next_samples: Samples  # the observations that they led to; its actions mean nothing


class ReplayBuffer:
    """`add`, `sample` and `len` are public. `agent.replay_buffer` makes one."""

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
        # actions, rewards, terminated, obs/NAME, next_obs/NAME, and perhaps legal and next_legal
        self._columns: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, rollout: Rollout) -> None:
        """Keep a rollout's transitions, in place of the oldest once the buffer is full."""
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
        if rollout.action_mask is not None:
            rows["legal"], rows["next_legal"] = (
                rollout.action_mask[:steps],
                rollout.action_mask[rollout.next_row],
            )
        self._write(rows, np.arange(self._added, self._added + steps) % self.capacity)
        self._added += steps

    def _write(self, rows: Mapping[str, np.ndarray], places: np.ndarray) -> None:
        for name, array in rows.items():
            if name not in self._columns:
                self._columns[name] = np.zeros((self.capacity, *array.shape[1:]), array.dtype)
            self._columns[name][places] = array

    def sample(self, size: int) -> Transitions:
        """`size` transitions, drawn uniformly with replacement."""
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
        used = {name: array[: len(self)] for name, array in self._columns.items()}
        return {"capacity": self.capacity, "added": self._added, "columns": used}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._added = state["added"]
        self._write(state["columns"], np.arange(len(self)))
