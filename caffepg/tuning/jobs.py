"""Training and scoring in other processes. Only the parent touches the study, so a kill of any of
them leaves it whole."""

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
from caffepg.envs.overrides import EnvOverrides
from caffepg.errors import CaffePGError, log
from caffepg.training.trainer import Trainer, in_memory


class JobReport(NamedTuple):
    key: Any  # of its job
    stage: int = 0  # from 1
    score: float | None = None  # the mean over the job's runs, at that stage
    failure: str | None = None


class Jobs(contextlib.AbstractContextManager):
    """A job trains several runs side by side, and scores them after each of its stages."""

    def __init__(self, algorithm: str, env: str) -> None:
        self._task = (algorithm, env)
        self._running: dict[Any, tuple[Any, Connection]] = {}

    def __len__(self) -> int:
        return len(self._running)

    def start(self, key: Any, runs: Sequence[Mapping[str, Any]], stages: int) -> None:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        arguments = (*self._task, runs, stages, theirs, os.getpid())
        child = multiprocessing.get_context("fork").Process(target=_work, args=arguments)
        child.start()
        theirs.close()
        self._running[key] = (child, ours)

    def reports(self) -> Iterator[JobReport]:
        """Waits for some. A job stays until it is ended."""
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
    algorithm: str,
    env: str,
    runs: Sequence[Mapping[str, Any]],
    stages: int,
    pipe: Connection,
    parent: int,
) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # it is the parent's to handle
    process.follow_parent(parent, signal.SIGKILL)
    log.disabled = True  # the parent has tried these settings, and said what there is to say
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
    while trainer.steps < share * trainer.settings.steps and not trainer.finished:
        trainer.update()
    result = run_evaluation(trainer.agent.policy, env, trainer.eval_settings(), EnvOverrides())
    return float(result.returns.mean())
