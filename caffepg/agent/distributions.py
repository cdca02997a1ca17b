"""What a net's outputs mean: how to act on them, and the head that gives their log-probabilities.

Sampling is a function of the outputs and of noise, which can then be drawn for many steps at once.
"""

from __future__ import annotations

from typing import Sequence, Union

import numpy as np

from caffepg.backend import heads
from caffepg.backend.graph import Graph
from caffepg.envs.actions import Choices
from caffepg.envs.observations import Inputs

_ILLEGAL = np.float32(-1e8)


class Categorical:
    """A softmax for each entry of the action. Each row picks one column of LOG_PROBS in each."""

    acts_on = ("logits",)

    def __init__(self, actions: Choices) -> None:
        self.actions, self.outputs = actions, {"logits": actions.width}
        self.width, self.picks = actions.width, len(actions.sizes)

    def attach(self, graph: Graph, masked: bool) -> None:
        heads.categorical(graph, "logits", self.actions.sizes.tolist(), masked)
        heads.entropy(graph)

    def head_inputs(self, actions: np.ndarray, legal: np.ndarray | None) -> Inputs:
        return {} if legal is None else {heads.PENALTY: ~legal * _ILLEGAL}

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return actions + self.actions.offsets

    def combine(self, picked: np.ndarray) -> np.ndarray:
        """Each row's log-probability, from the columns that it picked."""
        return picked[:, 0] if self.picks == 1 else picked.sum(1)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...], explore: float) -> np.ndarray:
        """The argmax of logits plus Gumbel noise is a sample from their softmax."""
        return -np.log(rng.standard_exponential((*shape, self.actions.width)) + 1e-300)

    def choose(
        self, outputs: Sequence[np.ndarray], legal: np.ndarray | None, noise: np.ndarray | None
    ) -> np.ndarray:
        scores = outputs[0] if noise is None else outputs[0] + noise
        if legal is not None:
            scores = np.where(legal, scores, -np.inf)
        if len(self.actions.sizes) == 1:
            return scores.argmax(1)[:, None]
        spans = zip(self.actions.offsets, self.actions.sizes)
        return np.stack([scores[:, at : at + size].argmax(1) for at, size in spans], axis=1)


class Atoms(Categorical):
    """C51: a softmax over returns for each action. Each row picks all of its action's atoms."""

    acts_on = (heads.SCORES,)

    def __init__(self, actions: Choices, support: np.ndarray) -> None:
        self.actions, self.support = actions, support
        self.width, self.picks = actions.width * len(support), len(support)
        self.outputs = {"atom_logits": self.width}

    def attach(self, graph: Graph, masked: bool) -> None:
        heads.categorical(graph, "atom_logits", [self.picks] * self.actions.width)

    def head_inputs(self, actions: np.ndarray, legal: np.ndarray | None) -> Inputs:
        return {}

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return actions * self.picks + np.arange(self.picks)

    def combine(self, picked: np.ndarray) -> np.ndarray:
        return picked

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...], explore: float) -> np.ndarray:
        """ε-greedy: in a share `explore` of the rows, uniform noise drowns the Q-values."""
        drowned = rng.random((*shape, 1)) < explore
        return 1e100 * drowned * rng.random((*shape, self.actions.width))


class Gaussian:
    """A diagonal Gaussian. LOG_PROBS has one column, for the sample that the head is given."""

    acts_on = ("mean", "log_std")
    width = picks = 1

    def __init__(self, size: int) -> None:
        self.size, self.outputs = size, {"mean": size, "log_std": size}

    def attach(self, graph: Graph, masked: bool) -> None:
        heads.gaussian(graph, self.size)

    def head_inputs(self, actions: np.ndarray, legal: np.ndarray | None) -> Inputs:
        return {heads.SAMPLE: actions}

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return np.zeros((len(actions), 1), np.intp)

    def combine(self, picked: np.ndarray) -> np.ndarray:
        return picked[:, 0]

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...], explore: float) -> np.ndarray:
        return rng.standard_normal((*shape, self.size), np.float32)

    def choose(
        self, outputs: Sequence[np.ndarray], legal: np.ndarray | None, noise: np.ndarray | None
    ) -> np.ndarray:
        mean, log_std = outputs
        return mean.copy() if noise is None else mean + np.exp(log_std) * noise


Distribution = Union[Categorical, Gaussian]
