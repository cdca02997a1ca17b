"""Discrete, MultiDiscrete and MultiBinary actions: a softmax for each entry of the action."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.outputs.base import Distribution, Nets, blob_of
from caffepg.outputs.sampling import Sampling
from caffepg.spaces.actions import DiscreteActions
from caffepg.spaces.observations import Inputs

_ILLEGAL = np.float32(-1e8)


class Categorical(Distribution):
    distribution = "categorical"

    def __init__(self, actions: DiscreteActions, part: str = "") -> None:
        self.actions, self.part, self.logits = actions, part, blob_of(part, "logits")
        self.acts_on = self.deployed_blobs = (self.logits,)
        self.sizes = {self.logits: actions.width}
        self.width, self.picks = actions.width, actions.entries

    def describe(self) -> dict[str, Any]:
        return {"distributions": {self.part: self.distribution}}

    def attach(self, graph: Graph, has_mask: bool) -> None:
        logits = self._logit_for_each_choice(graph)
        heads.categorical(graph, logits, self.actions.sizes.tolist(), has_mask, self.part)
        heads.entropy(graph, self.part)

    def _logit_for_each_choice(self, graph: Graph) -> str:
        return self.logits

    def head_inputs(self, actions: np.ndarray, action_mask: np.ndarray | None) -> Inputs:
        return (
            {}
            if action_mask is None
            else {heads.of_part(heads.PENALTY, self.part): ~action_mask * _ILLEGAL}
        )

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return actions + self.actions.offsets

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        """The argmax of logits plus Gumbel noise is a sample from their softmax."""

        def gumbel(shape: tuple[int, ...]) -> np.ndarray:
            return -np.log(sampling.rng.standard_exponential(shape) + 1e-300)

        return sampling.in_blocks(self.width, gumbel)

    def choose(
        self, blobs: Sequence[np.ndarray], action_mask: np.ndarray | None, noise: Any
    ) -> np.ndarray:
        return self.actions.best(blobs[0] if noise is None else blobs[0] + noise, action_mask)

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        """The logits are the scores."""
        return blobs[self.logits]

    def probs(
        self, nets: Nets, inputs: Inputs, action_mask: np.ndarray | None, rows: int
    ) -> np.ndarray:
        inputs = {**inputs, **self.head_inputs(np.zeros(0), action_mask)}
        return np.exp(nets.read((heads.of_part(heads.LOG_PROBS, self.part),), inputs, rows)[0])
