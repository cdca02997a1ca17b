"""Runs the trials of a study. Optuna chooses them, and stores them in an SQLite file."""

from __future__ import annotations

import contextlib
import functools
import math
import sqlite3
import statistics
import warnings
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from caffepg.errors import CaffePGError, log, optional_import
from caffepg.report import formatting
from caffepg.tuning.jobs import JobReport, Jobs
from caffepg.tuning.plan import Plan, options_of, suggested

STAGES = 4  # A trial below the median may be pruned after any stage but the first and the last.
_RANDOM_TRIALS, _UNPRUNED_TRIALS = 8, 4
_FAILURES = 5  # If the first trials all fail, this many show a fault of the env or the space.


class Trial(NamedTuple):
    number: int
    state: str  # complete, pruned or failed
    score: float  # the trial's latest score, or NaN
    options: dict[str, Any]


@contextlib.contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    """Turn an error of the database at `path` into one that names the file."""
    sqlalchemy, optuna = (optional_import(name, "tune") for name in ("sqlalchemy", "optuna"))
    try:
        yield
    except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        cause = getattr(error, "orig", None) or getattr(error.__cause__, "orig", error)
        raise CaffePGError(f"cannot use {path}: {cause}") from None


class Search:
    """An Optuna study, which is created at `path` or continued from there."""

    def __init__(self, plan: Plan, algorithm: Any, path: Path) -> None:
        self._algorithm = algorithm
        self._plan, self._optuna = plan, optional_import("optuna", "tune")
        optuna, self._states = self._optuna, self._optuna.trial.TrialState
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        # A URL would misread a path with ? or %, so the connection is made here.
        connect = functools.partial(sqlite3.connect, path, check_same_thread=False)
        storage = optuna.storages.RDBStorage("sqlite:///study.db", {"creator": connect})
        self._study = optuna.create_study(
            study_name="caffepg", storage=storage, direction="maximize", load_if_exists=True
        )
        # A trial that counts as running was killed, and is run again.
        for trial in self._study.get_trials(states=[self._states.RUNNING]):
            self._study.tell(trial.number, state=self._states.FAIL)
            self._study.enqueue_trial(trial.params)
        # With its earlier seed, the sampler of a continued study would repeat the first trials.
        seed = (plan.options["seed"] + len(self._study.trials)) % 2**32
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Optuna warns that constant_liar is experimental.
            self._study.sampler = optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=_RANDOM_TRIALS, constant_liar=True
            )

    def trials(self) -> list[Trial]:
        """Return the trials that have ended, without those that were killed."""
        found = []
        for trial in self._study.trials:
            state = "failed" if "failure" in trial.user_attrs else trial.state.name.lower()
            if state in ("complete", "pruned", "failed"):
                score = math.nan if trial.value is None else trial.value
                found.append(Trial(trial.number, state, score, options_of(trial.params)))
        return found

    def run(self, total: int, processes: int) -> None:
        """Run trials, at most `processes` at a time, until `total` trials have ended."""
        plan, running, ended = self._plan, {}, len(self.trials())
        with Jobs(self._algorithm, plan.env) as jobs:
            while ended < total:
                while len(jobs) < min(processes, total - ended):
                    trial = self._study.ask()
                    changes = suggested(trial, plan.space)
                    running[trial.number] = trial
                    runs = [plan.options_with(changes, index) for index in range(plan.seeds)]
                    jobs.start(trial.number, runs, STAGES)
                for report in jobs.reports():
                    outcome = self._record(running[report.key], report)
                    if outcome:
                        jobs.end(report.key)
                        ended += 1
                        log.info("%d of %d: trial %d %s", ended, total, report.key, outcome)

    def _record(self, trial: Any, report: JobReport) -> str | None:
        """Pass a report to Optuna. Return the trial's outcome if the trial ends, or else None."""
        if report.score is None:
            trial.set_user_attr("failure", report.failure)
            self._study.tell(trial, state=self._states.FAIL)
            states = [ended.state for ended in self.trials()]
            if len(states) >= _FAILURES and set(states) == {"failed"}:
                raise CaffePGError(
                    f"all {len(states)} trials have failed, the last with: {report.failure}"
                )
            return f"failed: {report.failure}"
        trial.report(report.score, report.stage)
        if report.stage == STAGES:
            self._study.tell(trial, report.score)
            return f"scores {formatting.shown(report.score)}"
        if self._is_below_median(report):
            self._study.tell(trial, state=self._states.PRUNED)
            return f"is pruned at {formatting.shown(report.score)}"
        return None

    def _is_below_median(self, report: JobReport) -> bool:
        """Compare a trial's latest score with those that complete trials had at the same stage.

        Optuna's MedianPruner would compare the best score so far, and so keep a run that collapses.
        """
        complete = self._study.get_trials(deepcopy=False, states=[self._states.COMPLETE])
        scores = [trial.intermediate_values[report.stage] for trial in complete]
        if report.stage == 1 or len(scores) < _UNPRUNED_TRIALS:
            return False
        return report.score < statistics.median(scores)
