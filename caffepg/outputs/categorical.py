"""Discrete, MultiDiscrete and MultiBinary actions: a softmax for each entry of the action."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from caffepg.backend import heads
from caffepg.backend.builder import Builder
from caffepg.backend.graph import Graph
from caffepg.envs.actions import Choices
from caffepg.envs.observations import Inputs
from caffepg.outputs.base import Nets, PolicyOutput

_ILLEGAL = np.float32(-1e8)


class Categorical(PolicyOutput):
    acts_on = ("logits",)
    deployed_blob = "logits"

    def __init__(self, actions: Choices) -> None:
        self.actions, self.sizes = actions, {"logits": actions.width}
        self.width, self.picks = actions.width, len(actions.sizes)

    def attach(self, graph: Graph, has_legal: bool) -> None:
        heads.categorical(graph, "logits", self.actions.sizes.tolist(), has_legal)
        heads.entropy(graph)

    def head_inputs(self, actions: np.ndarray, legal: np.ndarray | None) -> Inputs:
        return _penalty(legal)

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return actions + self.actions.offsets

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...], epsilon: float) -> np.ndarray:
        """The argmax of logits plus Gumbel noise is a sample from their softmax."""
        return -np.log(rng.standard_exponential((*shape, self.width)) + 1e-300)

    def choose(
        self, blobs: Sequence[np.ndarray], legal: np.ndarray | None, noise: np.ndarray | None
    ) -> np.ndarray:
        return self.actions.best(blobs[0] if noise is None else blobs[0] + noise, legal)

    def deploy(self, net: Builder, blob: str) -> None:
        """The logits are the scores."""

    def probs(self, nets: Nets, inputs: Inputs, legal: np.ndarray | None, rows: int) -> np.ndarray:
        return np.exp(nets.read((heads.LOG_PROBS,), {**inputs, **_penalty(legal)}, rows)[0])


def _penalty(legal: np.ndarray | None) -> Inputs:
    return {} if legal is None else {heads.PENALTY: ~legal * _ILLEGAL}
