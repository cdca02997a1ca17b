"""The one training loop: update, record, checkpoint, and decide when to stop."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional

import numpy as np

from caffepg.backend.prototxt import solver_spec
from caffepg.backend.prototxt.python_layers import as_written
from caffepg.errors import log, optional_import
from caffepg.report.progress import Progress
from caffepg.runs.metrics import MetricsFile
from caffepg.runs.writer import RunWriter
from caffepg.training import checks
from caffepg.training.trainer import Trainer, passed_multiple

# Writing a run while it trains. Under MPI, only rank 0 has a recorder.

_SECONDS_BETWEEN_SAVES = 10
_TRAINING_PER_SAVE = 20  # a large checkpoint may take this much less time than the training


class Recorder:
    def __init__(
        self, writer: RunWriter, step: int, steps: int, tensorboard: bool, verbose: bool
    ) -> None:
        self._writer = writer
        self._events: Any = None
        if tensorboard:  # purge_step hides what an interrupted run wrote after its checkpoint
            tensorboardx = optional_import("tensorboardX", "tensorboard")
            folder = str(writer.path.resolve() / "tensorboard")
            self._events = tensorboardx.SummaryWriter(folder, purge_step=step + 1)
        self._metrics = MetricsFile(writer, step)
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
        self._writer.save(step, contents)
        now = time.monotonic()
        self._next_save = now + max(_SECONDS_BETWEEN_SAVES, _TRAINING_PER_SAVE * (now - began))

    def close(self) -> None:
        self._metrics.close()
        for part in (self._events, self._progress):
            if part:
                part.close()


Callback = Optional[Callable[[Dict[str, float]], Any]]


class _Request(NamedTuple):
    """What one rank asks for after an update. If any does, all do it."""

    stop: bool
    save: bool


@dataclasses.dataclass
class TrainingLoop:
    trainer: Trainer
    writer: RunWriter | None  # on rank 0
    config_text: str
    verbose: bool
    stack: contextlib.ExitStack
    recorder: Recorder | None = None
    unwritten: set[Any] = dataclasses.field(default_factory=set)  # the keys that were warned of

    def run(self, callback: Callback, received: list[int], new: bool) -> int:
        """Train until done or told to stop. Returns the signal that stopped it, or 0."""
        trainer, settings = self.trainer, self.trainer.settings
        if self.writer:
            self._open(self.writer, new)
        if new:
            self._save()
        every, stop = settings.checkpoint_freq, trainer.finished
        while not stop:
            before, metrics = trainer.steps, trainer.update(received)
            answer = self._show_and_record(metrics, callback)
            if every:
                due = passed_multiple(every, before, trainer.steps)
            else:
                due = self.recorder is not None and self.recorder.save_is_due()
            asked_to_stop = answer is False or answer is np.False_
            votes = trainer.comm.allgather(
                _Request(stop=asked_to_stop or bool(received), save=due), "vote"
            )
            stop = trainer.finished or any(vote.stop for vote in votes)
            if stop or trainer.improved or any(vote.save for vote in votes):
                self._save()
        own_signal = received[0] if received else 0
        return max(trainer.comm.allgather(own_signal, "signal"))

    def _show_and_record(self, metrics: dict[str, float], callback: Callback) -> Any:
        """Returns the callback's answer. The keys that it adds are recorded too."""
        shown = dict(metrics)
        try:
            answer = callback(shown) if callback else None
        except BaseException:
            self._record(metrics)
            if self.trainer.comm.size == 1:  # the state is whole, so nothing need be lost
                self._save()
            raise
        for name in [name for name in shown if name not in metrics]:
            cause = checks.fault(name, shown[name])
            if not cause:
                metrics[name] = float(shown[name])
            elif name not in self.unwritten:
                self.unwritten.add(name)
                log.warning("a key that the callback has added is not written: %s", cause)
        self._record(metrics)
        return answer

    def _record(self, metrics: dict[str, float]) -> None:
        if self.recorder:
            self.recorder.add(metrics)

    def _open(self, writer: RunWriter, new: bool) -> None:
        trainer, settings = self.trainer, self.trainer.settings
        if new:
            solver = solver_spec.text(
                trainer.components.learner.optimizer.solver.param, net="train.prototxt"
            )
            writer.write("net.prototxt", as_written(trainer.components.model.graph).text())
            writer.write(
                "train.prototxt", as_written(trainer.components.learner.network.graph).text()
            )
            writer.write("solver.prototxt", solver)
        shown = (settings.tensorboard, self.verbose)
        self.recorder = Recorder(writer, trainer.steps, settings.steps, *shown)
        self.stack.callback(self.recorder.close)

    def _save(self) -> None:
        began, contents = time.monotonic(), self.trainer.to_files()
        if self.recorder:
            contents["config.yaml"] = self.config_text.encode()
            self.recorder.save(self.trainer.steps, contents, began)
