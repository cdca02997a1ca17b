"""The losses of one epoch, kept for the metrics."""

from __future__ import annotations

import math

import numpy as np

from caffepg.estimators.diagnostics import mean


class Lessons:
    def __init__(self) -> None:
        self._weighted: list[np.ndarray] = []
        self._entropies: list[np.ndarray] = []
        self._errors: list[np.ndarray] = []

    def add(
        self, weighted: np.ndarray, entropies: np.ndarray | None, errors: np.ndarray | None
    ) -> None:
        """For the rows of one backward pass: w log π, the entropy, and value − target."""
        self._weighted.append(weighted)
        if entropies is not None:
            self._entropies.append(entropies)
        if errors is not None:
            self._errors.append(errors)

    def metrics(self) -> dict[str, float]:
        """Means over the rows."""
        weighted = np.concatenate(self._weighted)
        figures = {"train/policy_loss": -float(weighted.sum()) / (len(weighted) or math.nan)}
        if self._entropies:
            figures["train/entropy_loss"] = -mean(np.concatenate(self._entropies))
        if self._errors:
            figures["train/value_loss"] = mean(np.concatenate(self._errors) ** 2)
        return figures
