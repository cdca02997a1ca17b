"""Writing a run while it trains. Under MPI, only rank 0 has a recorder."""

from __future__ import annotations

import time
from typing import Any, Mapping

from caffepg.errors import optional_import
from caffepg.report.progress import Progress
from caffepg.runs.metrics import MetricsFile
from caffepg.runs.owner import Owner

_SECONDS_BETWEEN_SAVES = 10
_TRAINING_PER_SAVE = 20  # a large checkpoint may take this much less time than the training


class Recorder:
    def __init__(
        self, owner: Owner, step: int, steps: int, tensorboard: bool, verbose: bool
    ) -> None:
        self._owner = owner
        self._events: Any = None
        if tensorboard:  # purge_step hides what an interrupted run wrote after its checkpoint
            writer = optional_import("tensorboardX", "tensorboard").SummaryWriter
            self._events = writer(str(owner.path.resolve() / "tensorboard"), purge_step=step + 1)
        self._metrics = MetricsFile(owner, step)
        self._progress = Progress(step, steps) if verbose else None
        self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def add(self, metrics: Mapping[str, float]) -> None:
        self._metrics.add(metrics)
        if self._events:
            for key, value in metrics.items():
                self._events.add_scalar(key, value, metrics["time/total_timesteps"])
        if self._progress:
            self._progress.show(metrics)

    def save_is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, step: int, contents: Mapping[str, bytes], began: float) -> None:
        """`began` is when the packing of `contents` began, by `time.monotonic`."""
        self._metrics.sync()  # a checkpoint must never be ahead of the metrics
        self._owner.save(step, contents)
        now = time.monotonic()
        self._next_save = now + max(_SECONDS_BETWEEN_SAVES, _TRAINING_PER_SAVE * (now - began))

    def close(self) -> None:
        self._metrics.close()
        for part in (self._events, self._progress):
            if part:
                part.close()
