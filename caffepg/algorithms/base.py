"""What the training loop asks of an algorithm."""

from __future__ import annotations

import abc
from typing import Any, Generic, Mapping, TypeVar

import numpy as np

from caffepg.agent.learner import Learner
from caffepg.agent.model import Model
from caffepg.data.rollout import Rollout
from caffepg.settings import Settings

S = TypeVar("S", bound=Settings)


class Algorithm(abc.ABC, Generic[S]):
    settings_type: type[S]
    on_policy = True  # it learns from the latest rollout alone

    def __init__(
        self, settings: S, model: Model, learner: Learner, rng: np.random.Generator
    ) -> None:
        self.settings, self.model, self.learner, self.rng = settings, model, learner, rng

    @abc.abstractmethod
    def update(self, rollout: Rollout, remaining: float) -> dict[str, float]:
        """Learn from a rollout, and return metrics. `remaining` falls from 1 to 0 over a run."""

    def exploration(self, remaining: float) -> float:
        """The share of random actions, for an algorithm whose policy is not random itself."""
        return 0.0

    def begin(self) -> None:
        """Set up what `state` saves. A new run calls this, and a resumed one calls `restore`."""

    def state(self) -> dict[str, Any]:
        """Whatever outlives an update, as plain data, arrays and bytes."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """The inverse of `state`."""
