"""A ring of past transitions. Observations stay raw, and images stay uint8."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from caffepg.data.rollout import Rollout


class Replay:
    """Columns are actions, rewards, terminated, obs/NAME, next_obs/NAME, and perhaps next_legal."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._added = capacity, 0
        self._columns: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, rollout: Rollout) -> None:
        rows = {
            "actions": rollout.actions,
            "rewards": rollout.rewards,
            "terminated": rollout.terminated,
        }
        for name, array in rollout.raw_obs.items():
            rows[f"obs/{name}"] = array[: len(rollout)]
            rows[f"next_obs/{name}"] = array[rollout.next_row]
        if rollout.legal is not None:
            rows["next_legal"] = rollout.legal[rollout.next_row]
        self._write(rows, np.arange(self._added, self._added + len(rollout)) % self.capacity)
        self._added += len(rollout)

    def _write(self, rows: Mapping[str, np.ndarray], places: np.ndarray) -> None:
        for name, array in rows.items():
            if name not in self._columns:
                self._columns[name] = np.zeros((self.capacity, *array.shape[1:]), array.dtype)
            self._columns[name][places] = array

    def sample(self, size: int, rng: np.random.Generator) -> dict[str, Any]:
        """`size` rows, with obs and next_obs as dicts by input."""
        rows = rng.integers(len(self), size=size)
        batch: dict[str, Any] = {"obs": {}, "next_obs": {}, "next_legal": None}
        for column, array in self._columns.items():
            kind, _, name = column.partition("/")
            (batch[kind] if name else batch)[name or kind] = array.take(rows, 0)
        return batch

    def state(self) -> dict[str, Any]:
        used = {name: array[: len(self)] for name, array in self._columns.items()}
        return {"added": self._added, "columns": used}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._added = state["added"]
        self._write(state["columns"], np.arange(len(self)))
