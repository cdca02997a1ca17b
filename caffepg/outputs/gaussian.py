"""Box actions: a diagonal Gaussian. LOG_PROBS has one column, for the sample that it is given."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from caffepg.backend.net import Net
from caffepg.backend.params import Params
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError
from caffepg.estimators.diagnostics import mean
from caffepg.outputs.base import Distribution, blob_of
from caffepg.outputs.sampling import Sampling
from caffepg.spaces.actions import BoxActions
from caffepg.spaces.observations import Inputs


class Gaussian(Distribution):
    distribution = head = "gaussian"
    width = picks = 1

    def __init__(self, actions: BoxActions, part: str = "") -> None:
        self.actions, self.part = actions, part
        self.mean, self.log_std = blob_of(part, "mean"), blob_of(part, "log_std")
        self.acts_on, self.deployed_blobs = (self.mean, self.log_std), (self.mean,)
        self.sizes = dict.fromkeys(self.acts_on, actions.width)

    def describe(self) -> dict[str, Any]:
        return {"distributions": {self.part: self.distribution}}

    def fitted(self, graph: Graph, settings: AgentSettings) -> Distribution:
        if self.mean in graph.blobs and self.log_std not in graph.blobs:
            blobs = {"mean": self.mean, "log_std": self.log_std}
            heads.extend(graph, "log_std", f"{self.log_std}/", **blobs)
        return self

    def attach(self, graph: Graph, has_mask: bool) -> None:
        heads.density(graph, self.head, self.mean, self.log_std, self.actions.width, self.part)

    def initialize(self, graph: Graph, params: Params, settings: AgentSettings) -> None:
        if settings.log_std_init is not None:
            params[f"{self._bias(graph, 'log_std_init').name}.0"][...] = settings.log_std_init

    def _bias(self, graph: Graph, option: str) -> Any:
        """The layer whose weights are log_std, which `option` sets."""
        layer = graph.last_writer(self.log_std)
        if layer.type != "Bias" or len(layer.bottom) > 1:
            raise CaffePGError(f"{graph.where(layer.name)}: {option} needs a Bias layer")
        return layer

    def head_inputs(self, actions: np.ndarray, action_mask: np.ndarray | None) -> Inputs:
        return {heads.of_part(heads.SAMPLE, self.part): actions}

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return np.zeros((len(actions), 1), np.intp)

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        def normal(shape: tuple[int, ...]) -> np.ndarray:
            return sampling.rng.standard_normal(shape, np.float32)

        return sampling.in_blocks(self.actions.width, normal)

    def choose(
        self, blobs: Sequence[np.ndarray], action_mask: np.ndarray | None, noise: Any
    ) -> np.ndarray:
        centre, log_std = blobs
        return centre.copy() if noise is None else centre + np.exp(log_std) * noise

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        """The mean, brought within the bounds as it is for the env."""
        low, high, shape = self.actions.low, self.actions.high, self.actions.space.shape
        blob = blobs[self.mean]
        if self.actions.squash:
            blob = net.affine(net.layer("TanH", blob), high / 2 - low / 2, high / 2 + low / 2)
        blob = net.clip(blob, low, high)
        return net.reshape(blob, shape) if len(shape) > 1 and not self.part else blob

    def exported(self, blobs: Sequence[np.ndarray]) -> np.ndarray:
        return self.actions.decode(blobs[0]).reshape(blobs[0].shape)

    def metrics(self, net: Net) -> dict[str, float]:
        return {"train/std": mean(np.exp(net.view(self.log_std)[0]))}
