"""Keeps a trained actor near its start while a new critic learns what its actions are worth."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np

from caffepg import tracing
from caffepg.backend.params import Params

_RELEASE = 20  # The restraint ends after this many further times the critic's warm-up.


class Restraint:
    """Changes the gradient at an actor's outputs, depending on the run's steps.

    During the critic's warm-up the gradient is zero. After it, the gradient is scaled to a root
    mean square of 1, and (mean − the first actor's mean) / radius is added. So whatever the
    critic's scale, the mean settles within about one radius of the first actor's, where the critic
    has seen actions. The radius grows linearly from 0 to 1, and then the restraint ends.

    Args:
        params: The first actor's parameters.
        start: The env step at which learning starts.
        warmup: The env steps after that in which only the critic learns.
    """

    def __init__(self, params: Params, start: int, warmup: int) -> None:
        self._params = params
        self._start = start
        self._warmup = warmup
        self.follow(0)

    def follow(self, steps: int) -> None:
        self._radius = (steps - self._start - self._warmup) / (_RELEASE * self._warmup)
        self._is_frozen = self._radius <= 0
        self._is_over = self._radius >= 1

    def applied(
        self,
        grads: Mapping[str, np.ndarray],
        mean: np.ndarray,
        mean_under: Callable[[Params], np.ndarray],
    ) -> dict[str, np.ndarray]:
        if tracing.watch(self, "_is_over"):
            return dict(grads)
        if tracing.watch(self, "_is_frozen"):
            return {name: 0 * gradient for name, gradient in grads.items()}
        size = np.sqrt((grads["mean"] * grads["mean"]).mean()) + 1e-30
        scaled = {name: gradient / size for name, gradient in grads.items()}
        offsets = mean - mean_under(self._params)
        return {**scaled, "mean": scaled["mean"] + offsets / tracing.read(self, "_radius")}

    def state(self) -> dict[str, Any] | None:
        own = {"params": self._params, "start": self._start, "warmup": self._warmup}
        return None if self._is_over else own
