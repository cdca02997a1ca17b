"""Trains and scores runs in child processes.

Each run has a process of its own, so its envs live as they do under `train`. Only the parent
process writes to the study, so the study stays intact if any process is killed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import traceback
from multiprocessing.connection import Connection, wait
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from caffepg.envs import children
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError, log
from caffepg.training.opening import in_memory


class JobReport(NamedTuple):
    """A job's score after one stage, or the reason why the job has failed."""

    key: Any  # identifies the job
    stage: int = 0  # counts from 1
    score: float | None = None  # the mean over the job's runs, at that stage
    failure: str | None = None


@dataclasses.dataclass
class _Job:
    runs: list[children.Child]
    stage: int = 1
    scores: list[float] = dataclasses.field(default_factory=list)  # of this stage so far

    @property
    def current(self) -> children.Child:
        return self.runs[len(self.scores)]

    def go_on(self) -> None:
        with contextlib.suppress(OSError):  # `reports` finds a dead process.
            self.current.pipe.send(self.stage)


class Jobs(contextlib.AbstractContextManager):
    """The running jobs. A job trains several runs in stages, and one of its runs at a time."""

    def __init__(self, algorithm: Any, env: str) -> None:
        self._algorithm, self._env = algorithm, env
        self._running: dict[Any, _Job] = {}

    def __len__(self) -> int:
        return len(self._running)

    def start(self, key: Any, runs: Sequence[Mapping[str, Any]], stages: int) -> None:
        """Start a job. `runs` has the options of each of the job's runs."""
        job = self._running[key] = _Job([])
        for options in runs:
            needs = EnvSource(self._env).with_options(options).needs(options["eval_env"])
            work = functools.partial(_work, self._algorithm, self._env, options, stages)
            job.runs.append(children.Child(work, needs))
        job.go_on()

    def reports(self) -> Iterator[JobReport]:
        """Wait for a run to finish a stage, and yield the reports that are then complete.

        A job goes on with its next stage unless the caller calls `end` on getting its report.
        """
        ready = wait([job.current.pipe for job in self._running.values()])
        for key, job in list(self._running.items()):
            if job.current.pipe not in ready:
                continue
            try:
                score, failure = job.current.pipe.recv()
            except (EOFError, OSError):
                failure = f"its process died ({job.current.cause_of_death()})"
            if failure:
                yield JobReport(key, failure=failure)
                continue
            job.scores.append(score)
            if len(job.scores) == len(job.runs):
                yield JobReport(key, job.stage, sum(job.scores) / len(job.scores))
                job.stage, job.scores = job.stage + 1, []
            if key in self._running:
                job.go_on()

    def end(self, key: Any) -> None:
        children.close(self._running.pop(key).runs, children.SECONDS_TO_CLOSE)

    def __exit__(self, *_: Any) -> None:
        runs = [run for job in self._running.values() for run in job.runs]
        self._running.clear()
        children.close(runs, children.SECONDS_TO_CLOSE)


def _work(
    algorithm: Any, env: str, options: Mapping[str, Any], stages: int, pipe: Connection
) -> None:
    """Train one run up to each stage that the parent asks for, and send its score or a failure."""
    log.disabled = True  # The parent has tried these settings, and has logged their notices.

    def check_parent() -> None:
        if pipe.poll():  # During a stage, the parent can only have closed the pipe.
            raise _Ended

    def next_stage() -> int:
        try:
            return pipe.recv()
        except (EOFError, OSError):
            raise _Ended from None

    try:
        stage, has_stopped = next_stage(), False
        with in_memory(algorithm, env, **options) as trainer:
            while True:
                goal = stage / stages * trainer.settings.steps
                while trainer.steps < goal and not (trainer.finished or has_stopped):
                    metrics = trainer.update()
                    has_stopped = bool(metrics) and not trainer.callbacks.on_update(metrics)
                    check_parent()
                with contextlib.closing(trainer.evaluator) as evaluator:
                    score = float(evaluator.play().returns.mean())
                if stage == stages:
                    trainer.callbacks.on_end()
                pipe.send((score, None))
                stage = next_stage()
    except _Ended:
        pass
    except Exception as error:
        cause = str(error) if isinstance(error, CaffePGError) else traceback.format_exc()
        with contextlib.suppress(OSError):
            pipe.send((None, cause))


class _Ended(Exception):
    """The parent has ended the job."""
