"""`caffepg tune` searches for good settings, and confirms the best trial on fresh seeds."""

from __future__ import annotations

import dataclasses
import math
import os
from typing import Any, Mapping

from caffepg import algorithms, files, machine, migrate, trust
from caffepg.algorithms.base import Algorithm
from caffepg.config import yamltext
from caffepg.config.options import whole_number
from caffepg.errors import CaffePGError, log, optional_import
from caffepg.runs import advice, directory
from caffepg.tuning import results
from caffepg.tuning.jobs import Jobs
from caffepg.tuning.plan import FORMAT_VERSION, Plan, planned
from caffepg.tuning.results import Study
from caffepg.tuning.search import Search, Trial, storage_errors

_PLAN = "study.yaml"


def tune(
    algorithm: str | type[Algorithm],
    env: str,
    *,
    out: str | os.PathLike[str] | None = None,
    trials: int = 30,
    seeds: int = 2,
    confirm: int = 5,
    space: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    config: str | os.PathLike[str] | None = None,
    preset: bool = True,
    trust_code: bool = False,
    **options: Any,
) -> Study:
    """Search for good settings with Optuna, and confirm the best trial on fresh seeds.

    The same call with the same `out` continues a study, and a higher `trials` extends it.

    Example:
        study = caffepg.tune("ppo", "FrozenLake-v1", steps=20_000, space={"gamma": [0.9, 0.99]})
        run = caffepg.train("ppo", "FrozenLake-v1", config=study.config)

    Args:
        algorithm: As for `train`.
        env: A Gymnasium id. A study has to name its env, so register an env of your own first.
        out: The study's directory. By default it is made under runs/.
        trials: The number of trials in all.
        seeds: The number of runs in each trial. The trial's score is their mean.
        confirm: The number of fresh seeds for the best trial, and for the untuned settings.
        space: For each option to search, a list of choices or a dict with "low", "high" and perhaps
            "log"; or the path of a YAML file with the same. By default it is the algorithm's own.
        jobs: The number of trials that run at a time; by default, one for each core.
        config: As for `train`.
        preset: As for `train`.
        trust_code: As for `train`.
        **options: Options of the algorithm that stay fixed, as for `train`.

    Returns:
        The trials and the best settings.

    Raises:
        CaffePGError: An argument is wrong, `out` holds another study or a damaged one, or no trial
            has completed.
    """
    with trust.trusting(trust_code):
        kind = algorithms.find(algorithm)
        plan = planned(kind, env, options, config, preset, space, seeds)
        return _run(plan, kind, out, trials, confirm, jobs)


def _run(plan: Plan, algorithm: Any, out: Any, trials: Any, confirm: Any, processes: Any) -> Study:
    """Start or continue the study in `out` until `trials` trials have ended, and write results."""
    trials, confirm = whole_number("trials", trials, 1), whole_number("confirm", confirm, 1)
    processes = whole_number("jobs", processes or machine.cpu_count(), 1)
    optional_import("optuna", "tune")
    optional_import("matplotlib", "tune")
    path = directory.as_path(out) if out else directory.fresh_path("tune", plan.algorithm, plan.env)
    if not (path / _PLAN).exists():
        directory.check_unused(path)
    with directory.open_writer(path) as writer, storage_errors(path / "study.db"):
        plan = _saved_plan(plan, writer)
        search = Search(plan, algorithm, writer.path.resolve() / "study.db")
        if (path / "trials.csv").exists() and not search.trials():
            raise CaffePGError(f"{path / 'study.db'} has lost the trials that trials.csv lists")
        log.info("searching %s in %s", ", ".join(plan.space), path)
        try:
            search.run(trials, processes)
            complete = [trial for trial in search.trials() if trial.state == "complete"]
            if not complete:
                raise CaffePGError("no trial has completed; ask for more trials")
            best = max(complete, key=lambda trial: trial.score)
            log.info("training trial %d and the untuned settings on fresh seeds", best.number)
            confirmed = _confirmation_scores(plan, algorithm, best, confirm, processes)
            found = Study(path, plan, search.trials(), best, confirmed)
        except KeyboardInterrupt:
            log.warning(
                "to continue the study, run the same command with --out %s", advice.argument(path)
            )
            raise
        results.write(found)
    return found


def _saved_plan(plan: Plan, writer: directory.RunWriter) -> Plan:
    """Save a new study's plan, or check `plan` against the study's. Return the study's plan.

    Trials of different plans could not be compared.
    """
    file, text = writer.path / _PLAN, yamltext.dump(dataclasses.asdict(plan))
    if not file.exists():
        writer.write(_PLAN, text)
        return plan
    saved, given = (yamltext.parse(yaml, str(file)) for yaml in (files.read_text(file), text))
    if not isinstance(saved, dict) or saved.get("format_version") not in range(
        1, FORMAT_VERSION + 1
    ):
        raise CaffePGError(f"{file} is damaged, or was written by a later caffepg")
    given = migrate.study_plan(given, saved)
    # An option that the saved plan lacks was added by a later release, and is not compared.
    options = given["options"]
    differing = [name for name, value in saved["options"].items() if options.get(name) != value]
    differing += [name for name in given if name != "options" and saved.get(name) != given[name]]
    if differing:
        raise CaffePGError(
            f"{writer.name} holds a study with another {', '.join(differing)}. Continue it with "
            "the command that began it, or choose another --out"
        )
    return Plan(**given)


def _confirmation_scores(
    plan: Plan, algorithm: Any, best: Trial, seeds: int, processes: int
) -> dict[str, list[float]]:
    """Return the scores of the best trial and of the initial settings on fresh seeds.

    The best of many trials owes some of its score to lucky seeds, so other seeds have to measure
    it.
    """
    changes = {"best": best.options, "before": {}}
    fresh = range(plan.seeds, plan.seeds + seeds)
    waiting = [(name, index) for name in changes for index in fresh]
    found: dict[tuple[str, int], float] = {}
    with Jobs(algorithm, plan.env) as jobs:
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
