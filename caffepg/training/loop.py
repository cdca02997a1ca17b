"""The one training loop: update, record, checkpoint, and decide when to stop."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any, Callable, Dict, Optional

import numpy as np

from caffepg import files
from caffepg.backend import solver_spec
from caffepg.options import passed_multiple
from caffepg.runs.recorder import Recorder
from caffepg.training.trainer import Trainer

Callback = Optional[Callable[[Dict[str, float]], Any]]


@dataclasses.dataclass
class Loop:
    trainer: Trainer
    path: Path
    config_text: str
    verbose: bool
    stack: contextlib.ExitStack
    recorder: Recorder | None = None

    def run(self, callback: Callback, received: list[int], new: bool) -> int:
        """Train until done or told to stop. Returns the signal that stopped it, or 0."""
        trainer, settings = self.trainer, self.trainer.settings
        if trainer.comm.rank == 0:
            self._open(new)
        if new:
            self._save()
        every, stop = settings.checkpoint_freq, trainer.finished
        while not stop:
            before, metrics = trainer.steps, trainer.update()
            if self.recorder:
                self.recorder.add(metrics)
            try:
                answer = callback(metrics) if callback else None
            except BaseException:
                if trainer.comm.size == 1:  # the state is whole, so nothing need be lost
                    self._save()
                raise
            if every:
                due = passed_multiple(every, before, trainer.steps)
            else:
                due = self.recorder is not None and self.recorder.save_is_due()
            votes = (answer is False or answer is np.False_, due, max(received, default=0))
            asked, due, signal = map(max, zip(*trainer.comm.gather(votes)))
            stop = bool(asked or signal or trainer.finished)
            if stop or due or trainer.improved:
                self._save()
        return max(trainer.comm.gather(max(received, default=0)))

    def _open(self, new: bool) -> None:
        trainer, settings = self.trainer, self.trainer.settings
        if new:
            solver = solver_spec.text(trainer.learner.solver.param, net="train.prototxt")
            files.write_atomic(self.path / "net.prototxt", trainer.model.graph.text())
            files.write_atomic(self.path / "train.prototxt", trainer.learner.graph.text())
            files.write_atomic(self.path / "solver.prototxt", solver)
        shown = (settings.tensorboard, self.verbose)
        self.recorder = Recorder(self.path, trainer.steps, settings.steps, *shown)
        self.stack.callback(self.recorder.close)

    def _save(self) -> None:
        began, contents = time.monotonic(), self.trainer.to_files()
        if self.recorder:
            contents["config.yaml"] = self.config_text.encode()
            self.recorder.save(self.trainer.steps, contents, began)
