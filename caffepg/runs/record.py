"""run.json, which says when and with which release a run began, and has its final evaluation."""

from __future__ import annotations

import datetime
import json
from pathlib import Path
from typing import Any, Mapping

import caffepg
from caffepg import files
from caffepg.errors import CaffePGError

FORMAT_VERSION = 1
NAME = "run.json"


def read(run: Path) -> dict[str, Any]:
    """Return a run's record. A run from before format 3 has none, and gets an empty one."""
    path = run / NAME
    if not path.exists():
        return {}
    try:
        record = json.loads(files.read_text(path))
        is_later = record["format_version"] > FORMAT_VERSION
    except (ValueError, TypeError, KeyError):
        raise CaffePGError(f"{path} is damaged") from None
    if is_later:
        raise CaffePGError(f"{path} is from a later caffepg; upgrade caffepg")
    return record


def begin(run: Path) -> None:
    now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    _write(run, {"started": now, "caffepg_version": caffepg.__version__})


def add_evaluation(run: Path, evaluation: Mapping[str, Any]) -> None:
    """Store the evaluation that ends a run, in place of any earlier one."""
    _update(run, {"evaluation": evaluation})


def change_env(run: Path, step: int) -> None:
    """Record that the scores up to `step` are of another env than the run has from then on."""
    _update(run, {"env_since": step}, outdated="evaluation")


def _update(run: Path, entries: Mapping[str, Any], outdated: str = "") -> None:
    try:
        record = read(run)
    except CaffePGError:
        files.set_aside(run / NAME, "damaged")
        record = {}
    record.pop(outdated, None)
    _write(run, {**record, **entries})


def _write(run: Path, record: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1)
    files.write_atomic(run / NAME, text + "\n")
