"""Bits from one logit each: the probability of a 1 is its sigmoid."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError
from caffepg.outputs.base import Distribution
from caffepg.outputs.categorical import Categorical
from caffepg.spaces.actions import DiscreteActions


class Bernoulli(Categorical):
    """A logit z is the pair (0, z) of a Categorical, in masks and exports too."""

    distribution = "bernoulli"

    def __init__(self, actions: DiscreteActions, part: str = "") -> None:
        if (actions.sizes != 2).any():
            raise CaffePGError(f"bernoulli needs two choices in each entry, not {actions.space}")
        super().__init__(actions, part)
        self.sizes = {self.logits: actions.entries}

    @staticmethod
    def is_meant(output: Categorical, graph: Graph) -> bool:
        """Whether the net, as its user wrote it, has one value for each of this output's bits."""
        layer, actions = graph.producer(output.logits), output.actions
        has_one_each = layer.inner_product_param.num_output == actions.entries
        ends_in_sigmoid = graph.last_writer(output.logits).type == "Sigmoid"
        return bool((actions.sizes == 2).all()) and (has_one_each or ends_in_sigmoid)

    def fitted(self, graph: Graph, settings: AgentSettings) -> Distribution:
        """A final Sigmoid is the head's job, so a copy takes its place."""
        if self.logits in graph.blobs and graph.last_writer(self.logits).type == "Sigmoid":
            sigmoid = graph.last_writer(self.logits)
            if sigmoid.top == sigmoid.bottom:
                graph.net.layer.remove(sigmoid)
            else:
                sigmoid.type = "Power"
                sigmoid.ClearField("sigmoid_param")
        return self

    def _logit_for_each_choice(self, graph: Graph) -> str:
        return heads.bit_logits(graph, self.logits, self.part)

    def choose(
        self, blobs: Sequence[np.ndarray], action_mask: np.ndarray | None, noise: Any
    ) -> np.ndarray:
        return super().choose([self.exported(blobs)], action_mask, noise)

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        into_pairs = np.kron(np.eye(self.picks), [[0], [1]])
        return net.dense(blobs[self.logits], into_pairs)

    def exported(self, blobs: Sequence[np.ndarray]) -> np.ndarray:
        pairs = np.zeros((len(blobs[0]), self.width), np.float32)
        pairs[:, 1::2] = blobs[0]
        return pairs
