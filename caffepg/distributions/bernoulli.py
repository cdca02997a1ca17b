"""Bits with one logit each. The probability of a 1 is the sigmoid of that logit."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from caffepg import tracing
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.distributions.base import Blobs, Distribution, Mask
from caffepg.distributions.categorical import Categorical
from caffepg.errors import CaffePGError
from caffepg.spaces.actions import DiscreteActions
from caffepg.spaces.observations import Inputs


class Bernoulli(Categorical):
    """A logit z is treated as the categorical logits (0, z), in action masks and exports too."""

    name = "bernoulli"

    def __init__(self, actions: DiscreteActions, part: str = "") -> None:
        if (actions.sizes != 2).any():
            raise CaffePGError(f"bernoulli needs two choices in each entry, not {actions.space}")
        super().__init__(actions, part)
        self.sizes = {self.logits: actions.entries}

    @staticmethod
    def is_meant(categorical: Categorical, graph: Graph) -> bool:
        """Return whether a user's net was written with one value for each bit of this action."""
        layer, actions = graph.producer(categorical.logits), categorical.actions
        has_one_each = layer.inner_product_param.num_output == actions.entries
        ends_in_sigmoid = graph.last_writer(categorical.logits).type == "Sigmoid"
        return bool((actions.sizes == 2).all()) and (has_one_each or ends_in_sigmoid)

    def adapt(self, graph: Graph, settings: AgentSettings) -> Distribution:
        """Remove a final Sigmoid, because the head applies the sigmoid."""
        graph.skip_last_layer(self.logits, "Sigmoid")
        return self

    def add_head(self, graph: Graph, has_mask: bool) -> None:
        tag, pairs = heads.of_part("", self.part), heads.of_part("pg/bit_logits", self.part)
        heads.attach(graph, "bernoulli", tag, logits=self.logits, pairs=pairs)
        heads.categorical(graph, pairs, [2] * self.picks, has_mask, self.part)

    def kl(self, ours: Inputs, theirs: Inputs, action_mask: Mask) -> tuple[np.ndarray, Inputs]:
        ours, theirs = ({self.logits: self.exported([x[self.logits]])} for x in (ours, theirs))
        kl, gradients = super().kl(ours, theirs, action_mask)
        return kl, {self.logits: gradients[self.logits][:, 1::2]}

    def reference(
        self, xp: Any, floats: Any, outputs: Mapping[str, Any], actions: np.ndarray, mask: Mask
    ) -> tuple[Any, Any]:
        logits = outputs[self.logits]
        pairs = xp.stack([0 * logits, logits], 2).reshape(len(actions), -1)
        return super().reference(xp, floats, {self.logits: pairs}, actions, mask)

    def sample(self, blobs: Blobs, action_mask: Mask, noise: Any) -> np.ndarray:
        return super().sample([self.exported(blobs)], action_mask, noise)

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        return net.dense(blobs[self.logits], np.kron(np.eye(self.picks), [[0], [1]]))

    @tracing.as_one_call
    def exported(self, blobs: Blobs) -> np.ndarray:
        pairs = np.zeros((len(blobs[0]), self.width), blobs[0].dtype)
        pairs[:, 1::2] = blobs[0]
        return pairs
