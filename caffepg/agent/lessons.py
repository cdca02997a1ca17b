"""The losses of one epoch, kept for the metrics."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from caffepg.estimators.diagnostics import mean


class Lesson(NamedTuple):
    """The rows of one backward pass."""

    log_probs: np.ndarray
    weights: np.ndarray
    entropies: np.ndarray | None
    values: np.ndarray | None
    targets: np.ndarray | None


def losses(lessons: list[Lesson]) -> dict[str, float]:
    """Means over the rows."""
    weighted = _joined(lessons, "weights") * _joined(lessons, "log_probs")
    metrics = {"train/policy_loss": -float(weighted.sum()) / (len(weighted) or math.nan)}
    if lessons[0].entropies is not None:
        metrics["train/entropy_loss"] = -mean(_joined(lessons, "entropies"))
    of_critic = [lesson for lesson in lessons if lesson.targets is not None]
    if of_critic:
        errors = _joined(of_critic, "values") - _joined(of_critic, "targets")
        metrics["train/value_loss"] = mean(errors * errors)
    return metrics


def _joined(lessons: list[Lesson], field: str) -> np.ndarray:
    parts = [getattr(lesson, field) for lesson in lessons]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
