"""The one training loop: update, record, checkpoint, and decide when to stop."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from typing import Any, Callable, Dict, NamedTuple, Optional

import numpy as np

from caffepg.backend import solver_spec
from caffepg.backend.python_layers import as_written
from caffepg.errors import log
from caffepg.runs.owner import Owner
from caffepg.training import figures
from caffepg.training.recorder import Recorder
from caffepg.training.trainer import Trainer, passed_multiple

Callback = Optional[Callable[[Dict[str, float]], Any]]


class _Vote(NamedTuple):
    """What one rank asks for after an update. If any does, all do it."""

    stop: bool
    save: bool


@dataclasses.dataclass
class Loop:
    trainer: Trainer
    owner: Owner | None  # on rank 0
    config_text: str
    verbose: bool
    stack: contextlib.ExitStack
    recorder: Recorder | None = None
    unwritten: set[Any] = dataclasses.field(default_factory=set)  # the keys that were warned of

    def run(self, callback: Callback, received: list[int], new: bool) -> int:
        """Train until done or told to stop. Returns the signal that stopped it, or 0."""
        trainer, settings = self.trainer, self.trainer.settings
        if self.owner:
            self._open(self.owner, new)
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
            votes = trainer.comm.gather(
                _Vote(stop=asked_to_stop or bool(received), save=due), "vote"
            )
            stop = trainer.finished or any(vote.stop for vote in votes)
            if stop or trainer.improved or any(vote.save for vote in votes):
                self._save()
        own_signal = received[0] if received else 0
        return max(trainer.comm.gather(own_signal, "signal"))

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
            cause = figures.fault(name, shown[name])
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

    def _open(self, owner: Owner, new: bool) -> None:
        trainer, settings = self.trainer, self.trainer.settings
        if new:
            solver = solver_spec.text(trainer.parts.learner.solver.param, net="train.prototxt")
            owner.write("net.prototxt", as_written(trainer.parts.model.graph).text())
            owner.write("train.prototxt", as_written(trainer.parts.learner.graph).text())
            owner.write("solver.prototxt", solver)
        shown = (settings.tensorboard, self.verbose)
        self.recorder = Recorder(owner, trainer.steps, settings.steps, *shown)
        self.stack.callback(self.recorder.close)

    def _save(self) -> None:
        began, contents = time.monotonic(), self.trainer.to_files()
        if self.recorder:
            contents["config.yaml"] = self.config_text.encode()
            self.recorder.save(self.trainer.steps, contents, began)
