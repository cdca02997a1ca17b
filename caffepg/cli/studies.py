"""What `caffepg tune` prints at its end."""

from __future__ import annotations

import shlex

from caffepg.cli.tables import aligned
from caffepg.report import scores
from caffepg.tuning.results import Results

_SHOWN = 5


def report(results: Results) -> None:
    """The best trials side by side, since they have more options than a line has room for."""
    complete = [trial for trial in results.trials if trial.state == "complete"]
    best = sorted(complete, key=lambda trial: -trial.score)[:_SHOWN]
    rows = [["trial", *(str(trial.number) for trial in best), "before"]]
    rows.append(["score", *(scores.shown(trial.score) for trial in best), ""])
    for name in results.plan.space:
        values = [*(trial.options[name] for trial in best), results.plan.options[name]]
        rows.append([name, *(f"{v:.3g}" if isinstance(v, float) else str(v) for v in values)])
    print(aligned(rows), *results.verdict(), sep="\n")
    print(f"{results.path} has trials.csv and trials.png. To train with the best:")
    print(f"caffepg train --config {shlex.quote(str(results.path / 'best.yaml'))}")
