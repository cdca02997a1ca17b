"""The training loop, which runs updates, records metrics, saves checkpoints and stops the run."""

from __future__ import annotations

import time
from pathlib import Path

from caffepg.errors import log
from caffepg.report.progress import Progress
from caffepg.runs.directory import RunWriter
from caffepg.runs.events import EventFile
from caffepg.runs.metrics import MetricsFile
from caffepg.training.trainer import Trainer, passed_multiple

_SECONDS_BETWEEN_SAVES = 10
_STOP = 2  # This vote outranks True, which asks for a checkpoint.
_SLOW_SAVE_SECONDS = 1
_TRAINING_PER_SAVE = 25  # Training goes on for at least this many times as long as a save took.


class TrainingLoop:
    """Runs a trainer's updates, and records them in the run directory. All MPI ranks run it.

    Args:
        trainer: The run's state in memory.
        writer: The writer of the run directory. Only rank 0 has a writer, and records anything.
        config_text: The config.yaml that goes into each checkpoint.
        verbose: Whether to show the progress.
    """

    def __init__(
        self, trainer: Trainer, writer: RunWriter | None, config_text: str, verbose: bool
    ) -> None:
        self._trainer, self._writer, self._config_text = trainer, writer, config_text
        self._events: EventFile | None = None
        self._progress: Progress | None = None
        self._saves_are_slow = False
        if writer:
            self._metrics = MetricsFile(writer, trainer.steps)
            trainer.stack.callback(self._metrics.close)
        if writer and trainer.settings.tensorboard:
            self._events = EventFile(writer.path.resolve() / "tensorboard", trainer.steps)
            trainer.stack.callback(self._events.close)
        if writer and verbose:
            self._progress = Progress(trainer.steps, trainer.settings.steps)
            trainer.stack.callback(self._progress.close)
        self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def run(self, received: list[int], new: bool) -> tuple[Path, int]:
        """Train until the run is finished, a callback returns False or a signal arrives.

        Args:
            received: The list to which `process.deferred_signals` appends a signal.
            new: Whether the run still needs its prototxt files and its first checkpoint.

        Returns:
            The run directory, and the number of the signal that stopped the run or else 0.
        """
        trainer, writer, allgather = self._trainer, self._writer, self._trainer.comm.allgather
        if new and writer:
            for name, text in trainer.agent.prototxts().items():
                writer.write(name, text)
        if new:
            self._save()
        every = trainer.settings.checkpoint_freq
        stop = trainer.finished or not trainer.may_start
        while not stop:
            before, metrics = trainer.steps, trainer.update(received)
            may_go_on = self._call_and_record(metrics) if metrics else True
            wants_stop = not may_go_on or bool(received)
            if every:
                wants_save = passed_multiple(every, before, trainer.steps)
            else:
                wants_save = writer is not None and time.monotonic() >= self._next_save
            # A new best model waits for the next regular checkpoint if checkpoints are slow.
            wants_save |= trainer.improved and writer is not None and not self._saves_are_slow
            # All ranks stop, or save, if any rank wants to.
            vote = max(allgather(_STOP if wants_stop else wants_save, "vote"))
            stop = vote == _STOP or trainer.finished
            if stop or vote:
                self._save()
        if self._progress:
            self._progress.close()
        trainer.agent.finish_advice()
        if writer and trainer.reached_target:
            scores = (trainer.evaluator.best_score, trainer.settings.target_score)
            log.info(
                "the run stops, since a mean return of %.6g has reached the target %g", *scores
            )
        trainer.callbacks.on_end()
        stopped_by = max(allgather(received[0] if received else 0, "signal"))
        return allgather(writer and writer.path, "path")[0], stopped_by

    def _call_and_record(self, metrics: dict[str, float]) -> bool:
        """Call the callbacks and record the metrics. Return whether the run may go on."""
        try:
            may_go_on = self._trainer.callbacks.on_update(metrics)
        except BaseException:
            self._record(metrics)
            if self._trainer.comm.size == 1:  # The update is complete, so it need not be lost.
                self._save()
            raise
        self._record(metrics)
        return may_go_on

    def _record(self, metrics: dict[str, float]) -> None:
        if self._writer:
            self._metrics.add(metrics)
        if self._events:
            self._events.add(metrics)
        if self._progress:
            self._progress.show(metrics)

    def _save(self) -> None:
        """Write a checkpoint, and set the time of the next. Every rank must call this method."""
        began, contents = time.monotonic(), self._trainer.to_files()
        if self._writer:
            contents["config.yaml"] = self._config_text.encode()
            self._metrics.sync()  # A checkpoint must never be ahead of the metrics.
            self._writer.save(self._trainer.steps, contents)
            now = time.monotonic()
            self._saves_are_slow = now - began > _SLOW_SAVE_SECONDS
            self._next_save = now + max(_SECONDS_BETWEEN_SAVES, _TRAINING_PER_SAVE * (now - began))
