"""A deterministic policy for a Box action, as in DDPG and TD3."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np

from caffepg.backend.params import Params
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.distributions.base import Blobs, Distribution, Mask, Sampling
from caffepg.distributions.gaussian import deploy_bounded
from caffepg.errors import CaffePGError


class Deterministic(Distribution):
    """Takes the blob `mean` as the raw action. The terms are the entries of that blob."""

    name, blob_names, terms, default_net = "deterministic", ("mean",), "mean", "td3"
    is_continuous, is_stochastic = True, False

    def __init__(self, chosen: Distribution) -> None:
        """`chosen` is the distribution that the options would give a stochastic policy."""
        if chosen.parts or chosen.name != "gaussian":
            raise CaffePGError(
                "a deterministic policy needs a Box of continuous actions, and takes neither the "
                f"option distribution nor use_sde. The action space is {chosen.actions.space}"
            )
        super().__init__(chosen.actions)
        self.width = self.picks = chosen.actions.width

    def adapt(self, graph: Graph, settings: AgentSettings) -> Distribution:
        """With `squash`, remove a net's own final TanH, which would otherwise be applied twice."""
        if self.actions.squash:
            graph.skip_last_layer("mean", "TanH")
        return self

    def add_head(self, graph: Graph, has_mask: bool) -> None:
        """Append nothing, because the net itself computes the terms."""

    def initialize(self, graph: Graph, params: Params, settings: AgentSettings) -> None:
        if settings.log_std_init is not None:
            raise CaffePGError("a deterministic policy has no log_std_init; see action_noise")

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return np.zeros((len(actions), 1), np.intp) + np.arange(self.width)

    def combine(self, picked: np.ndarray) -> np.ndarray:
        return picked

    def reference(
        self, xp: Any, floats: Any, outputs: Mapping[str, Any], actions: np.ndarray, mask: Mask
    ) -> tuple[Any, Any]:
        return None, None

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        return (None for _ in sampling.each_step())

    def sample(self, blobs: Blobs, action_mask: Mask, noise: Any) -> np.ndarray:
        return blobs[0].copy()

    def deploy(self, net: Any, blobs: Mapping[str, str]) -> str:
        return deploy_bounded(net, blobs["mean"], self.actions, keeps_shape=True)

    def exported(self, blobs: Blobs) -> np.ndarray:
        return self.actions.decode(blobs[0]).reshape(blobs[0].shape)
