"""Trains and scores runs in child processes.

Only the parent process writes to the study, so the study stays intact if any process is killed.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import traceback
from multiprocessing.connection import Connection, wait
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from caffepg import process
from caffepg.agent.evaluation import run_evaluation
from caffepg.envs.make import EnvOverrides
from caffepg.errors import CaffePGError, log
from caffepg.training.trainer import Trainer, in_memory


class JobReport(NamedTuple):
    """A job's score after one stage, or the reason why the job has failed."""

    key: Any  # identifies the job
    stage: int = 0  # counts from 1
    score: float | None = None  # the mean over the job's runs, at that stage
    failure: str | None = None


class Jobs(contextlib.AbstractContextManager):
    """The running jobs. A job is a process that trains several runs in stages and scores them."""

    def __init__(self, algorithm: str, env: str) -> None:
        self._algorithm, self._env = algorithm, env
        self._running: dict[Any, tuple[Any, Connection]] = {}

    def __len__(self) -> int:
        return len(self._running)

    def start(self, key: Any, runs: Sequence[Mapping[str, Any]], stages: int) -> None:
        """Start a job. `runs` has the options of each of the job's runs."""
        receiver, sender = multiprocessing.Pipe(duplex=False)
        arguments = (runs, stages, sender, os.getpid())
        child = multiprocessing.get_context("fork").Process(target=self._work, args=arguments)
        child.start()
        sender.close()
        self._running[key] = (child, receiver)

    def reports(self) -> Iterator[JobReport]:
        """Wait for at least one report, and yield all that are ready. Only `end` removes a job."""
        ready = wait([pipe for _, pipe in self._running.values()])
        for key, (child, pipe) in list(self._running.items()):
            if pipe in ready:
                try:
                    yield JobReport(key, *pipe.recv())
                except EOFError:
                    child.join()
                    yield JobReport(key, failure=f"its process died, with status {child.exitcode}")

    def end(self, key: Any) -> None:
        child, pipe = self._running.pop(key)
        child.kill()
        child.join()
        pipe.close()

    def __exit__(self, *_: Any) -> None:
        for key in list(self._running):
            self.end(key)

    def _work(
        self, runs: Sequence[Mapping[str, Any]], stages: int, pipe: Connection, parent: int
    ) -> None:
        """Train the runs side by side in the child, and send their mean score after each stage."""
        algorithm, env = self._algorithm, self._env
        signal.signal(signal.SIGINT, lambda *_: None)  # The parent handles Ctrl-C.
        process.follow_parent(parent, signal.SIGKILL)
        log.disabled = True  # The parent has tried these settings, and has logged their notices.
        try:
            with contextlib.ExitStack() as stack:
                trainers = [stack.enter_context(in_memory(algorithm, env, **run)) for run in runs]
                for stage in range(1, stages + 1):
                    scores = [_score(trainer, env, stage / stages) for trainer in trainers]
                    pipe.send((stage, sum(scores) / len(scores)))
        except Exception as error:
            cause = str(error) if isinstance(error, CaffePGError) else traceback.format_exc()
            pipe.send((0, None, cause))


def _score(trainer: Trainer, env: str, share: float) -> float:
    """Train until `share` of the run's steps are done, and return the mean evaluation return."""
    while trainer.steps < share * trainer.settings.steps and not trainer.finished:
        trainer.update()
    result = run_evaluation(trainer.agent.policy, env, trainer.eval_settings(), EnvOverrides())
    return float(result.returns.mean())
