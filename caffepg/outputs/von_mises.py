"""Box actions that are angles: log π = κ cos(a − μ) − log(2π I₀(κ)) for each of them.

The net's blobs are a Gaussian's: μ is `mean`, and the concentration κ is exp(−2 `log_std`).
"""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from caffepg.backend.net import Net
from caffepg.backend.params import Params
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError
from caffepg.estimators.diagnostics import mean
from caffepg.outputs.base import Distribution
from caffepg.outputs.gaussian import Gaussian
from caffepg.outputs.sampling import Sampling
from caffepg.spaces.actions import TURN, TURNS_PER_RADIAN, AngleActions


class VonMises(Gaussian):
    distribution = head = "von_mises"
    actions: AngleActions

    def fitted(self, graph: Graph, settings: AgentSettings) -> Distribution:
        super().fitted(graph, settings)
        if settings.concentration is not None and self.mean in graph.blobs:
            if len(settings.concentration) not in (1, 2):
                raise CaffePGError("concentration takes one value, or a first and a last")
            bias = self._bias(graph, "concentration")
            del bias.param[:]
            bias.param.add(lr_mult=0, decay_mult=0)
        return self

    def scheduled(self, graph: Graph, settings: AgentSettings, remaining: float) -> Params:
        if settings.concentration is None:
            return {}
        first, last = settings.concentration[0], settings.concentration[-1]
        log_std = -math.log(last + remaining * (first - last)) / 2
        return {f"{self._bias(graph, 'concentration').name}.0": np.array(log_std)}

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        """Its samples come by rejection, so nothing can be drawn ahead."""
        return (sampling.rng for _ in sampling.each_step())

    def choose(
        self, blobs: Sequence[np.ndarray], action_mask: np.ndarray | None, noise: Any
    ) -> np.ndarray:
        centre, log_std = blobs
        if noise is None:
            return centre.copy()
        return centre + noise.vonmises(0, np.exp(-2 * log_std)).astype(np.float32)

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        angle = blobs[self.mean]
        turns = net.affine(angle, TURNS_PER_RADIAN, -self.actions.centre * TURNS_PER_RADIAN)
        difference = {"coeff": [1, -float(TURN)]}
        wrapped = net.layer("Eltwise", angle, net.rounded(turns), eltwise_param=difference)
        return super().deploy(net, {self.mean: wrapped})

    def metrics(self, net: Net) -> dict[str, float]:
        return {"train/concentration": mean(np.exp(-2 * net.view(self.log_std)[0]))}
