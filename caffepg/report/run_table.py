"""Makes the table of `caffepg runs`, in which the seeds of one experiment share a row."""

from __future__ import annotations

import datetime
import math
import statistics
from pathlib import Path
from typing import Any, Sequence

from caffepg import files, limits
from caffepg.agent.evaluation import CUT
from caffepg.errors import CaffePGError, quiet
from caffepg.report import formatting
from caffepg.runs import checkpoints, groups, metrics, record

Summary = Any  # one object of `caffepg runs --json`
_EMPTY = dict.fromkeys(
    (
        "algorithm",
        "env",
        "seed",
        "steps",
        "score",
        "evaluation",
        "seconds",
        "started",
        "caffepg_version",
    )
)


def summaries(paths: Sequence[Path]) -> list[Summary]:
    """Return a dict for each run, in which `group` numbers the experiments.

    A damaged run has the cause under `error`, and None for what cannot be read.
    """
    found: dict[Path, Summary] = {}
    singles = []
    for run in groups.find(paths):
        found[run] = {"path": str(run), **_EMPTY, "group": None, "settings": {}, "error": None}
        try:
            with quiet():
                single = groups.read(run)
                found[run].update(algorithm=single.algorithm, env=single.env, seed=single.seeds[0])
                found[run].update(_results(run, single.settings.get("eval_env") or single.env))
            singles.append(single)
        except (CaffePGError, OSError) as error:
            found[run]["error"] = str(error)
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            found[run]["error"] = f"a file of {run} lacks an entry or has a wrong one ({error!r})"
    merged = groups.merge(singles)
    for number, group in enumerate(merged):
        for run in group.runs:
            found[run].update(group=number, settings=group.differences(merged))
    return list(found.values())


def _results(run: Path, env: str | None) -> dict[str, Any]:
    """Return how far a run has come, and its latest evaluation on the env that it has now.

    `score` is None unless that evaluation is of the run's latest step.
    """
    steps, csv = int(checkpoints.latest(run / "checkpoints").path.name), run / "metrics.csv"
    rows = metrics.parse(files.read_bytes(csv, limits.MODEL_BYTES), csv) if csv.exists() else []
    last = rows[-1] if rows else {}
    steps = max(steps, int(last.get("time/total_timesteps", 0)))
    saved = record.read(run)
    first_step = saved.get("env_since", 0)
    scores = [
        _score(row["time/total_timesteps"], row["eval/mean_reward"], row.get(f"eval/{CUT}"))
        for row in rows
        if "eval/mean_reward" in row and row["time/total_timesteps"] > first_step
    ]
    if (final := saved.get("evaluation")) and final.get("env", env) == env:
        scores.append(_score(final["steps"], final["mean"], final.get("metrics", {}).get(CUT)))
    scores.sort(key=lambda x: x["steps"])  # At the same step, the final evaluation is the later.
    seconds = last.get("time/time_elapsed")
    return {
        "steps": steps,
        "score": scores[-1]["mean"] if scores and scores[-1]["steps"] == steps else None,
        "evaluation": scores[-1] if scores else None,
        "seconds": seconds if seconds is None or abs(seconds) < 1e10 else None,
        **{name: saved.get(name) for name in ("started", "caffepg_version")},
    }


def _score(steps: Any, mean: Any, cut: Any) -> dict[str, Any]:
    return {"steps": int(steps), "mean": float(mean), CUT: int(cut or 0)}


def table(runs: Sequence[Summary]) -> str:
    """Return a row for each experiment, and a marked row for each damaged run."""
    by_row: dict[Any, list[Summary]] = {}
    for run in runs:
        by_row.setdefault(run["path"] if run["error"] else run["group"], []).append(run)
    header = ["run", "algorithm", "env", "seeds", "steps", "score", "time", "started", "settings"]
    return formatting.aligned([header, *map(_row, by_row.values())])


def _row(runs: list[Summary]) -> list[str]:
    def known(name: str) -> list[Any]:
        return [run[name] for run in runs if run[name] is not None]

    first, steps, scores, seconds = (
        runs[0],
        sorted(set(known("steps"))),
        known("score"),
        known("seconds"),
    )
    score = formatting.shown(scores[0]) if scores else "-"
    if len(scores) > 1:
        mean = statistics.fmean(scores)
        deviation = math.sqrt(statistics.fmean((x - mean) ** 2 for x in scores))
        score = formatting.with_deviation(mean, deviation)
    if 0 < len(scores) < len(runs):
        score += f" ({len(scores)} of them)"
    evaluations = known("evaluation")
    if len(runs) == 1 and evaluations and not scores:
        score = f"- ({formatting.shown(evaluations[0]['mean'])} at {evaluations[0]['steps']:,})"
    if any(evaluation[CUT] for evaluation in evaluations):
        score += " (cut off)"
    settings = ", ".join(f"{name}={value}" for name, value in first["settings"].items())
    cells = [
        first["path"] + (f" and {len(runs) - 1} more" if len(runs) > 1 else ""),
        *(str(first[name] or "-") for name in ("algorithm", "env")),
        str(len(runs)),
        " to ".join(f"{n:,}" for n in dict.fromkeys(steps[:1] + steps[-1:])) or "-",
        score,
        str(datetime.timedelta(seconds=round(statistics.fmean(seconds)))) if seconds else "-",
        min(map(str, known("started")), default="-")[:10],
        f"DAMAGED: {first['error']}" if first["error"] else settings,
    ]
    return [" ".join(cell.splitlines()) for cell in cells]
