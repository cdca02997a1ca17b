"""Writes and prints the results of a study: best.yaml, trials.csv, trials.png and a table."""

from __future__ import annotations

import csv
import io
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caffepg import files, own_files
from caffepg.config import config_file, yamltext
from caffepg.report import formatting, plots
from caffepg.runs import advice
from caffepg.tuning.plan import Plan
from caffepg.tuning.search import Trial

_SHOWN = 5  # the number of trials in the printed table
_CONFIRMED_LINES = [("best", "the best", "C2"), ("before", "the settings from before", "C3")]


class Study(NamedTuple):
    """The result of `tune`.

    Attributes:
        path: The study's directory.
        plan: What has been searched. This is not public.
        trials: The trials that have ended. Each has a `number`, a `state` ("complete", "pruned" or
            "failed"), a `score` and its `options`.
        best: The complete trial with the highest score.
        confirmed: The scores on fresh seeds, under "best" and under "before" for the initial
            settings.
    """

    path: Path
    plan: Plan
    trials: list[Trial]
    best: Trial
    confirmed: dict[str, list[float]]

    @property
    def config(self) -> Path:
        """The config file with all settings of the best trial, which `train` takes."""
        return self.path / "best.yaml"

    def conclusion(self) -> list[str]:
        """Return the lines that compare the best trial with the initial settings."""
        best, before = (np.array(self.confirmed[key]) for key in ("best", "before"))
        shown = [formatting.with_deviation(side.mean(), side.std()) for side in (best, before)]
        lines = [
            f"Trial {self.best.number} scored {formatting.shown(self.best.score)} in the search.",
            f"On {len(best)} fresh seeds it scores {shown[0]}.",
            f"The untuned settings score {shown[1]} there.",
        ]
        if not best.mean() > before.mean():
            lines.append("So the search has found nothing better.")
        return lines


def write(results: Study) -> None:
    """Write the result files into the study's directory."""
    plan = results.plan
    head = {
        "format_version": config_file.FORMAT_VERSION,
        "algorithm": plan.algorithm,
        "env": plan.env,
    }
    comments = "".join(f"# {line}\n" for line in results.conclusion())
    config = yamltext.dump({**head, **plan.options_with(results.best.options)})

    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["trial", "state", "score", *plan.space])
    for number, state, score, options in results.trials:
        values = [options[name] for name in plan.space]
        cells = [files.to_cell(x) if isinstance(x, str) else x for x in values]
        writer.writerow([number, state, score, *cells])
    contents = {
        results.config.name: (comments + config).encode(),
        "trials.csv": table.getvalue().encode(),
        "trials.png": plots.encoded(_plot(results), "png"),
    }
    own_files.write(results.path, contents)


def _plot(results: Study) -> Any:
    """Return a figure of the scores against the trial number, and against each searched option."""
    plan, space = results.plan, results.plan.space
    trials = [trial for trial in results.trials if trial.state != "failed"]
    lines = math.ceil(len(space) / 4)
    figure = plots.figure(11, 3.2 + 2 * lines)
    grid = figure.add_gridspec(1 + lines, 4, height_ratios=[1.6] + [1] * lines)

    def scatter(axes: Any, places: list[float]) -> None:
        for state, marker, color in (("complete", "o", "C0"), ("pruned", "x", "C7")):
            points = [(x, trial.score) for x, trial in zip(places, trials) if trial.state == state]
            axes.plot(*np.reshape(points, (-1, 2)).T, marker, color=color, label=state, ms=4)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)

    top = figure.add_subplot(grid[0, :])
    scatter(top, [trial.number for trial in trials])
    for key, label, color in _CONFIRMED_LINES:
        top.axhline(np.mean(results.confirmed[key]), color=color, label=f"{label}, on fresh seeds")
    top.set(xlabel="trial", ylabel="mean return", title=f"{plan.algorithm} on {plan.env}")
    top.legend(frameon=False, fontsize=8)

    for index, (name, values) in enumerate(space.items()):
        axes = figure.add_subplot(grid[1 + index // 4, index % 4])
        if isinstance(values, list):
            texts = [json.dumps(value) for value in values]
            scatter(axes, [texts.index(json.dumps(trial.options[name])) for trial in trials])
            axes.set_xticks(range(len(values)), [str(value) for value in values], fontsize=8)
        else:
            scatter(axes, [trial.options[name] for trial in trials])
            axes.set_xscale("log" if values.get("log") else "linear")
        axes.set_xlabel(name)
    return figure


def report(results: Study) -> None:
    """Print the best trials, one in each column, since their options would not fit in a line."""
    complete = [trial for trial in results.trials if trial.state == "complete"]
    best = sorted(complete, key=lambda trial: -trial.score)[:_SHOWN]
    rows = [["trial", *(str(trial.number) for trial in best), "before"]]
    rows.append(["score", *(formatting.shown(trial.score) for trial in best), ""])
    for name in results.plan.space:
        values = [*(trial.options[name] for trial in best), results.plan.options[name]]
        rows.append([name, *(f"{v:.3g}" if isinstance(v, float) else str(v) for v in values)])
    print(formatting.aligned(rows), *results.conclusion(), sep="\n")
    print(f"{results.path} has trials.csv and trials.png. To train with the best:")
    print(f"caffepg train --config {advice.argument(results.config)}")
