"""`caffepg tune` searches for good settings, and confirms the best trial on fresh seeds."""

from __future__ import annotations

import dataclasses
import math
import os
import shlex
from typing import Any

from caffepg import files
from caffepg.config import yamltext
from caffepg.config.options import whole_number
from caffepg.errors import CaffePGError, log, optional_import
from caffepg.runs import directory
from caffepg.tuning import results
from caffepg.tuning.jobs import Jobs
from caffepg.tuning.plan import FORMAT_VERSION, Plan
from caffepg.tuning.results import Results
from caffepg.tuning.search import Search, Trial

_PLAN = "study.yaml"


def run(plan: Plan, out: Any, trials: Any, confirm: Any, processes: Any = None) -> Results:
    """Start or continue the study in `out` until `trials` trials have ended, and write results.

    The best trial and the initial settings are then each trained on `confirm` fresh seeds. At most
    `processes` jobs run at a time; the default is one for each core.
    """
    trials, confirm = whole_number("trials", trials, 1), whole_number("confirm", confirm, 1)
    processes = whole_number("jobs", processes or len(os.sched_getaffinity(0)), 1)
    optional_import("optuna", "tune")
    optional_import("matplotlib", "tune")
    path = directory.as_path(out) if out else directory.fresh_path("tune", plan.algorithm, plan.env)
    if not (path / _PLAN).exists():
        directory.check_unused(path)
    with directory.open_writer(path) as writer:
        _save_or_check_plan(plan, writer)
        search = Search(plan, writer.path.resolve() / "study.db")
        log.info("searching %s in %s", ", ".join(plan.space), path)
        try:
            search.run(trials, processes)
            complete = [trial for trial in search.trials() if trial.state == "complete"]
            if not complete:
                raise CaffePGError("no trial has completed; ask for more trials")
            best = max(complete, key=lambda trial: trial.score)
            log.info("training trial %d and the settings from before on fresh seeds", best.number)
            confirmed = _confirmation_scores(plan, best, confirm, processes)
            found = Results(path, plan, search.trials(), best, confirmed)
        except KeyboardInterrupt:
            log.warning("the same command goes on, with --out %s", shlex.quote(str(path)))
            raise
        results.write(found)
    return found


def _save_or_check_plan(plan: Plan, writer: directory.RunWriter) -> None:
    """Save a new study's plan, or check that `plan` is the plan of the existing study.

    Trials of different plans could not be compared.
    """
    file, text = writer.path / _PLAN, yamltext.dump(dataclasses.asdict(plan))
    if not file.exists():
        writer.write(_PLAN, text)
        return
    saved, given = (yamltext.parse(yaml, str(file)) for yaml in (files.read_text(file), text))
    if not isinstance(saved, dict) or saved.get("format_version") != FORMAT_VERSION:
        raise CaffePGError(f"{file} is damaged, or of a later caffepg")
    # An option that the saved plan lacks was added by a later release, and is not compared.
    options = given["options"]
    differing = [name for name, value in saved["options"].items() if options.get(name) != value]
    differing += [name for name in given if name != "options" and saved.get(name) != given[name]]
    if differing:
        raise CaffePGError(
            f"{writer.name} holds a study with another {', '.join(differing)}. Go on with the "
            "command that began it, or choose another --out"
        )


def _confirmation_scores(
    plan: Plan, best: Trial, seeds: int, processes: int
) -> dict[str, list[float]]:
    """Return the scores of the best trial and of the initial settings on fresh seeds.

    The best of many trials owes some of its score to lucky seeds, so other seeds have to measure
    it.
    """
    changes = {"best": best.options, "before": {}}
    fresh = range(plan.seeds, plan.seeds + seeds)
    waiting = [(name, index) for name in changes for index in fresh]
    found: dict[tuple[str, int], float] = {}
    with Jobs(plan.algorithm, plan.env) as jobs:
        while waiting or len(jobs):
            while waiting and len(jobs) < processes:
                name, index = key = waiting.pop(0)
                jobs.start(key, [plan.options_with(changes[name], index)], stages=1)
            for report in jobs.reports():
                jobs.end(report.key)
                if report.score is None:
                    log.warning("a run on a fresh seed has failed: %s", report.failure)
                found[report.key] = math.nan if report.score is None else report.score
    return {name: [found[name, index] for index in fresh] for name in changes}
